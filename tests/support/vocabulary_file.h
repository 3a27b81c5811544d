/* Builds a GGUF file in memory that holds only a tokenizer. Token b is the byte b. */
#ifndef RORQUAL_TESTS_VOCABULARY_FILE_H
#define RORQUAL_TESTS_VOCABULARY_FILE_H

#include "base/buffer.h"
#include "chat/format.h"

typedef struct {
    buffer tokens, types, merges, bytes;
    uint64_t n_tokens, n_merges;
    const char *rules, *name; /* tokenizer.ggml.pre and general.name */
    const chat_format *format;
    gguf *file;
} vocabulary_file;

/* The 256 bytes, DeepSeek's markers, and no merges. */
vocabulary_file vocabulary_file_start(void);
vocabulary_file vocabulary_file_start_glm(void);

/* Adds the joined token too. Earlier merges rank first. */
void vocabulary_file_merge(vocabulary_file *v, span left, span right);

/* Adds every way of joining two neighbouring parts of the text, so that each piece of it becomes
 * a single token. */
void vocabulary_file_merge_all(vocabulary_file *v, span text);

int32_t vocabulary_file_add_marker(vocabulary_file *v, const char *spelling);

const gguf *vocabulary_file_finish(vocabulary_file *v);
void vocabulary_file_free(vocabulary_file *v);

#endif
