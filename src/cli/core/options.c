#include "cli/core/options.h"

#include "base/buffer.h"
#include "base/util.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>

typedef enum {
    KIND_FLAG,
    KIND_TEXT,
    KIND_CHOICE, /* one of the words that `value` lists */
    KIND_SEED,
    KIND_COUNT, /* 8k and 1M are powers of two */
    KIND_LIST,  /* of counts */
    KIND_BYTES,
    KIND_REAL,
    KIND_REFUSED, /* known, but not in this version; `help` says so */
} option_kind;

typedef struct {
    const char *name, *value; /* "-m, --model" and "FILE", as the help shows them */
    unsigned commands;
    option_kind kind;
    size_t offset;
    double min, max;
    const char *fallback; /* the default, as a user would type it */
    const char *help;
} option_row;

enum {
    SERVERS = COMMAND_SERVE | COMMAND_SCRIPTED,
    GENERATORS = COMMAND_CHAT | SERVERS,
    RUNNERS = GENERATORS | COMMAND_INSPECT | COMMAND_BENCH | COMMAND_LOGITS,
    CONVERTERS = COMMAND_TOKENIZE | COMMAND_RENDER,
    ALL = RUNNERS | CONVERTERS | COMMAND_SELFTEST,
    MAX_COUNT = 1 << 30,
};

#define FLAG(field) KIND_FLAG, offsetof(options, field), 0, 0, NULL
#define TEXT(field, fallback) KIND_TEXT, offsetof(options, field), 0, 0, fallback
#define CHOICE(field, fallback) KIND_CHOICE, offsetof(options, field), 0, 0, fallback
#define NUMBER(kind, field, min, max, fallback) kind, offsetof(options, field), min, max, fallback
#define REFUSED KIND_REFUSED, 0, 0, 0, NULL

static const option_row table[] = {
    {"-m, --model", "FILE", RUNNERS | CONVERTERS, TEXT(model, NULL), "the model, a GGUF file"},

    {"-p, --prompt", "TEXT", COMMAND_CHAT, TEXT(prompt, NULL), "answer this and exit"},
    {"--prompt-file", "FILE", COMMAND_CHAT, TEXT(prompt_file, NULL),
     "read the prompt from a file, or from standard input with -"},
    {"--system", "TEXT", COMMAND_CHAT, TEXT(system, NULL), "the system message"},
    {"--think", NULL, GENERATORS, FLAG(think), "reason before answering (the default)"},
    {"--nothink", NULL, GENERATORS, FLAG(nothink), "answer at once"},
    {"--think-max", NULL, GENERATORS, FLAG(think_max), "the same as --effort max"},
    {"--effort", "low|high|max", GENERATORS, CHOICE(effort, NULL),
     "how hard to reason (default: low; high in the server)"},
    {"-n, --max-tokens", "N", GENERATORS, NUMBER(KIND_COUNT, max_tokens, 1, MAX_COUNT, NULL),
     "longest reply, reasoning included (default: the room left; 8k to 128k in the server)"},
    {"--temp", "T", GENERATORS, NUMBER(KIND_REAL, temperature, 0, 100, "1"),
     "temperature; 0 always takes the likeliest token"},
    {"--top-k", "N", COMMAND_CHAT, NUMBER(KIND_COUNT, top_k, 0, MAX_COUNT, "0"),
     "keep the N likeliest tokens; 0 keeps all"},
    {"--top-p", "P", COMMAND_CHAT, NUMBER(KIND_REAL, top_p, 0, 1, "1"),
     "keep the likeliest tokens that sum to P"},
    {"--min-p", "P", COMMAND_CHAT, NUMBER(KIND_REAL, min_p, 0, 1, "0"),
     "drop tokens under P times the likeliest"},
    {"--seed", "N", COMMAND_CHAT, NUMBER(KIND_SEED, seed, 0, 0, NULL),
     "make the sampling repeatable"},

    {"--host", "HOST", SERVERS, TEXT(host, "127.0.0.1"), "the address to listen on"},
    {"--port", "N", SERVERS, NUMBER(KIND_COUNT, port, 0, 65535, "8000"), "the port to listen on"},
    {"--api-key", "KEY", SERVERS, TEXT(api_key, NULL), "ask clients for this key"},
    {"--cors", "A,B", SERVERS, TEXT(cors, NULL), "origins whose web pages may use it, or *"},
    {"--allow-host", "A,B", SERVERS, TEXT(allow_host, NULL),
     "more Host names to take on loopback, such as a proxy's"},
    {"--parallel", "N", SERVERS, NUMBER(KIND_COUNT, parallel, 1, 16, "16"),
     "requests that run at once"},
    {"--queue", "N", SERVERS, NUMBER(KIND_COUNT, queue, 1, 4096, "256"), "requests that may wait"},
    {"--thinking-budget", "N", SERVERS, NUMBER(KIND_COUNT, thinking_budget, 1, MAX_COUNT, NULL),
     "close the reasoning after N tokens"},
    {"--no-repetition-guard", NULL, GENERATORS, FLAG(no_repetition_guard),
     "let a reply repeat itself up to its limit"},
    {"--no-tool-mask", NULL, SERVERS, FLAG(no_tool_mask),
     "let the model write broken calls, which then fail"},
    {"--trace", NULL, SERVERS, FLAG(trace), "log prompts and replies too"},
    {"--script", "FILE", COMMAND_SCRIPTED, TEXT(script, NULL),
     "the replies to give, one JSON string a line"},

    {"--depth", "A,B", COMMAND_BENCH, NUMBER(KIND_LIST, depths, 1, MAX_COUNT, "2k"),
     "context lengths to measure at, such as 8k,128k,1M"},
    {"--streams", "A,B", COMMAND_BENCH, NUMBER(KIND_LIST, streams, 1, 16, "1"),
     "numbers of sequences that decode together"},
    {"--steps", "N", COMMAND_BENCH, NUMBER(KIND_COUNT, decode_steps, 1, 65536, NULL),
     "decode steps to time (default: 128, fewer on a slow device)"},
    {"--json", NULL, COMMAND_BENCH, FLAG(json), "print one JSON object a line"},
    {"--profile", NULL, COMMAND_BENCH, FLAG(profile), "also give time and GB/s by op"},
    {"--svg", "FILE", COMMAND_BENCH, TEXT(svg, NULL), "draw speed against depth"},

    {"--only", "A,B", COMMAND_SELFTEST, TEXT(only, NULL),
     "only the cases with these in their names"},
    {"--tiny", NULL, COMMAND_SELFTEST, FLAG(tiny), "leave out the real models' widths"},

    {"--tokens-file", "FILE", COMMAND_LOGITS, TEXT(tokens_file, NULL),
     "token ids, separated by white space; - for standard input"},
    {"--out", "FILE", COMMAND_LOGITS, TEXT(out, NULL), "the .npy file to write"},
    {"--last", "N", COMMAND_LOGITS, NUMBER(KIND_COUNT, last, 1, MAX_COUNT, NULL),
     "keep only the last N rows"},
    {"--decode", "N", COMMAND_LOGITS, NUMBER(KIND_COUNT, decode, 0, MAX_COUNT, NULL),
     "feed the last N tokens one at a time"},
    {"--chunk", "N", RUNNERS, NUMBER(KIND_COUNT, chunk, 1, MAX_COUNT, NULL),
     "tokens in a prefill step (default: the device's choice)"},
    {"--exact", NULL, COMMAND_LOGITS, FLAG(exact), "use the slow float32 CPU path"},

    {"--jsonl", NULL, CONVERTERS, FLAG(jsonl), "read and write one JSON value a line"},
    {"--plain", NULL, COMMAND_TOKENIZE, FLAG(plain), "treat added tokens as ordinary text"},
    {"--ids", NULL, COMMAND_RENDER, FLAG(ids), "print the prompt's token ids, not its text"},

    {"--revision", "NAME", GENERATORS | COMMAND_RENDER, TEXT(revision, "auto"),
     "the checkpoint's prompt format: auto, 0731 or preview"},
    {"--kv-disk-dir", "FOLDER", GENERATORS, TEXT(kv_disk_dir, NULL),
     "keep processed prompts here between runs"},
    {"--kv-disk-space-mb", "N", GENERATORS,
     NUMBER(KIND_COUNT, kv_disk_space_mb, 1, MAX_COUNT, "16384"), "most MiB in that folder"},
    {"--backend", "auto|cpu|cuda|rocm|metal", RUNNERS | COMMAND_SELFTEST, CHOICE(backend, "auto"),
     "the device"},
    {"--threads", "N", RUNNERS | COMMAND_SELFTEST, NUMBER(KIND_COUNT, n_threads, 1, 1024, NULL),
     "CPU threads (default: one for each core)"},
    {"--ctx", "N", RUNNERS, NUMBER(KIND_COUNT, context_tokens, 1, MAX_COUNT, NULL),
     "most tokens in a conversation (default: what fits)"},
    {"--memory", "SIZE", RUNNERS, NUMBER(KIND_BYTES, memory_bytes, 1, 0x1p60, NULL),
     "the whole budget, such as 96G (default: what is free)"},
    {"--draft", "auto|off", RUNNERS, CHOICE(draft, "auto"),
     "speculative decoding; this version has no drafter, so both mean off"},
    {"--ssd-streaming", NULL, RUNNERS, REFUSED,
     "this version cannot stream experts from disk; the model must fit in memory"},
    {"-h, --help", NULL, ALL, FLAG(help), "show this help"},
    {"--version", NULL, ALL, FLAG(version), "show the version"},
};

/* Whether `word` is one of the items of `list`. */
static bool is_listed(const char *list, const char *separators, span word)
{
    while (*list) {
        span item = {list, strcspn(list, separators)};
        if (span_equal(item, word))
            return true;
        list += item.size;
        list += strspn(list, separators);
    }
    return false;
}

static const char *long_name(const option_row *row)
{
    return strstr(row->name, "--");
}

/* Returns where the number ends, or NULL if there is none or it is out of the row's range. */
static const char *read_number(const option_row *row, const char *text, double *out)
{
    static const char units[] = "KMGT";
    if (!isdigit((unsigned char)*text) && *text != '.')
        return NULL;
    char *end;
    *out = strtod(text, &end);
    if (end == text)
        return NULL;
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    if (unit && row->kind != KIND_REAL) {
        *out = ldexp(*out, 10 * (int)(unit - units + 1));
        end++;
        if (row->kind == KIND_BYTES)
            end += strncmp(end, "iB", 2) == 0 ? 2 : toupper((unsigned char)*end) == 'B';
    }
    bool whole = row->kind == KIND_REAL || row->kind == KIND_BYTES || *out == floor(*out);
    return whole && *out >= row->min && *out <= row->max ? end : NULL;
}

static bool set_number(const option_row *row, const char *text, void *field)
{
    count_list list = {0};
    double number = 0;
    do {
        text = read_number(row, text + (list.count > 0), &number);
        if (!text || list.count == MAX_LIST_ITEMS)
            return false;
        list.items[list.count++] = (int)fmin(number, INT_MAX);
    } while (row->kind == KIND_LIST && *text == ',');
    if (row->kind == KIND_LIST)
        *(count_list *)field = list;
    else if (row->kind == KIND_COUNT)
        *(int *)field = list.items[0];
    else if (row->kind == KIND_BYTES)
        *(uint64_t *)field = (uint64_t)number;
    else
        *(double *)field = number;
    return *text == 0;
}

static bool is_seed(const char *text)
{
    char *end;
    errno = 0;
    (void)strtoull(text, &end, 10);
    return isdigit((unsigned char)*text) && !*end && errno == 0;
}

static bool set_option(const option_row *row, const char *text, options *out, error *err)
{
    void *field = (char *)out + row->offset;
    const char *name = long_name(row);
    switch (row->kind) {
    case KIND_FLAG:
        *(bool *)field = true;
        return !text || error_set(err, ERR_INPUT, "%s takes no value", name);
    case KIND_REFUSED:
        return error_set(err, ERR_UNSUPPORTED, "%s: %s", name, row->help);
    case KIND_TEXT:
        *(const char **)field = text;
        return true;
    case KIND_CHOICE:
        *(const char **)field = text;
        return is_listed(row->value, "|", span_of(text)) ||
               error_set(err, ERR_INPUT, "%s takes %s, not '%s' (%s)", name, row->value, text,
                         row->help);
    case KIND_SEED:
        *(const char **)field = text;
        return is_seed(text) ||
               error_set(err, ERR_INPUT, "%s takes a whole number from 0 to 2^64 - 1, not '%s'",
                         name, text);
    case KIND_BYTES:
        return set_number(row, text, field) ||
               error_set(err, ERR_INPUT, "%s takes a size such as 512M or 96G, not '%s'", name,
                         text);
    default:
        return set_number(row, text, field) ||
               error_set(err, ERR_INPUT, "%s takes %s from %.0f to %.0f, not '%s'", name,
                         row->kind == KIND_REAL    ? "a number"
                         : row->kind == KIND_COUNT ? "a whole number"
                                                   : "up to 16 whole numbers, with commas,",
                         row->min, row->max, text);
    }
}

static bool find_option(command_id command, span name, const option_row **out, error *err)
{
    for (size_t i = 0; i < COUNT_OF(table); i++) {
        *out = &table[i];
        if (is_listed(table[i].name, ", ", name))
            return (table[i].commands & command) ||
                   error_set(err, ERR_INPUT, "%s does not apply to this command", long_name(*out));
    }
    return error_set(err, ERR_INPUT, "unknown option %.*s", (int)name.size, name.data);
}

static bool check_together(command_id command, const options *o, error *err)
{
    if (!o->model && command != COMMAND_SELFTEST)
        return error_set(err, ERR_INPUT, "no model was named; add -m MODEL.gguf");
    if (o->prompt && o->prompt_file)
        return error_set(err, ERR_INPUT, "give a prompt or --prompt-file, not both");
    if (o->nothink && (o->think || o->think_max || o->effort))
        return error_set(err, ERR_INPUT, "--nothink rules out --think, --think-max and --effort");
    if (o->think_max && o->effort)
        return error_set(err, ERR_INPUT, "give --think-max or --effort, not both");
    if (command == COMMAND_LOGITS && (!o->tokens_file || !o->out))
        return error_set(err, ERR_INPUT, "logits needs --tokens-file and --out");
    if (o->exact && !is_listed("auto|cpu", "|", span_of(o->backend)))
        return error_set(err, ERR_INPUT, "--exact runs on the CPU, not on --backend %s",
                         o->backend);
    return true;
}

/* "- a list item" and "-5 squared" are prompts. */
static bool looks_like_option(const char *argument)
{
    return argument[0] == '-' && (argument[1] == '-' || isalpha((unsigned char)argument[1]));
}

bool options_parse(command_id command, int n_arguments, char **arguments, options *out, error *err)
{
    *out = (options){0};
    for (size_t i = 0; i < COUNT_OF(table); i++)
        if (table[i].fallback && !set_option(&table[i], table[i].fallback, out, err))
            return false;
    bool options_ended = false;
    for (int i = 0; i < n_arguments; i++) {
        const char *argument = arguments[i];
        if (options_ended || !looks_like_option(argument)) {
            if (command != COMMAND_CHAT || out->bare_prompt)
                return error_set(err, ERR_INPUT, "unexpected argument '%s'%s", argument,
                                 out->bare_prompt ? "; put the whole prompt in quotes" : "");
            out->bare_prompt = argument;
        } else if (strcmp(argument, "--") == 0) {
            options_ended = true;
        } else {
            span name = {argument, strcspn(argument, "=")};
            const char *text = argument[name.size] ? argument + name.size + 1 : NULL;
            const option_row *row;
            if (!find_option(command, name, &row, err))
                return false;
            if (row->value && !text && i + 1 == n_arguments)
                return error_set(err, ERR_INPUT, "%s needs a value: %s", argument, row->value);
            if (!set_option(row, row->value && !text ? arguments[++i] : text, out, err))
                return false;
        }
    }
    if (out->bare_prompt && out->prompt)
        return error_set(err, ERR_INPUT, "two prompts were given: --prompt and '%s'",
                         out->bare_prompt);
    out->prompt = out->bare_prompt ? out->bare_prompt : out->prompt;
    return out->help || out->version || check_together(command, out, err);
}

void options_print_help(command_id command, FILE *out)
{
    enum { COLUMN = 26 };
    for (size_t i = 0; i < COUNT_OF(table); i++) {
        const option_row *row = &table[i];
        if (!(row->commands & command) || row->kind == KIND_REFUSED)
            continue;
        int width = fprintf(out, "  %s %s", row->name, row->value ? row->value : "");
        if (width >= COLUMN)
            fputc('\n', out);
        fprintf(out, "%*s%s", width >= COLUMN ? COLUMN : COLUMN - width, "", row->help);
        if (row->fallback)
            fprintf(out, " (default: %s)", row->fallback);
        fputc('\n', out);
    }
}
