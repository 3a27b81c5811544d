/* A file that takes its name only when it is complete, so a failed run keeps the old one. */
#ifndef RORQUAL_CLI_CORE_OUTPUT_FILE_H
#define RORQUAL_CLI_CORE_OUTPUT_FILE_H

#include "base/buffer.h"
#include "base/error.h"

#include <stdio.h>

typedef struct {
    FILE *stream;
    const char *path;
    buffer partial_path; /* empty for a device, pipe or link, which is written directly */
} output_file;

/* Refuses to replace the model. */
bool output_file_open(output_file *f, const char *path, const char *model_path, error *err);

/* Keeps the file if `ok` and every write succeeded, and returns whether it did. */
bool output_file_close(output_file *f, bool ok, error *err);

#endif
