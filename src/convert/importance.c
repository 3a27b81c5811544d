#include "convert/importance.h"

#include "base/half.h"
#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static const char sums_suffix[] = ".in_sum2", counts_suffix[] = ".counts";

static float float_at(const void *floats, size_t index)
{
    return float_from_bits(load_u32((const uint8_t *)floats + 4 * index));
}

static bool corrupt(const importance *im, const char *what, const char *name, error *err)
{
    return error_set(err, ERR_INPUT,
                     "%s is not a whole importance matrix: %s%s; make one with `rorqual imatrix`",
                     im->path, what, name);
}

static bool take(span *rest, size_t size, span *out)
{
    if (size > rest->size)
        return false;
    *out = (span){rest->data, size};
    *rest = (span){rest->data + size, rest->size - size};
    return true;
}

/* A number from 0 to `most`. */
static bool take_count(span *rest, uint32_t most, uint32_t *out)
{
    span bytes;
    return take(rest, 4, &bytes) && (*out = load_u32(bytes.data)) <= most;
}

static bool parse_legacy(span rest, importance *im, error *err)
{
    uint32_t n_entries, size, n_calls;
    if (!take_count(&rest, IMPORTANCE_MAX_ENTRIES, &n_entries))
        return corrupt(im, "it starts with neither GGUF nor a number of entries", "", err);
    if (!(im->entries = calloc(n_entries + 1, sizeof *im->entries)))
        return error_no_memory(err);
    for (; im->n_entries < n_entries; im->n_entries++) {
        importance_entry *entry = &im->entries[im->n_entries];
        span name, sums;
        if (!take_count(&rest, GGUF_MAX_NAME_BYTES, &size) || !take(&rest, size, &name) ||
            !take_count(&rest, INT32_MAX, &n_calls) || !take_count(&rest, INT32_MAX, &size) ||
            !take(&rest, 4 * (size_t)size, &sums))
            return corrupt(im, "an entry is cut short or malformed", "", err);
        *entry = (importance_entry){.sums = sums.data, .n_sums = size, .n_calls = (int)n_calls};
        gguf_string_show((gguf_string){name.data, name.size}, entry->name, sizeof entry->name);
    }
    if (take_count(&rest, UINT32_MAX, &im->n_windows) && take_count(&rest, INT32_MAX, &size))
        take(&rest, size, &im->dataset);
    return true;
}

static bool list_gguf(const gguf *file, importance *im, error *err)
{
    gguf_string kind;
    if (!gguf_text(gguf_find(file, "general.type"), &kind) || !gguf_string_is(kind, "imatrix"))
        return corrupt(im, "its general.type is not imatrix", "", err);
    if (!(im->entries = calloc((size_t)file->n_tensors + 1, sizeof *im->entries)))
        return error_no_memory(err);
    for (const tensor *t = file->tensors; t < file->tensors + file->n_tensors; t++) {
        const char *suffix = strrchr(t->name, '.');
        if (!suffix || strcmp(suffix, sums_suffix) != 0)
            continue;
        importance_entry *entry = &im->entries[im->n_entries++];
        char counts_name[sizeof entry->name + sizeof counts_suffix];
        snprintf(entry->name, sizeof entry->name, "%.*s", (int)(suffix - t->name), t->name);
        snprintf(counts_name, sizeof counts_name, "%s%s", entry->name, counts_suffix);
        const tensor *counts = gguf_find_tensor(file, counts_name);
        if (!counts || counts->type != TYPE_F32 || t->type != TYPE_F32 ||
            counts->size_bytes != 4 * (size_t)(t->n_rows * t->n_matrices))
            return corrupt(im, "there are no matching F32 sums and counts for ", entry->name, err);
        entry->sums = t->data;
        entry->n_sums = t->size_bytes / 4;
        entry->counts = counts->data;
        entry->n_counts = counts->size_bytes / 4;
    }
    int64_t number;
    if (gguf_integer(gguf_find(file, "imatrix.chunk_count"), 0, &number))
        im->n_windows = (uint32_t)number;
    const gguf_value *datasets = gguf_find(file, "imatrix.datasets");
    if (datasets && datasets->type == GGUF_STRING && datasets->count > 0) {
        gguf_string first = gguf_next_string(&(const uint8_t *){datasets->data});
        im->dataset = (span){first.bytes, first.length};
    }
    return true;
}

static bool all_in_range(const void *floats, size_t n)
{
    for (size_t i = 0; i < n; i++)
        if (!isfinite(float_at(floats, i)) || float_at(floats, i) < 0)
            return false;
    return true;
}

bool importance_parse(const char *path, span bytes, importance *out, error *err)
{
    *out = (importance){.path = path, .dataset = span_of("")};
    gguf *file = NULL;
    bool ok = bytes.size >= 4 && memcmp(bytes.data, "GGUF", 4) == 0
                  ? gguf_open_memory(path, bytes.data, bytes.size, &file, err) &&
                        list_gguf(file, out, err)
                  : parse_legacy(bytes, out, err);
    gguf_close(file);
    for (size_t i = 0; ok && i < out->n_entries; i++) {
        const importance_entry *entry = &out->entries[i];
        if (!all_in_range(entry->sums, entry->n_sums) ||
            !all_in_range(entry->counts, entry->n_counts))
            ok = corrupt(out, "a value is negative or not finite in ", entry->name, err);
    }
    return ok && (out->n_entries > 0 || corrupt(out, "it has no entries", "", err));
}

bool importance_open(const char *path, importance *out, error *err)
{
    *out = (importance){.path = path};
    struct stat status;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool is_open = fd >= 0 && fstat(fd, &status) == 0;
    bool has_bytes = is_open && S_ISREG(status.st_mode) && status.st_size > 0;
    void *bytes =
        has_bytes ? mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, fd, 0) : MAP_FAILED;
    int cause = errno;
    if (fd >= 0)
        close(fd);
    if (is_open && !has_bytes)
        return corrupt(out, "it is empty, or not a plain file", "", err);
    if (bytes == MAP_FAILED)
        return error_set(err, ERR_IO, "cannot read %s: %s", path, strerror(cause));
    span mapping = {bytes, (size_t)status.st_size};
    bool ok = importance_parse(path, mapping, out, err);
    out->mapping = mapping;
    return ok;
}

void importance_close(importance *im)
{
    if (im->mapping.data)
        munmap((void *)im->mapping.data, im->mapping.size);
    free(im->entries);
    *im = (importance){0};
}

bool importance_find(const importance *im, const tensor *weight, const importance_entry **out,
                     error *err)
{
    *out = NULL;
    for (size_t i = 0; i < im->n_entries && !*out; i++)
        if (strcmp(im->entries[i].name, weight->name) == 0)
            *out = &im->entries[i];
    size_t n_values = (size_t)(weight->n_columns * weight->n_matrices);
    return !*out || (*out)->n_sums == n_values ||
           error_set(err, ERR_INPUT,
                     "%s has %zu values for %s, which needs %zu; it was made for another model",
                     im->path, (*out)->n_sums, weight->name, n_values);
}

static float mean_at(const importance_entry *entry, size_t index)
{
    float count = entry->counts ? float_at(entry->counts, index / (entry->n_sums / entry->n_counts))
                                : (float)MAX_OF(entry->n_calls, 1);
    return count >= 1 ? float_at(entry->sums, index) / count : 1;
}

void importance_columns(const importance_entry *entry, int64_t matrix, size_t n_columns, float *out)
{
    float largest = 0;
    for (size_t i = 0; entry && i < n_columns; i++) {
        out[i] = mean_at(entry, (size_t)matrix * n_columns + i);
        largest = MAX_OF(largest, out[i]);
    }
    for (size_t i = 0; i < n_columns; i++) /* a column that the text left silent may yet be used */
        out[i] = largest > 0 ? MAX_OF(out[i] / largest, 1e-7F) : 1;
}

static bool write_counted(FILE *out, span text, error *err)
{
    return output_write(out, &(uint32_t){(uint32_t)text.size}, 4, err) &&
           output_write(out, text.data, text.size, err);
}

static bool write_legacy(const importance *im, FILE *out, error *err)
{
    bool ok = output_write(out, &(uint32_t){(uint32_t)im->n_entries}, 4, err);
    for (const importance_entry *e = im->entries; ok && e < im->entries + im->n_entries; e++) {
        const uint32_t calls_and_size[] = {1, (uint32_t)e->n_sums};
        ok = write_counted(out, span_of(e->name), err) && output_write(out, calls_and_size, 8, err);
        for (size_t i = 0; ok && i < e->n_sums; i++)
            ok = output_write(out, &(float){mean_at(e, i)}, 4, err);
    }
    return ok && output_write(out, &im->n_windows, 4, err) && write_counted(out, im->dataset, err);
}

static void encode_gguf_header(const importance *im, buffer *header)
{
    key_list keys = {0};
    keys_add_text(&keys, "general.type", span_of("imatrix"));
    keys_start_array(&keys, "imatrix.datasets", GGUF_STRING, 1);
    keys_next_text(&keys, im->dataset);
    keys_add_number(&keys, "imatrix.chunk_count", GGUF_U32, im->n_windows);
    keys_add_number(&keys, "imatrix.chunk_size", GGUF_U32, im->window_tokens);
    size_t n_tensors = 2 * im->n_entries;
    tensor *tensors = calloc(n_tensors + 1, sizeof *tensors);
    char(*names)[sizeof im->entries->name + sizeof sums_suffix] =
        calloc(n_tensors + 1, sizeof *names);
    header->failed = !tensors || !names;
    for (size_t i = 0; tensors && names && i < n_tensors; i++) {
        const importance_entry *e = &im->entries[i / 2];
        snprintf(names[i], sizeof names[i], "%s%s", e->name, i % 2 ? counts_suffix : sums_suffix);
        size_t n_columns = i % 2 ? 1 : e->n_sums / e->n_counts;
        tensors[i] = tensor_shaped(names[i], TYPE_F32, (int64_t)n_columns, (int64_t)e->n_counts, 1);
    }
    if (!header->failed)
        gguf_encode_header(&keys, tensors, (int)n_tensors, header);
    free(names);
    free(tensors);
    buffer_free(&keys.bytes);
}

bool importance_write(const importance *im, bool as_legacy, FILE *out, error *err)
{
    if (as_legacy)
        return write_legacy(im, out, err);
    buffer header = {0};
    encode_gguf_header(im, &header);
    bool ok =
        header.failed ? error_no_memory(err) : output_write(out, header.data, header.size, err);
    buffer_free(&header);
    for (const importance_entry *e = im->entries; ok && e < im->entries + im->n_entries; e++)
        ok = output_write(out, e->sums, 4 * e->n_sums, err) &&
             output_pad(out, 4 * e->n_sums, err) &&
             output_write(out, e->counts, 4 * e->n_counts, err) &&
             output_pad(out, 4 * e->n_counts, err);
    return ok;
}
