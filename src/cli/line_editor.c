#include "cli/line_editor.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef RORQUAL_LIBEDIT

#include "base/user_folder.h"

#include <histedit.h>
#include <langinfo.h>
#include <locale.h>
#include <unistd.h>
#include <wchar.h>

enum { HISTORY_LINES = 1000, HISTORY_MAX_LINE_BYTES = 4096 };

struct line_editor {
    EditLine *line;
    History *history;
    buffer history_path;
    const char *prompt;
    bool marks_pastes, dropped;
};

static const char *get_prompt(EditLine *line)
{
    line_editor *editor;
    el_get(line, EL_CLIENTDATA, &editor);
    return editor->prompt;
}

/* The terminal brackets pasted text, so that its line feeds do not send it piece by piece. */
static unsigned char insert_paste(EditLine *line, wint_t key)
{
    static const char end[] = "\033[201~";
    const size_t end_size = sizeof end - 1;
    (void)key;
    buffer text = {0};
    for (char c; !text.failed && read(STDIN_FILENO, &c, 1) == 1;) {
        buffer_add(&text, c == '\r' ? "\n" : &c, 1);
        if (text.size >= end_size && strcmp(text.data + text.size - end_size, end) == 0) {
            text.data[text.size - end_size] = 0;
            el_insertstr(line, text.data);
            break;
        }
    }
    buffer_free(&text);
    return CC_REFRESH;
}

/* While a line is edited, Ctrl-C is a key. As a signal it would be lost whenever it came between
 * two reads. */
static unsigned char drop_line(EditLine *line, wint_t key)
{
    (void)key;
    line_editor *editor;
    el_get(line, EL_CLIENTDATA, &editor);
    editor->dropped = true;
    return CC_EOF;
}

/* In any other locale libedit drops what is not ASCII. */
static void use_utf8_locale(void)
{
    static const char *const names[] = {"", "C.UTF-8", "en_US.UTF-8", NULL};
    for (const char *const *name = names; *name; name++)
        if (setlocale(LC_CTYPE, *name) && strcmp(nl_langinfo(CODESET), "UTF-8") == 0)
            return;
}

/* Makes its folders too. Stays empty if that fails. */
static void find_history_path(buffer *path)
{
    error ignored;
    if (!user_folder_path(USER_STATE, "history", path, &ignored) ||
        !user_folder_make_parents(path->data, &ignored))
        buffer_clear(path);
}

line_editor *line_editor_open(void)
{
    use_utf8_locale();
    line_editor *editor = calloc(1, sizeof *editor);
    if (!editor)
        return NULL;
    FILE *screen = isatty(STDOUT_FILENO) ? stdout : stderr;
    const char *terminal = getenv("TERM");
    editor->marks_pastes = isatty(STDERR_FILENO) && terminal && strcmp(terminal, "dumb") != 0;
    editor->line = el_init("rorqual", stdin, screen, stderr);
    editor->history = history_init();
    if (!editor->line || !editor->history) {
        line_editor_close(editor);
        return NULL;
    }
    HistEvent event;
    history(editor->history, &event, H_SETSIZE, HISTORY_LINES);
    history(editor->history, &event, H_SETUNIQUE, 1);
    find_history_path(&editor->history_path);
    history(editor->history, &event, H_LOAD, buffer_span(&editor->history_path).data);
    el_set(editor->line, EL_CLIENTDATA, editor);
    el_set(editor->line, EL_PROMPT, get_prompt);
    el_set(editor->line, EL_EDITOR, "emacs");
    el_set(editor->line, EL_SIGNAL, 1);
    el_set(editor->line, EL_HIST, history, editor->history);
    /* The narrow form leaks its copies of the strings. */
    el_wset(editor->line, EL_ADDFN, L"insert-paste", L"insert pasted text", insert_paste);
    el_wset(editor->line, EL_ADDFN, L"drop-line", L"drop the line", drop_line);
    el_set(editor->line, EL_SETTY, "-d", "-intr", NULL);
    el_set(editor->line, EL_BIND, "^C", "drop-line", NULL);
    el_set(editor->line, EL_BIND, "\033[200~", "insert-paste", NULL);
    el_set(editor->line, EL_BIND, "\033[3~", "ed-delete-next-char", NULL);
    el_set(editor->line, EL_BIND, "^R", "em-inc-search-prev", NULL);
    el_set(editor->line, EL_BIND, "^W", "ed-delete-prev-word", NULL);
    el_source(editor->line, NULL);
    return editor;
}

void line_editor_close(line_editor *editor)
{
    if (editor->line)
        el_end(editor->line);
    if (editor->history)
        history_end(editor->history);
    buffer_free(&editor->history_path);
    free(editor);
}

static void remember(line_editor *editor, const char *line)
{
    HistEvent event;
    if (*line == 0 || *line == ' ' || strlen(line) > HISTORY_MAX_LINE_BYTES)
        return;
    history(editor->history, &event, H_ENTER, line);
    history(editor->history, &event, H_SAVE, buffer_span(&editor->history_path).data);
}

line_result line_editor_read(line_editor *editor, const char *prompt, buffer *out)
{
    editor->prompt = prompt;
    editor->dropped = false;
    int n_read;
    fputs(isatty(STDIN_FILENO) ? "" : prompt, stderr); /* libedit shows none on mpirun's pipe */
    fputs(editor->marks_pastes ? "\033[?2004h" : "", stderr);
    const char *line = el_gets(editor->line, &n_read);
    bool dropped = editor->dropped || (n_read < 0 && errno == EINTR);
    fputs(editor->marks_pastes ? "\033[?2004l" : "", stderr);
    if (dropped || !line || n_read <= 0)
        return dropped ? LINE_DROPPED : LINE_INPUT_ENDED;
    size_t start = out->size, size = strlen(line);
    buffer_add(out, line, size - (size > 0 && line[size - 1] == '\n'));
    remember(editor, buffer_span(out).data + start);
    return LINE_READ;
}

#else

struct line_editor {
    char *line;
    size_t capacity;
};

line_editor *line_editor_open(void)
{
    return calloc(1, sizeof(line_editor));
}

void line_editor_close(line_editor *editor)
{
    free(editor->line);
    free(editor);
}

line_result line_editor_read(line_editor *editor, const char *prompt, buffer *out)
{
    fputs(prompt, stderr);
    clearerr(stdin);
    ssize_t size = getline(&editor->line, &editor->capacity, stdin);
    if (size <= 0)
        return ferror(stdin) && errno == EINTR ? LINE_DROPPED : LINE_INPUT_ENDED;
    buffer_add(out, editor->line, (size_t)size - (editor->line[size - 1] == '\n'));
    return LINE_READ;
}

#endif
