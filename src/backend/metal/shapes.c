#include "backend/metal/shapes.h"

#include "backend/metal/weights.h"

/* Beyond this, one matrix product could outlast the watchdog. */
enum { MAX_STEP_ROWS = 16384 };

/* Each of these returns the rule that is broken, or NULL. */

static const char *check_tensor(const op *o, const tensor *t)
{
    if (o->kind == OP_ROUTE && t == o->route.table)
        return NULL;
    switch (t->type) {
    case TYPE_F32:
    case TYPE_F16:
    case TYPE_BF16:
    case TYPE_Q8_0:
    case TYPE_Q2_K:
    case TYPE_Q4_K:
    case TYPE_IQ2_XXS:
    case TYPE_MXFP4:
        return weights_is_matrix(o, t) && t->n_columns % 256 != 0
                   ? "a matrix's columns must be a multiple of 256"
                   : NULL;
    default:
        return "there is no kernel for the type of its weights";
    }
}

static const char *check_row(const plan *p, const row_layout *row, int rope)
{
    int n_rotary = 2 * p->ropes[rope].n_pairs;
    if (row->width % PIECE != 0 || row->width > MAX_ROW_WIDTH)
        return "a cache row's width must be a multiple of 16, up to 1024";
    if (n_rotary % PIECE != 0 || n_rotary > row->width)
        return "the rotary width must be a multiple of 16, and fit the row";
    if (row->format == ROW_FP8 && row->n_rotary != n_rotary)
        return "a cache row must keep just its rotary values as half floats";
    if (row->format == ROW_FP4 && row->width != INDEX_WIDTH)
        return "an indexer head must have 128 values";
    return NULL;
}

static const char *check_attend(const plan *p, const op *o)
{
    const attend_op *a = &o->attend;
    const row_layout *window = &a->window.row;
    const row_layout *compressed = a->compressed.ratio ? &a->compressed.row : window;
    if (window->format == ROW_FP4 || compressed->format == ROW_FP4 ||
        window->width != compressed->width)
        return "its rows must be FP8 or float32, and of one width";
    const char *rule = check_row(p, window, a->rope);
    return rule ? rule : check_row(p, compressed, a->rope);
}

static const char *check_op(const plan *p, const op *o)
{
    int width = p->values[o->in[0]].width;
    switch (o->kind) {
    case OP_NORM:
        return width % 4 != 0 ? "the width must be a multiple of 4" : NULL;
    case OP_HC_PRE:
    case OP_HC_POST:
        return width % (HC_STREAMS * HC_SLICE) != 0 ? "the width must be a multiple of 128" : NULL;
    case OP_KV_STORE:
        return check_row(p, &o->kv_store.window.row, o->kv_store.rope);
    case OP_COMPRESS:
        return check_row(p, &o->compress.rows.row, o->compress.rope);
    case OP_INDEX_QUERY:
        return check_row(p, &(row_layout){ROW_FP4, width / o->index_query.n_heads, 0, 0},
                         o->index_query.rope);
    case OP_INDEX_SELECT:
        if (o->index_select.keys.row.format != ROW_FP4 ||
            o->index_select.keys.row.width != INDEX_WIDTH)
            return "a key must have 128 FP4 values";
        return o->index_select.n_heads > INDEX_MAX_HEADS || o->index_select.top_k > SELECT_CHUNK
                   ? "it may have up to 64 heads and choose up to 8192 rows"
                   : NULL;
    case OP_ATTEND:
        return check_attend(p, o);
    case OP_ROUTE:
        return width > MAX_EXPERTS || o->route.n_used > MAX_EXPERTS_USED
                   ? "it may choose up to 15 of up to 1024 experts"
                   : NULL;
    case OP_EXPERTS:
        return o->ffn.gate->n_matrices > MAX_EXPERTS || p->values[o->in[1]].width > MAX_EXPERTS_USED
                   ? "it may use up to 15 of up to 1024 experts"
                   : NULL;
    default:
        return NULL;
    }
}

bool shapes_check(const plan *p, const backend_limits *limits, error *err)
{
    if (limits->n_rows > MAX_STEP_ROWS)
        return error_set(err, ERR_INPUT,
                         "Metal takes up to %d tokens in a step, not %d; use a smaller chunk",
                         MAX_STEP_ROWS, limits->n_rows);
    for (const op *o = p->ops; o < p->ops + p->n_ops; o++) {
        const tensor *tensors[OP_MAX_OUTPUTS];
        const char *rule = check_op(p, o);
        for (int i = op_tensors(o, tensors); !rule && i-- > 0;)
            rule = check_tensor(o, tensors[i]);
        if (rule)
            return error_set(err, ERR_UNSUPPORTED,
                             "Metal cannot run this model's %s (layer %d): %s; use --backend cpu",
                             op_name(o->kind), o->layer, rule);
    }
    return true;
}
