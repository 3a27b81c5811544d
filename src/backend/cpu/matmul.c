/* Projections: the products of a step's rows with dense matrices. */
#include "backend/cpu/operands.h"

enum {
    /* Inputs are taken in runs that stay in the second cache while the weights pass by. */
    RUN_BYTES = 768 << 10,
    LEAST_RUN_INPUTS = 48, /* pay for unpacking the weights */
};

/* Tasks go by run of inputs, then by weight, then by group. */
typedef struct {
    const op_call *call;
    const linear_op *linear;
    float *const *out;
    operand x[OP_MAX_OUTPUTS];
    int task_rows[OP_MAX_OUTPUTS];
    int first_tasks[OP_MAX_OUTPUTS + 1]; /* within a run */
    int run_inputs;
} linear_work;

static void multiply_span(const linear_work *work, int w, row_span span, int first_input,
                          int thread)
{
    const tensor *weight = work->linear->weights[w];
    int n_groups = work->linear->n_groups;
    for (int first = span.first; first < span.end; first += PANEL_ROWS) {
        int64_t row = span.index * (weight->n_rows / n_groups) + first;
        product p = operand_product(work->call, weight, row, &work->x[w], first_input,
                                    (int64_t)span.index * (work->x[w].width / n_groups));
        p.n_inputs = MIN_OF(work->run_inputs, work->call->n_rows - first_input);
        p.out_stride = (size_t)weight->n_rows;
        p.out = work->out[w] + first_input * p.out_stride + row;
        p.scratch = thread_scratch(work->call, thread).block;
        operand_multiply(&work->x[w], &p, span, first);
    }
}

static void linear_range(const void *context, int task, int end, int thread)
{
    const linear_work *work = context;
    const linear_op *linear = work->linear;
    int run_tasks = work->first_tasks[linear->n_weights];
    while (task < end) {
        int run = task / run_tasks;
        int w = 0;
        while (task % run_tasks >= work->first_tasks[w + 1])
            w++;
        int start = run * run_tasks + work->first_tasks[w];
        int own = task - start;
        row_span span =
            span_take(&own, end - start, (int)linear->weights[w]->n_rows / linear->n_groups,
                      work->task_rows[w]);
        multiply_span(work, w, span, run * work->run_inputs, thread);
        task = start + own;
    }
}

/* Short matrices are shared out by input as well. */
static int inputs_per_run(const linear_work *work, int n_tasks)
{
    const op_call *call = work->call;
    int64_t n_columns = work->linear->weights[0]->n_columns;
    /* Second terms are seldom read. */
    size_t bytes =
        work->x[0].quantised ? quantised_bytes(n_columns) / 2 : n_columns * sizeof(float);
    int fitting = MAX_OF((int)(RUN_BYTES / MAX_OF(bytes, 1)), LEAST_RUN_INPUTS);
    int for_threads = DIV_UP(call->cpu->n_threads * TASKS_PER_THREAD, MAX_OF(n_tasks, 1));
    int n_runs = MAX_OF(DIV_UP(call->n_rows, fitting), for_threads);
    return (int)round_up((size_t)DIV_UP(call->n_rows, n_runs), DECODE_ROWS);
}

/* The first of the weights that has the same type, and so the same operand. */
static int first_of_type(const linear_op *linear, int w)
{
    int first = 0;
    while (linear->weights[first]->type != linear->weights[w]->type)
        first++;
    return first;
}

void cpu_multiply(const op_call *call, const linear_op *linear, const float *x, float *const *out,
                  carver *shared)
{
    linear_work work = {.call = call, .linear = linear, .out = out};
    size_t all_bytes = 0;
    for (int w = 0; w < linear->n_weights; w++)
        all_bytes += linear->weights[w]->size_bytes;
    int n_tasks = 0;
    for (int w = 0; w < linear->n_weights; w++) {
        const tensor *weight = linear->weights[w];
        work.x[w] = work.x[first_of_type(linear, w)];
        if (first_of_type(linear, w) == w) {
            work.x[w] =
                operand_carve(call, weight, input_width(call), (size_t)call->n_rows, shared);
            operand_set(call, &work.x[w], x, call->n_rows);
        }
        work.task_rows[w] = span_task_rows(call, all_bytes, weight->row_bytes);
        n_tasks +=
            DIV_UP((int)weight->n_rows / linear->n_groups, work.task_rows[w]) * linear->n_groups;
        work.first_tasks[w + 1] = n_tasks;
    }
    work.run_inputs = inputs_per_run(&work, n_tasks);
    pool_run_ranges(call->cpu->pool, n_tasks * DIV_UP(call->n_rows, work.run_inputs), RANGE_TASKS,
                    linear_range, &work);
}

void cpu_multiply_measure(const op_call *call, const linear_op *linear, carver *shared, carver *own)
{
    for (int w = 0; w < linear->n_weights; w++)
        if (first_of_type(linear, w) == w)
            operand_carve(call, linear->weights[w], input_width(call), (size_t)call->n_rows,
                          shared);
    carve(own, product_scratch_bytes((int)linear->weights[0]->n_columns), 1);
}

static void linear(const op_call *call)
{
    float *out[OP_MAX_OUTPUTS] = {NULL};
    for (int w = 0; w < call->op->linear.n_weights; w++)
        out[w] = value_row(call, call->op->out[w], 0);
    carver shared = shared_scratch(call);
    cpu_multiply(call, &call->op->linear, value_row(call, call->op->in[0], 0), out, &shared);
}

static void measure_linear(const op_call *call, carver *shared, carver *own)
{
    cpu_multiply_measure(call, &call->op->linear, shared, own);
}

const cpu_op cpu_linear = {.run = linear, .measure = measure_linear};
