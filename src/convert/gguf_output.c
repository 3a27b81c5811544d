#include "convert/gguf_output.h"

#include "base/util.h"
#include "synth/gguf_writer.h"

#include <errno.h>

static const char padding[OUTPUT_ALIGNMENT];

static void add_u64(buffer *b, uint64_t number)
{
    buffer_add(b, &number, sizeof number);
}

void keys_next_text(key_list *keys, span text)
{
    add_u64(&keys->bytes, text.size);
    buffer_add(&keys->bytes, text.data, text.size);
}

void keys_next_number(key_list *keys, gguf_type type, double number)
{
    encode_number(&keys->bytes, type, number);
}

static void start_key(key_list *keys, span key, gguf_type type, bool is_array, size_t count)
{
    keys->count++;
    keys_next_text(keys, key);
    if (is_array)
        keys_next_number(keys, GGUF_U32, GGUF_ARRAY);
    keys_next_number(keys, GGUF_U32, type);
    if (is_array)
        add_u64(&keys->bytes, count);
}

void keys_start_array(key_list *keys, const char *key, gguf_type type, size_t count)
{
    start_key(keys, span_of(key), type, true, count);
}

void keys_add_text(key_list *keys, const char *key, span text)
{
    start_key(keys, span_of(key), GGUF_STRING, false, 1);
    keys_next_text(keys, text);
}

void keys_add_number(key_list *keys, const char *key, gguf_type type, double number)
{
    start_key(keys, span_of(key), type, false, 1);
    keys_next_number(keys, type, number);
}

void keys_add_copy(key_list *keys, const gguf_value *v)
{
    static const uint8_t element_bytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    const uint8_t *end = v->data + v->count * element_bytes[v->type];
    for (size_t i = 0; v->type == GGUF_STRING && i < v->count; i++)
        gguf_next_string(&end);
    start_key(keys, (span){v->key.bytes, v->key.length}, v->type, v->is_array, v->count);
    buffer_add(&keys->bytes, v->data, (size_t)(end - v->data));
}

tensor tensor_shaped(const char *name, tensor_type type, int64_t n_columns, int64_t n_rows,
                     int64_t n_matrices)
{
    const type_info *info = type_lookup(type);
    tensor t = {.name = name, .type = type, .fd = -1};
    t.n_columns = n_columns;
    t.n_rows = n_rows;
    t.n_matrices = n_matrices;
    t.row_bytes = (size_t)(n_columns / info->block_values * info->block_bytes);
    t.size_bytes = t.row_bytes * (size_t)n_rows * (size_t)n_matrices;
    return t;
}

uint64_t gguf_encode_header(const key_list *keys, const tensor *tensors, int n_tensors, buffer *out)
{
    buffer_add_string(out, "GGUF");
    encode_number(out, GGUF_U32, 3);
    add_u64(out, (uint64_t)n_tensors);
    add_u64(out, keys->count);
    buffer_add(out, buffer_span(&keys->bytes).data, keys->bytes.size);
    out->failed = out->failed || keys->bytes.failed;
    uint64_t offset = 0;
    for (const tensor *t = tensors; t < tensors + n_tensors; t++) {
        const int64_t sizes[] = {t->n_columns, t->n_rows, t->n_matrices};
        int rank = t->n_matrices > 1 ? 3 : t->n_rows > 1 || t->type != TYPE_F32 ? 2 : 1;
        encode_text(out, t->name);
        encode_number(out, GGUF_U32, rank);
        buffer_add(out, sizes, rank * sizeof *sizes);
        encode_number(out, GGUF_U32, t->type);
        add_u64(out, offset);
        offset += round_up(t->size_bytes, OUTPUT_ALIGNMENT);
    }
    buffer_add(out, padding, round_up(out->size, OUTPUT_ALIGNMENT) - out->size);
    return out->size + offset;
}

bool output_write(FILE *out, const void *bytes, size_t size_bytes, error *err)
{
    return fwrite(bytes, 1, size_bytes, out) == size_bytes ||
           error_set(err, ERR_IO, "cannot write the output: %s", strerror(errno));
}

bool output_pad(FILE *out, size_t size_bytes, error *err)
{
    return output_write(out, padding, round_up(size_bytes, OUTPUT_ALIGNMENT) - size_bytes, err);
}
