/* Reads lines from the terminal, with editing and history where libedit was found. */
#ifndef RORQUAL_CLI_LINE_EDITOR_H
#define RORQUAL_CLI_LINE_EDITOR_H

#include "base/buffer.h"

typedef struct line_editor line_editor;

/* NULL if there is no memory. */
line_editor *line_editor_open(void);
void line_editor_close(line_editor *editor);

/* Appends a line without its line feed; pasted text may hold more. Returns false at the end of the
 * input, and when a signal interrupts. */
bool line_editor_read(line_editor *editor, const char *prompt, buffer *out);

#endif
