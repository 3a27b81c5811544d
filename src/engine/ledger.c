#include "engine/ledger.h"

#include "base/util.h"
#include "engine/state.h"

#include <stdio.h>
#include <unistd.h>

enum {
    MIB = 1 << 20,
    PROGRAM_BYTES = 24 * MIB,    /* code, libraries, stacks */
    TOKENIZER_BYTES_EACH = 160,  /* for each token of the vocabulary */
    LEAST_LEFT_FREE = 128 * MIB, /* of a device's free memory, when no budget is given */
    SHARE_LEFT_FREE = 64,
    USEFUL_CONTEXT = 8192,      /* prefill steps get shorter before the context gets below this */
    CONVERSATION_SNAPSHOTS = 8, /* at page ends; and two at other lengths, which are larger */
    HOST_SHARE_FOR_SNAPSHOTS = 8,
};

/* What the search varies. */
typedef struct {
    int prefill_rows;
    int context_tokens;
    int n_spare_pages;   /* beyond one full context */
    int n_conversations; /* whose latest snapshots the cache can hold */
} choices;

typedef struct {
    backend *b;
    const model *m;
    const engine_options *options;
    int n_sequences;
    uint64_t budget_bytes;
    choices chosen;
    memory_plan *out;
    error *err;
    bool refused; /* by the back end, with `err` set */
} ledger;

static uint64_t snapshot_room(const ledger *l, int n_pages)
{
    const plan *p = &l->m->plan;
    uint64_t at_page_end = snapshot_bytes(p, PAGE_TOKENS);
    uint64_t conversation =
        CONVERSATION_SNAPSHOTS * at_page_end + 2 * snapshot_bytes(p, 2 * PAGE_TOKENS - 1);
    uint64_t wanted = (uint64_t)l->chosen.n_conversations * conversation +
                      (uint64_t)n_pages * PAGE_TOKENS / SNAPSHOT_INTERVAL * at_page_end;
    uint64_t host = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    return MAX_OF(conversation, MIN_OF(wanted, host / HOST_SHARE_FOR_SNAPSHOTS));
}

static uint64_t host_room(const ledger *l)
{
    uint64_t n_sequences = (uint64_t)l->n_sequences;
    uint64_t sampling = 3 * sizeof(float) * n_sequences;
    return PROGRAM_BYTES + l->m->file->header_bytes +
           (uint64_t)l->m->n_vocab * (TOKENIZER_BYTES_EACH + sampling) +
           (uint64_t)l->chosen.context_tokens * sizeof(int32_t) * n_sequences;
}

/* Counts the present choices into `out`. */
static bool fits(ledger *l)
{
    const plan *p = &l->m->plan;
    const choices *c = &l->chosen;
    int n_rows = MAX_OF(c->prefill_rows, DECODE_ROWS);
    backend_limits limits = {.n_rows = n_rows,
                             .n_outputs = l->options->all_logits ? n_rows : DECODE_ROWS,
                             .n_slots = l->n_sequences,
                             .n_pages = DIV_UP(c->context_tokens, PAGE_TOKENS) + c->n_spare_pages,
                             .max_tokens = c->context_tokens};
    backend_needs needs = {0};
    l->refused = l->refused || !l->b->api->measure(l->b, p, &limits, &needs, l->err);
    if (l->refused)
        return false;
    memory_plan *m = l->out;
    *m = (memory_plan){.backend = l->b->api->name,
                       .exact = l->options->exact,
                       .device = l->b->device,
                       .limits = limits,
                       .prefill_rows = c->prefill_rows,
                       .budget_bytes = l->budget_bytes,
                       .weight_bytes = needs.weight_bytes,
                       .scratch_bytes = needs.scratch_bytes,
                       .load_bytes = needs.load_bytes,
                       .ring_bytes = (uint64_t)limits.n_slots * p->ring_bytes,
                       .page_bytes = (uint64_t)limits.n_pages * p->page_bytes,
                       .snapshot_bytes = snapshot_room(l, limits.n_pages),
                       .host_bytes = host_room(l)};
    bool on_host = !m->device.own_memory;
    uint64_t once_loaded = m->page_bytes + (on_host ? m->snapshot_bytes : 0);
    m->total_bytes = m->weight_bytes + m->scratch_bytes + m->ring_bytes +
                     (on_host ? m->host_bytes : 0) + MAX_OF(m->load_bytes, once_loaded);
    return m->total_bytes <= l->budget_bytes;
}

/* Raises one of the choices, which fit, as far towards `most` as still fits. */
static void raise_choice(ledger *l, int *choice, int most)
{
    int good = *choice;
    for (int trial = most; good < most; trial = good + (most - good + 1) / 2) {
        *choice = trial;
        if (fits(l))
            good = trial;
        else
            most = trial - 1;
    }
    *choice = good;
}

typedef struct {
    char text[24];
} size_text;

static size_text show(uint64_t bytes)
{
    size_text s;
    double mib = (double)bytes / MIB;
    if (mib < 1024)
        snprintf(s.text, sizeof s.text, "%.1f MiB", mib);
    else
        snprintf(s.text, sizeof s.text, "%.2f GiB", mib / 1024);
    return s;
}

static bool refuse(ledger *l)
{
    memory_plan m = *l->out;
    char advice[96] = "use a smaller model file";
    l->chosen.context_tokens = 2;
    if (l->options->context_tokens && fits(l)) {
        raise_choice(l, &l->chosen.context_tokens, l->options->context_tokens);
        snprintf(advice, sizeof advice, "use --ctx %d or less", l->chosen.context_tokens);
    }
    *l->out = m;
    const char *more = m.device.memory_advice ? m.device.memory_advice : "close other programs";
    bool by_option = l->budget_bytes == l->options->memory_bytes;
    uint64_t rest = m.total_bytes - m.weight_bytes - m.scratch_bytes;
    return error_set(l->err, ERR_MEMORY,
                     "%s does not fit on %s: it needs %s (weights %s, scratch %s, and %s for a "
                     "context of %d tokens and the rest), and %s %s, which is %s too little; %s, "
                     "or %s",
                     l->m->name, m.device.description, show(m.total_bytes).text,
                     show(m.weight_bytes).text, show(m.scratch_bytes).text, show(rest).text,
                     m.limits.max_tokens, by_option ? "--memory allows" : "the memory to be had is",
                     show(m.budget_bytes).text, show(m.total_bytes - m.budget_bytes).text,
                     by_option ? "raise --memory" : more, advice);
}

static bool check_options(const model *m, const engine_options *o, error *err)
{
    if (o->context_tokens < 0 || o->context_tokens > m->max_context_tokens)
        return error_set(err, ERR_INPUT, "a context of %d tokens is outside this model's 1 to %d",
                         o->context_tokens, m->max_context_tokens);
    if (o->n_sequences < 0 || o->n_sequences > ENGINE_MAX_SEQUENCES)
        return error_set(err, ERR_INPUT, "%d sequences at once is outside the limit of 1 to %d",
                         o->n_sequences, ENGINE_MAX_SEQUENCES);
    if (o->prefill_rows < 0 || o->prefill_rows > ENGINE_MAX_PREFILL_ROWS)
        return error_set(err, ERR_INPUT, "a chunk of %d tokens is outside the limit of 1 to %d",
                         o->prefill_rows, ENGINE_MAX_PREFILL_ROWS);
    return true;
}

static uint64_t budget_of(const device_info *device, uint64_t asked)
{
    if (asked && asked <= device->memory_bytes)
        return asked;
    uint64_t left_free = MAX_OF(LEAST_LEFT_FREE, device->memory_bytes / SHARE_LEFT_FREE);
    return device->memory_bytes - MIN_OF(left_free, device->memory_bytes / 2);
}

/* The least that is worth running. */
static bool choose_smallest(ledger *l)
{
    const engine_options *o = l->options;
    choices *c = &l->chosen;
    int most = o->context_tokens ? o->context_tokens : l->m->max_context_tokens;
    c->prefill_rows = MIN_OF(o->prefill_rows ? o->prefill_rows : l->b->device.prefill_rows, most);
    c->context_tokens = o->context_tokens ? most : MIN_OF(USEFUL_CONTEXT, most);
    c->n_conversations = 1;
    while (!fits(l) && !o->prefill_rows && c->prefill_rows > DECODE_ROWS)
        c->prefill_rows = MAX_OF(c->prefill_rows / 2, DECODE_ROWS);
    if (!o->context_tokens)
        c->context_tokens = MIN_OF(PAGE_TOKENS, most);
    return fits(l);
}

bool ledger_plan(backend *b, const model *m, const engine_options *options, memory_plan *out,
                 error *err)
{
    *out = (memory_plan){0};
    if (!check_options(m, options, err))
        return false;
    ledger l = {.b = b,
                .m = m,
                .options = options,
                .n_sequences = MAX_OF(options->n_sequences, 1),
                .budget_bytes = budget_of(&b->device, options->memory_bytes),
                .out = out,
                .err = err};
    if (!choose_smallest(&l))
        return !l.refused && refuse(&l);

    choices *c = &l.chosen;
    if (!options->context_tokens) {
        raise_choice(&l, &c->context_tokens, m->max_context_tokens);
        if (c->context_tokens < m->max_context_tokens)
            c->context_tokens -= c->context_tokens % PAGE_TOKENS;
    }
    int context_pages = DIV_UP(c->context_tokens, PAGE_TOKENS);
    /* Snapshots go before spare pages, which are of no use to the cache without them. */
    raise_choice(&l, &c->n_conversations, 2 * l.n_sequences);
    int most_spare = (b->device.pages_at_load ? 1 : MAX_OF(l.n_sequences - 1, 1)) * context_pages;
    raise_choice(&l, &c->n_spare_pages, most_spare);
    /* The cache fills every page in time. Unless asked to, it does not take the host's last. */
    bool was_asked = options->memory_bytes || options->context_tokens;
    if (c->n_spare_pages < most_spare && !was_asked && !b->device.own_memory)
        c->n_spare_pages /= 2;
    return fits(&l);
}
