/* The format in which each value is stored, and its conversion for the host. */
#include "backend/cuda/gpu.h"

#include "base/half.h"

#include <stdlib.h>

/* These convert as they read. */
static bool reads_any_format(const op *o)
{
    return op_about(o)->on_host || o->kind == OP_CONCAT || o->kind == OP_STATE_STORE;
}

static bool attends(const op *o)
{
    return op_about(o)->shard == SHARD_HEADS && op_about(o)->operands;
}

static rows_format format_read_by(const plan *p, const op *o, int input, bool prefill)
{
    if (!(op_about(o)->operands >> input & 1) || (o->kind == OP_LINEAR && op_is_unbounded(o)))
        return ROWS_F32;
    bool many_rows = o->kind == OP_INDEX_SELECT || (prefill && !op_is_per_output(p, o));
    return many_rows ? ROWS_MATRIX : ROWS_VECTOR;
}

static bool can_write(const op *o, rows_format format, bool prefill)
{
    if (attends(o))
        return !prefill || format == ROWS_MATRIX;
    if (o->kind == OP_LINEAR && o->linear.n_groups > 1 && format == ROWS_MATRIX)
        return o->linear.weights[0]->n_rows / o->linear.n_groups % SLAB_COLUMNS == 0;
    return format == ROWS_F32 ||
           (o->kind != OP_HC_POST && o->kind != OP_ROUTE && (o->kind != OP_EXPERTS || o->in[3]));
}

/* A value is stored as its readers want it. */
bool values_format(step_memory *m, error *err)
{
    const plan *p = m->order.plan;
    bool prefill = m->order.prefill;
    const op *end = p->ops + (prefill ? p->passes[PASS_MAIN].end_op : p->n_ops);
    if (!(m->formats = calloc((size_t)p->n_values + 1, sizeof *m->formats)))
        return error_no_memory(err);
    for (const op *o = p->ops; o < end; o++) {
        if (attends(o)) /* in case nothing reads it */
            m->formats[o->out[0]] = prefill ? ROWS_MATRIX : ROWS_VECTOR;
        for (int i = 0; i < OP_MAX_INPUTS && !reads_any_format(o); i++)
            if (o->in[i])
                m->formats[o->in[i]] = format_read_by(p, o, i, prefill);
    }
    for (const op *o = p->ops; o < end; o++)
        for (int i = 0; i < OP_MAX_INPUTS && !reads_any_format(o); i++) {
            rows_format format = format_read_by(p, o, i, prefill);
            if (o->in[i] && (format != m->formats[o->in[i]] ||
                             !can_write(producer_of(p, o->in[i]), format, prefill)))
                return error_set(err, ERR_UNSUPPORTED,
                                 "the CUDA back end cannot feed %s from %s in layer %d of this "
                                 "model; use --backend cpu",
                                 op_name(o->kind), op_name(producer_of(p, o->in[i])->kind),
                                 o->layer);
        }
    schedule_size_values(&m->order, m->n_rows, m->n_outputs);
    for (value v = 0; v < p->n_values; v++)
        m->order.value_bytes[v] /= m->formats[v] == ROWS_F32 ? 1 : 2;
    return true;
}

/* Rows of halves are whole slabs, so the place of a value needs no row. */
static size_t half_place(rows_format format, size_t index)
{
    return index - index % SLAB_COLUMNS + (size_t)column_place(format, (int)(index % SLAB_COLUMNS));
}

bool value_write(gpu *g, region to, const void *data, error *err)
{
    device_rows rows = value_rows(&g->loaded.kinds[g->loaded.was_prefill], to.index);
    uint8_t *bytes = rows.data;
    size_t n = to.size_bytes / sizeof(float);
    if (rows.format == ROWS_F32)
        return queue_write(g, bytes + to.offset, data, to.size_bytes, err);
    uint16_t *halves = malloc(n * sizeof *halves);
    if (!halves)
        return error_no_memory(err);
    for (size_t i = 0; i < n; i++)
        halves[half_place(rows.format, i)] = float_to_half(((const float *)data)[i]);
    bool ok = queue_write(g, bytes + to.offset / 2, halves, n * sizeof *halves, err);
    free(halves);
    return ok;
}

bool value_read(gpu *g, region from, void *out, error *err)
{
    device_rows rows = value_rows(&g->loaded.kinds[g->loaded.was_prefill], from.index);
    const uint8_t *bytes = rows.data;
    if (rows.format == ROWS_F32)
        return copy_from_device(g, out, bytes + from.offset, from.size_bytes, 0, err);
    uint8_t places[SLAB_COLUMNS / 2]; /* of pairs, which stay together */
    for (int i = 0; i < SLAB_COLUMNS / 2; i++)
        places[i] = (uint8_t)column_place(rows.format, 2 * i);
    for (size_t at = 0; at < from.size_bytes; at += sizeof(float[SLAB_COLUMNS])) {
        uint16_t halves[SLAB_COLUMNS];
        float floats[SLAB_COLUMNS];
        if (!copy_from_device(g, halves, bytes + (from.offset + at) / 2, sizeof halves,
                              (from.size_bytes - at) / 2, err))
            return false;
        for (int i = 0; i < SLAB_COLUMNS; i++)
            floats[i] = half_to_float(halves[i]);
        for (int i = 0; i < SLAB_COLUMNS / 2; i++)
            memcpy((char *)out + at + i * sizeof(float[2]), floats + places[i], sizeof(float[2]));
    }
    return true;
}
