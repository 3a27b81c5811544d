#include "base/util.h"
#include "engine/engine_private.h"
#include "engine/memory_plan.h"
#include "engine/ranks.h"
#include "engine/saved_tuning.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

/* The names of the tunables and the device's own are known only once it is open. */
bool engine_open_device(const model *m, const engine_options *options, int device_number,
                        backend **out, error *err)
{
    const char *name = options->backend ? options->backend : "auto";
    backend_options wanted = {.n_threads = options->n_threads,
                              .exact = options->exact,
                              .device_number = device_number,
                              .as_card = options->as_card};
    wanted.probe_bytes =
        MIN_OF(options->probe_bytes, options->memory_bytes ? options->memory_bytes : UINT64_MAX);
    backend *b;
    if (!backend_open(name, &wanted, &b, err))
        return false;
    bool ok =
        !options->tuning || tuning_parse(b->api->tunables, options->tuning, &wanted.tuning, err);
    if (!options->tuning && options->tuning_folder && !options->group &&
        !saved_tuning_read(options->tuning_folder, b, m, &wanted.tuning))
        wanted.tuning = (tuning){0};
    if (options->tuning_folder)
        saved_fallbacks_read(options->tuning_folder, b, m, &wanted.tuning);
    if (ok && memcmp(&wanted.tuning, &(tuning){0}, sizeof(tuning)) == 0) {
        *out = b;
        return true;
    }
    b->api->close(b);
    return ok && backend_open(name, &wanted, out, err);
}

bool engine_plan_memory(const model *m, const engine_options *options, memory_plan *out, error *err)
{
    backend *b;
    *out = (memory_plan){0};
    if (options->group)
        return ranks_plan(m, options, out, NULL, err);
    if (!engine_open_device(m, options, 0, &b, err))
        return false;
    bool ok = memory_plan_make(b, m, options, out, err);
    b->api->close(b);
    return ok;
}

static bool allocate_batch(engine *e, bool prefill, int n_rows)
{
    const plan *p = &e->model->plan;
    flat_batch *b = &e->batches[prefill];
    bool ok = (b->rows = calloc((size_t)n_rows, sizeof *b->rows)) &&
              (b->outputs = calloc((size_t)n_rows, sizeof *b->outputs));
    for (int i = 0; ok && i < p->n_inputs - SAMPLE_INPUTS; i++)
        ok = (b->inputs[i] = calloc((size_t)n_rows * p->values[p->inputs[i]].width, sizeof(float)));
    return ok;
}

static bool allocate_tables(engine *e, error *err)
{
    const backend_limits *limits = &e->memory.limits;
    size_t table_length = DIV_UP((size_t)limits->max_tokens, PAGE_TOKENS);
    e->page_tables =
        calloc((size_t)engine_most_sequences(e) * table_length, sizeof *e->page_tables);
    e->page_users = calloc((size_t)limits->n_pages, sizeof *e->page_users);
    e->free_pages = calloc((size_t)limits->n_pages, sizeof *e->free_pages);
    e->params = calloc((size_t)limits->n_outputs, sizeof *e->params);
    e->masks = calloc(DECODE_ROWS * DIV_UP((size_t)e->model->n_vocab, 32), sizeof *e->masks);
    e->tokens = calloc((size_t)limits->n_outputs, sizeof *e->tokens);
    e->logits = calloc((size_t)e->model->n_vocab, sizeof *e->logits);
    if (!e->page_tables || !e->page_users || !e->free_pages || !e->params || !e->masks ||
        !e->tokens || !e->logits || !allocate_batch(e, false, DECODE_ROWS) ||
        !allocate_batch(e, true, limits->n_rows))
        return error_no_memory(err);
    for (int page = limits->n_pages; page-- > 0;)
        e->free_pages[e->n_free_pages++] = page;
    return true;
}

static bool plan_alone(engine *e, const engine_options *options, error *err)
{
    runner *r = &e->runner;
    *r = (runner){.whole = &e->model->plan, .hot_folder = options->hot_experts_folder};
    bool ok = engine_open_device(e->model, options, 0, &r->device, err) &&
              memory_plan_make(r->device, e->model, options, &e->memory, err);
    r->limits = e->memory.limits;
    return ok;
}

bool engine_open(const model *m, const engine_options *options, engine **out, error *err)
{
    *out = NULL;
    engine *e = calloc(1, sizeof *e);
    if (!e)
        return error_no_memory(err);
    e->model = m;
    e->draft = draft_mode_of(options);
    e->fixed_drafts = options->fixed_drafts;
    bool planned = options->group ? ranks_plan(m, options, &e->memory, &e->runner, err)
                                  : plan_alone(e, options, err);
    if (!planned || !allocate_tables(e, err) || !runner_load(&e->runner, options->loading, err)) {
        engine_close(e);
        return false;
    }
    if (!options->group) /* each rank logs its own */
        e->memory.device = device_under(e->runner.device, &e->memory.limits);
    *out = e;
    return true;
}

void engine_close(engine *e)
{
    if (!e)
        return;
    runner_close(&e->runner);
    free(e->page_tables);
    free(e->page_users);
    free(e->free_pages);
    for (flat_batch *b = e->batches; b < e->batches + COUNT_OF(e->batches); b++) {
        free(b->rows);
        free(b->outputs);
        for (int i = 0; i < PLAN_MAX_INPUTS; i++)
            free(b->inputs[i]);
    }
    free(e->params);
    free(e->masks);
    free(e->tokens);
    free(e->logits);
    free(e);
}

const model *engine_model(const engine *e)
{
    return e->model;
}

const memory_plan *engine_memory(const engine *e)
{
    return &e->memory;
}

void engine_keep_mode(const engine *e, engine_options *options)
{
    options->stream_experts = e->memory.cache_bytes > 0;
    options->hybrid = e->memory.limits.rounding ? "on" : "off";
}

/* A pipeline takes a longer step in chunks, but its outputs must all be in the last. */
int engine_most_shared_rows(const engine *e)
{
    return e->runner.limits.n_rows;
}

int engine_most_sequences(const engine *e)
{
    return e->memory.limits.n_sequences - e->memory.limits.n_checkpoints;
}

int engine_context_tokens(const engine *e)
{
    return e->memory.limits.max_tokens;
}

expert_stats engine_expert_stats(engine *e)
{
    return runner_expert_stats(&e->runner);
}

bool engine_check_tokens(const engine *e, const int32_t *tokens, int n_tokens, error *err)
{
    for (int i = 0; i < n_tokens; i++)
        if (tokens[i] < 0 || tokens[i] >= e->model->n_vocab)
            return error_set(err, ERR_INPUT, "token %d is not in this model's vocabulary (0 to %d)",
                             tokens[i], e->model->n_vocab - 1);
    return true;
}

/* The next step of an append that has done `n_done` tokens. */
static segment next_segment(sequence *s, const append_request *request, int n_done, bool prefill)
{
    const memory_plan *memory = &s->engine->memory;
    int first_output = MAX_OF(request->n_tokens - request->n_logits, n_done);
    int end = n_done + 1;
    if (prefill)
        end = MIN_OF(n_done + memory->prefill_rows, request->n_tokens - request->n_decoded);
    int n_skippable = engine_skippable(s->engine, first_output - n_done);
    end = n_skippable ? MIN_OF(end, n_done + n_skippable) : end;
    end = MIN_OF(end, first_output + memory->limits.n_outputs);
    return (segment){s, request->tokens + n_done, end - n_done, MAX_OF(end - first_output, 0),
                     NULL};
}

static bool cancelled(error *err)
{
    return error_set(err, ERR_CANCELLED, "cancelled");
}

bool engine_append(sequence *s, const append_request *request, error *err)
{
    engine *e = s->engine;
    int n_tokens = request->n_tokens;
    assert(n_tokens >= 0 && request->n_logits >= 0 && request->n_decoded >= 0);
    if (!engine_check_tokens(e, request->tokens, n_tokens, err) ||
        !sequence_reserve(s, s->length + n_tokens, err))
        return false;
    for (int n_done = 0; n_done < n_tokens;) {
        bool prefill = n_done < n_tokens - request->n_decoded;
        segment f = next_segment(s, request, n_done, prefill);
        step_batch b = {prefill, &f, 1,
                        .n_following = n_tokens - request->n_logits - n_done - f.n_tokens};
        if (!engine_submit(e, &b, err) || !engine_collect(e, NULL, err))
            return false;
        for (int i = 0; i < f.n_outputs && request->on_logits; i++) {
            if (!engine_logits(e, i, e->logits, err))
                return false;
            if (!request->on_logits(request->context, s->length - f.n_outputs + i, e->logits))
                return cancelled(err);
        }
        n_done += f.n_tokens;
        if (!progress_report(request->report, (uint64_t)n_done, (uint64_t)n_tokens))
            return cancelled(err);
    }
    return true;
}
