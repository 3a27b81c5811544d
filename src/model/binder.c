#include "model/binder.h"

#include "base/util.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void binder_complain(binder *b, const char *format, ...)
{
    char problem[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem, sizeof problem, format, arguments);
    va_end(arguments);
    if (strstr(b->problems, problem)) /* a per-layer key would repeat it for each layer */
        return;
    b->n_problems++;
    size_t used = strlen(b->problems);
    size_t room = sizeof b->problems - used;
    if ((size_t)snprintf(b->problems + used, room, "\n  %s", problem) < room)
        b->n_listed++;
    else
        b->problems[used] = '\0';
}

bool binder_finish(const binder *b, error *err)
{
    if (b->n_problems == 0)
        return true;
    char more[32] = "";
    if (b->n_problems > b->n_listed)
        snprintf(more, sizeof more, "\n  and %d more", b->n_problems - b->n_listed);
    return error_set(err, ERR_BAD_MODEL,
                     "%s is not a whole %s model in the published layout; download it again, or "
                     "use another file:%s%s",
                     b->file->path, b->architecture, b->problems, more);
}

const gguf_value *binder_find(const binder *b, const char *key)
{
    char full[128];
    snprintf(full, sizeof full, "%s.%s", b->architecture, key);
    return gguf_find(b->file, full);
}

static double read_key(binder *b, const char *key, int index, bool whole, double min, double max)
{
    const gguf_value *v = binder_find(b, key);
    size_t at = v && v->is_array ? (size_t)index : 0;
    int64_t integer;
    double number;
    if (!v)
        binder_complain(b, "key %s.%s is missing", b->architecture, key);
    else if (at >= v->count)
        binder_complain(b, "key %s.%s has only %zu values", b->architecture, key, v->count);
    else if (!gguf_number(v, at, &number) || (whole && !gguf_integer(v, at, &integer)))
        binder_complain(b, "key %s.%s is not %s", b->architecture, key,
                        whole ? "an integer" : "a number");
    else if (number >= min && number <= max)
        return number;
    else if (min == max)
        binder_complain(b, "key %s.%s is %.10g, not %.10g", b->architecture, key, number, min);
    else
        binder_complain(b, "key %s.%s is %.10g, not from %.10g to %.10g", b->architecture, key,
                        number, min, max);
    return min;
}

int bind_integer(binder *b, const char *key, int min, int max)
{
    return bind_integer_at(b, key, 0, min, max);
}

int bind_integer_at(binder *b, const char *key, int index, int min, int max)
{
    return (int)read_key(b, key, index, true, min, max);
}

float bind_number(binder *b, const char *key, double min, double max)
{
    return bind_number_at(b, key, 0, min, max);
}

float bind_number_at(binder *b, const char *key, int index, double min, double max)
{
    return (float)read_key(b, key, index, false, min, max);
}

void bind_constant(binder *b, const char *key, int expected)
{
    if (binder_find(b, key))
        bind_integer(b, key, expected, expected);
}

static const tensor *find_shaped(binder *b, const char *name, int n_columns, int n_rows,
                                 int n_matrices)
{
    char full[GGUF_MAX_NAME_BYTES + 1];
    if (b->layer == BINDER_NO_LAYER)
        snprintf(full, sizeof full, "%s", name);
    else
        snprintf(full, sizeof full, "%s.%d.%s", b->block_name ? b->block_name : "blk", b->layer,
                 name);
    const tensor *t = gguf_find_tensor(b->file, full);
    if (!t)
        binder_complain(b, "tensor %s is missing", full);
    else if (t->n_columns != n_columns || t->n_rows != n_rows || t->n_matrices != n_matrices)
        binder_complain(b, "tensor %s is %" PRId64 " x %" PRId64 " x %" PRId64 ", not %d x %d x %d",
                        full, t->n_columns, t->n_rows, t->n_matrices, n_columns, n_rows,
                        n_matrices);
    else
        return t;
    return NULL;
}

static const tensor *wrong_type(binder *b, const tensor *t, const char *expected)
{
    binder_complain(b, "tensor %s is %s, not %s", t->name, type_lookup(t->type)->name, expected);
    return NULL;
}

const tensor *bind_vector(binder *b, const char *name, int length)
{
    const tensor *t = find_shaped(b, name, length, 1, 1);
    return t && t->type != TYPE_F32 ? wrong_type(b, t, "F32") : t;
}

const tensor *bind_matrix(binder *b, const char *name, int n_columns, int n_rows)
{
    return bind_matrices(b, name, n_columns, n_rows, 1);
}

const tensor *bind_matrices(binder *b, const char *name, int n_columns, int n_rows, int n_matrices)
{
    const tensor *t = find_shaped(b, name, n_columns, n_rows, n_matrices);
    return t && t->type == TYPE_I32 ? wrong_type(b, t, "a weight type") : t;
}

const tensor *bind_index_table(binder *b, const char *name, int n_columns, int n_rows, int limit)
{
    const tensor *t = find_shaped(b, name, n_columns, n_rows, 1);
    if (!t)
        return NULL;
    if (t->type != TYPE_I32)
        return wrong_type(b, t, "I32");
    const int32_t *entries = (const int32_t *)(const void *)t->data;
    for (int64_t i = 0; i < t->n_columns * t->n_rows; i++)
        if (entries[i] < 0 || entries[i] >= limit) {
            binder_complain(b,
                            "routing table %s is out of range: token %" PRId64
                            " names expert %" PRId32 ", and there are %d",
                            t->name, i / n_columns, entries[i], limit);
            return NULL;
        }
    return t;
}
