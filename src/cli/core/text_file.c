#include "cli/core/text_file.h"

#include "base/util.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <unistd.h>

enum { BLOCK_BYTES = 16384, SNIFF_BYTES = 4 };

typedef struct {
    const char *name;
    int fd;
    const char *encoding; /* NULL until the first bytes are in */
    iconv_t converter;
    bool converting, started, after_return, ended;
    char raw[BLOCK_BYTES]; /* read, not yet converted */
    size_t n_raw;
} text_reader;

const char *text_file_name(const char *path)
{
    return strcmp(path, "-") == 0 ? "standard input" : path;
}

static bool reader_open(text_reader *r, const char *path, error *err)
{
    *r = (text_reader){.name = text_file_name(path)};
    r->fd = strcmp(path, "-") == 0 ? dup(STDIN_FILENO) : open(path, O_RDONLY);
    return r->fd >= 0 || error_set(err, ERR_IO, "cannot open %s: %s", r->name, strerror(errno));
}

static void reader_close(text_reader *r)
{
    if (r->converting)
        iconv_close(r->converter);
    close(r->fd);
}

/* By the byte-order mark, or without one by the zero halves of the first two characters. */
static const char *sniff_encoding(const char *b, size_t size)
{
    if (size >= 4 && memcmp(b, "\xFF\xFE\0\0", 4) == 0)
        return "UTF-32LE";
    if (size >= 4 && memcmp(b, "\0\0\xFE\xFF", 4) == 0)
        return "UTF-32BE";
    if ((size >= 2 && memcmp(b, "\xFF\xFE", 2) == 0) || (size >= 4 && b[0] && !b[1] && !b[3]))
        return "UTF-16LE";
    if ((size >= 2 && memcmp(b, "\xFE\xFF", 2) == 0) || (size >= 4 && !b[0] && b[1] && !b[2]))
        return "UTF-16BE";
    return "UTF-8";
}

static bool choose_encoding(text_reader *r, error *err)
{
    r->encoding = sniff_encoding(r->raw, r->n_raw);
    if (strcmp(r->encoding, "UTF-8") == 0)
        return true;
    r->converter = iconv_open("UTF-8", r->encoding);
    r->converting = (intptr_t)r->converter != -1;
    return r->converting ||
           error_set(err, ERR_UNSUPPORTED, "this system cannot read %s; save %s as UTF-8",
                     r->encoding, r->name);
}

static void add_plain(text_reader *r, char *text, size_t size, buffer *out)
{
    size_t first = !r->started && size >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    size_t n_kept = 0;
    r->started |= size > 0;
    for (size_t i = first; i < size; i++) {
        char c = text[i];
        if (c != '\n' || !r->after_return)
            text[n_kept++] = c == '\r' ? '\n' : c;
        r->after_return = c == '\r';
    }
    buffer_add(out, text, n_kept);
}

static bool convert(text_reader *r, buffer *out, error *err)
{
    char plain[2 * BLOCK_BYTES], *from = r->raw, *to = plain;
    size_t room = sizeof plain;
    /* EINVAL is a character that the next block completes. */
    if (iconv(r->converter, &from, &r->n_raw, &to, &room) == (size_t)-1 &&
        (errno != EINVAL || r->ended))
        return error_set(err, ERR_INPUT, "%s starts as %s but is damaged; save it again as UTF-8",
                         r->name, r->encoding);
    memmove(r->raw, from, r->n_raw);
    add_plain(r, plain, sizeof plain - room, out);
    return true;
}

/* Appends what one read() gives. */
static bool reader_advance(text_reader *r, buffer *out, error *err)
{
    ssize_t size = read(r->fd, r->raw + r->n_raw, sizeof r->raw - r->n_raw);
    if (size < 0)
        return error_set(err, errno == EINTR ? ERR_CANCELLED : ERR_IO, "cannot read %s: %s",
                         r->name, strerror(errno));
    r->n_raw += (size_t)size;
    r->ended = size == 0;
    if (!r->encoding && r->n_raw < SNIFF_BYTES && !r->ended)
        return true;
    if (!r->encoding && !choose_encoding(r, err))
        return false;
    if (!r->converting) {
        add_plain(r, r->raw, r->n_raw, out);
        r->n_raw = 0;
    } else if (!convert(r, out, err)) {
        return false;
    }
    if (out->size > TEXT_FILE_MAX_BYTES)
        return error_set(err, ERR_INPUT, "%s is longer than the limit of %d MiB", r->name,
                         TEXT_FILE_MAX_BYTES >> 20);
    return !out->failed || error_no_memory(err);
}

bool text_file_read(const char *path, buffer *out, error *err)
{
    text_reader r;
    if (!reader_open(&r, path, err))
        return false;
    bool ok = true;
    while (ok && !r.ended)
        ok = reader_advance(&r, out, err);
    reader_close(&r);
    return ok;
}

static bool is_blank(span line)
{
    while (line.size > 0 && isspace((unsigned char)line.data[line.size - 1]))
        line.size--;
    return line.size == 0;
}

bool text_file_each_line(const char *path, bool (*on_line)(void *context, span line, error *err),
                         void *context, error *err)
{
    text_reader r;
    if (!reader_open(&r, path, err))
        return false;
    buffer text = {0};
    bool ok = true;
    for (size_t number = 1; ok && !r.ended;) {
        size_t start = 0, at = text.size;
        ok = reader_advance(&r, &text, err);
        if (r.ended)
            buffer_add(&text, "\n", 1);
        for (; ok && at < text.size; at++) {
            if (text.data[at] != '\n')
                continue;
            span line = {text.data + start, at - start};
            ok = is_blank(line) || on_line(context, line, err) ||
                 error_set(err, err->code, "%s, line %zu: %s", r.name, number, err->message);
            start = at + 1;
            number++;
        }
        if (start > 0)
            memmove(text.data, text.data + start, text.size -= start);
    }
    buffer_free(&text);
    reader_close(&r);
    return ok;
}
