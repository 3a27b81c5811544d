/* docs/cli.md describes the conversations that this reads. */
#include "base/util.h"
#include "chat/format.h"
#include "cli/core/commands.h"
#include "cli/core/text_file.h"
#include "cli/token_output.h"

#include <stdlib.h>

static size_t length_of(json_object *array)
{
    return array ? json_object_array_length(array) : 0;
}

static bool read_text(json_object *object, const char *key, span *out, error *err)
{
    json_object *value;
    bool ok = json_typed_member(object, key, json_type_string, &value, err);
    *out = json_text(value);
    return ok;
}

static bool read_role(json_object *message, chat_role *out, error *err)
{
    static const char *const names[] = {"system", "user", "assistant", "tool"};
    for (*out = 0; *out < COUNT_OF(names); ++*out)
        if (span_equal(json_text(json_member(message, "role")), span_of(names[*out])))
            return true;
    return error_set(err, ERR_INPUT, "\"role\" must be system, user, assistant or tool");
}

static bool read_content(json_object *message, const char *separator, buffer *out, error *err)
{
    span text;
    json_object *parts = json_member(message, "content");
    if (!json_object_is_type(parts, json_type_array)) {
        if (!read_text(message, "content", &text, err))
            return false;
        buffer_add(out, text.data, text.size);
        parts = NULL;
    }
    for (size_t i = 0; i < length_of(parts); i++) {
        json_object *part = json_object_array_get_idx(parts, i);
        span type = json_text(json_member(part, "type"));
        if (type.size == 0)
            return error_set(err, ERR_INPUT, "each part of \"content\" needs a \"type\"");
        if (!read_text(part, "text", &text, err))
            return false;
        buffer_add_string(out, i ? separator : "");
        if (span_equal(type, span_of("text")))
            buffer_add(out, text.data, text.size);
        else
            buffer_format(out, "[Unsupported %s]", type.data);
    }
    return !out->failed || error_no_memory(err);
}

static bool read_function(json_object *wrapper, json_object **out, error *err)
{
    *out = json_member(wrapper, "function");
    return json_object_is_type(json_member(*out, "name"), json_type_string) ||
           error_set(err, ERR_INPUT, "a tool or call needs a \"function\" with a \"name\"");
}

static bool read_call(json_object *call, chat_call *out, error *err)
{
    json_object *function;
    return read_function(call, &function, err) && read_text(call, "id", &out->id, err) &&
           read_text(function, "name", &out->name, err) &&
           read_text(function, "arguments", &out->arguments, err);
}

static bool read_message(json_object *message, const chat_format *format, conversation *c,
                         error *err)
{
    chat_message m = {0};
    json_object *call_list;
    if (!read_role(message, &m.role, err) ||
        !read_text(message, "reasoning_content", &m.reasoning, err) ||
        !read_text(message, "tool_call_id", &m.call_id, err) ||
        !json_typed_member(message, "tool_calls", json_type_array, &call_list, err))
        return false;
    buffer content = {0};
    m.n_calls = length_of(call_list);
    chat_call *calls = calloc(m.n_calls + 1, sizeof *calls);
    bool ok = (calls || error_no_memory(err)) &&
              read_content(message, format->part_separator, &content, err);
    for (size_t i = 0; ok && i < m.n_calls; i++)
        ok = read_call(json_object_array_get_idx(call_list, i), &calls[i], err);
    m.content = buffer_span(&content);
    m.calls = calls;
    ok = ok && conversation_add(c, &m, err);
    buffer_free(&content);
    free(calls);
    return ok;
}

static bool read_conversation(json_object *request, const chat_format *format, conversation *c,
                              error *err)
{
    json_object *messages, *tools, *schema, *thinking, *effort, *prefix, *clear;
    if (!json_typed_member(request, "messages", json_type_array, &messages, err) ||
        !json_typed_member(request, "tools", json_type_array, &tools, err) ||
        !json_typed_member(request, "schema", json_type_object, &schema, err) ||
        !json_typed_member(request, "thinking", json_type_boolean, &thinking, err) ||
        !json_typed_member(request, "effort", json_type_string, &effort, err) ||
        !json_typed_member(request, "prefix", json_type_boolean, &prefix, err) ||
        !json_typed_member(request, "clear_thinking", json_type_boolean, &clear, err) ||
        (effort && !chat_effort_parse(json_text(effort), &c->effort, err)))
        return false;
    if (length_of(messages) == 0)
        return error_set(err, ERR_INPUT, "expected an object with a list of \"messages\"");
    c->schema = json_object_get(schema);
    c->thinking = !thinking || json_object_get_boolean(thinking);
    c->keep_reasoning = clear && !json_object_get_boolean(clear);
    c->continue_last = json_object_get_boolean(prefix);
    for (size_t i = 0; i < length_of(tools); i++) {
        json_object *function;
        if (!read_function(json_object_array_get_idx(tools, i), &function, err) ||
            !conversation_add_tool(c, json_object_get(function), err))
            return false;
    }
    for (size_t i = 0; i < length_of(messages); i++)
        if (!read_message(json_object_array_get_idx(messages, i), format, c, err))
            return error_set(err, err->code, "message %zu: %s", i + 1, err->message);
    return true;
}

static bool print_prompt(const options *o, const chat_prompt *prompt, error *err)
{
    if (o->ids) {
        print_token_ids(&prompt->tokens, o->jsonl);
        return true;
    }
    buffer quoted = {0};
    if (o->jsonl) {
        json_dump_string(buffer_span(&prompt->text), &quoted);
        buffer_add_string(&quoted, "\n");
    }
    span text = buffer_span(o->jsonl ? &quoted : &prompt->text);
    bool ok = !quoted.failed || error_no_memory(err);
    fwrite(text.data, 1, ok ? text.size : 0, stdout);
    fflush(stdout);
    buffer_free(&quoted);
    return ok;
}

typedef struct {
    const options *options;
    chat_template chat;
} render_job;

static bool render_text(void *context, span text, error *err)
{
    const render_job *job = context;
    chat_template chat = job->chat; /* a checkpoint holds for its own line only */
    json_object *request;
    conversation c = {0};
    chat_prompt prompt = {0};
    span checkpoint;
    bool ok = json_parse(text, &request, err) &&
              read_text(request, "checkpoint", &checkpoint, err) &&
              (checkpoint.size == 0 || chat_template_set_revision(&chat, checkpoint.data, err)) &&
              read_conversation(request, chat.format, &c, err) &&
              chat_render(&chat, &c, &prompt, err) && print_prompt(job->options, &prompt, err);
    chat_prompt_free(&prompt);
    conversation_free(&c);
    json_object_put(request);
    return ok;
}

bool render_command(const options *o, error *err)
{
    gguf *file = NULL;
    render_job job = {.options = o};
    buffer text = {0};
    bool ok =
        gguf_open(o->model, &file, err) &&
        chat_template_open(file, o->model, o->revision, &job.chat, err) &&
        (o->jsonl ? text_file_each_line("-", render_text, &job, err)
                  : text_file_read("-", &text, err) && render_text(&job, buffer_span(&text), err));
    buffer_free(&text);
    chat_template_close(&job.chat);
    gguf_close(file);
    return ok;
}
