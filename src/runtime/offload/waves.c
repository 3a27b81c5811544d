#include "runtime/offload/waves.h"

#include "base/clock.h"
#include "base/util.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum {
    PREFILL_SHARE = 4, /* prefill displaces at most one in so many of a pool's experts */
    PREFILL_WAVE = 4,  /* its waves are costly, so one takes at least such a share of what is due */
};

typedef struct {
    int n_experts, n_used;
} layer_size;

static layer_size largest_layer(const expert_layout *layout)
{
    layer_size most = {1, 1};
    for (const routed_layer *l = layout->layers; l < layout->layers + layout->n_layers; l++)
        most = (layer_size){MAX_OF(most.n_experts, l->bank->n_experts),
                            MAX_OF(most.n_used, l->n_used)};
    return most;
}

size_t waves_bytes(const expert_layout *layout, int n_rows)
{
    layer_size most = largest_layer(layout);
    size_t bytes =
        2 * sizeof(int32_t) * (size_t)n_rows * (size_t)most.n_used +
        ((size_t)layout->n_layers + 2) * (size_t)most.n_experts * sizeof(expert_request) +
        (size_t)layout->n_experts * (sizeof(cache_slot) + 8 * sizeof(double));
    for (const routed_layer *l = layout->layers; l < layout->layers + layout->n_layers; l++)
        bytes += l->table ? l->table->size_bytes : 0;
    return bytes;
}

static int rows_of(const wave_runner *w, const routed_layer *layer)
{
    return layer->per_output ? w->loop->piece.n_outputs : w->loop->piece.n_rows;
}

static const op *fetch_of(const wave_runner *w, const routed_layer *layer)
{
    return &w->loop->plan->ops[layer->fetch_op];
}

static region region_of(const wave_runner *w, const routed_layer *layer, value v)
{
    return (region){REGION_VALUE, v, 0, sizeof(int32_t) * rows_of(w, layer) * layer->n_used};
}

/* Within the layer's bank, or -1. */
static int expert_of(const routed_layer *layer, int32_t id)
{
    int64_t expert = (int64_t)id - layer->first_expert;
    return expert >= 0 && expert < layer->bank->n_experts ? (int)expert : -1;
}

static void drop(wave_runner *w, request_list *list)
{
    for (expert_request *x = list->requests; x < list->requests + list->n; x++)
        if (x->slot)
            cache_release(w->cache, x->slot);
    list->n = list->n_placed = 0;
}

static void drop_ahead(wave_runner *w, int end_layer)
{
    for (int i = 0; i < end_layer; i++)
        drop(w, &w->ahead[i]);
}

/* All rows' first choices come before any second. */
static void request_experts(wave_runner *w, const routed_layer *layer, const int32_t *ids,
                            request_list *list)
{
    drop(w, list);
    memset(w->by_expert, 0, sizeof *w->by_expert * layer->bank->n_experts);
    for (int k = 0; k < layer->n_used; k++)
        for (int row = 0; row < rows_of(w, layer); row++) {
            int expert = expert_of(layer, ids[row * layer->n_used + k]);
            if (expert >= 0 && w->by_expert[expert]++ == 0)
                list->requests[list->n++] = (expert_request){.expert = expert};
        }
    for (expert_request *x = list->requests; x < list->requests + list->n; x++)
        x->n_rows = w->by_expert[x->expert];
}

static load_terms terms_for(const wave_runner *w, const routed_layer *layer, load_urgency urgency)
{
    int n_slots = w->layout->pools[layer->bank->pool].n_slots;
    return (load_terms){urgency, .passing = w->loop->piece.prefill,
                        .most_displaced =
                            w->loop->piece.prefill ? MAX_OF(n_slots / PREFILL_SHARE, 2) : INT_MAX};
}

/* Starts loads for later layers, in order. They never take a pool's last slot, so the layer that
 * the step is at can always go on. */
static void place_ahead(void *context)
{
    wave_runner *w = context;
    for (int i = 0; w->now.n_placed == w->now.n && i < w->layout->n_layers; i++) {
        const routed_layer *layer = &w->layout->layers[i];
        for (request_list *list = &w->ahead[i]; list->n_placed < list->n; list->n_placed++) {
            expert_request *x = &list->requests[list->n_placed];
            if (w->cache->slot_of[layer->bank->first + x->expert])
                continue;
            load_terms terms = terms_for(w, layer, list->urgency);
            terms.n_spare = 1;
            x->slot = cache_load(w->cache, layer->bank, x->expert, terms);
            if (!x->slot)
                return;
        }
    }
}

static void place_now(wave_runner *w, const routed_layer *layer)
{
    request_list *now = &w->now;
    bool holds_any = false;
    for (int i = 0; i < now->n && !holds_any; i++)
        holds_any = now->requests[i].slot;
    for (; now->n_placed < now->n; now->n_placed++) {
        expert_request *x = &now->requests[now->n_placed];
        if (x->slot || x->done)
            continue;
        load_terms terms = terms_for(w, layer, LOAD_NOW);
        terms.most_displaced = holds_any ? terms.most_displaced : INT_MAX;
        x->slot = cache_load(w->cache, layer->bank, x->expert, terms);
        if (!x->slot)
            return;
        holds_any = true;
    }
}

static void request_by_tables(wave_runner *w, op_range pass)
{
    for (int i = 0; i < w->layout->n_layers; i++) {
        const routed_layer *layer = &w->layout->layers[i];
        if (!layer->table || layer->per_output || layer->fetch_op < pass.first_op ||
            layer->fetch_op >= pass.end_op)
            continue;
        for (int row = 0; row < w->loop->piece.n_rows; row++)
            memcpy(w->ids + row * layer->n_used,
                   w->tables[i] + w->loop->piece.rows[row].token * layer->table->n_columns,
                   sizeof *w->ids * layer->n_used);
        request_experts(w, layer, w->ids, &w->ahead[i]);
        w->ahead[i].urgency = LOAD_SOON;
    }
}

/* Holds those of the layer's experts that are cached or on their way, gives the CPU its share of
 * the others, and counts them all. */
static void take_stock(wave_runner *w, const routed_layer *layer)
{
    const expert_bank *bank = layer->bank;
    size_t expert_bytes = w->layout->pools[bank->pool].expert_bytes;
    for (expert_request *x = w->now.requests; x < w->now.requests + w->now.n; x++)
        x->slot = cache_hold(w->cache, bank, x->expert);
    drop_ahead(w, (int)(layer - w->layout->layers) + 1);
    w->n_on_host = w->hybrid ? hybrid_divide(w->hybrid, layer, rows_of(w, layer), &w->now) : 0;
    for (expert_request *x = w->now.requests; x < w->now.requests + w->now.n; x++) {
        cache_slot *slot = x->slot;
        bool hit = slot && !slot->fresh && !slot->loading;
        if (slot && !hit)
            w->stats.hidden_bytes +=
                slot->loading ? readers_hurry(w->cache->readers, &slot->load) : expert_bytes;
        w->stats.n_needed++;
        w->stats.n_hits += hit;
        w->stats.missed_bytes += hit ? 0 : expert_bytes;
        uint32_t *n_picks = &w->n_picks[bank->first + x->expert];
        *n_picks += MIN_OF((uint32_t)x->n_rows, UINT32_MAX - *n_picks);
        if (!w->loop->piece.prefill)
            cache_warm(w->cache, bank->first + x->expert, 1);
    }
}

static bool ask_for_experts(wave_runner *w, const routed_layer *layer, error *err)
{
    backend *b = w->loop->device;
    int index = (int)(layer - w->layout->layers);
    if (!b->api->read(b, region_of(w, layer, fetch_of(w, layer)->in[0]), w->ids, err) ||
        !cache_collect(w->cache, false, err))
        return false;
    if (w->ahead[index].n > 0 && w->ahead[index].urgency == LOAD_GUESS)
        readers_pace(w->cache->readers);
    request_experts(w, layer, w->ids, &w->now);
    take_stock(w, layer);
    if (!cache_collect(w->cache, false, err)) /* frees the slots of wrong guesses */
        return false;
    place_now(w, layer);
    if (!fetch_of(w, layer)->in[1])
        return true;
    if (!b->api->read(b, region_of(w, layer + 1, fetch_of(w, layer)->in[1]), w->slot_numbers, err))
        return false;
    request_experts(w, layer + 1, w->slot_numbers, &w->ahead[index + 1]);
    /* So many rows choose most of the experts, so most guesses are right. */
    bool is_broad = rows_of(w, layer) * layer[1].n_used >= layer[1].bank->n_experts;
    w->ahead[index + 1].urgency = is_broad ? LOAD_SOON : LOAD_GUESS;
    return true;
}

static bool is_ready(const expert_request *x)
{
    return x->slot && !x->slot->loading;
}

/* Gives the device the slots of the experts that are ready, and marks those as done. */
static bool write_wave(wave_runner *w, const routed_layer *layer, error *err)
{
    for (expert_request *x = w->now.requests; x < w->now.requests + w->now.n; x++) {
        w->by_expert[x->expert] = is_ready(x) ? x->slot->load.slot : EXPERT_LATER;
        x->done |= is_ready(x);
    }
    int lacking = w->layout->pools[layer->bank->pool].n_slots;
    for (int i = 0; i < rows_of(w, layer) * layer->n_used; i++) {
        int expert = expert_of(layer, w->ids[i]);
        w->slot_numbers[i] = expert >= 0                 ? w->by_expert[expert]
                             : w->ids[i] == EXPERT_LATER ? EXPERT_LATER
                                                         : lacking;
    }
    backend *b = w->loop->device;
    return b->api->write(b, region_of(w, layer, fetch_of(w, layer)->out[0]), w->slot_numbers, err);
}

static void end_wave(wave_runner *w, const routed_layer *layer)
{
    w->loop->piece.ops.first_op = layer->experts_op;
    for (expert_request *x = w->now.requests; x < w->now.requests + w->now.n; x++)
        if (x->done && x->slot) {
            cache_release(w->cache, x->slot);
            x->slot = NULL;
        }
}

static bool run_wave(wave_runner *w, const routed_layer *layer, error *err)
{
    if (!write_wave(w, layer, err) || !loop_run_until(w->loop, layer->experts_op + 1, err))
        return false;
    end_wave(w, layer);
    return true;
}

/* The CPU's experts, while the device does the shared expert and a wave, and the bus its loads. */
static bool run_beside_host(wave_runner *w, const routed_layer *layer, error *err)
{
    hybrid *h = w->hybrid;
    int n_rows = rows_of(w, layer), n_ready = 0, n_left = 0;
    for (const expert_request *x = w->now.requests; x < w->now.requests + w->now.n; x++) {
        w->by_expert[x->expert] = x->on_host ? x->expert : EXPERT_LATER;
        n_ready += is_ready(x);
        n_left += !x->done && !is_ready(x);
    }
    for (int i = 0; i < n_rows * layer->n_used; i++) {
        int expert = expert_of(layer, w->ids[i]);
        h->host.ids[i] = expert >= 0 ? w->by_expert[expert] : EXPERT_LATER;
    }
    bool has_wave = n_ready > 0 || n_left == 0;
    if (!hybrid_read_inputs(h, layer, n_rows, err) || (has_wave && !write_wave(w, layer, err)) ||
        !loop_start_until(w->loop, layer->experts_op + has_wave, err) ||
        !hybrid_compute(h, layer, n_rows, &w->now, &w->stats, err) || !loop_wait(w->loop, err))
        return false;
    if (n_left > 0)
        end_wave(w, layer);
    return hybrid_write_parts(h, layer, n_rows, err) && cache_collect(w->cache, false, err);
}

static bool wait_for_a_load(wave_runner *w, error *err)
{
    place_ahead(w);
    double start = clock_seconds();
    bool ok = cache_collect(w->cache, true, err);
    w->stats.wait_seconds += clock_seconds() - start;
    return ok;
}

/* Returns when at most the layer's last wave is left, with that wave's slots written. */
static bool serve(void *context, step_loop *loop, const op *fetch, error *err)
{
    wave_runner *w = context;
    const routed_layer *layer = w->layout->layers;
    while (layer->fetch_op != fetch - loop->plan->ops)
        layer++;
    drop(w, &w->now);
    bool ok = ask_for_experts(w, layer, err) && (!w->n_on_host || run_beside_host(w, layer, err));
    while (ok && loop->piece.ops.first_op <= layer->experts_op) {
        place_now(w, layer);
        int n_left = 0, n_ready = 0, n_held = 0;
        for (const expert_request *x = w->now.requests; x < w->now.requests + w->now.n; x++) {
            n_left += !x->done;
            n_ready += is_ready(x);
            n_held += x->slot != NULL;
        }
        if (n_ready == n_left)
            return write_wave(w, layer, err);
        if (n_ready > 0 && (!w->loop->piece.prefill || n_ready * PREFILL_WAVE >= n_held))
            ok = run_wave(w, layer, err) && cache_collect(w->cache, false, err);
        else if (loop->piece.ops.first_op < layer->experts_op)
            ok =
                loop_run_until(loop, layer->experts_op, err) && cache_collect(w->cache, false, err);
        else
            ok = wait_for_a_load(w, err);
    }
    return ok;
}

void waves_begin(wave_runner *w, const step *s)
{
    const plan *p = w->loop->plan;
    pass_id pass = p->ops[s->ops.first_op].pass;
    w->loop->piece = *s;
    drop_ahead(w, w->layout->n_layers);
    request_by_tables(w, p->passes[pass]);
    if (!s->prefill && pass == PASS_MAIN)
        cache_age(w->cache);
}

void waves_end(wave_runner *w, bool ok)
{
    drop(w, &w->now);
    if (ok)
        return;
    drop_ahead(w, w->layout->n_layers);
    cache_drain(w->cache);
}

bool waves_open(wave_runner *w, step_loop *loop, expert_cache *cache, int n_rows, error *err)
{
    const expert_layout *layout = cache->layout;
    layer_size most = largest_layer(layout);
    size_t n_layers = (size_t)layout->n_layers;
    size_t n_ids = (size_t)n_rows * (size_t)most.n_used;
    *w = (wave_runner){.loop = loop,
                       .layout = layout,
                       .cache = cache,
                       .ahead = calloc(n_layers + 1, sizeof *w->ahead),
                       .tables = calloc(n_layers + 1, sizeof *w->tables),
                       .now = {calloc((n_layers + 1) * most.n_experts, sizeof(expert_request)),
                               .urgency = LOAD_NOW},
                       .ids = calloc(n_ids, sizeof *w->ids),
                       .slot_numbers = calloc(n_ids, sizeof *w->slot_numbers),
                       .by_expert = calloc((size_t)most.n_experts, sizeof *w->by_expert),
                       .n_picks = calloc((size_t)layout->n_experts + 1, sizeof *w->n_picks)};
    if (!w->ahead || !w->tables || !w->now.requests || !w->ids || !w->slot_numbers ||
        !w->by_expert || !w->n_picks)
        return error_no_memory(err);
    loop->handlers[OP_FETCH_EXPERTS] = (op_handler){serve, place_ahead, w};
    for (size_t i = 0; i < n_layers; i++) {
        w->ahead[i].requests = w->now.requests + (i + 1) * most.n_experts;
        const tensor *table = layout->layers[i].table;
        if (table && !(w->tables[i] = malloc(table->size_bytes)))
            return error_no_memory(err);
        if (table && !tensor_read(table, 0, table->size_bytes, w->tables[i], err))
            return false;
    }
    return true;
}

void waves_close(wave_runner *w)
{
    for (int i = 0; w->tables && i < w->layout->n_layers; i++)
        free(w->tables[i]);
    void *arrays[] = {w->ahead,        w->tables,    w->now.requests, w->ids,
                      w->slot_numbers, w->by_expert, w->n_picks};
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
    *w = (wave_runner){0};
}
