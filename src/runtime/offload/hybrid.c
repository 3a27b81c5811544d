#include "runtime/offload/hybrid.h"

#include "base/clock.h"
#include "base/util.h"

#include <limits.h>
#include <stdlib.h>

/* The costs follow what steps really take, since the two sides share the host's memory. */
static const double newest_share = 1.0 / 16;

struct hybrid_miss {
    expert_request *request;
    double heat;
};

static double expert_bytes(const hybrid *h, const routed_layer *layer)
{
    return (double)h->cache->layout->pools[layer->bank->pool].expert_bytes;
}

/* One slow step counts for little. */
static void learn(double *cost, double factor)
{
    *cost *= 1 + newest_share * (MIN_OF(factor, 2) - 1);
}

static void learn_from_reads(hybrid *h, double least_bytes)
{
    expert_stats all = {0};
    readers_count(h->cache->readers, &all);
    expert_stats recent = expert_stats_since(all, h->last_reads);
    if ((double)recent.read_bytes < least_bytes)
        return;
    learn(&h->costs.bus, recent.read_seconds / (double)recent.read_bytes / h->costs.bus);
    h->last_reads = all;
}

static double host_cost(const hybrid *h, const expert_request *x)
{
    return h->costs.first_row + (x->n_rows - 1) * h->costs.further_row;
}

/* The disk serves the readers faster than it would serve page faults. */
static bool is_in_host_memory(const hybrid *h, const expert_bank *bank, int expert)
{
    bool found = true;
    for (int i = 0; h->files && found && i < EXPERT_MATRICES; i++) {
        size_t size_bytes = matrix_bytes(bank->matrices[i]);
        found = sources_seem_cached(h->files, bank->matrices[i], expert * size_bytes, size_bytes);
    }
    return found;
}

/* An expert costs the bus the same for any number of rows, and then stays in the cache. */
static int best_to_send_first(const void *left, const void *right)
{
    const struct hybrid_miss *a = left, *b = right;
    if (a->request->n_rows != b->request->n_rows)
        return b->request->n_rows - a->request->n_rows;
    return (a->heat < b->heat) - (a->heat > b->heat);
}

/* While the CPU takes every miss, the cache would never learn. */
static void adopt(hybrid *h, const expert_bank *bank, int expert)
{
    load_terms terms = {LOAD_GUESS, .n_spare = 1, .most_displaced = INT_MAX, .only_colder = true};
    if (!h->adopted && !h->loop->piece.prefill && !h->cache->slot_of[bank->first + expert])
        h->adopted = cache_load(h->cache, bank, expert, terms);
}

int hybrid_divide(hybrid *h, const routed_layer *layer, int n_rows, request_list *now)
{
    if (h->adopted && !h->adopted->loading) {
        cache_release(h->cache, h->adopted);
        h->adopted = NULL;
    }
    readers_leave_cores(h->cache->readers, n_rows <= HOST_ROWS);
    if (n_rows > HOST_ROWS || !h->host.ops[layer - h->cache->layout->layers])
        return 0;
    learn_from_reads(h, 4 * expert_bytes(h, layer));
    double on_bus = 0, on_host = 0;
    int n = 0, n_sent = 0;
    for (expert_request *x = now->requests; x < now->requests + now->n; x++) {
        double share = x->slot ? readers_share_done(h->cache->readers, &x->slot->load) : 0;
        if (share > 0 || !is_in_host_memory(h, layer->bank, x->expert)) {
            on_bus += (1 - share) * h->costs.bus;
            continue;
        }
        on_host += host_cost(h, x);
        h->misses[n++] = (struct hybrid_miss){x, h->cache->heat[layer->bank->first + x->expert]};
    }
    qsort(h->misses, (size_t)n, sizeof *h->misses, best_to_send_first);
    for (; n_sent < n && on_bus + h->costs.bus < on_host; n_sent++) {
        on_bus += h->costs.bus;
        on_host -= host_cost(h, h->misses[n_sent].request);
    }
    for (int i = n_sent; i < n; i++) {
        expert_request *x = h->misses[i].request;
        if (x->slot)
            cache_release(h->cache, x->slot);
        *x = (expert_request){x->expert, x->n_rows, .on_host = true, .done = true};
    }
    if (n > 0 && on_bus == 0)
        adopt(h, layer->bank, h->misses[0].request->expert);
    if (n > 0 && n_sent == n) /* or a CPU that was busy once would never be asked again */
        learn(&h->costs.first_row, MAX_OF(h->at_load.first_row / h->costs.first_row, 0.9));
    return n - n_sent;
}

bool hybrid_read_inputs(hybrid *h, const routed_layer *layer, int n_rows, error *err)
{
    backend *b = h->loop->device;
    const op *o = &h->loop->plan->ops[layer->experts_op];
    size_t column_bytes = sizeof(float) * n_rows;
    return b->api->read(b, (region){REGION_VALUE, o->in[0], 0, column_bytes * h->host.width},
                        h->host.x, err) &&
           b->api->read(b, (region){REGION_VALUE, o->in[2], 0, column_bytes * h->host.n_used},
                        h->host.weights, err);
}

bool hybrid_compute(hybrid *h, const routed_layer *layer, int n_rows, const request_list *now,
                    expert_stats *stats, error *err)
{
    double start = clock_seconds(), expected = 0;
    bool ok = host_experts_run(&h->host, layer, n_rows, err);
    double seconds = clock_seconds() - start;
    int n_experts = 0;
    for (const expert_request *x = now->requests; x < now->requests + now->n; x++) {
        n_experts += x->on_host;
        expected += x->on_host ? host_cost(h, x) : 0;
    }
    bool by_rows = expected > 1.5 * n_experts * h->costs.first_row;
    learn(by_rows ? &h->costs.further_row : &h->costs.first_row,
          seconds / expert_bytes(h, layer) / expected);
    stats->host_bytes += (uint64_t)(n_experts * expert_bytes(h, layer));
    stats->host_seconds += seconds;
    return ok;
}

bool hybrid_write_parts(hybrid *h, const routed_layer *layer, int n_rows, error *err)
{
    backend *b = h->loop->device;
    int n_used = h->host.n_used;
    for (int first = 0, n; first < n_rows * n_used; first += MAX_OF(n, 1)) {
        for (n = 0; n < MIN_OF(n_used, n_rows * n_used - first) && h->host.ids[first + n] >= 0;)
            n++;
        if (n == 0)
            continue;
        region to = host_experts_read(&h->host, layer, first, n);
        to.index = h->loop->plan->ops[layer->experts_op].out[0];
        if (!b->api->write(b, to, h->host.parts, err))
            return false;
    }
    return true;
}

bool hybrid_open(hybrid *h, step_loop *loop, expert_cache *cache, error *err)
{
    h->loop = loop;
    h->cache = cache;
    readers_count(cache->readers, &h->last_reads);
    h->at_load.bus = MAX_OF(h->last_reads.read_seconds, 1e-6) / (double)h->last_reads.read_bytes;
    h->costs = h->at_load;
    h->misses = calloc((size_t)cache->layout->n_experts, sizeof *h->misses);
    return h->misses || error_no_memory(err);
}

void hybrid_close(hybrid *h)
{
    host_experts_close(&h->host);
    free(h->misses);
}
