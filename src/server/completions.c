/* OpenAI's plain Completions. The prompt is the client's own: no chat format is applied, and the
 * spelling of a marker is that marker. */
#include "chat/utf8.h"
#include "server/openai.h"

static const char id_prefix[] = "cmpl-", object[] = "text_completion";

static bool read_ids(const api_request *r, json_object *list, chat_prompt *out, error *err)
{
    const tokenizer *vocabulary = r->text.model->chat.tokenizer;
    for (size_t i = 0; i < json_length(list); i++) {
        json_object *item = json_object_array_get_idx(list, i);
        int32_t id = json_object_is_type(item, json_type_int) ? json_object_get_int(item) : -1;
        if (id < 0 || id >= tokenizer_size(vocabulary))
            return error_set(err, ERR_INPUT, "the token ids of \"prompt\" must be below %d",
                             tokenizer_size(vocabulary));
        token_list_add(&out->tokens, &id, 1);
        if ((r->echoes || r->context.is_traced) && i < r->text.conversation.max_prompt_tokens) {
            span bytes = tokenizer_bytes(vocabulary, id);
            buffer_add(&out->text, bytes.data, bytes.size);
        }
    }
    return true;
}

static bool read_text(const api_request *r, span text, chat_prompt *out, error *err)
{
    const chat_template *chat = &r->text.model->chat;
    if (!span_starts_with(text, chat->format->markers[MARKER_BEGIN]))
        token_list_add(&out->tokens, &chat->marker_ids[MARKER_BEGIN],
                       chat->format->markers[MARKER_AFTER_BEGIN] ? 2 : 1);
    buffer_add(&out->text, text.data, text.size);
    return tokenizer_encode_some(chat->tokenizer, text, ENCODE_ADDED,
                                 r->text.conversation.max_prompt_tokens, &out->tokens,
                                 &out->n_unread_bytes, err);
}

static bool read_prompt(api_request *r, json_object *prompt, error *err)
{
    if (r->n_prompts == REQUEST_MAX_CHOICES)
        return error_set(err, ERR_INPUT, "\"prompt\" lists more than %d prompts",
                         REQUEST_MAX_CHOICES);
    if (!array_reserve(&r->prompts, &r->prompts_capacity, r->n_prompts + 1, sizeof *r->prompts))
        return error_no_memory(err);
    chat_prompt *out = &r->prompts[r->n_prompts++];
    *out = (chat_prompt){0};
    if (!(json_object_is_type(prompt, json_type_string) ? read_text(r, json_text(prompt), out, err)
                                                        : read_ids(r, prompt, out, err)))
        return false;
    if (out->tokens.failed || out->text.failed)
        return error_no_memory(err);
    r->used_bytes += out->tokens.count * sizeof(int32_t) + out->text.size;
    return request_afford(r, span_of(""), err) &&
           (out->tokens.count > 0 ||
            error_set(err, ERR_INPUT,
                      "\"prompt\" must be a string, a list of token ids, or a list of either"));
}

static bool read_prompts(api_request *r, error *err)
{
    json_object *given = json_member(r->body, "prompt");
    if (json_length(given) == 0 ||
        json_object_is_type(json_object_array_get_idx(given, 0), json_type_int))
        return read_prompt(r, given, err);
    for (size_t i = 0; i < json_length(given); i++)
        if (!read_prompt(r, json_object_array_get_idx(given, i), err))
            return false;
    return true;
}

static bool read_request(api_request *r, error *err)
{
    static const refused_field refused[] = {{"suffix", "\"\""}, {NULL, NULL}};
    json_object *format, *limit = json_member(r->body, "max_tokens");
    sampler_options *s = &r->text.settings.sampling;
    if (!field_bool(r->body, "echo", &r->echoes, err))
        return false;
    r->text.reply.raw = true;
    s->logprobs = json_member(r->body, "logprobs");
    r->text.scores_prompt = r->echoes && s->logprobs;
    r->only_echoes =
        r->echoes && json_object_is_type(limit, json_type_int) && json_object_get_int(limit) == 0;
    if (r->only_echoes) /* the scheduler always makes a token; it is not shown */
        r->text.settings.max_tokens = 1;
    return fields_refuse(r->body, refused, err) && openai_read_completion_fields(r, err) &&
           field_int(r->body, "logprobs", 0, SAMPLER_MAX_TOP_LOGPROBS, &s->n_top_logprobs, err) &&
           json_typed_member(r->body, "response_format", json_type_object, &format, err) &&
           request_read_format(r, format, json_member(format, "json_schema"), err) &&
           read_prompts(r, err);
}

static int count_characters(span text)
{
    int count = 0;
    for (size_t i = 0; i < text.size; i++)
        count += (text.data[i] & 0xC0) != 0x80;
    return count;
}

typedef enum { TOKENS, LOGPROBS, TOP, OFFSETS } column;

/* `is_scored` is false for the prompt's first token, which nothing predicts. */
static void put_cell(response *r, column c, const sampled_token *t, bool is_scored, bool is_shown)
{
    const tokenizer *vocabulary = r->request->text.model->chat.tokenizer;
    span bytes = tokenizer_bytes(vocabulary, t->token);
    put(r, r->out.size > 0 && r->out.data[r->out.size - 1] != '[' ? "," : "");
    if (c == TOKENS) {
        put(r, "%t", bytes);
    } else if (c == OFFSETS) {
        put(r, "%d", r->now->n_sent_characters);
        r->now->n_sent_characters += is_shown ? count_characters(bytes) : 0;
    } else if (!is_scored) {
        put(r, "null");
    } else if (c == LOGPROBS) {
        put(r, "%f", t->logprob);
    } else {
        /* A part of a character is spelled as OpenAI does, so that no two keys are the same. */
        put(r, "{");
        for (int k = 0; k < t->n_top; k++) {
            span text = tokenizer_bytes(vocabulary, t->top[k].token);
            error ignored;
            put(r, k ? "," : "");
            if (utf8_check(text, "", &ignored)) {
                put(r, "%t", text);
            } else {
                put(r, "'bytes:");
                for (size_t i = 0; i < text.size; i++)
                    buffer_format(&r->out, "\\\\x%02x", (unsigned char)text.data[i]);
                put(r, "'");
            }
            put(r, ":%f", t->top[k].logprob);
        }
        put(r, "}");
    }
}

/* Of the begin tokens that a string was given, and that its echo lacks. */
static size_t count_unshown_tokens(const response *r)
{
    const chat_prompt *prompt = r->g->prompt;
    size_t count = prompt->tokens.count;
    for (size_t n_bytes = 0; count > 0 && n_bytes < prompt->text.size;)
        n_bytes +=
            tokenizer_bytes(r->request->text.model->chat.tokenizer, prompt->tokens.ids[--count])
                .size;
    return count;
}

/* Those not yet sent, as four lists side by side. */
static void put_logprobs(response *r, bool with_prompt)
{
    static const char *const starts[] = {"{'tokens':[", "],'token_logprobs':[",
                                         "],'top_logprobs':[", "],'text_offset':["};
    const logprob_list *list = &r->g->logprobs[PART_ANSWER], *prompt = &r->g->prompt_logprobs;
    size_t *n_sent = &r->now->n_sent_logprobs[PART_ANSWER],
           n_unshown = with_prompt ? count_unshown_tokens(r) : 0;
    for (column c = TOKENS; c <= OFFSETS; c++) {
        put(r, starts[c]);
        for (size_t i = 0; with_prompt && i <= prompt->count; i++)
            put_cell(r, c,
                     i ? &prompt->items[i - 1]
                       : &(sampled_token){.token = r->g->prompt->tokens.ids[0]},
                     i > 0, i >= n_unshown);
        for (size_t i = *n_sent; !r->request->only_echoes && i < list->count; i++)
            put_cell(r, c, &list->items[i], true, true);
    }
    put(r, "]}");
    *n_sent = list->count;
}

/* The echo goes with the first text, since its log-probabilities are known only then. */
static void put_text(response *r, span text)
{
    bool echoes = r->request->echoes && !r->now->has_echoed;
    buffer all = {0};
    buffer_add(&all, r->g->prompt->text.data, echoes ? r->g->prompt->text.size : 0);
    buffer_add(&all, text.data, r->request->only_echoes ? 0 : text.size);
    r->now->has_echoed = true;
    put(r, "'text':%t,'logprobs':", buffer_span(&all));
    if (r->g->sampling.logprobs)
        put_logprobs(r, echoes);
    else
        put(r, "null");
    r->out.failed |= all.failed;
    buffer_free(&all);
}

static void put_choice(response *r)
{
    put_text(r, r->g->reply.answer);
}

static void write_whole(response *r)
{
    openai_write_whole(r, id_prefix, object, put_choice);
}

static void start(response *r)
{
    openai_open_chunk(r, id_prefix, object);
    put(r, "'text':'','logprobs':null,'finish_reason':null}]}\n\n");
}

static void add_text(response *r, const part *p, span text)
{
    (void)p;
    openai_open_chunk(r, id_prefix, object);
    put_text(r, text);
    put(r, ",'finish_reason':null}]}\n\n");
}

static void heartbeat(response *r, const reply_event *event)
{
    (void)event;
    start(r);
}

static void finish(response *r)
{
    openai_open_chunk(r, id_prefix, object);
    put_text(r, span_of(""));
    put(r, ",'finish_reason':%s}]", openai_finish_reason(r));
    put_extras(r);
    put(r, "}\n\n");
}

static void end(response *r)
{
    openai_end_stream(r, id_prefix, object);
}

const dialect completions_dialect = {
    .path = "/v1/completions",
    .read = read_request,
    .write_error = openai_write_error,
    .write_whole = write_whole,
    .start = start,
    .add_text = add_text,
    .finish = finish,
    .end = end,
    .heartbeat = heartbeat,
    .fail = openai_fail_stream,
};
