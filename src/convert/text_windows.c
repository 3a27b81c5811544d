#include "convert/text_windows.h"

#include "base/util.h"
#include "chat/format.h"

static void cut(const token_list *text, const int32_t *start, int max_windows, text_windows *out)
{
    size_t n_start = (size_t)out->n_start, stride = (size_t)out->window_tokens - n_start, at = 0;
    while (at < MIN_OF(n_start, text->count) && text->ids[at] == start[at])
        at++; /* the text has its own */
    for (; at < text->count && (!max_windows || out->n_windows < max_windows); at += stride) {
        token_list_add(&out->tokens, start, n_start);
        token_list_add(&out->tokens, text->ids + at, MIN_OF(stride, text->count - at));
        out->n_windows++;
    }
    out->window_tokens = (int)MIN_OF((size_t)out->window_tokens, out->tokens.count);
}

bool text_windows_cut(const model *m, span text, int window_tokens, int max_windows,
                      text_windows *out, error *err)
{
    *out = (text_windows){.window_tokens = window_tokens};
    chat_template chat;
    if (!chat_template_open(m->file, m->file->path, NULL, &chat, err))
        return false;
    const int32_t start[] = {chat.marker_ids[MARKER_BEGIN], chat.marker_ids[MARKER_AFTER_BEGIN]};
    out->n_start = start[1] < 0 ? 1 : 2;
    token_list all = {0};
    bool ok = ((window_tokens > out->n_start && window_tokens <= m->max_context_tokens) ||
               error_set(err, ERR_INPUT, "this model takes windows of %d to %d tokens, not %d",
                         out->n_start + 1, m->max_context_tokens, window_tokens)) &&
              tokenizer_encode(chat.tokenizer, text, ENCODE_ADDED, &all, err);
    if (ok)
        cut(&all, start, max_windows, out);
    token_list_free(&all);
    chat_template_close(&chat);
    return ok && (!out->tokens.failed || error_no_memory(err)) &&
           (out->n_windows > 0 || error_set(err, ERR_INPUT, "the text is empty"));
}
