#include "convert/text_windows.h"

#include "base/util.h"
#include "chat/tokenizer.h"

bool text_windows_cut(const model *m, span text, int window_tokens, int max_windows,
                      text_windows *out, error *err)
{
    *out = (text_windows){0};
    if (window_tokens > m->max_context_tokens)
        return error_set(err, ERR_CONTEXT, "a window of %d tokens is beyond this model's %d",
                         window_tokens, m->max_context_tokens);
    tokenizer *t = NULL;
    token_list all = {0};
    bool ok =
        tokenizer_open(m->file, &t, err) && tokenizer_encode(t, text, ENCODE_ADDED, &all, err);
    int64_t start;
    size_t n_start = gguf_integer(gguf_find(m->file, "tokenizer.ggml.bos_token_id"), 0, &start) &&
                     start >= 0 && start < m->n_vocab;
    size_t stride = (size_t)window_tokens - n_start;
    size_t first = n_start && all.count > 0 && all.ids[0] == start; /* the text has its own */
    for (size_t at = first; ok && at + 2 <= all.count + n_start; at += stride) {
        if (n_start)
            token_list_add(&out->tokens, &(int32_t){(int32_t)start}, 1);
        token_list_add(&out->tokens, all.ids + at, MIN_OF(stride, all.count - at));
        if (++out->n_windows == max_windows)
            break;
    }
    out->window_tokens = (int)MIN_OF((size_t)window_tokens, out->tokens.count);
    token_list_free(&all);
    tokenizer_close(t);
    return ok && (!out->tokens.failed || error_no_memory(err)) &&
           (out->n_windows > 0 || error_set(err, ERR_INPUT, "the text is empty or too short"));
}
