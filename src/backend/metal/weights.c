#include "backend/metal/weights.h"

#include "base/half.h"
#include "base/util.h"

#include <assert.h>
#include <stdlib.h>

/* The driver wires a whole view when it is first used. Views of this size keep each such step
 * short, and give the progress bar something to count. */
static const uint64_t VIEW_BYTES = 2ULL << 30;

enum {
    MAX_GAP_BYTES = 1 << 20, /* of unused file inside a view */
    ROPES_AT = TABLES_END / sizeof(float),
    VECTORS_AT = ROPES_AT + PLAN_MAX_ROPES * ROPE_MAX_PAIRS,
};

bool weights_is_matrix(const op *o, const tensor *t)
{
    return o->kind == OP_EMBED || o->kind == OP_PROJECT || o->kind == OP_FFN ||
           o->kind == OP_EXPERTS || (o->kind == OP_HC_PRE && t == o->hc_pre.fn) ||
           (o->kind == OP_ROUTE && t == o->route.table);
}

static bool needs_copy(const tensor *t)
{
    return t->fd < 0 || (uintptr_t)t->data % 16 != 0;
}

static int compare_addresses(const void *a, const void *b)
{
    return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

/* Copies last, and of two at one address the longer first. */
static int compare_views(const void *left, const void *right)
{
    const weight_view *a = left;
    const weight_view *b = right;
    if (a->is_copy != b->is_copy)
        return a->is_copy ? 1 : -1;
    int order = compare_addresses(a->start, b->start);
    return order ? order : compare_addresses(b->end, a->end);
}

static int compare_vectors(const void *a, const void *b)
{
    return compare_addresses(((const weight_vector *)a)->tensor,
                             ((const weight_vector *)b)->tensor);
}

static weight_view view_around(const tensor *t)
{
    weight_view v = {t, t->data, t->data + t->size_bytes, needs_copy(t), NULL};
    if (!v.is_copy) {
        v.start -= (uintptr_t)v.start % GPU_PAGE;
        v.end = v.start + round_up((size_t)(v.end - v.start), GPU_PAGE);
    }
    return v;
}

static bool can_join(const weight_view *v, const weight_view *next, uint64_t limit_bytes)
{
    if (v->is_copy || next->is_copy)
        return v->is_copy == next->is_copy && v->start == next->start;
    return v->first->fd == next->first->fd && next->start - v->end <= MAX_GAP_BYTES &&
           (next->end <= v->end || (uint64_t)(next->end - v->start) <= limit_bytes);
}

/* Each tensor lies whole in one view, so neighbouring views may share a page. */
static void join_views(weight_map *w, uint64_t limit_bytes)
{
    qsort(w->views, w->n_views, sizeof *w->views, compare_views);
    size_t n = 0;
    for (size_t i = 0; i < w->n_views; i++) {
        if (n > 0 && can_join(&w->views[n - 1], &w->views[i], limit_bytes))
            w->views[n - 1].end = MAX_OF(w->views[n - 1].end, w->views[i].end);
        else
            w->views[n++] = w->views[i];
    }
    w->n_views = n;
    for (size_t i = 0; i < n; i++)
        w->view_bytes += (uint64_t)(w->views[i].end - w->views[i].start);
}

static size_t n_values_of(const tensor *t)
{
    return (size_t)(t->n_columns * t->n_rows * t->n_matrices);
}

static void place_vectors(weight_map *w)
{
    qsort(w->vectors, w->n_vectors, sizeof *w->vectors, compare_vectors);
    size_t n = 0;
    size_t at = VECTORS_AT;
    for (size_t i = 0; i < w->n_vectors; i++) {
        const tensor *t = w->vectors[i].tensor;
        if (n > 0 && w->vectors[n - 1].tensor == t)
            continue;
        w->vectors[n++] = (weight_vector){t, (uint32_t)at};
        at += round_up(n_values_of(t), 4);
    }
    w->n_vectors = n;
    w->constant_bytes = at * sizeof(float);
}

bool weights_arrange(weight_map *w, const plan *p, uint64_t max_buffer_bytes, error *err)
{
    size_t most = (size_t)p->n_ops * OP_MAX_OUTPUTS + 1;
    w->views = calloc(most, sizeof *w->views);
    w->vectors = calloc(most, sizeof *w->vectors);
    if (!w->views || !w->vectors)
        return error_no_memory(err);
    for (const op *o = p->ops; o < p->ops + p->n_ops; o++) {
        const tensor *tensors[OP_MAX_OUTPUTS];
        for (int i = op_tensors(o, tensors); i-- > 0;) {
            if (weights_is_matrix(o, tensors[i]))
                w->views[w->n_views++] = view_around(tensors[i]);
            else
                w->vectors[w->n_vectors++].tensor = tensors[i];
        }
    }
    join_views(w, MIN_OF(VIEW_BYTES, max_buffer_bytes));
    place_vectors(w);
    return true;
}

static void fill_tables(uint8_t *tables)
{
    for (unsigned code = 0; code < 16; code++)
        ((float *)(tables + TABLE_FP4))[code] = e2m1_to_float(code);
    for (uint32_t i = 0; i < 128; i++) {
        uint32_t signs = i | (uint32_t)__builtin_parity(i) << 7;
        ((uint32_t *)(tables + TABLE_IQ2_SIGNS))[i] = (signs | signs << 15) << 9;
    }
    for (int i = 0; i < 256; i++)
        for (int k = 0; k < 8; k++)
            half_store(tables + TABLE_IQ2_GRID + 2 * (8 * i + k), iq2_xxs_grid[i][k]);
}

static bool load_vector(const tensor *t, float *values, error *err)
{
    void *bytes = malloc(t->size_bytes);
    bool ok = bytes ? tensor_read(t, 0, t->size_bytes, bytes, err) : error_no_memory(err);
    if (ok)
        type_decode(t->type, bytes, values, n_values_of(t));
    free(bytes);
    return ok;
}

static bool load_constants(weight_map *w, gpu *g, const plan *p, error *err)
{
    if (!gpu_allocate(g, w->constant_bytes, "the small weights", &w->constants, err))
        return false;
    float *constants = gpu_contents(g, w->constants);
    fill_tables((uint8_t *)constants);
    for (int i = 0; i < p->n_ropes; i++)
        memcpy(constants + weights_rope(p, i).frequencies_at, p->ropes[i].frequency,
               sizeof p->ropes[i].frequency);
    for (size_t i = 0; i < w->n_vectors; i++)
        if (!load_vector(w->vectors[i].tensor, constants + w->vectors[i].at, err))
            return false;
    return gpu_add_resident(g, w->constants, err);
}

/* Binding the view has the driver read and wire it now, and not during the first token. */
static bool load_view(weight_view *v, gpu *g, obj spare, error *err)
{
    size_t size_bytes = (size_t)(v->end - v->start);
    if (v->is_copy)
        return gpu_allocate(g, size_bytes, v->first->name, &v->buffer, err) &&
               tensor_read(v->first, 0, size_bytes, gpu_contents(g, v->buffer), err);
    if (!gpu_wrap(g, v->start, size_bytes, &v->buffer, err))
        return false;
    uint32_t n_words = 1;
    dispatch touch = {.kernel = {"ends", "read_through"},
                      ARGUMENTS(n_words),
                      .buffers = {{v->buffer, (uint64_t)(v->first->data - v->start)}, {spare}},
                      .groups = {1},
                      .n_threads = SIMD_LANES};
    return gpu_dispatch(g, &touch, err) && gpu_finish(g, err);
}

bool weights_load(weight_map *w, gpu *g, const plan *p, progress report, error *err)
{
    obj spare = NULL;
    bool ok = load_constants(w, g, p, err) && gpu_allocate(g, 16, "scratch", &spare, err);
    uint64_t done_bytes = 0;
    for (weight_view *v = w->views; ok && v < w->views + w->n_views; v++) {
        ok = load_view(v, g, spare, err) && gpu_add_resident(g, v->buffer, err);
        done_bytes += (uint64_t)(v->end - v->start);
        if (ok && !progress_report(report, done_bytes, w->view_bytes))
            ok = error_set(err, ERR_CANCELLED, "loading was cancelled");
    }
    objc_drop(&g->rt, &spare);
    return ok;
}

void weights_free(weight_map *w, const gpu *g)
{
    for (size_t i = 0; i < w->n_views; i++)
        objc_drop(&g->rt, &w->views[i].buffer);
    objc_drop(&g->rt, &w->constants);
    free(w->views);
    free(w->vectors);
    *w = (weight_map){0};
}

static bool holds(const weight_view *v, const tensor *t)
{
    if (needs_copy(t))
        return v->is_copy && v->start == t->data;
    return !v->is_copy && (uintptr_t)v->start <= (uintptr_t)t->data &&
           (uintptr_t)t->data + t->size_bytes <= (uintptr_t)v->end;
}

binding weights_matrix(const weight_map *w, const tensor *t)
{
    const weight_view *v = w->views;
    while (!holds(v, t))
        v++;
    return (binding){v->buffer, (uint64_t)(t->data - v->start)};
}

uint32_t weights_vector(const weight_map *w, const tensor *t)
{
    const weight_vector *found = bsearch(&(weight_vector){.tensor = t}, w->vectors, w->n_vectors,
                                         sizeof *w->vectors, compare_vectors);
    assert(found);
    return found->at;
}

rope_args weights_rope(const plan *p, int rope)
{
    return (rope_args){ROPES_AT + rope * ROPE_MAX_PAIRS, p->ropes[rope].n_pairs};
}
