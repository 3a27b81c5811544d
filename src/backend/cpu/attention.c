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
    int n_heads;
    int key_width, value_width; /* a value is the start of its key */
    int task_heads, tasks_per_row;
} attend_work;

typedef struct {
    const attend_work *work;
    int row, first_head, n_heads;
    size_t stride;
    float *queries, *sums; /* [n_heads][stride] */
    float *keys;           /* [PANEL_ROWS][stride] */
    float *sinks;          /* of all the op's heads */
    void *product_scratch;
    float largest[MAX_TASK_HEADS], total[MAX_TASK_HEADS]; /* of the softmax so far */
} head_state;

static attend_work job_of(const op_call *call)
{
    const op *o = call->op;
    bool is_latent = o->kind == OP_LATENT_ATTEND;
    attend_work work = {.call = call,
                        .n_heads = is_latent ? o->latent_attend.n_heads : o->attend.n_heads,
                        .key_width = (is_latent ? state_of(call->plan, o->latent_attend.rows)->row
                                                : state_of(call->plan, o->attend.window)->row)
                                         .width};
    work.value_width = value_width(call, o->in[0]) / work.n_heads;
    bool suits = work.value_width % FAST_FLOATS == 0 && work.key_width % FAST_FLOATS == 0;
    work.kernels = suits ? call->cpu->kernels : &exact_kernels;
    int wanted_parts = DIV_UP(call->cpu->n_threads, call->n_rows);
    work.task_heads = (int)round_up((size_t)DIV_UP(work.n_heads, wanted_parts), MIX_HEADS);
    work.task_heads = MIN_OF(work.task_heads, MAX_TASK_HEADS);
    work.tasks_per_row = DIV_UP(work.n_heads, work.task_heads);
    return work;
}

static void carve_state(carver *own, head_state *s)
{
    s->stride = (size_t)s->work->key_width + ROW_PADDING;
    s->queries = carve(own, MAX_TASK_HEADS * s->stride, sizeof(float));
    s->sums = carve(own, MAX_TASK_HEADS * s->stride, sizeof(float));
    s->keys = carve(own, PANEL_ROWS * s->stride, sizeof(float));
    s->sinks = carve(own, (size_t)s->work->n_heads, sizeof(float));
    s->product_scratch = carve(own, product_scratch_bytes(s->work->key_width), 1);
}

/* With idle ones, whose weights are 0, to make up the kernel's number. */
static size_t mixed_heads(const head_state *s)
{
    return round_up((size_t)s->n_heads, MIX_HEADS);
}

static void attend_to_panel(head_state *s, const row_layout *layout, const uint8_t *const *rows,
                            int n_keys)
{
    const cpu_kernels *kernels = s->work->kernels;
    float scores[MAX_TASK_HEADS][PANEL_ROWS];
    memset(scores + s->n_heads, 0, (mixed_heads(s) - s->n_heads) * sizeof *scores);
    for (int i = 0; i < n_keys; i++)
        kernels->unpack_row(layout, rows[i], s->keys + i * s->stride);
    kernels->multiply(&(product){.type = TYPE_F32,
                                 .weights = (const uint8_t *)s->keys,
                                 .row_bytes = s->stride * sizeof(float),
                                 .n_rows = n_keys,
                                 .n_columns = s->work->key_width,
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
            floats_scale(s->sums + h * s->stride, s->sums + h * s->stride, shrink,
                         s->work->value_width);
            s->total[h] *= shrink;
            s->largest[h] = largest;
        }
        s->total[h] += kernels->exponentiate(scores[h], n_keys, largest);
    }
    kernels->mix_rows(&(row_mix){.weights = scores[0],
                                 .rows = s->keys,
                                 .sums = s->sums,
                                 .row_stride = s->stride,
                                 .n_heads = (int)mixed_heads(s),
                                 .n_rows = n_keys,
                                 .width = s->work->value_width});
}

static void attend_to_window(head_state *s)
{
    const op_call *call = s->work->call;
    const state_info *window = state_of(call->plan, call->op->attend.window);
    int last = s->row;
    while (call->op->attend.sees_ahead && row_follows(call, last + 1))
        last++;
    int end = row_of(call, last)->position + 1;
    for (int first = MAX_OF(end - 1 - window->history, 0); first < end; first += PANEL_ROWS) {
        const uint8_t *rows[PANEL_ROWS];
        int n = MIN_OF(PANEL_ROWS, end - first);
        cpu_window_rows(call, window, s->row, first, n, rows);
        attend_to_panel(s, &window->row, rows, n);
    }
}

static void attend_to_pages(head_state *s, const state_info *cache)
{
    const op_call *call = s->work->call;
    value selection = call->op->in[1];
    const int32_t *selected = selection ? value_row(call, selection, s->row) : NULL;
    int n_visible = cache->ratio ? (row_of(call, s->row)->position + 1) / cache->ratio : 0;
    int block = call->op->kind == OP_LATENT_ATTEND ? MAX_OF(call->op->latent_attend.block, 1) : 1;
    int n_chosen = selected ? MIN_OF(n_visible / block, value_width(call, selection)) * block : 0;
    int end = selected ? n_chosen + n_visible % block : n_visible;
    for (int first = 0; first < end; first += PANEL_ROWS) {
        const uint8_t *rows[PANEL_ROWS];
        int n = MIN_OF(PANEL_ROWS, end - first);
        for (int i = first; i < first + n; i++)
            rows[i - first] = cpu_paged_row(call, cache, s->row,
                                            i < n_chosen ? selected[i / block] * block + i % block
                                                         : n_visible - end + i);
        attend_to_panel(s, &cache->row, rows, n);
    }
}

static float *head_of(const head_state *s, value v, int h)
{
    size_t width = (size_t)(value_width(s->work->call, v) / s->work->n_heads);
    return (float *)value_row(s->work->call, v, s->row) + (s->first_head + h) * width;
}

static void attend_windowed(head_state *s)
{
    const op *o = s->work->call->op;
    const rotation *turn = rotation_of(s->work->call, o->attend.rope, s->row);
    int width = s->work->value_width;
    floats_from_row(s->sinks, o->attend.sinks, 0);
    for (int h = 0; h < s->n_heads; h++) {
        const float *in = head_of(s, o->in[0], h);
        float factor = o->attend.raw_queries ? 1 : floats_rms_factor(in, width, o->attend.eps);
        factor /= sqrtf((float)width);
        floats_scale(s->queries + h * s->stride, in, factor, width);
        floats_rotate(s->queries + h * s->stride, width, turn, 1);
        s->largest[h] = s->sinks[s->first_head + h]; /* the sink is a key whose value is zero */
        s->total[h] = 1;
    }
    attend_to_window(s);
    attend_to_pages(s, state_of(s->work->call->plan, o->attend.compressed));
    for (int h = 0; h < s->n_heads; h++) {
        floats_scale(head_of(s, o->out[0], h), s->sums + h * s->stride, 1 / s->total[h], width);
        floats_rotate(head_of(s, o->out[0], h), width, turn, -1);
    }
}

static void attend_latent(head_state *s)
{
    const op *o = s->work->call->op;
    const latent_attend_op *a = &o->latent_attend;
    const rotation *turn = rotation_of(s->work->call, a->rope, s->row);
    int width = s->work->value_width;
    int n_rotary = state_of(s->work->call->plan, a->rows)->row.width - width;
    for (int h = 0; h < s->n_heads; h++) {
        float *query = s->queries + h * s->stride;
        floats_scale(query, head_of(s, o->in[0], h), a->scale, width);
        floats_scale(query + width, head_of(s, o->in[2], h + 1) - n_rotary, a->scale, n_rotary);
        floats_rotate(query, width + n_rotary, turn, 1);
        s->largest[h] = -INFINITY;
    }
    attend_to_pages(s, state_of(s->work->call->plan, a->rows));
    for (int h = 0; h < s->n_heads; h++)
        floats_scale(head_of(s, o->out[0], h), s->sums + h * s->stride, 1 / s->total[h], width);
}

static void attend_task(const void *context, int task, int thread)
{
    const attend_work *work = context;
    head_state s = {.work = work,
                    .row = task / work->tasks_per_row,
                    .first_head = task % work->tasks_per_row * work->task_heads};
    s.n_heads = MIN_OF(work->task_heads, work->n_heads - s.first_head);
    carver own = thread_scratch(work->call, thread);
    carve_state(&own, &s);
    memset(s.sums, 0, mixed_heads(&s) * s.stride * sizeof(float));
    (work->call->op->kind == OP_LATENT_ATTEND ? attend_latent : attend_windowed)(&s);
}

static void attend(const op_call *call)
{
    attend_work work = job_of(call);
    pool_run(call->cpu->pool, call->n_rows * work.tasks_per_row, attend_task, &work);
}

static void measure_attend(const op_call *call, carver *shared, carver *own)
{
    (void)shared;
    attend_work work = job_of(call);
    carve_state(own, &(head_state){.work = &work});
}

const cpu_op cpu_attend = {.run = attend, .measure = measure_attend};
