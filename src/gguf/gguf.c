#include "gguf/gguf.h"

#include "base/pages.h"
#include "base/util.h"
#include "gguf/shards.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "weights are used in place, which needs a little-endian machine"
#endif

enum { MAX_RANK = 4, DEFAULT_ALIGNMENT = 32, MIN_ALIGNMENT = 8, SHOWN_BYTES = 96 };

#define DOWNLOAD_AGAIN "; download it again"
#define corrupt(r, format, ...)                                                                    \
    error_set((r)->err, ERR_BAD_MODEL, "%s is corrupt: " format DOWNLOAD_AGAIN, (r)->file->path,   \
              __VA_ARGS__)

typedef struct {
    gguf *file;
    size_t at;
    size_t fetched_bytes; /* of a remote file */
    error *err;
} reader;

/* 0 for strings, arrays and unknown types. */
static size_t element_bytes(uint32_t type)
{
    static const uint8_t sizes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    return type < COUNT_OF(sizes) ? sizes[type] : 0;
}

/* In growing steps: a header has from a few hundred bytes to many megabytes. */
static bool fetch_up_to(reader *r, size_t end)
{
    enum { FIRST_FETCH_BYTES = 64 << 10 };
    const gguf *file = r->file;
    size_t start = r->fetched_bytes;
    if (!file->remote || end <= start)
        return true;
    if (end > file->mapped_bytes)
        return error_set(r->err, ERR_BAD_MODEL, "the header of %s has more than %d MiB", file->path,
                         GGUF_MAX_REMOTE_HEADER_BYTES >> 20);
    r->fetched_bytes = MIN_OF(MAX_OF(end, 3 * start + FIRST_FETCH_BYTES), file->mapped_bytes);
    return file->remote->read(file->remote->context, file->path, start,
                              (uint8_t *)file->bytes + start, r->fetched_bytes - start, r->err);
}

static bool skip(reader *r, uint64_t n)
{
    if (n > r->file->size_bytes - r->at)
        return error_set(r->err, ERR_BAD_MODEL,
                         "%s is cut short or corrupt: its header runs past its %zu "
                         "bytes" DOWNLOAD_AGAIN,
                         r->file->path, r->file->size_bytes);
    r->at += n;
    return fetch_up_to(r, r->at);
}

static bool take(reader *r, void *out, size_t n)
{
    if (!skip(r, n))
        return false;
    memcpy(out, r->file->bytes + r->at - n, n);
    return true;
}

static bool take_string(reader *r, gguf_string *out)
{
    uint64_t length;
    if (!take(r, &length, sizeof length))
        return false;
    *out = (gguf_string){(const char *)r->file->bytes + r->at, length};
    return skip(r, length);
}

static bool starts_with(const gguf *file, const char *text)
{
    return file->size_bytes >= strlen(text) && memcmp(file->bytes, text, strlen(text)) == 0;
}

static const char *guess_contents(const gguf *file)
{
    if (file->size_bytes == 0)
        return "it is empty";
    if (starts_with(file, "version https://git-lfs"))
        return "it is a Git LFS pointer, not the model itself";
    if (starts_with(file, "<") || starts_with(file, "{"))
        return "it looks like a web page or a server's error message";
    if (file->size_bytes > 8 && file->bytes[8] == '{')
        return "it looks like a safetensors file";
    return "it does not start with the letters GGUF";
}

static bool read_preamble(reader *r)
{
    gguf *file = r->file;
    if (!fetch_up_to(r, MIN_OF(file->size_bytes, 1)))
        return false;
    if (!starts_with(file, "GGUF"))
        return error_set(r->err, ERR_BAD_MODEL,
                         "%s is not a GGUF file: %s; download the model's .gguf file", file->path,
                         guess_contents(file));
    uint32_t version;
    uint64_t n_tensors, n_values;
    if (!skip(r, 4) || !take(r, &version, 4) || !take(r, &n_tensors, 8) || !take(r, &n_values, 8))
        return false;
    if (version != 2 && version != 3) /* they differ only in that 3 may be big-endian */
        return error_set(r->err, ERR_UNSUPPORTED,
                         "%s has GGUF version %" PRIu32 "; use a little-endian file of version 3",
                         file->path, version);
    if (n_tensors > GGUF_MAX_TENSORS || n_values > GGUF_MAX_KEYS)
        return corrupt(r, "it claims %" PRIu64 " tensors and %" PRIu64 " keys (limits: %d, %d)",
                       n_tensors, n_values, GGUF_MAX_TENSORS, GGUF_MAX_KEYS);
    file->n_tensors = (int)n_tensors;
    file->n_values = (int)n_values;
    file->values = calloc(n_values + 1, sizeof *file->values);
    file->tensors = calloc(n_tensors + 1, sizeof *file->tensors);
    file->names = calloc(n_tensors + 1, GGUF_MAX_NAME_BYTES + 1);
    return (file->values && file->tensors && file->names) || error_no_memory(r->err);
}

static bool read_value(reader *r, gguf_value *v)
{
    char key[SHOWN_BYTES];
    uint32_t type;
    uint64_t count = 1;
    if (!take_string(r, &v->key) || !take(r, &type, 4))
        return false;
    v->is_array = type == GGUF_ARRAY;
    if (v->is_array && (!take(r, &type, 4) || !take(r, &count, 8)))
        return false;
    gguf_string_show(v->key, key, sizeof key);
    if (type != GGUF_STRING && element_bytes(type) == 0)
        return corrupt(r, "key %s has values of type %" PRIu32, key, type);
    if (count > GGUF_MAX_ARRAY_LENGTH)
        return corrupt(r, "key %s claims %" PRIu64 " values (limit: %d)", key, count,
                       GGUF_MAX_ARRAY_LENGTH);
    v->type = (gguf_type)type;
    v->count = count;
    v->data = r->file->bytes + r->at;
    gguf_string ignored;
    for (uint64_t i = 0; type == GGUF_STRING && i < count; i++)
        if (!take_string(r, &ignored))
            return false;
    return skip(r, count * element_bytes(type));
}

static const char *foreign_type_name(uint32_t type)
{
    static const char *const known[] = {
        [9] = "Q8_1", [15] = "Q8_K", [34] = "TQ1_0", [35] = "TQ2_0"};
    return type < COUNT_OF(known) && known[type] ? known[type] : "unknown";
}

/* A line for each type, and one that says what to look for instead. */
static void note_foreign_types(gguf *file)
{
    enum { MAX_TYPES = 8 };
    struct {
        const tensor *first;
        int n_others;
    } found[MAX_TYPES] = {0};
    for (const tensor *t = file->tensors; t < file->tensors + file->n_tensors; t++) {
        int i = 0;
        while (i < MAX_TYPES && found[i].first && found[i].first->type != t->type)
            i++;
        if (type_lookup(t->type) || i == MAX_TYPES)
            continue;
        if (found[i].first)
            found[i].n_others++;
        else
            found[i].first = t;
    }
    for (int i = 0; i < MAX_TYPES && found[i].first; i++) {
        const tensor *t = found[i].first;
        char others[32] = " has";
        if (found[i].n_others > 0)
            snprintf(others, sizeof others, " and %d more have", found[i].n_others);
        problems_add(&file->problems, "tensor %s%s the unsupported weight type %" PRIu32 " (%s)",
                     t->name, others, (uint32_t)t->type, foreign_type_name(t->type));
    }
    char readable[256] = "";
    for (uint32_t id = 0; id < UINT8_MAX; id++)
        if (type_lookup(id)) {
            size_t used = strlen(readable);
            snprintf(readable + used, sizeof readable - used, " %s", type_lookup(id)->name);
        }
    if (found[0].first)
        problems_add(&file->problems, "use a file made of these types:%s", readable);
}

static bool set_shape(const reader *r, tensor *t, const uint64_t sizes[MAX_RANK])
{
    const uint64_t max_values = (uint64_t)1 << 48;
    static const type_info foreign = {"", 1, 0};
    const type_info *info = type_lookup(t->type) ? type_lookup(t->type) : &foreign;
    uint64_t n_values = 1;
    for (int i = 0; i < MAX_RANK; i++) {
        if (sizes[i] == 0 || sizes[i] > INT32_MAX || sizes[i] > max_values / n_values)
            return corrupt(r, "tensor %s has a dimension of %" PRIu64, t->name, sizes[i]);
        n_values *= sizes[i];
    }
    if (sizes[0] % (uint64_t)info->block_values != 0)
        return corrupt(r, "tensor %s has rows of %" PRIu64 " values, not whole blocks of %s",
                       t->name, sizes[0], info->name);
    t->n_columns = (int64_t)sizes[0];
    t->n_rows = (int64_t)sizes[1];
    t->n_matrices = (int64_t)(sizes[2] * sizes[3]);
    t->row_bytes = sizes[0] / (size_t)info->block_values * (size_t)info->block_bytes;
    t->size_bytes = t->row_bytes * (n_values / sizes[0]);
    return true;
}

/* Leaves file_offset counting from the start of the data. */
static bool read_tensor(reader *r, tensor *t, char *name)
{
    gguf_string stored_name;
    uint32_t rank, type;
    uint64_t sizes[MAX_RANK] = {1, 1, 1, 1};
    if (!take_string(r, &stored_name) || !take(r, &rank, 4))
        return false;
    t->name = gguf_string_show(stored_name, name, GGUF_MAX_NAME_BYTES + 1);
    if (stored_name.length > GGUF_MAX_NAME_BYTES)
        return corrupt(r, "a tensor's name has %zu bytes (limit: %d)", stored_name.length,
                       GGUF_MAX_NAME_BYTES);
    if (rank > MAX_RANK)
        return corrupt(r, "tensor %s has %" PRIu32 " dimensions", name, rank);
    if (!take(r, sizes, rank * sizeof *sizes) || !take(r, &type, 4) || !take(r, &t->file_offset, 8))
        return false;
    t->type = (tensor_type)type;
    return set_shape(r, t, sizes);
}

static bool place_tensors(const reader *r)
{
    gguf *file = r->file;
    const gguf_value *stated = gguf_find(file, "general.alignment");
    int64_t alignment = DEFAULT_ALIGNMENT;
    if (stated && (!gguf_integer(stated, 0, &alignment) || alignment < MIN_ALIGNMENT ||
                   alignment > GGUF_MAX_ALIGNMENT || alignment % MIN_ALIGNMENT != 0))
        return corrupt(r, "general.alignment is not a multiple of %d up to %d", MIN_ALIGNMENT,
                       GGUF_MAX_ALIGNMENT);
    uint64_t start = round_up(file->header_bytes, (size_t)alignment);
    uint64_t end = 0;
    for (tensor *t = file->tensors; t < file->tensors + file->n_tensors; t++) {
        if (t->file_offset % (uint64_t)alignment != 0 || t->file_offset > INT64_MAX)
            return corrupt(r, "tensor %s is at the impossible offset %" PRIu64, t->name,
                           t->file_offset);
        t->file_offset += start;
        end = MAX_OF(end, t->file_offset + t->size_bytes);
    }
    if (end > file->size_bytes)
        return error_set(r->err, ERR_BAD_MODEL,
                         "%s is cut short: it has %zu bytes and its tensors need %" PRIu64
                         "; finish the download or download it again",
                         file->path, file->size_bytes, end);
    for (tensor *t = file->tensors; t < file->tensors + file->n_tensors; t++) {
        t->data = file->remote ? NULL : file->bytes + t->file_offset;
        t->fd = file->fd;
    }
    return true;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(((const tensor *)a)->name, ((const tensor *)b)->name);
}

void gguf_sort_tensors(gguf *file)
{
    qsort(file->tensors, (size_t)file->n_tensors, sizeof(tensor), compare_names);
}

static bool read_header(gguf *file, error *err)
{
    reader r = {.file = file, .err = err};
    if (!read_preamble(&r))
        return false;
    for (int i = 0; i < file->n_values; i++)
        if (!read_value(&r, &file->values[i]))
            return false;
    for (int i = 0; i < file->n_tensors; i++)
        if (!read_tensor(&r, &file->tensors[i],
                         file->names + (size_t)i * (GGUF_MAX_NAME_BYTES + 1)))
            return false;
    file->header_bytes = r.at;
    gguf_sort_tensors(file);
    for (int i = 1; i < file->n_tensors; i++)
        if (compare_names(&file->tensors[i - 1], &file->tensors[i]) == 0)
            return corrupt(&r, "two tensors are named %s", file->tensors[i].name);
    return place_tensors(&r);
}

static bool map_file(gguf *file, error *err)
{
    struct stat status;
    /* Without O_NONBLOCK, a named pipe would hang here. */
    file->fd = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file->fd < 0 || fstat(file->fd, &status) != 0)
        return error_set(err, ERR_IO, "cannot open the model %s: %s", file->path, strerror(errno));
    if (!S_ISREG(status.st_mode))
        return error_set(err, ERR_BAD_MODEL, "%s is %s; name a .gguf file", file->path,
                         S_ISDIR(status.st_mode) ? "a folder" : "not a regular file");
    if (status.st_size == 0)
        return true;
    void *bytes = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_SHARED, file->fd, 0);
    if (bytes == MAP_FAILED)
        return error_set(err, ERR_IO, "cannot map %s into memory: %s", file->path, strerror(errno));
    file->bytes = bytes;
    file->size_bytes = file->mapped_bytes = (size_t)status.st_size;
    return true;
}

static bool make_room_for_header(gguf *file, error *err)
{
    uint64_t size_bytes;
    if (!file->remote->measure(file->remote->context, file->path, &size_bytes, err))
        return false;
    size_t room_bytes = MIN_OF(size_bytes, GGUF_MAX_REMOTE_HEADER_BYTES);
    if (room_bytes > 0 && !(file->bytes = pages_allocate(room_bytes)))
        return error_no_memory(err);
    file->size_bytes = size_bytes;
    file->mapped_bytes = room_bytes;
    return true;
}

static gguf *new_file(const char *path)
{
    gguf *file = calloc(1, sizeof *file);
    char *copy = strdup(path);
    if (!file || !copy) {
        free(file);
        free(copy);
        return NULL;
    }
    *file = (gguf){.path = copy, .fd = -1};
    return file;
}

static bool hand_over(gguf *file, bool ok, gguf **out)
{
    *out = ok ? file : NULL;
    if (!ok)
        gguf_close(file);
    return ok;
}

bool gguf_open_shard(const char *path, const gguf_remote *remote, gguf **out, error *err)
{
    gguf *file = new_file(path);
    if (!file)
        return error_no_memory(err);
    file->remote = remote;
    bool has_bytes = remote ? make_room_for_header(file, err) : map_file(file, err);
    return hand_over(file, has_bytes && read_header(file, err), out);
}

static bool open_files(const char *path, const gguf_remote *remote, bool is_alone, gguf **out,
                       error *err)
{
    if (!gguf_open_shard(path, remote, out, err) ||
        !hand_over(*out, is_alone || gguf_add_shards(*out, err), out))
        return false;
    note_foreign_types(*out);
    return true;
}

bool gguf_open_partly(const char *path, gguf **out, error *err)
{
    return open_files(path, NULL, false, out, err);
}

typedef struct stand_in {
    struct stand_in *next;
    tensor tensor;
    char name[GGUF_MAX_NAME_BYTES + 1];
} stand_in;

struct stand_in_list {
    stand_in *first;
};

static bool allow_stand_ins(gguf **file, error *err)
{
    (*file)->stand_ins = calloc(1, sizeof(struct stand_in_list));
    return hand_over(*file, (*file)->stand_ins || error_no_memory(err), file);
}

bool gguf_open_part(const char *path, gguf **out, error *err)
{
    buffer chosen = {0};
    bool is_alone = gguf_choose_half(path, &chosen);
    bool ok = (!chosen.failed || error_no_memory(err)) &&
              open_files(chosen.data, NULL, is_alone, out, err);
    buffer_free(&chosen);
    return ok && allow_stand_ins(out, err);
}

bool gguf_open_remote(const char *path, const gguf_remote *remote, gguf **out, error *err)
{
    bool is_half = gguf_names_half(path);
    return open_files(path, remote, is_half, out, err) && (!is_half || allow_stand_ins(out, err));
}

const tensor *gguf_add_stand_in(const gguf *file, const char *name, int n_columns, int n_rows,
                                int n_matrices)
{
    stand_in *added = malloc(sizeof *added);
    if (!added)
        return NULL;
    *added = (stand_in){.next = file->stand_ins->first};
    snprintf(added->name, sizeof added->name, "%s", name);
    added->tensor = (tensor){added->name, TYPE_F32, n_columns, n_rows, n_matrices, .fd = -1};
    file->stand_ins->first = added;
    return &added->tensor;
}

bool gguf_has_stand_ins(const gguf *file)
{
    return file->stand_ins && file->stand_ins->first;
}

bool gguf_check(const gguf *file, error *err)
{
    if (!problems_exist(&file->problems))
        return true;
    error_format(err, ERR_BAD_MODEL, "%s cannot be used:", file->path);
    return problems_append(&file->problems, err);
}

bool gguf_open(const char *path, gguf **out, error *err)
{
    return gguf_open_partly(path, out, err) && hand_over(*out, gguf_check(*out, err), out);
}

bool gguf_open_memory(const char *name, const void *bytes, size_t size_bytes, gguf **out,
                      error *err)
{
    gguf *file = new_file(name);
    if (!file)
        return error_no_memory(err);
    file->bytes = bytes;
    file->size_bytes = size_bytes;
    bool ok = read_header(file, err);
    if (ok)
        note_foreign_types(file);
    return hand_over(file, ok && gguf_check(file, err), out);
}

void gguf_close(gguf *file)
{
    if (!file)
        return;
    for (int i = 0; i < file->n_other_shards; i++)
        gguf_close(file->other_shards[i]);
    free(file->other_shards);
    for (stand_in *s = file->stand_ins ? file->stand_ins->first : NULL, *next; s; s = next) {
        next = s->next;
        free(s);
    }
    free(file->stand_ins);
    if (file->mapped_bytes > 0)
        munmap((void *)file->bytes, file->mapped_bytes);
    if (file->fd >= 0)
        close(file->fd);
    free(file->values);
    free(file->tensors);
    free(file->names);
    free(file->path);
    free(file);
}

const gguf_value *gguf_find(const gguf *file, const char *key)
{
    for (int i = 0; i < file->n_values; i++)
        if (gguf_string_is(file->values[i].key, key))
            return &file->values[i];
    return NULL;
}

const tensor *gguf_find_tensor(const gguf *file, const char *name)
{
    tensor wanted = {.name = name};
    return bsearch(&wanted, file->tensors, (size_t)file->n_tensors, sizeof wanted, compare_names);
}

bool gguf_integer(const gguf_value *v, size_t index, int64_t *out)
{
    if (!v || index >= v->count || v->type == GGUF_F32 || v->type == GGUF_F64)
        return false;
    size_t size = element_bytes(v->type);
    if (size == 0)
        return false;
    uint64_t bits = 0;
    memcpy(&bits, v->data + index * size, size);
    bool is_signed = v->type == GGUF_I8 || v->type == GGUF_I16 || v->type == GGUF_I32;
    uint64_t sign = is_signed ? (uint64_t)1 << (8 * size - 1) : 0;
    if (v->type == GGUF_U64 && bits > INT64_MAX)
        return false;
    *out = (int64_t)((bits ^ sign) - sign);
    return true;
}

bool gguf_number(const gguf_value *v, size_t index, double *out)
{
    int64_t integer;
    float single;
    if (gguf_integer(v, index, &integer)) {
        *out = (double)integer;
        return true;
    }
    if (!v || index >= v->count)
        return false;
    if (v->type == GGUF_F32) {
        memcpy(&single, v->data + index * sizeof single, sizeof single);
        *out = single;
    }
    if (v->type == GGUF_F64)
        memcpy(out, v->data + index * sizeof *out, sizeof *out);
    return v->type == GGUF_F32 || v->type == GGUF_F64;
}

bool gguf_text(const gguf_value *v, gguf_string *out)
{
    if (!v || v->is_array || v->type != GGUF_STRING)
        return false;
    const uint8_t *cursor = v->data;
    *out = gguf_next_string(&cursor);
    return true;
}

gguf_string gguf_next_string(const uint8_t **cursor)
{
    uint64_t length;
    memcpy(&length, *cursor, sizeof length);
    gguf_string s = {(const char *)*cursor + sizeof length, length};
    *cursor += sizeof length + length;
    return s;
}

bool gguf_string_is(gguf_string s, const char *text)
{
    return s.length == strlen(text) && memcmp(s.bytes, text, s.length) == 0;
}

char *gguf_string_show(gguf_string s, char *out, size_t capacity)
{
    size_t n = MIN_OF(s.length, capacity - 1);
    for (size_t i = 0; i < n; i++)
        out[i] = (char)(s.bytes[i] >= ' ' && s.bytes[i] <= '~' ? s.bytes[i] : '?');
    out[n] = '\0';
    return out;
}
