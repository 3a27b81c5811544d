/* What the dialects share in reading a request. */
#ifndef RORQUAL_SERVER_REQUEST_H
#define RORQUAL_SERVER_REQUEST_H

#include "generate/request.h"
#include "server/content.h"
#include "server/fields.h"

enum {
    REQUEST_MAX_MESSAGES = 100000,
    REQUEST_MAX_VALUES = 2000000, /* of JSON */
    REQUEST_MAX_CHOICES = 128,    /* "n" times the prompts */
};

/* What a request is read against. */
typedef struct {
    const text_model *model;
    reply_settings defaults;
    bool messages_think;     /* unasked, as the other APIs do */
    record_store *responses; /* or NULL */
    size_t max_stored_bytes; /* of one's input */
    size_t allowance_bytes;  /* of memory for reading it */
    bool is_traced;          /* the log shows the prompt's text */
} request_context;

/* A tool as the client knows it. */
typedef struct {
    span name, space;
    bool takes_text; /* its input is raw text, which the model passes as the argument "input" */
} tool_label;

typedef struct api_request {
    request_context context;
    text_request text;
    json_object *body,
        *stored; /* until request_shed(); the second has the responses that it names */
    block_list strings;
    size_t used_bytes; /* of the allowance */
    bool is_too_large;
    json_object *warnings; /* what was left out, for the reply and the log */

    grammar_tool *tools;
    tool_label *labels;
    size_t tools_capacity, labels_capacity;
    span stops[REPLY_MAX_STOPS];
    token_bias *biases;
    span model_name;
    chat_prompt *prompts; /* a plain completion's; otherwise there is one, in `text` */
    size_t n_prompts, prompts_capacity;
    size_t n_longest_prompt_tokens;
    int n_replies; /* to each */
    bool echoes, only_echoes, names_thinking;
    buffer echoed_settings; /* Responses: the members that its objects repeat */
    buffer stored_input;    /* Responses: empty unless it is to be stored */
    bool stream, stream_usage, stream_progress, reasoning_as_summary;

    /* The message being put together. */
    part_list content, reasoning;
    block_list arguments;
    chat_call *calls;
    size_t n_calls, calls_capacity;
    bool in_assistant_turn;
} api_request;

typedef bool request_reader(api_request *r, error *err);

/* Parses the body. Free the request after a failure too. */
bool request_start(api_request *r, request_context context, span body, error *err);

/* Reads all of it, and makes the prompt. */
bool request_read(api_request *r, request_reader *read, bool only_count, error *err);

/* Once its replies are open: frees what they do not need, and returns the size of the rest, apart
 * from the tokens. */
size_t request_shed(api_request *r);
void request_free(api_request *r);

static inline const chat_prompt *request_prompt(const api_request *r, size_t index)
{
    return r->prompts ? &r->prompts[index] : &r->text.prompt;
}

/* Counts JSON that is about to be parsed against the allowance. */
bool request_afford(api_request *r, span json, error *err);

/* Each text is noted once. Returns true. */
bool request_warn(api_request *r, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Frees the buffer, and returns a copy that lasts until request_shed(). */
bool request_keep(api_request *r, buffer *text, span *out, error *err);

/* In request_settings.c. */

/* What any of the APIs may set, whether or not its own specification has it. */
bool request_read_sampling(api_request *r, error *err);

/* A limit of tokens; -1 means none. */
bool request_read_limit(api_request *r, const char *key, error *err);

/* The thinking mode, from `thinking` and from the effort that `holder` has under `effort_key`. */
bool request_read_thinking(api_request *r, json_object *holder, const char *effort_key, error *err);

/* A string or a list of them. */
bool request_read_stops(api_request *r, const char *key, error *err);

/* {"type": "text" | "json_object" | "json_schema"}, with "schema" in `holder`. */
bool request_read_format(api_request *r, json_object *format, json_object *holder, error *err);

/* In request_tools.c. */

/* For a tool that only a provider's own service can run. */
bool request_skip_tool(api_request *r, json_object *tool);

/* OpenAI's "tool_choice" and "parallel_tool_calls", after the tools. */
bool request_read_tool_choice(api_request *r, error *err);

/* `tool` has the name, the description, "strict", and the schema under `schema_key`, or none if
 * that is NULL and it takes text. */
bool request_add_tool(api_request *r, json_object *tool, const char *schema_key, span space,
                      error *err);

/* The name that the model knows. */
bool request_tool_name(api_request *r, span space, span name, span *out, error *err);

/* In request_messages.c. */

/* A call's arguments, as text or as a value. Absent ones leave `out` as it is. */
bool request_arguments(api_request *r, json_object *given, span *out, error *err);

/* Adds a message whose content is that member of `holder`, after ending the assistant's turn. */
bool request_add_message(api_request *r, chat_role role, json_object *holder, const char *key,
                         span call_id, error *err);

/* An assistant's turn is gathered in `content`, `reasoning` and with this, until it is ended. */
bool request_add_call(api_request *r, chat_call call, error *err);
bool request_end_turn(api_request *r, error *err);

/* The arguments of a tool that takes text. */
bool request_text_arguments(api_request *r, json_object *holder, span *out, error *err);

/* The "role" of a message, "developer" being the system. */
bool request_read_role(json_object *message, chat_role *out, error *err);

#endif
