/* Streams weights from a source through a recipe into a GGUF file. Memory does not grow with the
 * model: each thread holds a few megabytes of rows. The bytes do not depend on the threads. */
#ifndef RORQUAL_CONVERT_MODEL_WRITER_H
#define RORQUAL_CONVERT_MODEL_WRITER_H

#include "base/progress.h"
#include "convert/importance.h"
#include "convert/recipe.h"

typedef struct {
    int tensor;
    int64_t matrix, first_row, n_rows;
} row_range;

typedef struct {
    const char *path; /* for messages */
    key_list keys;    /* the writer adds its own */
    const tensor *tensors;
    int n_tensors;
    /* Gives the rows in the tensor's type. Any thread. */
    bool (*read)(const void *context, row_range rows, void *out, error *err);
    const void *context;
    bool check_loads; /* before writing, that rorqual would load such a file */
} weight_source;

typedef struct {
    const recipe *recipe;
    const importance *importance; /* may be NULL */
    int n_threads;                /* 0: choose */
    progress report;              /* in values */
} write_options;

typedef struct {
    uint64_t file_bytes, n_weights;
    int n_guided, n_unguided; /* tensors rounded to a type that takes importance: with, without */
} write_summary;

bool model_write(weight_source *source, const write_options *options, FILE *out,
                 write_summary *summary, error *err);

/* The file's tensors and keys, which it borrows. The caller frees keys.bytes. */
bool source_from_gguf(const gguf *file, weight_source *out, error *err);

#endif
