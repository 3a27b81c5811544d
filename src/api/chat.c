#include "api/handle.h"

#include "chat/reply.h"
#include "chat/utf8.h"

#include <stdlib.h>

struct rorqual_chat {
    rorqual *owner;
    conversation conversation;
    buffer reasoning, answer; /* of the last reply */
    rorqual_reply reply;
};

/* A reply while it is written. */
typedef struct {
    rorqual_chat *chat;
    rorqual_request request;
    reply_parser *parser;
} turn;

rorqual_chat *rorqual_chat_open(rorqual *r, rorqual_error *out_error)
{
    error err;
    rorqual_chat *chat = calloc(1, sizeof *chat);
    if (chat)
        chat->owner = r;
    else if (!error_no_memory(&err))
        api_export_error(&err, out_error);
    return chat;
}

void rorqual_chat_close(rorqual_chat *chat)
{
    if (!chat)
        return;
    conversation_free(&chat->conversation);
    buffer_free(&chat->reasoning);
    buffer_free(&chat->answer);
    free(chat);
}

static bool add_message(rorqual_chat *chat, rorqual_role role, span text, error *err)
{
    static const chat_role roles[] = {ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT};
    if ((unsigned)role > RORQUAL_ASSISTANT)
        return error_set(err, ERR_INPUT, "there is no role %d", (int)role);
    chat_message message = {.role = roles[role], .content = text};
    return utf8_check(text, "the message", err) &&
           conversation_add(&chat->conversation, &message, err);
}

bool rorqual_chat_add(rorqual_chat *chat, rorqual_role role, const char *text, size_t text_bytes,
                      rorqual_error *out_error)
{
    error err;
    if (add_message(chat, role, (span){text, text_bytes}, &err))
        return true;
    api_export_error(&err, out_error);
    return false;
}

static bool notify(const turn *t, rorqual_event event)
{
    return !t->request.callback || t->request.callback(t->request.user, &event);
}

static bool on_prefill(void *context, int n_done, int n_cached, int n_total)
{
    return notify(context, (rorqual_event){RORQUAL_PREFILL, "", 0, (uint64_t)(n_done - n_cached),
                                           (uint64_t)(n_total - n_cached)});
}

/* Reports what `text` has gained over the copy, and adds it. */
static bool pass_on(const turn *t, rorqual_event_kind kind, span text, buffer *copy)
{
    size_t start = copy->size;
    buffer_add(copy, text.data + start, text.size - start);
    return !copy->failed &&
           notify(t, (rorqual_event){kind, copy->data + start, copy->size - start, 0, 0});
}

/* Even a token with no text makes an event, so that the caller can stop at any token. */
static bool pass_on_news(const turn *t, bool even_none)
{
    reply now = reply_read(t->parser);
    rorqual_chat *chat = t->chat;
    bool go_on = true;
    if (now.reasoning.size > chat->reasoning.size || (even_none && now.in_reasoning))
        go_on = pass_on(t, RORQUAL_REASONING, now.reasoning, &chat->reasoning);
    if (now.answer.size > chat->answer.size || (even_none && !now.in_reasoning))
        go_on &= pass_on(t, RORQUAL_ANSWER, now.answer, &chat->answer);
    return go_on;
}

static bool on_token(void *context, const sampled_token *sampled)
{
    const turn *t = context;
    return reply_add(t->parser, sampled->token) && pass_on_news(t, true);
}

static token_mask allowed_tokens(void *context)
{
    return reply_allowed_tokens(((const turn *)context)->parser);
}

static bool generate(turn *t, request_result *result, error *err)
{
    const rorqual_request *r = &t->request;
    conversation *c = &t->chat->conversation;
    if ((unsigned)r->thinking > RORQUAL_THINK_MAX)
        return error_set(err, ERR_INPUT, "there is no level of thinking %d", (int)r->thinking);
    c->thinking = r->thinking != RORQUAL_THINK_OFF;
    c->effort = r->thinking == RORQUAL_THINK_MAX    ? EFFORT_MAX
                : r->thinking == RORQUAL_THINK_HIGH ? EFFORT_HIGH
                                                    : EFFORT_LOW;
    chat_prompt prompt = {0};
    const rorqual *owner = t->chat->owner;
    bool ok = chat_render(&owner->chat, c, &prompt, err);
    reply_options parsing = {.in_reasoning = prompt.in_reasoning,
                             .allow_loops = r->allow_repetition};
    ok = ok && reply_open(&owner->chat, owner->index, &parsing, &t->parser, err);
    generation_request request = {
        .prompt = prompt.tokens.ids,
        .n_prompt_tokens = (int)prompt.tokens.count,
        .n_shared_tokens = prompt.n_shared_tokens,
        .max_tokens = r->max_tokens,
        .sampling = {.temperature = r->temperature,
                     .top_k = r->top_k,
                     .top_p = r->top_p,
                     .min_p = r->min_p,
                     .seed = r->seed},
        .hooks = {.on_prefill = on_prefill,
                  .allowed_tokens = allowed_tokens,
                  .on_token = on_token,
                  .context = t},
    };
    ok = ok && scheduler_generate(owner->scheduler, &request, result, err);
    chat_prompt_free(&prompt);
    return ok;
}

static bool keep_reply(turn *t, const request_result *result, error *err)
{
    rorqual_chat *chat = t->chat;
    reply_cut(t->parser);
    reply whole = reply_read(t->parser);
    if (whole.status == REPLY_FAILED)
        return error_set(err, whole.err->code, "%s", whole.err->message);
    pass_on_news(t, false);
    if (chat->reasoning.failed || chat->answer.failed)
        return error_no_memory(err);
    chat_message m = {
        .role = ROLE_ASSISTANT,
        .content = buffer_span(&chat->answer),
        .reasoning = buffer_span(&chat->reasoning),
        .sampled = whole.tokens,
    };
    chat->reply = (rorqual_reply){
        .end = whole.status == REPLY_COMPLETE        ? RORQUAL_END_COMPLETE
               : whole.status == REPLY_REPETITION    ? RORQUAL_END_REPETITION
               : result->reason == FINISH_MAX_TOKENS ? RORQUAL_END_MAX_TOKENS
               : result->reason == FINISH_CONTEXT    ? RORQUAL_END_CONTEXT
                                                     : RORQUAL_END_STOPPED,
        .reasoning = m.reasoning.data,
        .reasoning_bytes = m.reasoning.size,
        .answer = m.content.data,
        .answer_bytes = m.content.size,
        .n_prompt_tokens = result->n_prompt_tokens,
        .n_cached_tokens = result->n_cached_tokens,
        .n_generated_tokens = result->n_generated_tokens,
        .prefill_seconds = result->prefill_seconds,
        .decode_seconds = result->decode_seconds,
        .n_drafted_tokens = result->n_drafted_tokens,
        .n_accepted_tokens = result->n_accepted_tokens,
    };
    if (result->experts.n_needed > 0)
        expert_stats_show(&result->experts, chat->reply.experts, sizeof chat->reply.experts);
    return conversation_add(&chat->conversation, &m, err);
}

const rorqual_reply *rorqual_chat_ask(rorqual_chat *chat, const char *text, size_t text_bytes,
                                      const rorqual_request *request, rorqual_error *out_error)
{
    size_t n_messages = chat->conversation.n_messages;
    turn t = {.chat = chat};
    request_result result;
    error err;
    bool ok = add_message(chat, RORQUAL_USER, (span){text, text_bytes}, &err);
    /* Only now, since the text may be the last reply's. */
    buffer_free(&chat->reasoning);
    buffer_free(&chat->answer);
    ok = ok && api_read_struct(request, &t.request, sizeof t.request, &err) &&
         generate(&t, &result, &err) && keep_reply(&t, &result, &err);
    reply_close(t.parser);
    if (!ok || result.n_generated_tokens == 0)
        chat->conversation.n_messages = n_messages;
    if (!ok)
        api_export_error(&err, out_error);
    return ok ? &chat->reply : NULL;
}
