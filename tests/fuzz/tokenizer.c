/* Any UTF-8 decodes to itself, and anything else is refused. An input that starts as a GGUF file
 * is also loaded as a vocabulary. */
#include "chat/tokenizer.h"
#include "chat/utf8.h"
#include "support/fuzz.h"
#include "support/vocabulary_file.h"

#include <stdlib.h>

static const char sample[] = "It's 12345 the <think>中文。\n\n  \t</think> e\xCC\x81 😀｜DSML｜\r\n";

static vocabulary_file make_vocabulary(void)
{
    vocabulary_file v = vocabulary_file_start();
    vocabulary_file_merge_all(&v, span_of(" the"));
    vocabulary_file_merge_all(&v, span_of("中文"));
    vocabulary_file_merge_all(&v, span_of("123"));
    vocabulary_file_finish(&v);
    return v;
}

static void check_round_trip(const tokenizer *t, span text, encode_mode mode)
{
    token_list tokens = {0};
    buffer decoded = {0};
    error err;
    bool encoded = tokenizer_encode(t, text, mode, &tokens, &err);
    for (size_t i = 0; i < tokens.count; i++) {
        span bytes = tokenizer_bytes(t, tokens.ids[i]);
        buffer_add(&decoded, bytes.data, bytes.size);
        if (mode == ENCODE_PLAIN && tokenizer_is_added(t, tokens.ids[i]))
            abort();
    }
    if (encoded != utf8_check(text, "", &err) ||
        (encoded && !span_equal(buffer_span(&decoded), text)))
        abort();
    buffer_free(&decoded);
    token_list_free(&tokens);
}

static void try_as_vocabulary(const uint8_t *data, size_t size)
{
    gguf *file;
    tokenizer *t;
    error err;
    if (!gguf_open_memory("input", data, size, &file, &err))
        return;
    if (tokenizer_open(file, &t, &err)) {
        check_round_trip(t, span_of(sample), ENCODE_ADDED);
        tokenizer_close(t);
    }
    gguf_close(file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static tokenizer *t;
    error err;
    if (!t) {
        vocabulary_file v = make_vocabulary();
        if (!tokenizer_open(v.file, &t, &err))
            abort();
        vocabulary_file_free(&v);
    }
    span text = {(const char *)data, size};
    check_round_trip(t, text, ENCODE_ADDED);
    utf8_stream stream = {0};
    buffer mended = {0};
    utf8_stream_add(&stream, text, &mended);
    if (!utf8_check(buffer_span(&mended), "", &err))
        abort();
    check_round_trip(t, buffer_span(&mended), ENCODE_PLAIN);
    buffer_free(&mended);
    try_as_vocabulary(data, size);
    return 0;
}

void fuzz_seeds(void (*add)(const void *data, size_t size))
{
    vocabulary_file v = make_vocabulary();
    add(sample, sizeof sample - 1);
    add(v.bytes.data, v.bytes.size);
    vocabulary_file_free(&v);
}
