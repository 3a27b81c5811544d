/* The input is read as a safetensors file and as an importance matrix, and what opens is used. */
#include "base/util.h"
#include "convert/importance.h"
#include "convert/stored_weight.h"
#include "convert/v4_names.h"
#include "support/fuzz.h"

#include <stdlib.h>

static void add_safetensors(void (*add)(const void *data, size_t size))
{
    static const char header[] =
        "{\"a.weight\":{\"dtype\":\"F8_E4M3\",\"shape\":[2,8],\"data_offsets\":[0,16]},"
        "\"a.scale\":{\"dtype\":\"F8_E8M0\",\"shape\":[1,1],\"data_offsets\":[16,17]},"
        "\"layers.1.ffn.experts.2.w1.weight\":{\"dtype\":\"I8\",\"shape\":[2,16],"
        "\"data_offsets\":[17,49]},\"layers.1.ffn.experts.2.w1.scale\":{\"dtype\":\"F8_E8M0\","
        "\"shape\":[2,1],\"data_offsets\":[49,51]},"
        "\"model.norm.weight\":{\"dtype\":\"BF16\",\"shape\":[1,2,3],\"data_offsets\":[51,63]},"
        "\"mtp.0.x\":{\"dtype\":\"I64\",\"shape\":[2],\"data_offsets\":[63,79]}}";
    uint8_t file[8 + sizeof header + 79] = {0};
    memcpy(file, &(uint64_t){sizeof header - 1}, 8);
    memcpy(file + 8, header, sizeof header);
    add(file, sizeof file);
}

void fuzz_seeds(void (*add)(const void *data, size_t size))
{
    add_safetensors(add);
    static const float sums[] = {1, 2, 3, 4, 0, 0}, counts[] = {5, 0};
    importance_entry entries[] = {{"a", sums, counts, 6, 2, 0}, {"b", sums, counts, 4, 1, 0}};
    importance im = {.dataset = span_of("text"), .entries = entries, .n_entries = 2};
    for (int as_legacy = 0; as_legacy < 2; as_legacy++) {
        char *bytes;
        size_t size;
        error err;
        FILE *out = open_memstream(&bytes, &size);
        if (!out || !importance_write(&im, as_legacy, out, &err) || fclose(out) != 0)
            abort();
        add(bytes, size);
        free(bytes);
    }
}

static void read_weights(const uint8_t *data, size_t size)
{
    safetensors s = {0};
    error err = {0};
    tensor file = {.name = "input", .size_bytes = size, .data = data, .fd = -1};
    bool ok = safetensors_add(&s, &file, &err);
    if (!ok && !strstr(err.message, "input"))
        abort();
    for (size_t i = 0; ok && i < s.n_tensors; i++) {
        const tensor *t = &s.tensors[i].data;
        stored_weight w;
        v4_translate(t->name, &(v4_name){.expert = 0});
        if (stored_is_scale(&s, &s.tensors[i]) || !stored_weight_open(&s, &s.tensors[i], &w, &err))
            continue;
        void *out =
            malloc(tensor_shaped("", w.type, w.n_columns, t->n_rows, t->n_matrices).size_bytes);
        stored_weight_read(&w, 0, t->n_rows * t->n_matrices, 4, out, &err);
        free(out);
    }
    safetensors_close(&s);
}

static void read_importance(const uint8_t *data, size_t size)
{
    importance im;
    error err = {0};
    bool ok = importance_parse("input", (span){(const char *)data, size}, &im, &err);
    if (!ok && !strstr(err.message, "input"))
        abort();
    for (size_t i = 0; ok && i < im.n_entries; i++) {
        size_t n = im.entries[i].n_sums;
        float *columns = malloc((n + 1) * sizeof *columns);
        importance_columns(&im.entries[i], 0, n, columns);
        for (size_t k = 0; k < n; k++)
            if (!(columns[k] > 0 && columns[k] <= 1))
                abort();
        free(columns);
    }
    importance_close(&im);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    uint8_t *aligned = malloc(MAX_OF(size, 1));
    if (!aligned)
        abort();
    memcpy(aligned, data, size);
    read_weights(aligned, size);
    read_importance(aligned, size);
    free(aligned);
    return 0;
}
