#include "cli/reply_view.h"

#include "chat/utf8.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static bool wants_styles(void)
{
    const char *no_colour = getenv("NO_COLOR"), *terminal = getenv("TERM");
    return !(no_colour && *no_colour) && !(terminal && strcmp(terminal, "dumb") == 0);
}

reply_view reply_view_open(void)
{
    bool on_terminal = isatty(STDOUT_FILENO), styled = on_terminal && wants_styles();
    return (reply_view){
        .bar.label = "reading",
        .on_terminal = on_terminal,
        .dim = styled ? "\033[2m" : "",
        .normal = styled ? "\033[0m" : "",
    };
}

/* A model can be talked into escape codes that rewrite the screen or set the clipboard. */
static void print_harmless(span text)
{
    for (size_t at = 0; at < text.size;) {
        uint32_t c;
        int length = utf8_next((span){text.data + at, text.size - at}, &c);
        if (length <= 0)
            return;
        if ((c < ' ' && c != '\n' && c != '\t') || c == 0x7F)
            printf("\xE2\x90%c", c == 0x7F ? 0xA1 : 0x80 + (int)c); /* its picture, from U+2400 */
        else if (c >= 0x80 && c < 0xA0)
            fputs("\xEF\xBF\xBD", stdout);
        else
            fwrite(text.data + at, 1, (size_t)length, stdout);
        at += (size_t)length;
    }
}

static void end_block(reply_view *view)
{
    fputs(view->line_open ? "\n" : "", stdout);
    fputs(view->in_reasoning && !*view->dim ? "</think>\n" : "", stdout);
    view->line_open = view->in_reasoning = false;
}

static void print_text(reply_view *view, span text, bool is_reasoning)
{
    if (view->in_reasoning && !is_reasoning) {
        end_block(view);
        putchar('\n');
    }
    if (is_reasoning && !view->in_reasoning && !*view->dim)
        puts("<think>");
    view->in_reasoning = is_reasoning;
    view->line_open = text.data[text.size - 1] != '\n';
    /* Each piece is styled alone, so that being killed never leaves the terminal dim. */
    fputs(is_reasoning ? view->dim : "", stdout);
    if (view->on_terminal)
        print_harmless(text);
    else
        fwrite(text.data, 1, text.size, stdout);
    fputs(is_reasoning ? view->normal : "", stdout);
}

bool reply_view_show(reply_view *view, const rorqual_event *event)
{
    if (event->kind == RORQUAL_PREFILL)
        progress_bar_update(&view->bar, event->done, event->total);
    else if (event->text_bytes > 0)
        print_text(view, (span){event->text, event->text_bytes}, event->kind == RORQUAL_REASONING);
    return fflush(stdout) == 0;
}

static void print_speed(int n_tokens, double seconds)
{
    if (n_tokens > 0 && seconds > 0)
        fprintf(stderr, ", %.1f tokens/s", n_tokens / seconds);
}

void reply_view_close(reply_view *view, const rorqual_reply *reply)
{
    static const char *const endings[] = {
        [RORQUAL_END_COMPLETE] = "",
        [RORQUAL_END_MAX_TOKENS] = " | cut off by --max-tokens",
        [RORQUAL_END_CONTEXT] = " | cut off: the context is full (see --ctx)",
        [RORQUAL_END_STOPPED] = " | stopped",
        [RORQUAL_END_REPETITION] = " | cut off: the model was repeating itself",
    };
    progress_bar_end(&view->bar);
    end_block(view);
    fflush(stdout);
    if (!reply)
        return;
    bool styled = isatty(STDERR_FILENO);
    fprintf(stderr, "%s[prompt %d tokens", styled ? view->dim : "", reply->n_prompt_tokens);
    if (reply->n_cached_tokens > 0)
        fprintf(stderr, " (%d cached)", reply->n_cached_tokens);
    if (reply->n_generated_tokens > 0)
        print_speed(reply->n_prompt_tokens - reply->n_cached_tokens, reply->prefill_seconds);
    fprintf(stderr, " | reply %d tokens", reply->n_generated_tokens);
    print_speed(reply->n_generated_tokens - 1, reply->decode_seconds); /* prefill gave the first */
    if (reply->n_drafted_tokens > 0)
        fprintf(stderr, " | %d of %d drafts accepted", reply->n_accepted_tokens,
                reply->n_drafted_tokens);
    if (*reply->experts)
        fprintf(stderr, " | %s", reply->experts);
    fprintf(stderr, "%s]%s\n", endings[reply->end], styled ? view->normal : "");
}
