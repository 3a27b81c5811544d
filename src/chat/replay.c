#include "chat/replay.h"

#include "base/util.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

enum { VERSION = 1, N_BUCKETS = 1 << 14, NAME_DIGITS = 32, BLOCK_BYTES = 4096 };

static const char magic[8] = {'R', 'Q', 'R', 'E', 'P', 'L', 'Y', '\n'};

/* The same in memory and on disk. */
typedef struct {
    char magic[8];
    uint32_t version, thinking;
    uint64_t checksum; /* of all that follows */
    uint64_t key[2], reasoning_hash, n_tokens;
    int32_t tokens[];
} record;

typedef struct entry {
    LIST_ENTRY(entry) in_bucket;
    TAILQ_ENTRY(entry) by_use;
    record *record;
} entry;

struct replay_map {
    replay_options options;
    const chat_template *chat;
    int n_vocab, folder; /* -1 for none */
    uint64_t vocabulary_hash;
    pthread_mutex_t lock;
    LIST_HEAD(, entry) buckets[N_BUCKETS];
    TAILQ_HEAD(, entry) by_use; /* oldest first */
    uint64_t memory_bytes, disk_bytes, n_writes;
};

typedef struct {
    char text[NAME_DIGITS + 32];
} file_name;

static size_t record_bytes(uint64_t n_tokens)
{
    return sizeof(record) + n_tokens * sizeof(int32_t);
}

static uint64_t checksum_of(const record *r)
{
    size_t skipped = offsetof(record, key);
    return XXH3_64bits_withSeed((const char *)r + skipped, record_bytes(r->n_tokens) - skipped,
                                r->thinking);
}

static void mix(uint64_t key[2], span text)
{
    XXH128_hash_t hash = XXH3_128bits_withSeed(text.data, text.size, key[0]);
    key[0] = hash.low64 ^ key[1];
    key[1] = hash.high64;
}

static span trimmed(span text)
{
    while (text.size > 0 && isspace((unsigned char)text.data[text.size - 1]))
        text.size--;
    while (text.size > 0 && isspace((unsigned char)text.data[0]))
        text = (span){text.data + 1, text.size - 1};
    return text;
}

/* `message` is, or would be, number `index` of the conversation. */
static void make_key(const replay_map *map, const conversation *c, size_t index,
                     const chat_message *message, uint64_t key[2])
{
    key[0] = map->vocabulary_hash;
    key[1] = message->n_calls;
    mix(key, message->n_calls ? trimmed(message->content) : message->content);
    for (size_t i = 0; i < message->n_calls; i++) {
        mix(key, message->calls[i].id);
        mix(key, message->calls[i].name);
    }
    if (message->n_calls == 0) {
        mix(key, message->reasoning);
        mix(key, index > 0 ? c->messages[index - 1].content : span_of(""));
    }
}

static file_name name_of(const uint64_t key[2])
{
    file_name name;
    snprintf(name.text, sizeof name.text, "%016" PRIx64 "%016" PRIx64, key[0], key[1]);
    return name;
}

static void warn(const replay_map *map, const file_name *name, const char *what, const char *why)
{
    char message[256];
    snprintf(message, sizeof message, "reply record %s %s: %s", name->text, what, why);
    if (map->options.warn)
        map->options.warn(map->options.warn_context, message);
}

typedef struct {
    file_name name;
    time_t used;
    uint64_t bytes;
} stored_file;

static int compare_use(const void *a, const void *b)
{
    time_t left = ((const stored_file *)a)->used, right = ((const stored_file *)b)->used;
    return (left > right) - (left < right);
}

/* Deletes the least recently used files, other processes' too, and returns the bytes left. */
static uint64_t trim_folder(const replay_map *map, uint64_t limit)
{
    int descriptor = openat(map->folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *folder = descriptor < 0 ? NULL : fdopendir(descriptor);
    stored_file *files = NULL;
    size_t n_files = 0, capacity = 0;
    uint64_t total = 0;
    for (struct dirent *found; folder && (found = readdir(folder));) {
        struct stat status;
        size_t length = strlen(found->d_name);
        if (strspn(found->d_name, "0123456789abcdef") != NAME_DIGITS ||
            length >= sizeof(file_name) || fstatat(map->folder, found->d_name, &status, 0) != 0 ||
            !array_reserve(&files, &capacity, n_files + 1, sizeof *files))
            continue;
        files[n_files] =
            (stored_file){.used = status.st_mtime, .bytes = round_up(status.st_size, BLOCK_BYTES)};
        memcpy(files[n_files].name.text, found->d_name, length + 1);
        total += files[n_files++].bytes;
    }
    if (files)
        qsort(files, n_files, sizeof *files, compare_use);
    for (size_t i = 0; files && i < n_files && total > limit; i++) {
        unlinkat(map->folder, files[i].name.text, 0);
        total -= files[i].bytes;
    }
    free(files);
    if (folder)
        closedir(folder);
    else if (descriptor >= 0)
        close(descriptor);
    return total;
}

static void write_record(replay_map *map, const record *r)
{
    size_t n_bytes = record_bytes(r->n_tokens);
    uint64_t n_used = round_up(n_bytes, BLOCK_BYTES), limit = map->options.disk_bytes;
    if (map->folder < 0 || n_used > limit)
        return;
    pthread_mutex_lock(&map->lock);
    if (map->disk_bytes + n_used > limit) /* well under it, so that the next scan is far off */
        map->disk_bytes = trim_folder(map, (limit - n_used) / 4 * 3);
    map->disk_bytes += n_used;
    unsigned serial = map->n_writes++;
    pthread_mutex_unlock(&map->lock);

    file_name name = name_of(r->key), partial = name;
    snprintf(partial.text + NAME_DIGITS, sizeof partial.text - NAME_DIGITS, ".%d.%u", (int)getpid(),
             serial);
    int file = openat(map->folder, partial.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file >= 0)
        errno = ENOSPC; /* a short write sets none */
    bool ok = file >= 0 && write(file, r, n_bytes) == (ssize_t)n_bytes;
    ok = file >= 0 && close(file) == 0 && ok &&
         renameat(map->folder, partial.text, map->folder, name.text) == 0;
    if (!ok) {
        warn(map, &name, "was not written", strerror(errno));
        unlinkat(map->folder, partial.text, 0);
    }
}

static const char *find_fault(const replay_map *map, const record *r, size_t n_bytes,
                              const uint64_t key[2])
{
    if (n_bytes < sizeof *r || memcmp(r->magic, magic, sizeof magic) != 0)
        return "it is cut short or not a reply record";
    if (r->version != VERSION)
        return "its format version is unknown to this release";
    if (r->n_tokens > n_bytes || record_bytes(r->n_tokens) != n_bytes ||
        r->checksum != checksum_of(r) || memcmp(r->key, key, sizeof r->key) != 0)
        return "its checksum is wrong";
    for (size_t i = 0; i < r->n_tokens; i++)
        if (r->tokens[i] < 0 || r->tokens[i] >= map->n_vocab)
            return "it holds a token outside the vocabulary";
    return NULL;
}

static record *read_record(const replay_map *map, const uint64_t key[2])
{
    file_name name = name_of(key);
    int file = map->folder < 0 ? -1 : openat(map->folder, name.text, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return NULL;
    struct stat status;
    bool fits = fstat(file, &status) == 0 && status.st_size <= REPLAY_MEMORY_BYTES;
    record *r = fits ? calloc(1, status.st_size + sizeof *r) : NULL;
    const char *fault = r && read(file, r, status.st_size) == status.st_size
                            ? find_fault(map, r, status.st_size, key)
                            : "it cannot be read";
    close(file);
    if (!fault)
        return r;
    warn(map, &name, "was not used", fault);
    free(r);
    return NULL;
}

static entry *find_entry(replay_map *map, const uint64_t key[2])
{
    entry *e = LIST_FIRST(&map->buckets[key[0] % N_BUCKETS]);
    while (e && memcmp(e->record->key, key, sizeof e->record->key) != 0)
        e = LIST_NEXT(e, in_bucket);
    return e;
}

static void remove_entry(replay_map *map, entry *e)
{
    map->memory_bytes -= sizeof *e + record_bytes(e->record->n_tokens);
    LIST_REMOVE(e, in_bucket);
    TAILQ_REMOVE(&map->by_use, e, by_use);
    free(e->record);
    free(e);
}

static void trim_memory(replay_map *map, uint64_t limit)
{
    for (entry *e = TAILQ_FIRST(&map->by_use), *next; e && map->memory_bytes > limit; e = next) {
        next = TAILQ_NEXT(e, by_use);
        remove_entry(map, e);
    }
}

/* Takes over the record. */
static void remember(replay_map *map, record *r)
{
    entry *e = calloc(1, sizeof *e);
    if (!e) {
        free(r);
        return;
    }
    e->record = r;
    pthread_mutex_lock(&map->lock);
    entry *old = find_entry(map, r->key);
    LIST_INSERT_HEAD(&map->buckets[r->key[0] % N_BUCKETS], e, in_bucket);
    TAILQ_INSERT_TAIL(&map->by_use, e, by_use);
    map->memory_bytes += sizeof *e + record_bytes(r->n_tokens);
    if (old)
        remove_entry(map, old);
    trim_memory(map, REPLAY_MEMORY_BYTES);
    pthread_mutex_unlock(&map->lock);
}

bool replay_open(const chat_template *chat, const replay_options *options, replay_map **out,
                 error *err)
{
    replay_map *map = calloc(1, sizeof *map);
    if (!map)
        return error_no_memory(err);
    map->options = *options;
    map->chat = chat;
    map->folder = -1;
    if (options->disk_dir) {
        if (mkdir(options->disk_dir, 0700) == 0 || errno == EEXIST)
            map->folder = open(options->disk_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        if (map->folder < 0) {
            error_format(err, ERR_IO, "cannot use %s: %s", options->disk_dir, strerror(errno));
            free(map);
            return false;
        }
        map->disk_bytes = trim_folder(map, options->disk_bytes);
    }
    map->n_vocab = tokenizer_size(chat->tokenizer);
    for (int32_t id = 0; id < map->n_vocab; id++) {
        span text = tokenizer_bytes(chat->tokenizer, id);
        map->vocabulary_hash = XXH3_64bits_withSeed(text.data, text.size, map->vocabulary_hash);
    }
    pthread_mutex_init(&map->lock, NULL);
    TAILQ_INIT(&map->by_use);
    *out = map;
    return true;
}

void replay_close(replay_map *map)
{
    if (!map)
        return;
    trim_memory(map, 0);
    if (map->folder >= 0)
        close(map->folder);
    pthread_mutex_destroy(&map->lock);
    free(map);
}

void replay_store(replay_map *map, const conversation *c, const chat_message *message)
{
    sampled_tokens sampled = message->sampled;
    record *r = sampled.count > 0 ? calloc(1, record_bytes(sampled.count)) : NULL;
    if (!r)
        return;
    memcpy(r->magic, magic, sizeof magic);
    r->version = VERSION;
    r->thinking = sampled.thinking;
    make_key(map, c, c->n_messages, message, r->key);
    r->reasoning_hash = XXH3_64bits(message->reasoning.data, message->reasoning.size);
    r->n_tokens = sampled.count;
    memcpy(r->tokens, sampled.ids, sampled.count * sizeof *sampled.ids);
    r->checksum = checksum_of(r);
    write_record(map, r);
    remember(map, r);
}

static bool reasoning_ends_with(const chat_template *chat, const record *r, span text)
{
    size_t end = 0;
    while (r->thinking && end < r->n_tokens && r->tokens[end] != chat->marker_ids[MARKER_THINK_END])
        end++;
    while (text.size > 0 && end > 0) {
        span bytes = tokenizer_bytes(chat->tokenizer, r->tokens[--end]);
        size_t n_bytes = MIN_OF(bytes.size, text.size);
        text.size -= n_bytes;
        if (memcmp(text.data + text.size, bytes.data + bytes.size - n_bytes, n_bytes) != 0)
            return false;
    }
    return text.size == 0;
}

/* Clients leave the reasoning out, and OpenAI's SDK keeps only its last chunk. Any other change to
 * it stands. */
static bool apply(const replay_map *map, const record *r, conversation *c, size_t index, error *err)
{
    span reasoning = c->messages[index].reasoning;
    if (XXH3_64bits(reasoning.data, reasoning.size) != r->reasoning_hash &&
        !reasoning_ends_with(map->chat, r, reasoning))
        return true;
    return conversation_set_sampled(c, index, (sampled_tokens){r->tokens, r->n_tokens, r->thinking},
                                    err);
}

static bool restore_message(replay_map *map, conversation *c, size_t index, error *err)
{
    uint64_t key[2];
    make_key(map, c, index, &c->messages[index], key);
    pthread_mutex_lock(&map->lock);
    entry *e = find_entry(map, key);
    if (e) {
        TAILQ_REMOVE(&map->by_use, e, by_use);
        TAILQ_INSERT_TAIL(&map->by_use, e, by_use);
    }
    bool ok = !e || apply(map, e->record, c, index, err);
    pthread_mutex_unlock(&map->lock);

    record *r = e ? NULL : read_record(map, key);
    if ((e || r) && map->folder >= 0)
        utimensat(map->folder, name_of(key).text, NULL, 0);
    if (r) {
        ok = apply(map, r, c, index, err);
        remember(map, r);
    }
    return ok;
}

bool replay_restore(replay_map *map, conversation *c, error *err)
{
    for (size_t i = 0; i + c->continue_last < c->n_messages; i++)
        if (c->messages[i].role == ROLE_ASSISTANT && !restore_message(map, c, i, err))
            return false;
    return true;
}
