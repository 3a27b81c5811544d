#include "support/small_chat.h"

#include "base/util.h"
#include "support/testing.h"
#include "support/vocabulary_file.h"

const chat_template *small_chat(void)
{
    static const char *const words[] = {
        ".\n\n", ".</",  "></", "\">\n", "\":", "\",\"", "\"}]", "\\\"", "\\n",  "invoke", " name",
        "true",  "null", "cat", "text",  "123", "-0.",   "[{\"", "   ",  "中文", "😀",      "<<",
    };
    static chat_template chat;
    if (chat.format)
        return &chat;
    vocabulary_file v = vocabulary_file_start();
    for (size_t i = 0; i < COUNT_OF(words); i++)
        vocabulary_file_merge_all(&v, span_of(words[i]));
    error err;
    assert_ok(chat_template_open(vocabulary_file_finish(&v), "small.gguf", "0731", &chat, &err),
              &err);
    vocabulary_file_free(&v);
    return &chat;
}

const token_index *small_chat_index(void)
{
    static token_index *index;
    const chat_template *chat = small_chat();
    error err;
    if (!index)
        assert_ok(token_index_open(chat, tokenizer_size(chat->tokenizer), &index, &err), &err);
    return index;
}

json_object *quoted_json(const char *text)
{
    buffer plain = {0};
    for (; *text; text++)
        buffer_add(&plain, *text == '\'' ? "\"" : text, 1);
    json_object *parsed;
    error err;
    assert_ok(json_parse(buffer_span(&plain), &parsed, &err), &err);
    buffer_free(&plain);
    return parsed;
}

reply_options small_chat_tools(void)
{
    static grammar_tool tools[4];
    if (!tools[0].name.data) {
        tools[0].name = span_of("cat");
        tools[1].name = span_of("cat2");
        tools[2].name = span_of("closed");
        tools[2].parameters = quoted_json(
            "{'properties': {'path': {'pattern': '^/'}}, 'additionalProperties': false}");
        tools[3] = (grammar_tool){
            .name = span_of("strict"),
            .strict = true,
            .parameters = quoted_json(
                "{'type': 'object', 'required': ['mode'], 'additionalProperties': false,"
                " 'properties': {'mode': {'enum': ['a', 'a<', 'b\\n']},"
                " 'text': {'type': 'string', 'maxLength': 3},"
                " 'n': {'type': 'integer', 'minimum': 1, 'maximum': 12}}}")};
    }
    return (reply_options){.grammar = {.tools = tools, .n_tools = COUNT_OF(tools)}};
}

void describe_calls(const reply_options *options, const reply *r, buffer *out)
{
    for (size_t i = 0; i < r->n_calls; i++)
        buffer_format(out, "%s%s", options->grammar.tools[r->calls[i].tool].name.data,
                      r->calls[i].arguments.data);
}

bool mask_allows(const uint32_t *mask, int32_t token)
{
    return !mask || mask[token / 32] >> token % 32 & 1;
}
