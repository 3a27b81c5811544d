/* The tables of a byte-level BPE, read from GGUF metadata. For the tokenizer only. */
#ifndef RORQUAL_CHAT_VOCABULARY_H
#define RORQUAL_CHAT_VOCABULARY_H

#include "base/buffer.h"
#include "gguf/gguf.h"

typedef struct {
    int32_t left, right;
    int32_t result;
    uint32_t rank; /* from 1; the lowest is applied first */
} merge_rule;

typedef struct {
    span spelling;
    int32_t id;
} added_token;

typedef struct {
    int n_tokens, n_added;
    char *bytes;      /* of all tokens, back to back */
    size_t *starts;   /* [n_tokens + 1] */
    bool *is_added;   /* [n_tokens] */
    bool *is_padding; /* [n_tokens] */
    int32_t *ids;     /* a hash table of id + 1, by the bytes of an ordinary token */
    size_t id_mask;
    added_token *added; /* sorted by spelling */
    merge_rule *merges; /* a hash table, at most half full */
    int merge_bits;
    int32_t byte_tokens[256];
} vocabulary;

/* `out` is to be freed after a failure too. */
bool vocabulary_load(const gguf *file, vocabulary *out, error *err);
void vocabulary_free(vocabulary *v);

static inline span vocabulary_bytes(const vocabulary *v, int32_t id)
{
    return (span){v->bytes + v->starts[id], v->starts[id + 1] - v->starts[id]};
}

/* The ordinary token with these bytes, or -1. */
int32_t vocabulary_find(const vocabulary *v, span bytes);

/* The pair's slot, which has rank 0 if the two do not merge. */
static inline merge_rule *vocabulary_merge(const vocabulary *v, int32_t left, int32_t right)
{
    uint64_t hash = ((uint64_t)left << 32 | (uint32_t)right) * 0x9e3779b97f4a7c15U;
    size_t mask = ((size_t)1 << v->merge_bits) - 1;
    for (size_t slot = hash >> (64 - v->merge_bits);; slot = (slot + 1) & mask) {
        merge_rule *rule = &v->merges[slot];
        if (rule->rank == 0 || (rule->left == left && rule->right == right))
            return rule;
    }
}

/* The longest added token that the text starts with, or NULL. */
const added_token *vocabulary_match_added(const vocabulary *v, span text);

#endif
