#include "convert/activations.h"

#include "backend/cpu/cpu.h"

#include <stdlib.h>

enum { NO_ENTRY = -1, BATCH_USES = 64 };

/* A use is one row's choice of one matrix. They are sorted by matrix. */
typedef struct {
    int32_t *rows;
    float *weights;
    int *starts; /* by matrix, and then their end */
} use_list;

struct activations {
    const plan *plan;
    cpu_device *cpu;
    importance_entry *entries;
    size_t n_entries, capacity;
    int (*op_entries)[OP_MAX_OUTPUTS]; /* for each op and weight */
    uint8_t *product_scratch;
    size_t scratch_bytes; /* of each thread */
};

/* One op's part in a step. */
typedef struct {
    const activations *a;
    const op *op;
    const float *x;
    int width;
    use_list uses;
    const uint8_t *inputs[2]; /* x as the kernels take it, for gate and up */
    const importance_entry *entry;
    int n_panels;
} op_work;

static bool is_ffn(const op *o)
{
    return o->kind == OP_FFN || o->kind == OP_EXPERTS;
}

static int weights_of(const op *o, const tensor *out[OP_MAX_OUTPUTS])
{
    if (!is_ffn(o))
        return op_tensors(o, out);
    out[0] = o->ffn.gate;
    out[1] = o->ffn.up;
    out[2] = o->ffn.down;
    return 3;
}

/* The op may use a reshaped view of the file's tensor, or a part of it, which is not measured. */
static bool add_entry(activations *a, const gguf *file, const op *o, const tensor *used, int *out)
{
    const tensor *t = gguf_find_tensor(file, used->name);
    int64_t n_matrices = is_ffn(o) ? used->n_matrices : o->linear.n_groups;
    *out = NO_ENTRY;
    if (!t || t->n_columns != used->n_columns || t->size_bytes != used->size_bytes ||
        (t->n_matrices != n_matrices && (is_ffn(o) || t->n_matrices != 1)))
        return true;
    for (*out = 0; *out < (int)a->n_entries; ++*out)
        if (strcmp(a->entries[*out].name, t->name) == 0)
            return true;
    if (!array_reserve(&a->entries, &a->capacity, a->n_entries + 1, sizeof *a->entries))
        return false;
    importance_entry *entry = &a->entries[a->n_entries++];
    *entry = (importance_entry){.n_sums = (size_t)(t->n_columns * t->n_matrices),
                                .n_counts = (size_t)t->n_matrices};
    snprintf(entry->name, sizeof entry->name, "%s", t->name);
    entry->sums = calloc(entry->n_sums, sizeof(float));
    entry->counts = calloc(entry->n_counts, sizeof(float));
    return entry->sums && entry->counts;
}

static bool is_measured(const plan *p, const op *o)
{
    return (o->kind == OP_LINEAR || is_ffn(o)) && !op_is_per_output(p, o);
}

static bool list_entries(activations *a, model *m)
{
    plan *p = &m->plan;
    if (!(a->op_entries = calloc((size_t)p->n_ops, sizeof *a->op_entries)))
        return false;
    for (int i = 0; i < p->passes[PASS_MAIN].end_op; i++) {
        const op *o = &p->ops[i];
        const tensor *weights[OP_MAX_OUTPUTS];
        if (!is_measured(p, o))
            continue;
        for (int w = weights_of(o, weights); w-- > 0;)
            if (!add_entry(a, m->file, o, weights[w], &a->op_entries[i][w]))
                return false;
        for (int in = 0; in < (o->kind == OP_EXPERTS ? 3 : 1); in++)
            p->values[o->in[in]].kept = true;
        if (is_ffn(o))
            a->scratch_bytes = MAX_OF(
                a->scratch_bytes, round_up(product_scratch_bytes((int)o->ffn.gate->n_columns), 64));
    }
    a->product_scratch = aligned_alloc(64, a->scratch_bytes * (size_t)a->cpu->n_threads + 64);
    return a->product_scratch != NULL;
}

bool activations_open(model *m, int n_threads, activations **out, error *err)
{
    activations *a = *out = calloc(1, sizeof *a);
    if (!a)
        return error_no_memory(err);
    backend *cpu = NULL;
    bool ok = cpu_backend.open(&(backend_options){.n_threads = n_threads}, &cpu, err);
    a->plan = &m->plan;
    a->cpu = ok ? (cpu_device *)cpu : NULL;
    if (ok && (list_entries(a, m) || error_no_memory(err)))
        return true;
    activations_close(a);
    *out = NULL;
    return false;
}

void activations_close(activations *a)
{
    if (!a)
        return;
    if (a->cpu)
        cpu_backend.close(&a->cpu->base);
    for (size_t i = 0; i < a->n_entries; i++) {
        free((void *)a->entries[i].sums);
        free((void *)a->entries[i].counts);
    }
    free(a->entries);
    free(a->op_entries);
    free(a->product_scratch);
    free(a);
}

/* Sums of a whole step are added at once, so that a long text loses few bits. */
static void add_panel(const importance_entry *entry, int matrix, int first, const float *sums,
                      int n)
{
    float *totals = (float *)entry->sums + matrix * (entry->n_sums / entry->n_counts) + first;
    floats_add_scaled(totals, sums, 1, n);
}

/* A task is a panel of columns, for one of the entry's matrices. */
static void input_task(const void *context, int task, int thread)
{
    (void)thread;
    const op_work *work = context;
    const importance_entry *entry = work->entry;
    int matrix = task / work->n_panels, first = task % work->n_panels * PANEL_ROWS;
    int n = MIN_OF(PANEL_ROWS, (int)(entry->n_sums / entry->n_counts) - first);
    float sums[PANEL_ROWS] = {0};
    for (int use = work->uses.starts[matrix]; use < work->uses.starts[matrix + 1]; use++) {
        const float *x = work->x + (size_t)work->uses.rows[use] * work->width + first;
        for (int i = 0; i < n; i++)
            sums[i] += x[i] * x[i];
    }
    add_panel(entry, matrix, first, sums, n);
}

static const cpu_kernels *kernels_for(const activations *a, const tensor *weight)
{
    return weight->n_columns % FAST_COLUMNS == 0 ? a->cpu->kernels : &exact_kernels;
}

static size_t input_bytes_for(const activations *a, const tensor *weight, bool *is_rounded)
{
    *is_rounded = kernels_for(a, weight)->quantise && type_lookup(weight->type)->block_values > 1;
    return *is_rounded ? (size_t)weight->n_columns / FAST_COLUMNS * QUANTISED_BYTES
                       : (size_t)weight->n_columns * sizeof(float);
}

/* The same tasks over the hidden values, which count with the routing weight. */
static void hidden_task(const void *context, int task, int thread)
{
    const op_work *work = context;
    const ffn_op *ffn = &work->op->ffn;
    int matrix = task / work->n_panels, first = task % work->n_panels * PANEL_ROWS;
    int n = MIN_OF(PANEL_ROWS, (int)ffn->gate->n_rows - first), end = work->uses.starts[matrix + 1];
    float sums[PANEL_ROWS] = {0}, products[2][BATCH_USES][PANEL_ROWS];
    for (int use = work->uses.starts[matrix]; use < end; use += BATCH_USES) {
        int n_uses = MIN_OF(BATCH_USES, end - use);
        for (int side = 0; side < 2; side++) {
            const tensor *w = side ? ffn->up : ffn->gate;
            bool is_rounded;
            product p = {.type = w->type,
                         .weights = w->data + (matrix * w->n_rows + first) * w->row_bytes,
                         .row_bytes = w->row_bytes,
                         .n_rows = n,
                         .n_columns = (int)w->n_columns,
                         .inputs = work->inputs[side],
                         .input_bytes = input_bytes_for(work->a, w, &is_rounded),
                         .picks = work->uses.rows + use,
                         .n_inputs = n_uses,
                         .out = products[side][0],
                         .out_stride = PANEL_ROWS,
                         .grid = &work->a->cpu->grid,
                         .scratch = work->a->product_scratch + thread * work->a->scratch_bytes};
            kernels_for(work->a, w)->multiply(&p);
        }
        for (int u = 0; u < n_uses; u++)
            for (int i = 0; i < n; i++) {
                float gate = fminf(products[0][u][i], ffn->limit);
                float up = fminf(fmaxf(products[1][u][i], -ffn->limit), ffn->limit);
                float hidden = work->uses.weights[use + u] * gate * sigmoid(gate) * up;
                sums[i] += hidden * hidden;
            }
    }
    add_panel(work->entry, matrix, first, sums, n);
}

static void run_tasks(op_work *work, pool_task *run)
{
    const importance_entry *entry = work->entry;
    work->n_panels = (int)DIV_UP(entry->n_sums / entry->n_counts, PANEL_ROWS);
    pool_run(work->a->cpu->pool, work->n_panels * (int)entry->n_counts, run, work);
    for (size_t i = 0; i < entry->n_counts; i++)
        ((float *)entry->counts)[i] += (float)(work->uses.starts[i + 1] - work->uses.starts[i]);
}

static bool add_hidden(op_work *work, int n_rows, error *err)
{
    uint8_t *rounded[2] = {NULL, NULL};
    bool ok = true;
    for (int side = 0; ok && side < 2; side++) {
        const tensor *w = side ? work->op->ffn.up : work->op->ffn.gate;
        bool is_rounded;
        size_t row_bytes = input_bytes_for(work->a, w, &is_rounded);
        work->inputs[side] = (const uint8_t *)work->x;
        if (!is_rounded)
            continue;
        work->inputs[side] = rounded[side] = aligned_alloc(64, round_up(n_rows * row_bytes, 64));
        ok = rounded[side] || error_no_memory(err);
        for (int row = 0; ok && row < n_rows; row++)
            work->a->cpu->kernels->quantise(w->type, work->x + (size_t)row * work->width,
                                            work->width, DENSE_STEPS,
                                            rounded[side] + row * row_bytes);
    }
    if (ok)
        run_tasks(work, hidden_task);
    free(rounded[0]);
    free(rounded[1]);
    return ok;
}

/* Choice i is for row i / per_row. Without `ids` it is of matrix i % n_matrices, at weight 1. */
static void sort_uses(const int32_t *ids, const float *weights, int n_uses, int per_row,
                      int n_matrices, const use_list *out)
{
    int *ends = out->starts + 1;
    memset(out->starts, 0, ((size_t)n_matrices + 2) * sizeof *out->starts);
    for (int i = 0; i < n_uses; i++)
        ends[(ids ? ids[i] : i % n_matrices) + 1]++;
    for (int matrix = 1; matrix < n_matrices; matrix++)
        ends[matrix] += ends[matrix - 1];
    for (int i = 0; i < n_uses; i++) {
        int use = ends[ids ? ids[i] : i % n_matrices]++;
        out->rows[use] = i / per_row;
        out->weights[use] = ids ? weights[i] : 1;
    }
}

static bool add_op(const activations *a, engine *e, int index, int n_rows, error *err)
{
    const op *o = &a->plan->ops[index];
    const tensor *weights[OP_MAX_OUTPUTS];
    int n_weights = weights_of(o, weights);
    bool is_routed = o->kind == OP_EXPERTS;
    /* Each group of a grouped product's input counts as a row. */
    int n_groups = is_ffn(o) ? 1 : o->linear.n_groups, width = a->plan->values[o->in[0]].width;
    int per_row = is_routed ? a->plan->values[o->in[1]].width : 1;
    size_t n_uses = (size_t)n_rows * per_row * n_groups;
    size_t n_starts = (size_t)MAX_OF(weights[0]->n_matrices, n_groups) + 2;
    float *x = malloc((size_t)n_rows * width * sizeof *x);
    float *floats = malloc(2 * n_uses * sizeof *floats);
    int32_t *integers = malloc((2 * n_uses + n_starts) * sizeof *integers);
    bool ok = ((x && floats && integers) || error_no_memory(err)) &&
              engine_read_value(e, o->in[0], n_rows, x, err) &&
              (!is_routed || (engine_read_value(e, o->in[1], n_rows, integers, err) &&
                              engine_read_value(e, o->in[2], n_rows, floats, err)));
    for (int w = 0; ok && w < n_weights; w++) {
        if (a->op_entries[index][w] == NO_ENTRY)
            continue;
        op_work work = {.a = a, .op = o, .x = x, .width = width / n_groups};
        work.uses = (use_list){integers + n_uses, floats + n_uses, integers + 2 * n_uses};
        work.entry = &a->entries[a->op_entries[index][w]];
        sort_uses(is_routed ? integers : NULL, floats, (int)n_uses, per_row,
                  (int)work.entry->n_counts, &work.uses);
        if (is_ffn(o) && weights[w] == o->ffn.down)
            ok = add_hidden(&work, n_rows, err);
        else
            run_tasks(&work, input_task);
    }
    free(x);
    free(floats);
    free(integers);
    return ok;
}

bool activations_add(activations *a, engine *e, int n_rows, error *err)
{
    for (int i = 0; i < a->plan->passes[PASS_MAIN].end_op; i++)
        if (is_measured(a->plan, &a->plan->ops[i]) && !add_op(a, e, i, n_rows, err))
            return false;
    return true;
}

importance activations_importance(const activations *a)
{
    return (importance){.entries = a->entries, .n_entries = a->n_entries};
}

void activations_coverage(const activations *a, size_t *n_experts, size_t *n_unused)
{
    *n_experts = *n_unused = 0;
    for (int i = 0; i < a->plan->passes[PASS_MAIN].end_op; i++) {
        const op *o = &a->plan->ops[i];
        if (o->kind != OP_EXPERTS || !is_measured(a->plan, o) || a->op_entries[i][0] == NO_ENTRY)
            continue;
        const importance_entry *entry = &a->entries[a->op_entries[i][0]];
        *n_experts += entry->n_counts;
        for (size_t k = 0; k < entry->n_counts; k++)
            *n_unused += ((const float *)entry->counts)[k] == 0;
    }
}
