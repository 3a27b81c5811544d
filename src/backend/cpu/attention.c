/* A task takes some heads of one row through its keys, a panel at a time, with a running softmax.
 * The heads share each key's unpacking. */
#include "backend/cpu/cpu.h"

#include <string.h>

enum {
    MAX_TASK_HEADS = 64,
    ROW_PADDING = 16, /* floats; keeps the rows of a panel out of the same cache sets */
};

typedef struct {
    const op_call *call;
    const cpu_kernels *kernels;
    int task_heads, tasks_per_row;
} attend_job;

typedef struct {
    const attend_job *job;
    int n_heads, width;
    size_t stride;
    float *queries, *sums; /* [n_heads][stride] */
    float *keys;           /* [PANEL_ROWS][stride] */
    float *sinks;          /* of all the op's heads */
    void *product_scratch;
    float largest[MAX_TASK_HEADS], total[MAX_TASK_HEADS]; /* of the softmax so far */
} head_state;

static void carve_state(const op_call *call, carver *own, head_state *s)
{
    s->width = call->op->attend.window.row.width;
    s->stride = (size_t)s->width + ROW_PADDING;
    s->queries = carve(own, MAX_TASK_HEADS * s->stride, sizeof(float));
    s->sums = carve(own, MAX_TASK_HEADS * s->stride, sizeof(float));
    s->keys = carve(own, PANEL_ROWS * s->stride, sizeof(float));
    s->sinks = carve(own, (size_t)call->op->attend.n_heads, sizeof(float));
    s->product_scratch = carve(own, product_scratch_bytes(s->width), 1);
}

static void attend_to_panel(head_state *s, const row_layout *layout, const uint8_t *const *rows,
                            int n_keys)
{
    const cpu_kernels *kernels = s->job->kernels;
    float scores[MAX_TASK_HEADS][PANEL_ROWS];
    for (int i = 0; i < n_keys; i++)
        kernels->unpack_row(layout, rows[i], s->keys + i * s->stride);
    kernels->multiply(&(product){.type = TYPE_F32,
                                 .weights = (const uint8_t *)s->keys,
                                 .row_bytes = s->stride * sizeof(float),
                                 .n_rows = n_keys,
                                 .n_columns = s->width,
                                 .inputs = (const uint8_t *)s->queries,
                                 .input_bytes = s->stride * sizeof(float),
                                 .n_inputs = s->n_heads,
                                 .out = scores[0],
                                 .out_stride = PANEL_ROWS,
                                 .scratch = s->product_scratch});
    for (int h = 0; h < s->n_heads; h++) {
        float largest = s->largest[h];
        for (int i = 0; i < n_keys; i++)
            largest = MAX_OF(largest, scores[h][i]);
        if (largest > s->largest[h]) {
            float shrink = expf(s->largest[h] - largest);
            floats_scale(s->sums + h * s->stride, s->sums + h * s->stride, shrink, s->width);
            s->total[h] *= shrink;
            s->largest[h] = largest;
        }
        s->total[h] += kernels->exponentiate(scores[h], n_keys, largest);
    }
    kernels->mix_rows(&(row_mix){.weights = scores[0],
                                 .rows = s->keys,
                                 .sums = s->sums,
                                 .row_stride = s->stride,
                                 .n_heads = s->n_heads,
                                 .n_rows = n_keys,
                                 .width = s->width});
}

static void attend_to_window(head_state *s, int row)
{
    const op_call *call = s->job->call;
    const ring_cache *window = &call->op->attend.window;
    int end = row_of(call, row)->position + 1;
    for (int first = MAX_OF(end - 1 - window->history, 0); first < end; first += PANEL_ROWS) {
        const uint8_t *rows[PANEL_ROWS];
        int n = MIN_OF(PANEL_ROWS, end - first);
        cpu_window_rows(call, window, row, first, n, rows);
        attend_to_panel(s, &window->row, rows, n);
    }
}

static void attend_to_compressed(head_state *s, int row)
{
    const op_call *call = s->job->call;
    const paged_cache *cache = &call->op->attend.compressed;
    value selection = call->op->in[1];
    const int32_t *selected = selection ? value_row(call, selection, row) : NULL;
    int n_visible = cache->ratio ? (row_of(call, row)->position + 1) / cache->ratio : 0;
    int end = selected ? MIN_OF(n_visible, value_width(call, selection)) : n_visible;
    for (int first = 0; first < end; first += PANEL_ROWS) {
        const uint8_t *rows[PANEL_ROWS];
        int n = MIN_OF(PANEL_ROWS, end - first);
        for (int i = 0; i < n; i++)
            rows[i] = cpu_paged_row(call, cache, row, selected ? selected[first + i] : first + i);
        attend_to_panel(s, &cache->row, rows, n);
    }
}

static void attend_task(const void *context, int task, int thread)
{
    const attend_job *job = context;
    const op_call *call = job->call;
    const attend_op *a = &call->op->attend;
    int row = task / job->tasks_per_row;
    int first_head = task % job->tasks_per_row * job->task_heads;
    head_state s = {.job = job, .n_heads = MIN_OF(job->task_heads, a->n_heads - first_head)};
    carver own = thread_scratch(call, thread);
    carve_state(call, &own, &s);
    const rotation *turn = rotation_of(call, a->rope, row);
    const float *in = (float *)value_row(call, call->op->in[0], row) + (size_t)first_head * s.width;
    float *out = (float *)value_row(call, call->op->out[0], row) + (size_t)first_head * s.width;

    floats_from_row(s.sinks, a->sinks, 0);
    memset(s.sums, 0, s.n_heads * s.stride * sizeof(float));
    for (int h = 0; h < s.n_heads; h++, in += s.width) {
        float factor = floats_rms_factor(in, s.width, a->eps) / sqrtf((float)s.width);
        floats_scale(s.queries + h * s.stride, in, factor, s.width);
        floats_rotate(s.queries + h * s.stride, s.width, turn, 1);
        s.largest[h] = s.sinks[first_head + h]; /* the sink is a key whose value is zero */
        s.total[h] = 1;
    }
    attend_to_window(&s, row);
    attend_to_compressed(&s, row);
    for (int h = 0; h < s.n_heads; h++, out += s.width) {
        floats_scale(out, s.sums + h * s.stride, 1 / s.total[h], s.width);
        floats_rotate(out, s.width, turn, -1);
    }
}

static void attend(const op_call *call)
{
    const attend_op *a = &call->op->attend;
    bool suits = a->window.row.width % FAST_COLUMNS == 0 && a->n_heads % MIX_HEADS == 0;
    attend_job job = {.call = call, .kernels = suits ? call->cpu->kernels : &exact_kernels};
    int wanted_parts = DIV_UP(call->cpu->n_threads, call->n_rows);
    job.task_heads = (int)round_up((size_t)DIV_UP(a->n_heads, wanted_parts), MIX_HEADS);
    job.task_heads = MIN_OF(job.task_heads, MAX_TASK_HEADS);
    job.tasks_per_row = DIV_UP(a->n_heads, job.task_heads);
    pool_run(call->cpu->pool, call->n_rows * job.tasks_per_row, attend_task, &job);
}

static void measure_attend(const op_call *call, carver *shared, carver *own)
{
    (void)shared;
    head_state s;
    carve_state(call, own, &s);
}

const cpu_op cpu_attend = {.run = attend, .measure = measure_attend};
