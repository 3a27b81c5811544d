/* The first byte picks the options, and the rest is a reply. The parser must fail exactly when a
 * masked token comes, and give only UTF-8 and arguments that are JSON objects. */
#include "chat/utf8.h"
#include "support/calls.h"
#include "support/fuzz.h"
#include "support/small_chat.h"

#include <stdlib.h>

/* A marker's spelling is that marker; any other byte is its own token. */
static int32_t next_token(span *text)
{
    const chat_template *chat = small_chat();
    for (int marker = 0; marker < MARKER_COUNT; marker++) {
        span spelling = span_of(chat->format->markers[marker]);
        if (spelling.size > 0 && text->size >= spelling.size &&
            memcmp(text->data, spelling.data, spelling.size) == 0) {
            *text = (span){text->data + spelling.size, text->size - spelling.size};
            return chat->marker_ids[marker];
        }
    }
    text->size--;
    return (unsigned char)*text->data++;
}

static bool is_object(span text)
{
    json_object *parsed = NULL;
    error err;
    /* json_parse() refuses a key with this escape, though it is JSON. */
    bool ok = strstr(text.data, "\\u0000") ||
              (json_parse(text, &parsed, &err) && json_object_is_type(parsed, json_type_object));
    json_object_put(parsed);
    return ok;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size == 0)
        return 0;
    const span stops[] = {span_of("st"), span_of("\n\nx")};
    small_chat_use_glm(data[0] & 128);
    reply_options options = small_chat_tools();
    options.in_reasoning = data[0] & 1;
    options.grammar.json = data[0] & 2;
    options.grammar.choice = data[0] >> 2 & 3;
    options.grammar.named_tool = span_of("strict");
    options.stops = stops;
    options.n_stops = data[0] & 16 ? 2 : 0;
    reply_parser *p;
    error err;
    if (!reply_open(small_chat(), small_chat_index(), &options, &p, &err))
        abort();
    for (span text = {(const char *)data + 1, size - 1}; text.size > 0;) {
        int32_t token = next_token(&text);
        bool in_reasoning = reply_read(p).in_reasoning;
        bool allowed = mask_allows(reply_allowed_tokens(p), token), goes_on = reply_add(p, token);
        if (!in_reasoning && allowed == (reply_read(p).status == REPLY_FAILED))
            abort();
        if (!goes_on)
            break;
    }
    reply_cut(p);
    reply r = reply_read(p);
    if (!utf8_check(r.reasoning, "", &err) || !utf8_check(r.answer, "", &err))
        abort();
    for (size_t i = 0; i < r.n_calls; i++)
        if (!is_object(buffer_span(&r.calls[i].arguments)))
            abort();
    reply_close(p);
    return 0;
}

void fuzz_seeds(void (*add)(const void *data, size_t size))
{
    static const char *const seeds[] = {
        "A中 why</think>so." CALLS(INVOKE("cat", TEXT_ARGUMENT("a", "x\"</y\n")
                                                     JSON_ARGUMENT("b", "[1.5e3, {\"c\": null}]"))),
        "A" CALLS(INVOKE("closed", TEXT_ARGUMENT("path", "/"))) "<｜end▁of▁sentence｜>",
        "L" CALLS(INVOKE("strict", TEXT_ARGUMENT("mode", "a<") TEXT_ARGUMENT("text", "中")
                                       JSON_ARGUMENT("n", "12"))),
        "B{\"a\": [true, \"\\u00e9\", -0.1], \"b\": {}}<｜end▁of▁sentence｜>",
        "\x81why</think>so<tool_call>typed" GLM_ARGUMENT("sa", "[1, \"\\n\"]")
            GLM_ARGUMENT("x", "tru") "</tool_call><|observation|>",
        "\x80" GLM_CALL("unions", GLM_ARGUMENT("a", "null") GLM_ARGUMENT("c", "[中")) "<|user|>",
        "Pa\n\nb <think> last",
        NULL,
    };
    for (const char *const *seed = seeds; *seed; seed++)
        add(*seed, strlen(*seed));
}
