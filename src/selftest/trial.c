#include "selftest/trial.h"

#include "base/clock.h"
#include "base/util.h"
#include "selftest/inputs.h"

#include <stdlib.h>
#include <string.h>

enum { N_TEXTS = 3, MAX_SHARED_PAGES = 127, MAX_OUTPUTS = 64 };

/* Sequence 1 stays idle, to show stray writes. */
static const int sequence_ids[N_TEXTS] = {2, 0, 3};

static void add_rows(trial *t, int sequence, int *position, int n)
{
    int max_rows = t->f->test->max_rows ? t->f->test->max_rows : MAX_TRIAL_ROWS;
    for (; n > 0 && t->n_rows < max_rows; n--, t->n_rows++) {
        random_source random = {(uint64_t)*position * N_TEXTS + sequence};
        int i = t->n_rows;
        t->rows[i] =
            (step_row){sequence_ids[sequence], (*position)++, random_below(&random, VOCABULARY), 0};
        if (t->prefill && sequence == 0 &&
            t->rows[i].position / PAGE_TOKENS == t->f->test->start / PAGE_TOKENS)
            t->rows[i].checkpoint_sequence = sequence_ids[2];
        /* Prefill steps get no output, one, and many. */
        t->is_output[i] = t->prefill ? i == 166 || (i > 178 && i % 7 == 4) : i % 4 != 2;
        t->cuts.n_rows[t->cuts.n_steps]++;
    }
}

static void end_step(step_cuts *cuts)
{
    cuts->n_steps += cuts->n_rows[cuts->n_steps] > 0;
}

/* The second sequence crosses a multiple of 128, and the third the end of a page. */
static void schedule_decode(trial *t)
{
    static const int steps[][N_TEXTS] = {{1, 0, 0}, {1, 1, 1}, {5, 0, 4}, {0, 16, 0}, {6, 3, 7}};
    int start = t->f->test->start;
    int page_start = start - start % PAGE_TOKENS;
    int positions[N_TEXTS] = {start, page_start + 120, page_start + 250};
    for (size_t i = 0; i < COUNT_OF(steps); i++, end_step(&t->cuts))
        for (int sequence = 0; sequence < N_TEXTS; sequence++)
            add_rows(t, sequence, &positions[sequence], steps[i][sequence]);
    for (; t->other_cuts.n_steps < t->n_rows; end_step(&t->other_cuts))
        t->other_cuts.n_rows[t->other_cuts.n_steps] = 1;
    if (t->f->sees_step)
        t->other_cuts = t->cuts;
}

/* A second sequence shares each step: after few rows, after more than a ring holds, and first. It
 * is deep enough for the indexer to choose. */
static void schedule_prefill(trial *t)
{
    static const struct {
        int sequence, n_rows;
    } steps[][2] = {{{0, 17}, {1, 5}}, {{0, 150}, {1, 7}}, {{1, 9}, {0, 279}}};
    static const int other_steps[] = {1, 6, 15, 129, 37, 204, 75};
    int start = t->f->test->start;
    int positions[] = {start, MIN_OF(start / PAGE_TOKENS, 9) * PAGE_TOKENS + 120};
    for (size_t i = 0; i < COUNT_OF(steps); i++, end_step(&t->cuts))
        for (int k = 0; k < 2; k++)
            add_rows(t, steps[i][k].sequence, &positions[steps[i][k].sequence], steps[i][k].n_rows);
    t->limits.max_tokens = positions[0] + positions[1];
    int left = t->n_rows;
    for (size_t i = 0; i < COUNT_OF(other_steps); i++, end_step(&t->other_cuts)) {
        t->other_cuts.n_rows[t->other_cuts.n_steps] = MIN_OF(other_steps[i], left);
        left -= MIN_OF(other_steps[i], left);
    }
}

/* Pages that a sequence only reads come from a small common stock, so any depth is cheap. */
static bool assign_pages(trial *t, random_source *random, error *err)
{
    int n_shared = MIN_OF(t->f->test->start / PAGE_TOKENS, MAX_SHARED_PAGES);
    int n_pages = n_shared;
    size_t n_entries = (size_t)N_SEQUENCES * t->pages_per_sequence;
    t->page_tables = malloc(n_entries * sizeof *t->page_tables);
    if (!t->page_tables)
        return error_no_memory(err);
    memset(t->page_tables, 0xff, n_entries * sizeof *t->page_tables);
    for (int i = 0; i < t->n_rows; i++) {
        int32_t *table = t->page_tables + t->rows[i].sequence_id * t->pages_per_sequence;
        int index = t->rows[i].position / PAGE_TOKENS;
        if (table[index] >= 0)
            continue;
        table[index] = n_pages++;
        for (; index-- > 0 && table[index] < 0;)
            table[index] = index < n_shared ? index : random_below(random, n_shared);
    }
    for (size_t i = 0; i < n_entries; i++) /* a prime above any count shuffles them */
        if (t->page_tables[i] >= 0)
            t->page_tables[i] = (n_pages - t->page_tables[i] * 7919 % n_pages) % n_pages;
    t->limits.n_pages = n_pages;
    return true;
}

static void fill_rows(random_source *random, const row_layout *layout, uint8_t *rows, int n)
{
    float values[MAX_STATE_WIDTH];
    for (int i = 0; i < n; i++) {
        random_row(random, layout, values);
        row_pack(layout, values, rows + (size_t)i * layout->size_bytes);
    }
}

static bool make_state(trial *t, random_source *random, error *err)
{
    const plan *p = &t->f->plan;
    t->state_bytes = trial_page_offset(t, t->limits.n_pages);
    t->state = malloc(t->state_bytes);
    if (!t->state)
        return error_no_memory(err);
    for (const state_info *s = p->states + 1; s < p->states + p->n_states; s++)
        for (int i = 0; i < (s->ratio ? t->limits.n_pages : N_SEQUENCES); i++) {
            size_t start = s->ratio ? trial_page_offset(t, i) : (size_t)i * p->ring_bytes;
            fill_rows(random, &s->row, t->state + start + s->offset,
                      (int)state_bytes(s) / s->row.size_bytes);
        }
    return true;
}

static size_t row_bytes_of(const trial *t, value v)
{
    return (size_t)t->f->plan.values[v].width * 4;
}

static bool make_inputs(trial *t, random_source *random, error *err)
{
    for (int input = 0; input < t->f->plan.n_inputs; input++) {
        size_t row_bytes = row_bytes_of(t, t->f->plan.inputs[input]);
        t->inputs[input] = malloc(t->n_rows * row_bytes);
        if (!t->inputs[input])
            return error_no_memory(err);
        for (int i = 0; i < t->n_rows; i++) {
            input_row row = {t->f,
                             {random_bits(random)},
                             t->rows[i].sequence_id,
                             t->rows[i].position,
                             (int)(row_bytes / 4)};
            void *values = t->inputs[input] + i * row_bytes;
            t->f->makers[input](&row, values);
            if (t->f->peaks[input])
                add_outliers(&row, t->f->peaks[input], values);
        }
    }
    return true;
}

bool trial_prepare(trial *t, const fixture *f, bool prefill, error *err)
{
    *t = (trial){.f = f, .prefill = prefill};
    if (prefill)
        schedule_prefill(t);
    else
        schedule_decode(t);
    t->other_cuts.in_pieces = true;
    for (int i = 0; i < t->n_rows; i++)
        t->limits.max_tokens = MAX_OF(t->limits.max_tokens, t->rows[i].position + 1);
    t->pages_per_sequence = DIV_UP(t->limits.max_tokens, PAGE_TOKENS);
    t->limits =
        (backend_limits){.n_rows = MAX_OF(MIN_OF(t->n_rows, prefill ? 300 : 0), DECODE_ROWS),
                         .n_sequences = N_SEQUENCES,
                         .max_tokens = t->pages_per_sequence * PAGE_TOKENS};
    t->limits.n_outputs = MIN_OF(t->limits.n_rows, MAX_OUTPUTS);
    random_source random = {2 + prefill};
    return assign_pages(t, &random, err) && make_state(t, &random, err) &&
           make_inputs(t, &random, err);
}

void trial_free(trial *t)
{
    for (int i = 0; i < PLAN_MAX_INPUTS; i++)
        free(t->inputs[i]);
    free(t->page_tables);
    free(t->state);
}

bool trial_load(const trial *t, backend *device, error *err)
{
    backend_needs needs;
    if (!device->api->measure(device, &t->f->plan, &t->limits, &needs, err) ||
        !device->api->load(device, &t->f->plan, &t->limits, (progress){0}, err))
        return false;
    for (int i = 0; i < N_SEQUENCES * t->pages_per_sequence; i++)
        if (t->page_tables[i] >= 0 &&
            !device->api->map_page(device, i / t->pages_per_sequence, i % t->pages_per_sequence,
                                   t->page_tables[i], err))
            return false;
    return true;
}

/* Writes the starting state, or reads the final one into `out`. */
static bool copy_state(const trial *t, backend *device, uint8_t *out, error *err)
{
    size_t offset = 0;
    for (int i = 0; i < N_SEQUENCES + t->limits.n_pages; i++) {
        region r = i < N_SEQUENCES
                       ? (region){REGION_RINGS, i, 0, t->f->plan.ring_bytes}
                       : (region){REGION_PAGE, i - N_SEQUENCES, 0, t->f->plan.page_bytes};
        if (!(out ? device->api->read(device, r, out + offset, err)
                  : device->api->write(device, r, t->state + offset, err)))
            return false;
        offset += r.size_bytes;
    }
    return true;
}

static bool read_values(const trial *t, const step *s, int first, backend *device, outcome *out,
                        error *err)
{
    for (int c = 0; c < t->f->n_checks; c++) {
        value v = t->f->checks[c].v;
        size_t size = row_bytes_of(t, v);
        uint8_t *rows = out->values[c] + first * size;
        bool per_output = t->f->plan.values[v].per_output;
        if (!per_output &&
            !device->api->read(device, (region){REGION_VALUE, v, 0, s->n_rows * size}, rows, err))
            return false;
        for (int i = 0; per_output && i < s->n_outputs; i++)
            if (!device->api->read(device, (region){REGION_VALUE, v, i * size, size},
                                   rows + s->outputs[i] * size, err))
                return false;
    }
    return true;
}

/* What the host may write, it writes back unchanged. */
static bool pass_through_host(const trial *t, const step *s, value v, backend *device, error *err)
{
    region all = {REGION_VALUE, v, 0, s->n_rows * row_bytes_of(t, v)};
    void *copy = malloc(all.size_bytes);
    bool ok = (copy || error_no_memory(err)) && device->api->read(device, all, copy, err) &&
              device->api->write(device, all, copy, err);
    free(copy);
    return ok;
}

static bool run_pieces(const trial *t, step s, bool in_pieces, backend *device, error *err)
{
    const plan *p = &t->f->plan;
    for (s.ops.end_op = 1; s.ops.end_op <= p->n_ops; s.ops.end_op++) {
        const op *last = &p->ops[s.ops.end_op - 1];
        bool at_host = in_pieces && op_about(last)->on_host;
        if (!at_host && s.ops.end_op < p->n_ops)
            continue;
        if (!device->api->submit(device, &s, err) || !device->api->wait(device, err) ||
            (at_host && last->in[0] && !pass_through_host(t, &s, last->in[0], device, err)))
            return false;
        s.ops.first_op = s.ops.end_op;
        s.resumes = true;
    }
    return true;
}

static bool run_step(const trial *t, int first, int n_rows, bool in_pieces, backend *device,
                     outcome *out, error *err)
{
    int32_t outputs[MAX_OUTPUTS];
    const void *inputs[PLAN_MAX_INPUTS];
    step s = {t->prefill, n_rows, t->rows + first, .outputs = outputs, .inputs = inputs};
    for (int i = 0; i < n_rows; i++)
        if (t->is_output[first + i])
            outputs[s.n_outputs++] = i;
    for (int i = 0; i < t->f->plan.n_inputs; i++)
        inputs[i] = t->inputs[i] + first * row_bytes_of(t, t->f->plan.inputs[i]);
    double start = clock_seconds();
    if (!run_pieces(t, s, in_pieces, device, err))
        return error_set(err, err->code, "in a step of %d rows: %s", n_rows, err->message);
    double seconds = clock_seconds() - start;
    const plan *p = &t->f->plan;
    bool ran_all = s.n_outputs > 0 || !op_is_per_output(p, &p->ops[p->n_ops - 1]);
    if (ran_all &&
        (n_rows == out->timed_rows ? seconds < out->seconds : n_rows > out->timed_rows)) {
        out->seconds = seconds;
        out->timed_rows = n_rows;
    }
    return read_values(t, &s, first, device, out, err);
}

bool trial_run(const trial *t, const step_cuts *cuts, backend *device, outcome *out, error *err)
{
    *out = (outcome){.state = malloc(t->state_bytes)};
    bool allocated = out->state != NULL;
    for (int c = 0; c < t->f->n_checks; c++) {
        out->values[c] = calloc((size_t)t->n_rows, row_bytes_of(t, t->f->checks[c].v));
        allocated = allocated && out->values[c];
    }
    if (!allocated)
        return error_no_memory(err);
    if (!copy_state(t, device, NULL, err))
        return false;
    for (int i = 0, first = 0; i < cuts->n_steps; first += cuts->n_rows[i++])
        if (!run_step(t, first, cuts->n_rows[i], cuts->in_pieces, device, out, err))
            return false;
    return copy_state(t, device, out->state, err);
}

void outcome_free(outcome *o)
{
    for (int c = 0; c < MAX_CHECKS; c++)
        free(o->values[c]);
    free(o->state);
}
