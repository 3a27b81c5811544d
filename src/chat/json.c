#include "chat/json.h"

#include "chat/utf8.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* json-c checks the structure, but is lax or lossy about single values. So each is checked here
 * first, and respelled in a copy where json-c would misread it. */
typedef struct {
    span text;
    size_t at;
    buffer copy;
    const char *fault;
} scanner;

/* Marks an integer beyond 64 bits. json-c keeps a double's spelling, and no other has this E. */
static const char big_integer_suffix[] = "E0";

static int peek(const scanner *s, size_t ahead)
{
    return s->at + ahead < s->text.size ? (unsigned char)s->text.data[s->at + ahead] : 0;
}

static bool is_one_of(int c, const char *set)
{
    return c != 0 && strchr(set, c);
}

static void keep(scanner *s, size_t size)
{
    buffer_add(&s->copy, s->text.data + s->at, size);
    s->at += size;
}

static size_t skip_digits(const scanner *s, size_t ahead)
{
    while (isdigit(peek(s, ahead)))
        ahead++;
    return ahead;
}

static void scan_number(scanner *s)
{
    size_t first = peek(s, 0) == '-', integer_end = skip_digits(s, first), end = integer_end;
    bool ok = end > first && (peek(s, first) != '0' || end == first + 1);
    if (peek(s, end) == '.') {
        ok &= isdigit(peek(s, end + 1)) != 0;
        end = skip_digits(s, end + 1);
    }
    size_t exponent = end;
    if (is_one_of(peek(s, end), "eE")) {
        end += 1 + is_one_of(peek(s, end + 1), "+-");
        ok &= isdigit(peek(s, end)) != 0;
        end = skip_digits(s, end);
    }
    if (!ok || peek(s, end) == '-') {
        s->fault = "a malformed number";
        return;
    }
    keep(s, end);
    if (s->copy.failed)
        return;
    char *number = s->copy.data + s->copy.size - end;
    if (exponent < end)
        number[exponent] = 'e';
    errno = 0;
    if (end > integer_end) {
        if (isinf(strtod(number, NULL)))
            s->fault = "a number too large for a double";
        return;
    }
    (void)(first ? (uint64_t)strtoll(number, NULL, 10) : strtoull(number, NULL, 10));
    if (errno == ERANGE)
        buffer_add_string(&s->copy, big_integer_suffix);
}

/* The value of the \uXXXX that starts `ahead`, or -1. */
static long escaped_unit(const scanner *s, size_t ahead)
{
    char hex[5] = "";
    if (peek(s, ahead) != '\\' || peek(s, ahead + 1) != 'u')
        return -1;
    for (size_t i = 0; i < 4; i++) {
        hex[i] = (char)peek(s, ahead + 2 + i);
        if (!isxdigit((unsigned char)hex[i]))
            return -1;
    }
    return strtol(hex, NULL, 16);
}

/* json-c 0.16 mangles some valid pairs, so they are decoded here. */
static void scan_surrogate(scanner *s, long high)
{
    long low = escaped_unit(s, 6);
    if (high >= 0xDC00 || low < 0xDC00 || low > 0xDFFF) {
        buffer_add_string(&s->copy, "\xEF\xBF\xBD");
        s->at += 6;
        return;
    }
    utf8_add(&s->copy, (uint32_t)(0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00)));
    s->at += 12;
}

static void scan_string(scanner *s)
{
    bool has_nul = false;
    keep(s, 1);
    while (!s->fault && peek(s, 0) != '"') {
        size_t plain = 0;
        while (peek(s, plain) >= ' ' && peek(s, plain) != '"' && peek(s, plain) != '\\')
            plain++;
        long unit = escaped_unit(s, 0);
        has_nul |= unit == 0;
        if (plain > 0)
            keep(s, plain);
        else if (unit >= 0xD800 && unit <= 0xDFFF)
            scan_surrogate(s, unit);
        else if (unit >= 0 || (peek(s, 0) == '\\' && is_one_of(peek(s, 1), "\"\\/bfnrt")))
            keep(s, 2);
        else
            s->fault = s->at == s->text.size ? "an unfinished string"
                       : peek(s, 0) == '\\'  ? "an unknown escape"
                                             : "a raw control character in a string";
    }
    if (s->fault)
        return;
    for (keep(s, 1); is_one_of(peek(s, 0), " \t\r\n");)
        keep(s, 1);
    if (has_nul && peek(s, 0) == ':')
        s->fault = "a key that holds \\u0000";
}

static void scan_word(scanner *s)
{
    span word = {s->text.data + s->at, 0};
    while (isalpha(peek(s, word.size)))
        word.size++;
    if (span_equal(word, span_of("true")) || span_equal(word, span_of("false")) ||
        span_equal(word, span_of("null")))
        keep(s, word.size);
    else
        s->fault = "an unexpected character";
}

/* Separators and short whole numbers, of which a prompt's token ids are, need no closer look. */
static size_t count_plain(const scanner *s)
{
    enum { SAFE_DIGITS = 18 };
    size_t n = 0;
    for (size_t end = 0;; n = ++end) {
        end = peek(s, n) == '0' ? n + 1 : skip_digits(s, n);
        if (end - n > SAFE_DIGITS || (peek(s, end) != ',' && peek(s, end) != ' '))
            return n;
    }
}

static bool scan(scanner *s, error *err)
{
    int depth = 0;
    while (!s->fault && s->at < s->text.size) {
        int c = peek(s, 0);
        depth += is_one_of(c, "[{") - is_one_of(c, "]}");
        if (depth > JSON_MAX_DEPTH)
            return error_set(err, ERR_INPUT, "the JSON is nested deeper than the limit of %d",
                             JSON_MAX_DEPTH);
        size_t n_plain = count_plain(s);
        if (n_plain > 0)
            keep(s, n_plain);
        else if (c == '"')
            scan_string(s);
        else if (c == '-' || isdigit(c))
            scan_number(s);
        else if (is_one_of(c, "[]{},: \t\r\n"))
            keep(s, 1);
        else
            scan_word(s);
    }
    if (s->fault)
        return error_set(err, ERR_INPUT, "invalid JSON: %s at offset %zu", s->fault, s->at);
    buffer_add(&s->copy, "", 1); /* tells json-c that a last number has ended */
    return !s->copy.failed || error_no_memory(err);
}

static bool build(span text, json_object **out, error *err)
{
    json_tokener *parser = json_tokener_new_ex(JSON_MAX_DEPTH + 1);
    if (!parser)
        return error_no_memory(err);
    json_tokener_set_flags(parser, JSON_TOKENER_STRICT);
    *out = json_tokener_parse_ex(parser, text.data, (int)text.size);
    enum json_tokener_error fault = json_tokener_get_error(parser);
    size_t offset = json_tokener_get_parse_end(parser);
    json_tokener_free(parser);
    if (fault == json_tokener_success && !*out &&
        *span_trim(text).data != 'n') /* json-c's way to say so */
        return error_no_memory(err);
    return fault == json_tokener_success ||
           error_set(err, ERR_INPUT, "invalid JSON: %s near offset %zu",
                     json_tokener_error_desc(fault), offset);
}

bool json_parse(span text, json_object **out, error *err)
{
    *out = NULL;
    if (text.size > JSON_MAX_BYTES)
        return error_set(err, ERR_INPUT, "the JSON is longer than the limit of %d MiB",
                         JSON_MAX_BYTES >> 20);
    scanner s = {.text = text, .at = text.size - span_without_mark(text).size};
    bool ok =
        utf8_check(text, "the JSON", err) && scan(&s, err) && build(buffer_span(&s.copy), out, err);
    buffer_free(&s.copy);
    return ok;
}

json_size json_measure(span text)
{
    /* As measured with json-c 0.16. An object starts with a table of 16, and an array with 32. */
    enum { VALUE_BYTES = 100, MEMBER_BYTES = 150, OBJECT_BYTES = 800, ARRAY_BYTES = 400 };
    static const uint16_t bytes_of[256] = {
        ['{'] = OBJECT_BYTES, ['['] = ARRAY_BYTES, [':'] = MEMBER_BYTES, [','] = VALUE_BYTES};
    json_size size = {1, text.size};
    bool in_string = false;
    for (size_t i = 0; i < text.size; i++) {
        unsigned char c = (unsigned char)text.data[i];
        if (c == '\\' || c == '"') {
            i += c == '\\';
            in_string ^= c == '"';
        } else if (!in_string) {
            size.n_values += (bytes_of[c] > 0) & (c != ':');
            size.memory_bytes += bytes_of[c];
        }
    }
    return size;
}

span json_spell(char byte, char room[8])
{
    static const char escaped[] = "\"\\\n\r\t\b\f", letters[] = "\"\\nrtbf";
    room[0] = byte;
    if ((unsigned char)byte >= ' ' && byte != '"' && byte != '\\')
        return (span){room, 1};
    room[0] = '\\';
    if (!is_one_of(byte, escaped))
        return (span){room, (size_t)snprintf(room, 8, "\\u%04x", byte & 31)};
    room[1] = letters[strchr(escaped, byte) - escaped];
    return (span){room, 2};
}

void json_dump_string(span text, buffer *out)
{
    buffer_add(out, "\"", 1);
    for (size_t i = 0; i < text.size; i++) {
        char room[8];
        span spelling = json_spell(text.data[i], room);
        buffer_add(out, spelling.data, spelling.size);
    }
    buffer_add(out, "\"", 1);
}

/* The fewest digits that read back as x, and the power of ten of the first. */
static int shortest_digits(double x, char digits[24])
{
    for (int n = 1;; n++) {
        char text[48], *at = text;
        uint64_t mantissa = 0;
        snprintf(text, sizeof text, "%.*e", n - 1, x);
        for (; *at != 'e'; at++)
            mantissa = isdigit((unsigned char)*at) ? 10 * mantissa + (*at - '0') : mantissa;
        int last_power = (int)strtol(at + 1, NULL, 10) - (n - 1);
        /* At a power of two, the next decimal up can read back when the nearest does not. */
        for (uint64_t m = mantissa; m <= mantissa + 1; m++) {
            snprintf(text, sizeof text, "%" PRIu64 "e%d", m, last_power);
            if (strtod(text, NULL) == x || n == 17)
                return last_power + snprintf(digits, 24, "%" PRIu64, m) - 1;
        }
    }
}

static void dump_double(double x, buffer *out)
{
    static const char zeros[] = "0000000000000000";
    if (!isfinite(x)) { /* only a value that we built ourselves; JSON has no spelling for it */
        buffer_add_string(out, "null");
        return;
    }
    char digits[24];
    int power = shortest_digits(fabs(x), digits), n = (int)strlen(digits);
    buffer_add_string(out, signbit(x) ? "-" : "");
    if (power < -4 || power >= 16)
        buffer_format(out, "%c%s%se%+03d", digits[0], n > 1 ? "." : "", digits + 1, power);
    else if (power < 0)
        buffer_format(out, "0.%.*s%s", -power - 1, zeros, digits);
    else if (n > power + 1)
        buffer_format(out, "%.*s.%s", power + 1, digits, digits + power + 1);
    else
        buffer_format(out, "%s%.*s.0", digits, power + 1 - n, zeros);
}

static void dump_number(json_object *value, buffer *out)
{
    const char *spelling = json_object_get_userdata(value);
    const char *suffix = spelling ? strstr(spelling, big_integer_suffix) : NULL;
    if (suffix)
        buffer_add(out, spelling, (size_t)(suffix - spelling));
    else if (json_object_is_type(value, json_type_double))
        dump_double(json_object_get_double(value), out);
    else if (json_object_get_int64(value) < 0)
        buffer_format(out, "%" PRId64, json_object_get_int64(value));
    else
        buffer_format(out, "%" PRIu64, json_object_get_uint64(value));
}

static void dump_object(json_object *object, buffer *out)
{
    const char *separator = "";
    json_object_iter member;
    buffer_add(out, "{", 1);
    json_object_object_foreachC(object, member)
    {
        buffer_add_string(out, separator);
        json_dump_string(span_of(member.key), out);
        buffer_add(out, ": ", 2);
        json_dump(member.val, out);
        separator = ", ";
    }
    buffer_add(out, "}", 1);
}

void json_dump(json_object *value, buffer *out)
{
    switch (json_object_get_type(value)) {
    case json_type_null:
        buffer_add_string(out, "null");
        break;
    case json_type_boolean:
        buffer_add_string(out, json_object_get_boolean(value) ? "true" : "false");
        break;
    case json_type_string:
        json_dump_string(json_text(value), out);
        break;
    case json_type_object:
        dump_object(value, out);
        break;
    case json_type_array:
        buffer_add(out, "[", 1);
        for (size_t i = 0; i < json_object_array_length(value); i++) {
            buffer_add_string(out, i ? ", " : "");
            json_dump(json_object_array_get_idx(value, i), out);
        }
        buffer_add(out, "]", 1);
        break;
    default:
        dump_number(value, out);
    }
}

json_object *json_member(json_object *object, const char *key)
{
    json_object *member = NULL;
    json_object_object_get_ex(object, key, &member);
    return member;
}

bool json_typed_member(json_object *object, const char *key, json_type type, json_object **out,
                       error *err)
{
    static const char *const names[] = {
        [json_type_null] = "null",        [json_type_boolean] = "true or false",
        [json_type_double] = "a number",  [json_type_int] = "an integer",
        [json_type_object] = "an object", [json_type_array] = "an array",
        [json_type_string] = "a string",
    };
    *out = json_member(object, key);
    json_type found = json_object_get_type(*out);
    return !*out || found == type || (type == json_type_double && found == json_type_int) ||
           error_set(err, ERR_INPUT, "\"%s\" must be %s, not %s", key, names[type], names[found]);
}

span json_text(json_object *value)
{
    if (!json_object_is_type(value, json_type_string))
        return (span){"", 0};
    return (span){json_object_get_string(value), (size_t)json_object_get_string_len(value)};
}
