/* A conversation as the API dialects and the terminal describe it, before any model's format. */
#ifndef RORQUAL_CHAT_CONVERSATION_H
#define RORQUAL_CHAT_CONVERSATION_H

#include "chat/json.h"

enum { CHAT_MAX_CALLS = 1024 }; /* in one message */

typedef enum { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL } chat_role;
typedef enum { EFFORT_LOW, EFFORT_HIGH, EFFORT_MAX, EFFORT_COUNT } chat_effort;

typedef struct {
    span id, name;
    span arguments; /* JSON text; anything but an object is passed on as one string */
} chat_call;

/* What the model wrote after the opener, without the end token. Replaying these, rather than
 * tokenizing their text again, keeps the cache valid. */
typedef struct {
    const int32_t *ids;
    size_t count;  /* 0: the message is rendered from its text */
    bool thinking; /* they start with reasoning */
} sampled_tokens;

typedef struct {
    chat_role role;
    span content;
    bool is_further_part; /* the client sent it in one message with the one before */
    span call_id;         /* tool: the call that this answers */
    span reasoning;       /* assistant, as are the rest */
    const chat_call *calls;
    size_t n_calls;
    sampled_tokens sampled;
} chat_message;

/* Starts as {0}, and owns everything that it points to. */
typedef struct {
    chat_message *messages;
    size_t n_messages;
    json_object *tools;  /* an array of {"name", "description", "parameters"}, or NULL */
    json_object *schema; /* that the reply must follow, or NULL */
    bool json_only;      /* with no schema: ask for any JSON object */
    bool thinking;
    chat_effort effort;
    bool keep_reasoning; /* of all earlier replies, where the format would drop it */
    bool continue_last;  /* the last message is the start of the assistant's reply */

    size_t capacity;
    struct kept_block *kept;
} conversation;

/* "low", "high" or "max". */
bool chat_effort_parse(span name, chat_effort *out, error *err);

void conversation_free(conversation *c);

/* Appends a deep copy of the message. */
bool conversation_add(conversation *c, const chat_message *message, error *err);

/* Takes over the caller's reference, on failure too. The object is rendered as it is. */
bool conversation_add_tool(conversation *c, json_object *function, error *err);

/* Copies the ids into message number `index`. */
bool conversation_set_sampled(conversation *c, size_t index, sampled_tokens sampled, error *err);

#endif
