/* Reads lines from the terminal, with editing and history where libedit was found. */
#ifndef RORQUAL_CLI_LINE_EDITOR_H
#define RORQUAL_CLI_LINE_EDITOR_H

#include "base/buffer.h"

typedef struct line_editor line_editor;

/* NULL if there is no memory. */
line_editor *line_editor_open(void);
void line_editor_close(line_editor *editor);

typedef enum { LINE_READ, LINE_DROPPED, LINE_INPUT_ENDED } line_result;

/* Appends a line without its line feed; pasted text may hold more. Ctrl-C drops it. */
line_result line_editor_read(line_editor *editor, const char *prompt, buffer *out);

#endif
