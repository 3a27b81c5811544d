#include "support/api_client.h"

#include "base/clock.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

enum { PATIENCE_SECONDS = 200 };

const char *const api_paths[] = {"/v1/chat/completions", "/v1/responses", "/v1/messages",
                                 "/v1/completions"};
const char *const api_hello[] = {
    "'messages':[{'role':'user','content':'hello'}]", "'input':'hello'",
    "'messages':[{'role':'user','content':'hello'}]", "'prompt':'hello'"};
const char *const api_tools[] = {
    "'tools':[{'type':'function','function':{'name':'cat'}},{'function':{'name':'dog'}}]",
    "'tools':[{'type':'function','name':'cat'},{'type':'function','name':'dog'}]",
    "'tools':[{'name':'cat'},{'name':'dog'}]", "'tools':null"};
const char *const api_limit[] = {"max_completion_tokens", "max_output_tokens", "max_tokens",
                                 "max_tokens"};

static json_object *kept; /* all that outcomes point to */

static json_object *keep(json_object *object)
{
    kept = kept ? kept : json_object_new_array();
    json_object_array_add(kept, object);
    return object;
}

static const char *keep_text(buffer *text)
{
    json_object *copy = keep(json_object_new_string(buffer_span(text).data));
    buffer_free(text);
    return json_object_get_string(copy);
}

json_object *json_at(json_object *root, const char *pointer)
{
    json_object *found = NULL;
    return root && json_pointer_get(root, pointer, &found) == 0 ? found : NULL;
}

const char *text_at(json_object *root, const char *pointer)
{
    json_object *found = json_at(root, pointer);
    return found ? json_object_get_string(found) : "";
}

int int_at(json_object *root, const char *pointer)
{
    return json_object_get_int(json_at(root, pointer));
}

exchange exchange_open(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons(test_server_port()),
                                  .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct timeval patience = {.tv_sec = PATIENCE_SECONDS};
    exchange x = {.socket = socket(AF_INET, SOCK_STREAM, 0)};
    assert_int_equal(setsockopt(x.socket, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience), 0);
    assert_int_equal(connect(x.socket, (struct sockaddr *)&address, sizeof address), 0);
    return x;
}

void exchange_send(const exchange *x, span bytes)
{
    assert_int_equal(send(x->socket, bytes.data, bytes.size, 0), bytes.size);
}

exchange exchange_start(const char *line, const char *headers, const char *body)
{
    buffer request = {0};
    buffer_format(&request, "%s HTTP/1.1\r\n%s%sConnection: close\r\nContent-Length: %zu\r\n\r\n%s",
                  line, strstr(headers, "Host:") ? "" : "Host: 127.0.0.1\r\n", headers,
                  strlen(body), body);
    for (char *at = request.data; (at = strchr(at, '\''));)
        *at = '"';
    exchange x = exchange_open();
    exchange_send(&x, buffer_span(&request));
    buffer_free(&request);
    return x;
}

bool exchange_read(exchange *x)
{
    char bytes[16384];
    ssize_t n_bytes = recv(x->socket, bytes, sizeof bytes, 0);
    assert_true(n_bytes >= 0);
    buffer_add(&x->received, bytes, n_bytes > 0 ? n_bytes : 0);
    return n_bytes > 0;
}

void exchange_await(exchange *x, const char *text, int n_times)
{
    for (size_t from = 0; n_times > 0;) {
        const char *found = strstr(buffer_span(&x->received).data + from, text);
        if (found) {
            from = found - buffer_span(&x->received).data + 1;
            n_times--;
        } else if (!exchange_read(x)) {
            fail_msg("\"%s\" did not come in \"%s\"", text, buffer_span(&x->received).data);
        }
    }
}

void exchange_hang_up(exchange *x)
{
    close(x->socket);
    buffer_free(&x->received);
}

static json_object *parse(span text)
{
    json_object *parsed;
    error err;
    if (!json_parse(text, &parsed, &err))
        fail_msg("%s: %.*s", err.message, (int)text.size, text.data);
    return parsed;
}

static void join_chunks(const char *at, buffer *out)
{
    for (size_t size = 1; size > 0; at += size + 2) {
        char *end;
        size = strtoul(at, &end, 16);
        assert_true(end > at && strnlen(end, size + 4) == size + 4);
        at = end + 2;
        buffer_add(out, at, size);
    }
}

static json_object *read_events(const char *body)
{
    json_object *events = json_object_new_array();
    for (const char *end; (end = strstr(body, "\n\n")); body = end + 2) {
        const char *data = strstr(body, "data: ") + strlen("data: ");
        if (*data == '[')
            continue;
        json_object *event = parse((span){data, end - data});
        json_object_array_add(events, event);
        span type = json_text(json_member(event, "type"));
        if (type.size > 0)
            assert_memory_equal(body + strlen("event: "), type.data, type.size);
    }
    assert_string_equal(body, "");
    return events;
}

typedef struct {
    outcome *outcome;
    buffer reasoning, answer, calls;
} gatherer;

static void set_text(const char **field, json_object *root, const char *pointer)
{
    if (json_at(root, pointer))
        *field = text_at(root, pointer);
}

static void gather_call(gatherer *g, json_object *call, const char *id, const char *name)
{
    if (!*g->outcome->call_id)
        set_text(&g->outcome->call_id, call, id);
    buffer_add_string(&g->calls, text_at(call, name));
}

static size_t count_items(json_object *list)
{
    return list ? json_object_array_length(list) : 0;
}

static void gather_completion(gatherer *g, json_object *event)
{
    outcome *o = g->outcome;
    json_object *message = json_at(event, "/choices/0/message");
    message = message ? message : json_at(event, "/choices/0/delta");
    buffer_add_string(&g->reasoning, text_at(message, "/reasoning_content"));
    buffer_add_string(&g->answer, text_at(message, "/content"));
    buffer_add_string(&g->answer, text_at(event, "/choices/0/text"));
    for (size_t i = 0; i < count_items(json_at(message, "/tool_calls")); i++) {
        json_object *call = json_object_array_get_idx(json_at(message, "/tool_calls"), i);
        gather_call(g, call, "/id", "/function/name");
        buffer_add_string(&g->calls, text_at(call, "/function/arguments"));
    }
    set_text(&o->ending, event, "/choices/0/finish_reason");
    o->n_prompt += int_at(event, "/usage/prompt_tokens");
    o->n_cached += int_at(event, "/usage/prompt_tokens_details/cached_tokens");
    o->n_generated += int_at(event, "/usage/completion_tokens");
}

static void gather_block(gatherer *g, json_object *block, bool is_whole)
{
    buffer_add_string(&g->reasoning, text_at(block, "/thinking"));
    buffer_add_string(&g->answer, text_at(block, "/text"));
    gather_call(g, block, "/id", "/name");
    buffer_add_string(&g->calls, text_at(block, "/partial_json"));
    if (is_whole && json_at(block, "/input"))
        json_dump(json_at(block, "/input"), &g->calls);
}

static void gather_message(gatherer *g, json_object *event)
{
    outcome *o = g->outcome;
    for (size_t i = 0; i < count_items(json_at(event, "/content")); i++)
        gather_block(g, json_object_array_get_idx(json_at(event, "/content"), i), true);
    gather_block(g, json_at(event, "/content_block"), false);
    gather_block(g, json_at(event, "/delta"), false);
    const char *reason = text_at(event, "/stop_reason");
    set_text(&reason, event, "/delta/stop_reason");
    if (*reason)
        o->ending = !strcmp(reason, "tool_use")     ? "tool_calls"
                    : !strcmp(reason, "max_tokens") ? "length"
                                                    : "stop";
    o->n_cached += int_at(event, "/usage/cache_read_input_tokens");
    o->n_prompt +=
        int_at(event, "/usage/input_tokens") + int_at(event, "/usage/cache_read_input_tokens");
    o->n_generated += int_at(event, "/usage/output_tokens");
}

static void gather_response(gatherer *g, json_object *whole, bool with_output)
{
    outcome *o = g->outcome;
    for (size_t i = 0; with_output && i < count_items(json_at(whole, "/output")); i++) {
        json_object *item = json_object_array_get_idx(json_at(whole, "/output"), i);
        buffer_add_string(json_at(item, "/role") ? &g->answer : &g->reasoning,
                          text_at(item, "/content/0/text"));
        buffer_add_string(&g->reasoning, text_at(item, "/summary/0/text"));
        gather_call(g, item, "/call_id", "/name");
        buffer_add_string(&g->calls, text_at(item, "/arguments"));
        buffer_add_string(&g->calls, text_at(item, "/input"));
    }
    set_text(&o->detail, whole, "/finish_detail");
    set_text(&o->error_text, whole, "/error/message");
    if (!json_at(whole, "/usage"))
        return;
    o->ending = json_at(whole, "/incomplete_details") ? "length"
                : *o->call_id                         ? "tool_calls"
                                                      : "stop";
    o->n_prompt = int_at(whole, "/usage/input_tokens");
    o->n_cached = int_at(whole, "/usage/input_tokens_details/cached_tokens");
    o->n_generated = int_at(whole, "/usage/output_tokens");
}

static void gather_response_event(gatherer *g, json_object *event)
{
    const char *type = text_at(event, "/type");
    buffer *text = strstr(type, "reasoning")     ? &g->reasoning
                   : strstr(type, "output_text") ? &g->answer
                                                 : &g->calls;
    buffer_add_string(text, text_at(event, "/delta"));
    if (strstr(type, "output_item.added"))
        gather_call(g, event, "/item/call_id", "/item/name");
    gather_response(g, *type ? json_at(event, "/response") : event, !*type);
}

outcome exchange_finish(exchange *x, api which)
{
    while (exchange_read(x))
        continue;
    const char *all = buffer_span(&x->received).data, *rest = strstr(all, "\r\n\r\n");
    assert_ok(rest, &(error){.message = "there is no response"});
    buffer headers = {0}, body = {0};
    buffer_add(&headers, all, rest - all);
    outcome o = {.status = (int)strtol(all + strlen("HTTP/1.1"), NULL, 10),
                 .headers = keep_text(&headers)};
    o.call_id = o.ending = o.detail = o.error_text = "";
    if (strstr(o.headers, "chunked"))
        join_chunks(rest + 4, &body);
    else
        buffer_add_string(&body, rest + 4);
    exchange_hang_up(x);
    o.body = keep_text(&body);

    bool is_stream = strstr(o.headers, "text/event-stream");
    if (is_stream || (*o.body && strstr(o.headers, "application/json")))
        o.json = keep(is_stream ? read_events(o.body) : parse(span_of(o.body)));
    gatherer g = {.outcome = &o};
    for (size_t i = 0; i < (is_stream ? count_items(o.json) : 1); i++) {
        json_object *event = is_stream ? json_object_array_get_idx(o.json, i) : o.json;
        set_text(&o.detail, event, "/finish_detail");
        set_text(&o.error_text, event, "/error/message");
        (which == API_MESSAGES    ? gather_message
         : which == API_RESPONSES ? gather_response_event
                                  : gather_completion)(&g, event);
    }
    o.reasoning = keep_text(&g.reasoning);
    o.answer = keep_text(&g.answer);
    o.calls = keep_text(&g.calls);
    return o;
}

exchange start_post(api which, const char *format, ...)
{
    char line[64];
    snprintf(line, sizeof line, "POST %s", api_paths[which]);
    va_list arguments;
    va_start(arguments, format);
    size_t size = vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    char *body = test_malloc(size);
    va_start(arguments, format);
    vsnprintf(body, size, format, arguments);
    va_end(arguments);
    exchange x = exchange_start(line, "", body);
    test_free(body);
    return x;
}

outcome finish_post(exchange x, api which)
{
    return exchange_finish(&x, which);
}

outcome fetch(const char *line, const char *headers, const char *body)
{
    return finish_post(exchange_start(line, headers, body), API_CHAT);
}

double metric(const char *name)
{
    char start[96];
    snprintf(start, sizeof start, "\nrorqual_%s ", name);
    const char *line = strstr(fetch("GET /metrics", "", "").body, start);
    return line ? strtod(line + strlen(start), NULL) : -1;
}

void await_metric(const char *name, double wanted)
{
    for (double end = clock_seconds() + PATIENCE_SECONDS; metric(name) != wanted; usleep(2000))
        if (clock_seconds() > end)
            fail_msg("%s is %g, not %g", name, metric(name), wanted);
}
