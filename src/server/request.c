#include "server/request.h"

#include "base/size_text.h"
#include "base/util.h"

#include <stdlib.h>

bool request_keep(api_request *r, buffer *text, span *out, error *err)
{
    out->data = text->failed ? NULL : block_list_add(&r->arguments, text->data, text->size);
    out->size = text->size;
    buffer_free(text);
    return out->data || error_no_memory(err);
}

bool request_afford(api_request *r, span json, error *err)
{
    enum { COPIES = 3 }; /* of its text: in the lexer, the conversation and the prompt */
    json_size size = json_measure(json);
    r->used_bytes += size.memory_bytes + COPIES * json.size;
    r->is_too_large =
        size.n_values > REQUEST_MAX_VALUES || r->used_bytes > r->context.allowance_bytes;
    if (size.n_values > REQUEST_MAX_VALUES)
        return error_set(err, ERR_INPUT, "the request has more than %d JSON values",
                         REQUEST_MAX_VALUES);
    return !r->is_too_large ||
           error_set(err, ERR_INPUT,
                     "the request has so much text or so many JSON values that reading it takes "
                     "%s, and the server allows %s for one",
                     size_show(r->used_bytes).text, size_show(r->context.allowance_bytes).text);
}

bool request_warn(api_request *r, const char *format, ...)
{
    enum { MAX_WARNINGS = 16 };
    buffer text = {0};
    va_list arguments;
    va_start(arguments, format);
    buffer_format_list(&text, format, arguments);
    va_end(arguments);
    size_t i = 0, count = json_length(r->warnings);
    while (i < count &&
           !span_equal(json_text(json_object_array_get_idx(r->warnings, i)), buffer_span(&text)))
        i++;
    if (i == count && count < MAX_WARNINGS &&
        (r->warnings || (r->warnings = json_object_new_array())))
        json_object_array_add(r->warnings, json_object_new_string(buffer_span(&text).data));
    buffer_free(&text);
    return true;
}

static void warn_of_unseen_parts(api_request *r)
{
    const conversation *c = &r->text.conversation;
    int n_images = 0;
    for (size_t m = 0; m < c->n_messages; m++) {
        for (size_t i = 0; i < c->messages[m].content.n_parts; i++) {
            content_part p = c->messages[m].content.parts[i];
            n_images += p.kind == CONTENT_IMAGE;
            if (p.kind == CONTENT_OTHER)
                request_warn(r, "a part of type %.64s was left out: the model reads only text",
                             p.text.data);
        }
    }
    if (n_images > 0)
        request_warn(r, "%d image%s left out: the model reads only text", n_images,
                     n_images > 1 ? "s were" : " was");
}

static bool render(api_request *r, error *err)
{
    conversation *c = &r->text.conversation;
    if (!request_end_turn(r, err))
        return false;
    if (c->n_messages == 0)
        return error_set(err, ERR_INPUT, "the request has no messages");
    const chat_message *last = &c->messages[c->n_messages - 1];
    c->continue_last = last->role == ROLE_ASSISTANT && last->n_calls == 0;
    if (c->continue_last && r->text.reply.grammar.json && last->content.n_parts > 0)
        return error_set(err, ERR_INPUT,
                         "a JSON output format cannot continue an assistant message");
    warn_of_unseen_parts(r);
    return text_request_render(&r->text, err);
}

bool request_start(api_request *r, request_context context, span body, error *err)
{
    *r = (api_request){context, .text = {context.model, .settings = context.defaults},
                       .n_replies = 1};
    if (!request_afford(r, body, err))
        return false;
    if (!json_parse(body, &r->body, err))
        return error_set(err, err->code, "cannot read the body: %s", err->message);
    return json_object_is_type(r->body, json_type_object) ||
           error_set(err, ERR_INPUT, "the body must be a JSON object");
}

bool request_read(api_request *r, request_reader *read, bool only_count, error *err)
{
    /* Agents cut their history by how far it is over, so some of the excess is counted too. */
    enum { COUNTED_TOKENS = 1 << 22 };
    size_t context = (size_t)r->text.model->context_tokens;
    r->text.conversation.max_prompt_tokens =
        only_count ? COUNTED_TOKENS : context + context / 4 + 1024;
    if (!field_text(r->body, "model", &r->model_name, err) ||
        !field_bool(r->body, "stream", &r->stream, err) || !read(r, err) ||
        !request_read_sampling(r, err))
        return false;
    r->text.settings.max_tokens *= !only_count; /* a count is of the usual prompt */
    if (!r->text.reply.raw && !render(r, err))
        return false;
    if (r->model_name.size > GRAMMAR_MAX_NAME_BYTES) /* every chunk repeats it */
        return error_set(err, ERR_INPUT, "\"model\" has more than %d bytes",
                         GRAMMAR_MAX_NAME_BYTES);
    if (!(r->model_name.data = block_list_add(&r->strings, r->model_name.data, r->model_name.size)))
        return error_no_memory(err);
    r->n_prompts += !r->prompts;
    if (r->n_prompts * (size_t)r->n_replies > REQUEST_MAX_CHOICES)
        return error_set(err, ERR_INPUT, "\"n\" times the prompts is more than %d",
                         REQUEST_MAX_CHOICES);
    for (size_t i = 0; i < r->n_prompts; i++)
        r->n_longest_prompt_tokens =
            MAX_OF(r->n_longest_prompt_tokens, chat_prompt_length(request_prompt(r, i)));
    return only_count || r->n_longest_prompt_tokens < context ||
           error_set(err, ERR_CONTEXT, "the prompt has %zu tokens, and the context %zu",
                     r->n_longest_prompt_tokens, context);
}

size_t request_shed(api_request *r)
{
    /* A reply is remembered by the message before it. */
    conversation *c = &r->text.conversation, last = {.continue_last = c->continue_last};
    error ignored;
    if (c->n_messages > 0)
        conversation_add(&last, &c->messages[c->n_messages - 1], &ignored);
    conversation_free(c);
    *c = last;
    json_object_put(r->body);
    json_object_put(r->stored);
    r->body = r->stored = NULL;
    part_list_free(&r->content);
    part_list_free(&r->reasoning);
    block_list_free(&r->arguments);
    if (!r->context.is_traced)
        buffer_free(&r->text.prompt.text);
    size_t size = last.kept.size_bytes + r->strings.size_bytes + r->text.prompt.text.size +
                  r->echoed_settings.size + r->stored_input.size;
    for (size_t i = 0; r->prompts && i < r->n_prompts; i++)
        size += r->prompts[i].text.size;
    return size;
}

void request_free(api_request *r)
{
    request_shed(r);
    text_request_free(&r->text);
    for (size_t i = 0; r->prompts && i < r->n_prompts; i++)
        chat_prompt_free(&r->prompts[i]);
    free(r->prompts);
    free(r->calls);
    free(r->biases);
    free(r->tools);
    free(r->labels);
    buffer_free(&r->echoed_settings);
    buffer_free(&r->stored_input);
    block_list_free(&r->strings);
    json_object_put(r->warnings);
    *r = (api_request){0};
}
