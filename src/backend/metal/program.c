#include "backend/metal/program.h"

#include "backend/metal/shapes.h"
#include "base/util.h"

#include <stdlib.h>

/* Kernels address the values with 32 bits, in units of 4 bytes. */
static const uint64_t MAX_VALUE_BYTES = 16ULL << 30;

void program_free(program *g, gpu *device)
{
    residency_end(&g->wired, device);
    context_close(&g->context, device);
    for (int i = 0; i < BUFFER_COUNT; i++)
        objc_drop(&device->rt, &g->buffers[i]);
    weights_free(&g->weights, device);
    schedule_free(&g->schedules[0]);
    schedule_free(&g->schedules[1]);
    free(g->first_needed_position);
    *g = (program){0};
}

/* The longest steps at the deepest position need the most memory, and between them every
 * pipeline. */
static bool rehearse(program *g, gpu *device, encode_purpose purpose, error *err)
{
    static const int decode_rows[] = {1, 2, 3, 4, MAX_TOKEN_TILE, DECODE_ROWS};
    for (size_t i = 0; i <= COUNT_OF(decode_rows); i++) {
        bool prefill = i == COUNT_OF(decode_rows);
        encoder e = {.gpu = device,
                     .program = g,
                     .purpose = purpose,
                     .prefill = prefill,
                     .n_rows = prefill ? g->limits.n_rows : decode_rows[i],
                     .n_outputs = prefill ? g->limits.n_outputs : decode_rows[i],
                     .ops = {0, g->plan->n_ops},
                     .last_position = g->limits.max_tokens - 1,
                     .err = err};
        if (!encode_step(&e))
            return false;
    }
    return true;
}

/* A cache of experts has many more slots than one router can choose from. */
static int count_most_experts(const plan *p)
{
    int most = 0;
    for (const op *o = p->ops; o < p->ops + p->n_ops; o++)
        if (o->kind == OP_ROUTE)
            most = MAX_OF(most, p->values[o->in[0]].width);
    return most ? most : MAX_EXPERT_SLOTS;
}

static bool place_scratch(program *g, bool prefill, error *err)
{
    int n_rows = prefill ? g->limits.n_rows : DECODE_ROWS;
    int n_outputs = prefill ? g->limits.n_outputs : DECODE_ROWS;
    schedule *order = &g->schedules[prefill];
    schedule_size_values(order, n_rows, n_outputs);
    if (!schedule_place(order, err))
        return false;
    g->buffer_bytes[buffer_index(BUFFER_VALUES, prefill)] = order->size_bytes;
    g->buffer_bytes[buffer_index(BUFFER_ROWS, prefill)] = n_rows * sizeof(row_args);
    g->buffer_bytes[buffer_index(BUFFER_OUTPUTS, prefill)] = n_outputs * sizeof(int32_t);
    return true;
}

bool program_arrange(program *g, gpu *device, const plan *p, const backend_limits *limits,
                     const tuning *chosen, error *err)
{
    *g = (program){.plan = p,
                   .limits = *limits,
                   .tuning = *chosen,
                   .pages_per_sequence = DIV_UP(limits->max_tokens, PAGE_TOKENS),
                   .most_experts = count_most_experts(p)};
    if (!shapes_check(p, limits, err) || !find_needed_positions(g, err) ||
        !schedule_fuse(&g->schedules[0], p, metal_rules, false, device->is_concurrent, err) ||
        !schedule_fuse(&g->schedules[1], p, metal_rules, true, false, err) ||
        !weights_arrange(&g->weights, p, device->max_buffer_bytes, err))
        return false;
    uint64_t *bytes = g->buffer_bytes;
    bytes[BUFFER_PAGE_TABLE] = sizeof(int32_t) * limits->n_sequences * g->pages_per_sequence;
    bytes[BUFFER_RINGS] =
        (uint64_t)limits->n_sequences * p->ring_bytes + long_window_bytes(g, p->ops + p->n_ops);
    return rehearse(g, device, ENCODE_TO_SIZE, err) && place_scratch(g, false, err) &&
           place_scratch(g, true, err);
}

uint64_t program_fixed_bytes(const program *g)
{
    uint64_t sum = g->weights.constant_bytes;
    for (int i = 0; i < BUFFER_COUNT; i++)
        sum += g->buffer_bytes[i];
    return sum;
}

bool program_compile(program *g, gpu *device, error *err)
{
    if (g->schedules[1].size_bytes > MAX_VALUE_BYTES)
        return error_set(err, ERR_MEMORY,
                         "a step needs more than %.0f GiB of scratch; use a smaller chunk",
                         GIB(MAX_VALUE_BYTES));
    return rehearse(g, device, ENCODE_TO_COMPILE, err);
}

bool program_load(program *g, gpu *device, progress report, error *err)
{
    for (int i = 0; i < BUFFER_COUNT; i++) {
        if (!gpu_allocate(device, g->buffer_bytes[i], i == BUFFER_RINGS ? "the context" : "scratch",
                          &g->buffers[i], err) ||
            !residency_add(&g->wired, device, g->buffers[i], err))
            return false;
        g->contents[i] = gpu_contents(device, g->buffers[i]);
    }
    if (!weights_load(&g->weights, device, &g->wired, g->plan, report, err))
        return false;
    residency_seal(&g->wired, device);
    return context_open(&g->context, device, program_context_bytes(g), err);
}
