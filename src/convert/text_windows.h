/* A text's tokens, cut into windows that each run from an empty context. A window is what the
 * model's prompts start with, and then the next tokens of the text; the last may be short. */
#ifndef RORQUAL_CONVERT_TEXT_WINDOWS_H
#define RORQUAL_CONVERT_TEXT_WINDOWS_H

#include "base/buffer.h"
#include "model/model.h"

typedef struct {
    token_list tokens; /* all windows, back to back */
    int window_tokens; /* of the first */
    int n_start;       /* tokens in each that are not the text's */
    int n_windows;
} text_windows;

/* Markers of the chat format in the text become their tokens. A `max_windows` of 0 is no limit.
 * The caller frees the tokens, even after a failure. */
bool text_windows_cut(const model *m, span text, int window_tokens, int max_windows,
                      text_windows *out, error *err);

static inline const int32_t *text_window(const text_windows *w, int index, int *n_tokens)
{
    size_t start = (size_t)index * (size_t)w->window_tokens, left = w->tokens.count - start;
    *n_tokens = left < (size_t)w->window_tokens ? (int)left : w->window_tokens;
    return w->tokens.ids + start;
}

#endif
