#include "runtime/offload/host_experts.h"

#include "backend/cpu/cpu.h"
#include "base/host.h"
#include "plan/build.h"
#include "runtime/offload/readers.h"

#include <stdlib.h>

host_rounding host_experts_rounding(const plan *p)
{
    for (const op *o = p->ops; o < p->ops + p->n_ops; o++) {
        const tensor *matrices[OP_MAX_OUTPUTS];
        for (int i = o->kind == OP_EXPERTS ? op_tensors(o, matrices) : 0; i-- > 0;)
            if (type_lookup(matrices[i]->type)->block_values == 1 ||
                matrices[i]->n_columns % FAST_COLUMNS != 0)
                return ROUNDS_OWN_WAY;
    }
    const cpu_kernels *sets[MAX_KERNEL_SETS];
    cpu_fast_kernels(sets);
    return sets[0]->rounding;
}

static bool open_cpu(const backend_limits *limits, backend **out, error *err)
{
    int n_cores = MIN_OF(host_core_count(""), POOL_MAX_THREADS);
    int n_threads = limits->n_threads          ? limits->n_threads
                    : n_cores >= CORES_TO_SPIN ? n_cores - HYBRID_READERS
                                               : n_cores;
    const cpu_kernels *sets[MAX_KERNEL_SETS];
    for (int i = 0, n = cpu_fast_kernels(sets); i < n; i++)
        if (sets[i]->rounding == limits->rounding)
            return cpu_open_with(sets[i], n_threads, out, err);
    return error_set(err, ERR_UNSUPPORTED, "this processor cannot compute experts for the GPU");
}

static const tensor *in_host_memory(plan *p, const expert_bank *bank, int matrix)
{
    tensor view = *bank->matrices[matrix];
    view.data = bank->pinned[matrix] ? bank->pinned[matrix] : view.data;
    return plan_add_view(p, view);
}

static bool make_plan(host_experts *h, const plan *original, error *err)
{
    plan *p = &h->plan;
    value x = op_input(p, h->width, false), ids = op_input(p, h->n_used, true);
    expert_choice choice = {ids, op_input(p, h->n_used, false)};
    for (int i = 0; i < h->layout->n_layers; i++) {
        const routed_layer *layer = &h->layout->layers[i];
        const expert_bank *bank = layer->bank;
        ffn_op ffn = {in_host_memory(p, bank, 0), in_host_memory(p, bank, 1),
                      in_host_memory(p, bank, 2), .limit = original->ops[layer->op].ffn.limit};
        if (layer->n_used != h->n_used || ffn.gate->n_columns != h->width ||
            ffn.down->n_rows != h->width)
            continue;
        h->ops[i] = p->n_ops;
        op_experts(p, ffn, choice, x, NO_VALUE);
    }
    return plan_finish(p, err);
}

/* The pieces are all later ones, since there are no positions to prepare. */
static bool run_ops(host_experts *h, op_range ops, int n_rows, error *err)
{
    step piece = {true, n_rows, .inputs = (const void *[]){h->x, h->ids, h->weights}, .ops = ops,
                  .resumes = true};
    return h->cpu->api->submit(h->cpu, &piece, err) && h->cpu->api->wait(h->cpu, err);
}

bool host_experts_open(host_experts *h, const plan *original, const expert_layout *layout,
                       const backend_limits *limits, progress report, error *err)
{
    h->layout = layout;
    h->width = (int)layout->layers[0].bank->matrices[0]->n_columns;
    h->n_used = layout->layers[0].n_used;
    size_t n_rows = (size_t)MIN_OF(limits->n_rows, HOST_ROWS);
    h->ops = calloc((size_t)layout->n_layers, sizeof *h->ops);
    h->x = calloc(n_rows * h->width, sizeof *h->x);
    h->weights = calloc(n_rows * h->n_used, sizeof *h->weights);
    h->ids = calloc(n_rows * h->n_used, sizeof *h->ids);
    h->parts = calloc((size_t)h->n_used * h->width, sizeof *h->parts);
    if (!h->ops || !h->x || !h->weights || !h->ids || !h->parts)
        return error_no_memory(err);
    backend_limits own = {(int)n_rows, DECODE_ROWS, .max_tokens = 1};
    return make_plan(h, original, err) && open_cpu(limits, &h->cpu, err) &&
           h->cpu->api->load(h->cpu, &h->plan, &own, report, err);
}

void host_experts_close(host_experts *h)
{
    if (h->cpu)
        h->cpu->api->close(h->cpu);
    plan_free(&h->plan);
    void *arrays[] = {h->ops, h->x, h->weights, h->ids, h->parts};
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
}

bool host_experts_run(host_experts *h, const routed_layer *layer, int n_rows, error *err)
{
    int own = h->ops[layer - h->layout->layers];
    return run_ops(h, (op_range){0, h->plan.n_inputs}, n_rows, err) &&
           run_ops(h, (op_range){own, own + 1}, n_rows, err);
}

region host_experts_read(host_experts *h, const routed_layer *layer, int first_choice,
                         int n_choices)
{
    size_t part_bytes = sizeof *h->parts * h->width;
    region parts = {REGION_VALUE, h->plan.ops[h->ops[layer - h->layout->layers]].out[0],
                    first_choice * part_bytes, n_choices * part_bytes};
    h->cpu->api->read(h->cpu, parts, h->parts, &(error){0});
    return parts;
}
