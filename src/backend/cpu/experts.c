/* Routed experts. A plain FFN is one expert that every row uses. */
#include "backend/cpu/operands.h"

#include <string.h>

enum {
    BATCH_USES = 128, /* at most, so that their inputs stay in the second cache */
    NO_USE = -2,
    ADD_COLUMNS = 512,
};

/* A use is one row's choice of one expert. Uses are sorted by expert, so that an expert's weights
 * are read and unpacked once for a batch of its rows. */
typedef struct {
    int expert, first_use, n_uses;
} expert_batch;

typedef struct {
    const op_call *call;
    int n_used, n_uses, n_batches;
    expert_batch *batches;
    int *counts;                     /* by expert */
    bool *is_needed;                 /* by row */
    int32_t *use_rows, *use_choices; /* by use */
    int32_t *matrices; /* [n_rows][n_used]; or EXPERT_LATER, or NO_USE for an absent expert */
    float *hidden;     /* [n_uses][rows of gate] */
    float *parts;      /* [n_rows][n_used][rows of down] */
    operand for_gate, for_up, for_down;
} experts_work;

typedef struct {
    void *product_scratch;
    float *panel; /* [BATCH_USES][PANEL_ROWS] */
} experts_scratch;

static experts_work carve_experts(const op_call *call, carver *shared)
{
    const ffn_op *ffn = &call->op->ffn;
    int n_used = call->op->kind == OP_EXPERTS ? value_width(call, call->op->in[1]) : 1;
    experts_work work = {.call = call, .n_used = n_used, .n_uses = call->n_rows * n_used};
    size_t n_uses = (size_t)work.n_uses;
    work.batches = carve(shared, n_uses, sizeof *work.batches);
    work.counts = carve(shared, (size_t)ffn->gate->n_matrices, sizeof *work.counts);
    work.use_rows = carve(shared, n_uses, sizeof *work.use_rows);
    work.use_choices = carve(shared, n_uses, sizeof *work.use_choices);
    work.matrices = carve(shared, n_uses, sizeof *work.matrices);
    work.is_needed = carve(shared, (size_t)call->n_rows, sizeof *work.is_needed);
    if (call->op->in[3])
        work.parts = carve(shared, n_uses * ffn->down->n_rows, sizeof *work.parts);
    work.hidden = carve(shared, n_uses * ffn->gate->n_rows, sizeof *work.hidden);
    work.for_gate = operand_carve(call, ffn->gate, input_width(call), (size_t)call->n_rows, shared);
    if (ffn->up->type != ffn->gate->type)
        work.for_up = operand_carve(call, ffn->up, input_width(call), (size_t)call->n_rows, shared);
    work.for_down = operand_carve(call, ffn->down, (int)ffn->gate->n_rows, n_uses, shared);
    return work;
}

static experts_scratch carve_experts_scratch(const experts_work *work, carver *own)
{
    const ffn_op *ffn = &work->call->op->ffn;
    int n_columns = (int)MAX_OF(ffn->gate->n_columns, ffn->down->n_columns);
    experts_scratch scratch = {carve(own, product_scratch_bytes(n_columns), 1), NULL};
    scratch.panel = carve(own, (size_t)BATCH_USES * PANEL_ROWS, sizeof(float));
    return scratch;
}

/* The matrix of choice i, or what stands for it. */
static int32_t matrix_of(const op_call *call, int i)
{
    const op *o = call->op;
    if (o->kind == OP_FFN)
        return 0;
    int32_t id = ((const int32_t *)value_row(call, o->in[1], 0))[i];
    if (id == EXPERT_LATER && !o->in[3])
        return EXPERT_LATER;
    bool is_here = id >= o->ffn.first_expert && id - o->ffn.first_expert < o->ffn.gate->n_matrices;
    return is_here ? id - o->ffn.first_expert : NO_USE;
}

static void sort_uses(experts_work *work)
{
    int n_experts = (int)work->call->op->ffn.gate->n_matrices;
    int n_choices = work->n_uses;
    memset(work->counts, 0, n_experts * sizeof *work->counts);
    memset(work->is_needed, 0, work->call->n_rows * sizeof *work->is_needed);
    for (int i = 0; i < n_choices; i++) {
        work->matrices[i] = matrix_of(work->call, i);
        if (work->matrices[i] >= 0)
            work->counts[work->matrices[i]]++;
    }
    work->n_uses = 0;
    for (int expert = 0; expert < n_experts; expert++) {
        int left = work->counts[expert];
        work->counts[expert] = work->n_uses;
        while (left > 0) {
            int n = left / DIV_UP(left, BATCH_USES);
            work->batches[work->n_batches++] = (expert_batch){expert, work->n_uses, n};
            work->n_uses += n;
            left -= n;
        }
    }
    for (int i = 0; i < n_choices; i++)
        if (work->matrices[i] >= 0) {
            int use = work->counts[work->matrices[i]]++;
            work->use_choices[use] = i;
            work->use_rows[use] = i / work->n_used;
            work->is_needed[i / work->n_used] = true;
        }
}

/* Writes up to a panel of the expert's rows from `first` on, for each of its uses. The down
 * operand has a row for each use; the others have one for each of the step's rows. */
static int multiply_panel(const experts_work *work, const tensor *weight, const operand *x,
                          row_span span, int first, product destination)
{
    const expert_batch *batch = &work->batches[span.index];
    bool by_use = x == &work->for_down;
    product p = operand_product(work->call, weight, batch->expert * weight->n_rows + first, x,
                                by_use ? batch->first_use : 0, 0);
    p.weights += batch->expert * weight->gap_bytes;
    p.picks = by_use ? NULL : work->use_rows + batch->first_use;
    p.n_inputs = batch->n_uses;
    p.out = destination.out;
    p.out_stride = destination.out_stride;
    p.scratch = destination.scratch;
    operand_multiply(x, &p, span, first);
    return p.n_rows;
}

static void hidden_span(const experts_work *work, row_span span, experts_scratch scratch)
{
    const ffn_op *ffn = &work->call->op->ffn;
    const expert_batch *batch = &work->batches[span.index];
    size_t width = (size_t)ffn->gate->n_rows;
    float *hidden = work->hidden + batch->first_use * width;
    product gates = {.out_stride = width, .scratch = scratch.product_scratch};
    product ups = {.out = scratch.panel, .out_stride = PANEL_ROWS, .scratch = gates.scratch};
    /* One matrix after the other, so that memory is read in long runs. */
    for (int first = span.first; first < span.end; first += PANEL_ROWS) {
        gates.out = hidden + first;
        multiply_panel(work, ffn->gate, &work->for_gate, span, first, gates);
    }
    for (int first = span.first; first < span.end; first += PANEL_ROWS) {
        int n = multiply_panel(work, ffn->up, &work->for_up, span, first, ups);
        for (size_t i = 0; i < (size_t)batch->n_uses; i++)
            work->call->cpu->kernels->swiglu(hidden + i * width + first, ups.out + i * PANEL_ROWS,
                                             n, ffn->limit);
    }
}

static void down_span(const experts_work *work, row_span span, experts_scratch scratch)
{
    const op *o = work->call->op;
    const expert_batch *batch = &work->batches[span.index];
    const float *weights = o->in[2] ? value_row(work->call, o->in[2], 0) : NULL;
    product y = {
        .out = scratch.panel, .out_stride = PANEL_ROWS, .scratch = scratch.product_scratch};
    for (int first = span.first; first < span.end; first += PANEL_ROWS) {
        int n = multiply_panel(work, o->ffn.down, &work->for_down, span, first, y);
        for (size_t i = 0; i < (size_t)batch->n_uses; i++) {
            int choice = work->use_choices[batch->first_use + i];
            floats_scale(work->parts + choice * o->ffn.down->n_rows + first, y.out + i * PANEL_ROWS,
                         weights ? weights[choice] : 1, n);
        }
    }
}

/* One of the two rounds of products, whose tasks go by batch. */
typedef struct {
    const experts_work *work;
    void (*run)(const experts_work *work, row_span span, experts_scratch scratch);
    int n_rows, task_rows;
} experts_round;

static void round_range(const void *context, int task, int end, int thread)
{
    const experts_round *round = context;
    carver own = thread_scratch(round->work->call, thread);
    experts_scratch scratch = carve_experts_scratch(round->work, &own);
    while (task < end)
        round->run(round->work, span_take(&task, end, round->n_rows, round->task_rows), scratch);
}

static void run_round(experts_round round, size_t row_bytes)
{
    const experts_work *work = round.work;
    round.task_rows =
        span_task_rows(work->call, row_bytes * round.n_rows * work->n_batches, row_bytes);
    pool_run_ranges(work->call->cpu->pool, work->n_batches * DIV_UP(round.n_rows, round.task_rows),
                    RANGE_TASKS, round_range, &round);
}

/* In the order of a row's choices, so that an OP_ADD can do the same. */
static void add_range(const void *context, int task, int end, int thread)
{
    (void)thread;
    const experts_work *work = context;
    const op *o = work->call->op;
    size_t width = (size_t)o->ffn.down->n_rows;
    while (task < end) {
        row_span span = span_take(&task, end, (int)width, ADD_COLUMNS);
        int row = span.index, n = span.end - span.first;
        float *out = (float *)value_row(work->call, o->out[0], row) + span.first;
        memcpy(out, (float *)value_row(work->call, o->in[3], row) + span.first, n * sizeof *out);
        for (int i = row * work->n_used; i < (row + 1) * work->n_used; i++)
            if (work->matrices[i] >= 0)
                floats_add_scaled(out, work->parts + i * width + span.first, 1, n);
    }
}

static void experts(const op_call *call)
{
    const ffn_op *ffn = &call->op->ffn;
    carver shared = shared_scratch(call);
    experts_work work = carve_experts(call, &shared);
    const float *x = value_row(call, call->op->in[0], 0);
    size_t width = (size_t)ffn->down->n_rows;
    if (!call->op->in[3])
        work.parts = value_row(call, call->op->out[0], 0);
    sort_uses(&work);
    work.for_gate.is_needed = work.for_up.is_needed = work.is_needed;
    operand_set(call, &work.for_gate, x, call->n_rows);
    if (ffn->up->type == ffn->gate->type)
        work.for_up = work.for_gate;
    else
        operand_set(call, &work.for_up, x, call->n_rows);

    run_round((experts_round){&work, hidden_span, (int)ffn->gate->n_rows, 0},
              ffn->gate->row_bytes + ffn->up->row_bytes);
    operand_set(call, &work.for_down, work.hidden, work.n_uses);
    run_round((experts_round){&work, down_span, (int)width, 0}, ffn->down->row_bytes);

    if (call->op->in[3])
        pool_run_ranges(call->cpu->pool, call->n_rows * DIV_UP((int)width, ADD_COLUMNS),
                        RANGE_TASKS, add_range, &work);
    for (int i = 0; !call->op->in[3] && i < call->n_rows * work.n_used; i++)
        if (work.matrices[i] == NO_USE)
            memset(work.parts + i * width, 0, width * sizeof *work.parts);
}

static void measure_experts(const op_call *call, carver *shared, carver *own)
{
    experts_work work = carve_experts(call, shared);
    carve_experts_scratch(&work, own);
}

const cpu_op cpu_experts = {.run = experts, .measure = measure_experts};
