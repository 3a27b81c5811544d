#include "chat/conversation.h"

#include <stdlib.h>

struct kept_block {
    struct kept_block *next;
    max_align_t data[];
};

/* A terminated copy that lives as long as the conversation, or NULL. */
static void *keep(conversation *c, const void *data, size_t size)
{
    struct kept_block *block = malloc(sizeof *block + size + 1);
    if (!block)
        return NULL;
    block->next = c->kept;
    c->kept = block;
    if (size > 0)
        memcpy(block->data, data, size);
    ((char *)block->data)[size] = 0;
    return block->data;
}

static bool keep_span(conversation *c, span *s)
{
    s->data = s->size > 0 ? keep(c, s->data, s->size) : "";
    return s->data != NULL;
}

static bool keep_calls(conversation *c, chat_message *m)
{
    if (m->n_calls == 0)
        return true;
    chat_call *calls = keep(c, m->calls, m->n_calls * sizeof *calls);
    for (size_t i = 0; calls && i < m->n_calls; i++) {
        chat_call call = m->calls[i];
        if (!keep_span(c, &call.id) || !keep_span(c, &call.name) || !keep_span(c, &call.arguments))
            return false;
        calls[i] = call;
    }
    m->calls = calls;
    return calls != NULL;
}

static bool keep_sampled(conversation *c, sampled_tokens *s)
{
    s->ids = s->count > 0 ? keep(c, s->ids, s->count * sizeof *s->ids) : NULL;
    return s->count == 0 || s->ids;
}

bool conversation_add(conversation *c, const chat_message *message, error *err)
{
    chat_message m = *message;
    if (m.n_calls > CHAT_MAX_CALLS)
        return error_set(err, ERR_INPUT, "a message has %zu tool calls; the limit is %d", m.n_calls,
                         CHAT_MAX_CALLS);
    if (!keep_span(c, &m.content) || !keep_span(c, &m.call_id) || !keep_span(c, &m.reasoning) ||
        !keep_calls(c, &m) || !keep_sampled(c, &m.sampled) ||
        !array_reserve(&c->messages, &c->capacity, c->n_messages + 1, sizeof m))
        return error_no_memory(err);
    c->messages[c->n_messages++] = m;
    return true;
}

bool conversation_add_tool(conversation *c, json_object *function, error *err)
{
    if (!c->tools)
        c->tools = json_object_new_array();
    if (c->tools && json_object_array_add(c->tools, function) == 0)
        return true;
    json_object_put(function);
    return error_no_memory(err);
}

bool conversation_set_sampled(conversation *c, size_t index, sampled_tokens sampled, error *err)
{
    if (!keep_sampled(c, &sampled))
        return error_no_memory(err);
    c->messages[index].sampled = sampled;
    return true;
}

bool chat_effort_parse(span name, chat_effort *out, error *err)
{
    static const char *const names[EFFORT_COUNT] = {"low", "high", "max"};
    for (*out = EFFORT_LOW; *out < EFFORT_COUNT; ++*out)
        if (span_equal(name, span_of(names[*out])))
            return true;
    return error_set(err, ERR_INPUT, "the effort must be low, high or max");
}

void conversation_free(conversation *c)
{
    while (c->kept) {
        struct kept_block *next = c->kept->next;
        free(c->kept);
        c->kept = next;
    }
    free(c->messages);
    json_object_put(c->tools);
    json_object_put(c->schema);
    *c = (conversation){0};
}
