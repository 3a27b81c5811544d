#include "backend/cpu/operands.h"

enum {
    TASK_BYTES = 32 << 10, /* of weights; threads end within one task of each other */
    QUANTISE_COLUMNS = 16 * FAST_COLUMNS,
};

static const cpu_kernels *kernels_for(const op_call *call, const tensor *weight)
{
    bool is_float = type_lookup(weight->type)->block_values == 1;
    bool is_padded = !is_float && call->op->kind == OP_LINEAR &&
                     input_width(call) == call->op->linear.n_groups * FAST_COLUMNS;
    bool suits = is_padded || weight->n_columns % (is_float ? FAST_FLOATS : FAST_COLUMNS) == 0;
    return suits ? call->cpu->kernels : &exact_kernels;
}

static bool is_quantised_for(const op_call *call, const tensor *weight)
{
    return kernels_for(call, weight)->quantise && type_lookup(weight->type)->block_values > 1;
}

operand operand_carve(const op_call *call, const tensor *weight, int width, size_t n_rows,
                      carver *shared)
{
    operand x = {kernels_for(call, weight), weight->type, .width = width};
    x.least_steps = call->op->kind == OP_EXPERTS ? EXPERT_STEPS : DENSE_STEPS;
    if (is_quantised_for(call, weight))
        x.quantised = carve(shared, n_rows, quantised_bytes(x.width));
    return x;
}

static void quantise_range(const void *context, int task, int end, int thread)
{
    (void)thread;
    const operand *x = context;
    int tasks_per_row = DIV_UP(x->width, QUANTISE_COLUMNS);
    for (; task < end; task++) {
        int row = task / tasks_per_row, column = task % tasks_per_row * QUANTISE_COLUMNS;
        int64_t first = (int64_t)row * x->width + column;
        if (!x->is_needed || x->is_needed[row])
            x->kernels->quantise(x->type, x->floats + first,
                                 MIN_OF(QUANTISE_COLUMNS, x->width - column), x->least_steps,
                                 x->quantised + quantised_bytes(first));
    }
}

void operand_set(const op_call *call, operand *x, const float *floats, int n_rows)
{
    x->floats = floats;
    if (x->quantised)
        pool_run_ranges(call->cpu->pool, n_rows * DIV_UP(x->width, QUANTISE_COLUMNS), RANGE_TASKS,
                        quantise_range, x);
}

product operand_product(const op_call *call, const tensor *weight, int64_t first, const operand *x,
                        int first_input, int64_t column)
{
    product p = {.type = weight->type,
                 .weights = weight->data + first * weight->row_bytes,
                 .row_bytes = weight->row_bytes,
                 .n_columns = (int)weight->n_columns,
                 .grid = &call->cpu->grid};
    int64_t start = (int64_t)first_input * x->width + column;
    p.inputs = x->quantised ? x->quantised + quantised_bytes(start) : (void *)(x->floats + start);
    p.input_bytes = x->quantised ? quantised_bytes(x->width) : x->width * sizeof(float);
    return p;
}

/* The kernels prefetch within the span, but not its start. */
void operand_multiply(const operand *x, product *p, row_span span, int first)
{
    p->n_rows = MIN_OF(PANEL_ROWS, span.end - first);
    p->n_rows_after = span.end - first - p->n_rows;
    size_t start_bytes = MIN_OF((size_t)PREFETCH_BYTES + p->row_bytes, p->n_rows * p->row_bytes);
    for (size_t at = 0; first == span.first && at < start_bytes; at += 64)
        __builtin_prefetch(p->weights + at);
    x->kernels->multiply(p);
}

/* Many inputs need a whole panel to pay for reading them. */
int span_task_rows(const op_call *call, size_t all_bytes, size_t row_bytes)
{
    size_t bytes = MIN_OF(all_bytes / call->cpu->n_threads / TASKS_PER_THREAD, TASK_BYTES);
    int n_rows = call->n_rows > DECODE_ROWS ? PANEL_ROWS : 4;
    while (2 * row_bytes * n_rows <= bytes + bytes / 2)
        n_rows *= 2;
    return n_rows;
}

row_span span_take(int *task, int end_task, int n_rows, int task_rows)
{
    int per_matrix = DIV_UP(n_rows, task_rows);
    int index = *task / per_matrix, first = *task % per_matrix;
    int n = MIN_OF(end_task - *task, per_matrix - first);
    *task += n;
    return (row_span){index, first * task_rows, MIN_OF((first + n) * task_rows, n_rows)};
}
