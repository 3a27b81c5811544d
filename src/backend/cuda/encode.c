/* Walks over a piece of the schedule, and makes its kernel launches into one CUDA graph. */
#include "backend/cuda/encode.h"

#include <limits.h>
#include <stdlib.h>

enum { ALIGNMENT = 256, MOST_OVERLAPPED_ROWS = 512 };

void *take_work(encoder *e, size_t n_rows, size_t row_bytes)
{
    stage *s = &e->memory->order.stages[e->index];
    uint8_t *taken = e->memory->scratch + s->work_offset + e->work_bytes;
    e->work_bytes += round_up(n_rows * row_bytes, ALIGNMENT);
    s->work_bytes = e->rehearses ? e->work_bytes : s->work_bytes;
    return taken;
}

void *take_tail(encoder *e, value v, size_t size_bytes)
{
    int n_rows = e->plan->values[v].per_output ? e->memory->n_outputs : e->memory->n_rows;
    size_t rows_bytes = round_up(sizeof(float) * n_rows * width_of(e, v), ALIGNMENT);
    if (e->rehearses)
        e->memory->order.value_bytes[v] = rows_bytes + size_bytes;
    return (uint8_t *)data_of(e, v) + rows_bytes;
}

void launch(encoder *e, kernel_launch kernel, launch_header *args)
{
    if (!e->rehearses)
        launcher_add(&e->launcher, kernel, args, e->index, e->after, e->ways);
    e->after = e->index;
    e->ways = 0;
}

/* Outputs are few, so they always take the vector kernels. */
static void choose_rows(encoder *e, bool per_output)
{
    const device_step *counts = e->memory->step;
    e->header.count = per_output ? &counts->n_outputs : &counts->n_rows;
    e->header.rows = (const void *)((const char *)counts + e->memory->rows_offset);
    e->max_rows = per_output ? e->shape.max_outputs : e->shape.max_rows;
    e->many_rows = e->shape.prefill && !per_output;
}

/* Every stage counts on them, as if they came before the first. */
static void encode_rotations(encoder *e)
{
    choose_rows(e, false);
    rotations_args a = {e->header, e->loaded->ropes, e->plan->n_ropes, e->memory->n_rows,
                        e->memory->rotations};
    launcher_add(&e->launcher, rotations_kernel(e->max_rows), &a.header, -1, -1, 0);
}

static void encode_stages(encoder *e)
{
    const schedule *order = &e->memory->order;
    for (e->index = 0; e->index < order->n_stages; e->index++) {
        const stage *s = &order->stages[e->index];
        if (!s->rule || !stage_is_in(order, s, e->shape.ops))
            continue;
        /* After a product, encode_sum() joins in time. */
        for (int i = 0; s->ops[0]->kind != OP_LINEAR && i < s->n_ops * OP_MAX_INPUTS; i++)
            if (s->ops[i / OP_MAX_INPUTS]->in[i % OP_MAX_INPUTS] == e->aside && e->aside)
                launcher_join(&e->launcher);
        e->after = s->after;
        e->ways = e->shared_stage && s->after < e->shared_stage ? LAUNCH_BESIDE : 0;
        e->shared_stage = e->ways ? e->shared_stage : 0;
        e->work_bytes = 0;
        choose_rows(e, op_is_per_output(e->plan, s->ops[0]));
        s->rule->encode(e, s);
    }
    launcher_join(&e->launcher);
}

void encode_rehearse(const gpu *g, struct loaded *l, bool prefill)
{
    static device_step nowhere; /* encoders tell an absent buffer by its address */
    step_memory *m = &l->kinds[prefill];
    graph_shape longest = {{0, l->plan->n_ops}, m->n_rows, m->n_outputs, prefill, true};
    m->scratch = (void *)(m->step = &nowhere);
    encode_stages(&(encoder){&g->traits, l, l->plan, m, .rehearses = true, .shape = longest});
    m->scratch = (void *)(m->step = NULL);
}

/* A long prefill step has no gaps worth hiding. */
static launcher launcher_for(const gpu *g, graph_shape shape, kernel_log *log)
{
    int wanted = g->traits.tuned.values[TUNE_OVERLAP];
    launcher l = {g, .log = log};
    if (wanted == OVERLAP_NONE || (shape.prefill && shape.max_rows > MOST_OVERLAPPED_ROWS))
        return l;
    l.starts_early = g->traits.has_overlap && wanted != OVERLAP_BRANCHES;
#ifdef RORQUAL_HAVE_ROCM
    l.has_branches = wanted == OVERLAP_BRANCHES; /* HIP gives each branch a stream, and a wait */
#else
    l.has_branches = true;
#endif
    return l;
}

static bool build(gpu *g, graph_shape shape, launcher *l, cudaGraphExec_t *graph, error *err)
{
    const char *doing = "building a step";
    encoder e = {&g->traits,
                 &g->loaded,
                 g->loaded.plan,
                 &g->loaded.kinds[shape.prefill],
                 .launcher = launcher_for(g, shape, l->log),
                 .shape = shape};
    if (!cuda_ok(cudaGraphCreate(&e.launcher.graph, 0), doing, err))
        return false;
    if (!shape.resumes)
        encode_rotations(&e);
    encode_stages(&e);
    if (l->log)
        launcher_add(&e.launcher, idle_kernel(), &e.header, -1, INT_MAX, 0);
    *l = e.launcher;
    bool ok = cuda_ok(l->status, doing, err) &&
              (!l->n_launched || cuda_ok(cudaGraphInstantiate(graph, l->graph, 0), doing, err));
    cudaGraphDestroy(l->graph);
    return ok;
}

bool encode_graph(gpu *g, graph_shape shape, cudaGraphExec_t *graph, error *err)
{
    return build(g, shape, &(launcher){0}, graph, err);
}

/* A group's time goes to its largest kernel. A kernel that had no rows leaves no stamp. */
static void report_times(const schedule *order, const launcher *l, uint64_t *stamps,
                         const stage_timer *timer)
{
    const kernel_log *log = l->log;
    int n = MIN_OF(l->n_launched, MOST_STAMPS);
    for (int i = n - 1; i-- > 0;)
        stamps[i] = stamps[i] ? MIN_OF(stamps[i], stamps[i + 1]) : stamps[i + 1];
    for (int first = 0, end = 1; end < n; first = end++) {
        int largest = first;
        for (; end + 1 < n && !log->kernels[end].joins; end++)
            largest = log->kernels[end].n_threads > log->kernels[largest].n_threads ? end : largest;
        for (int i = first; i < end; i++) {
            int index = log->kernels[i].stage, kernel = 0;
            for (int earlier = MAX_OF(i - 64, 0); earlier < i; earlier++)
                kernel += log->kernels[earlier].stage == index;
            if (index >= 0)
                timer->add(timer->context, order->plan, &order->stages[index], kernel,
                           i == largest ? 1e-9 * (double)(stamps[end] - stamps[first]) : 0);
        }
    }
}

bool encode_and_time(gpu *g, graph_shape shape, const stage_timer *timer, error *err)
{
    const char *doing = "timing a step";
    size_t size_bytes = MOST_STAMPS * sizeof(uint64_t);
    uint64_t *stamps = malloc(size_bytes);
    kernel_log log = {0};
    launcher l = {.log = &log};
    cudaGraphExec_t graph = NULL;
    bool ok = (stamps || error_no_memory(err)) &&
              cuda_ok(cudaMalloc((void **)&log.stamps, size_bytes), doing, err) &&
              cuda_ok(cudaMemsetAsync(log.stamps, 0, size_bytes, g->stream), doing, err) &&
              build(g, shape, &l, &graph, err) &&
              cuda_ok(cudaGraphLaunch(graph, g->stream), doing, err) &&
              copy_from_device(g, stamps, (uint8_t *)log.stamps, size_bytes, 0, err);
    if (ok)
        report_times(&g->loaded.kinds[shape.prefill].order, &l, stamps, timer);
    if (graph)
        cudaGraphExecDestroy(graph);
    forget_reads(g);
    cudaFree(log.stamps);
    free(stamps);
    return ok;
}
