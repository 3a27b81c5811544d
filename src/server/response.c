#include "server/response.h"

#include "chat/utf8.h"

#include <event2/util.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

void response_start(response *r, const dialect *d, const api_request *request)
{
    *r = (response){.dialect = d, .request = request, .created = time(NULL)};
    unsigned char bytes[sizeof r->id / 2];
    evutil_secure_rng_get_bytes(bytes, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++)
        snprintf(r->id + 2 * i, 3, "%02x", bytes[i]);
}

void response_free(response *r)
{
    buffer_free(&r->out);
    free(r->logprobs[PART_REASONING].items);
    free(r->logprobs[PART_ANSWER].items);
}

part response_part(const response *r, int index)
{
    part p = {.index = index, .text = span_of("")};
    if (index < 0)
        return p;
    if (r->request->prompt.in_reasoning && index-- == 0) {
        p.kind = PART_REASONING;
        p.text = r->reply.reasoning;
    } else if (r->reply.answer.size > 0 && index-- == 0) {
        p.kind = PART_ANSWER;
        p.text = r->reply.answer;
    } else if ((size_t)index < r->reply.n_calls) {
        p.kind = PART_CALL;
        p.number = index;
        p.text = buffer_span(&r->reply.calls[index].arguments);
        p.tool = &r->request->labels[r->reply.calls[index].tool];
        snprintf(p.call_id, sizeof p.call_id, "%s%s%03d", r->dialect->call_prefix, r->id, index);
    }
    return p;
}

reply_ending response_ending(const response *r)
{
    switch (r->reply.status) {
    case REPLY_COMPLETE:
        return r->reply.n_calls > 0 ? ENDED_CALLS : ENDED_TURN;
    case REPLY_STOP_STRING:
        return ENDED_STOP_STRING;
    case REPLY_REPETITION:
        return ENDED_REPETITION;
    default:
        return ENDED_LIMIT;
    }
}

/* A part stays open until the next begins, so that heartbeats have somewhere to go. */
void response_update(response *r, bool last)
{
    const dialect *d = r->dialect;
    if (r->progress.is_news)
        response_heartbeat(r);
    for (;;) {
        part open = response_part(r, r->n_parts - 1), next = response_part(r, r->n_parts);
        if (open.text.size > r->n_sent_bytes)
            d->add_text(r, &open,
                        (span){open.text.data + r->n_sent_bytes, open.text.size - r->n_sent_bytes});
        r->n_sent_bytes = open.text.size;
        if (open.kind && (next.kind || last) && d->close_part)
            d->close_part(r, &open);
        if (!next.kind)
            break;
        r->n_parts++;
        r->n_sent_bytes = 0;
        if (d->open_part)
            d->open_part(r, &next);
    }
    if (last)
        d->finish(r);
}

void response_heartbeat(response *r)
{
    part open = response_part(r, r->n_parts - 1);
    r->dialect->heartbeat(r, &open);
}

/* A lone token, or a message that was cut short, may end inside a character. */
static void put_string(buffer *out, span text)
{
    buffer valid = {0};
    utf8_stream characters = {0};
    utf8_stream_add(&characters, text, &valid);
    utf8_stream_end(&characters, &valid);
    json_dump_string(buffer_span(&valid), out);
    out->failed |= valid.failed;
    buffer_free(&valid);
}

void put(response *r, const char *template, ...)
{
    buffer *out = &r->out;
    va_list arguments;
    va_start(arguments, template);
    for (const char *at = template; *at; at++) {
        if (*at != '%') {
            buffer_add(out, *at == '\'' ? "\"" : at, 1);
        } else if (*++at == 's') {
            const char *string = va_arg(arguments, const char *);
            if (string)
                put_string(out, span_of(string));
            else
                buffer_add_string(out, "null");
        } else if (*at == 't') {
            put_string(out, va_arg(arguments, span));
        } else if (*at == 'r') {
            span text = va_arg(arguments, span);
            buffer_add(out, text.data, text.size);
        } else if (*at == 'j') {
            json_dump(va_arg(arguments, json_object *), out);
        } else if (*at == 'd') {
            buffer_format(out, "%d", va_arg(arguments, int));
        } else if (*at == 'l') {
            buffer_format(out, "%" PRId64, va_arg(arguments, int64_t));
        } else { /* JSON has no infinity; OpenAI writes that log-probability as -9999 */
            double number = va_arg(arguments, double);
            buffer_format(out, "%.7g", isfinite(number) ? number : -9999);
        }
    }
    va_end(arguments);
}

void put_extras(response *r)
{
    const request_result *result = &r->result;
    put(r, ",'timings':{'wait_ms':%f,'prefill_ms':%f,'decode_ms':%f}", 1e3 * result->wait_seconds,
        1e3 * result->prefill_seconds, 1e3 * result->decode_seconds);
    if (response_ending(r) == ENDED_REPETITION)
        put(r, ",'finish_detail':'repetition'");
    else if (r->reply.reasoning_cut != CUT_NOT)
        put(r, ",'finish_detail':%s",
            r->reply.reasoning_cut == CUT_BY_LOOP ? "reasoning_repetition" : "thinking_budget");
}

void put_text_input(response *r, const part *p)
{
    json_object *arguments = NULL;
    error err;
    if (!json_parse(p->text, &arguments, &err))
        r->out.failed = true;
    put(r, "%t", json_text(json_member(arguments, "input")));
    json_object_put(arguments);
}

int status_of(const error *err)
{
    if (err->code == ERR_INPUT || err->code == ERR_CONTEXT)
        return 400;
    return err->code == ERR_BUSY || err->code == ERR_CANCELLED ? 503 : 500;
}
