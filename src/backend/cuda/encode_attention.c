/* The caches, the indexer and attention. */
#include "backend/cuda/encode.h"

#include <math.h>

enum { HEAD_BYTES = HEAD_WIDTH * sizeof(uint16_t), MOST_SCORE_BYTES = 512 << 20 };

static void store_kv(encoder *e, const op *o, uint16_t *unpacked)
{
    const kv_store_op *store = &o->kv_store;
    kv_store_args a = {.header = e->header,
                       .in = data_of(e, o->in[0]),
                       .norm = norm_of(e, store->norm),
                       .rotations = rotations_of(e, store->rope),
                       .window = *state_of(e->plan, store->window),
                       .unpacked = unpacked};
    launch(e, kv_store_kernel(e->max_rows), &a.header);
}

void encode_kv_store(encoder *e, const stage *s)
{
    store_kv(e, s->ops[0], NULL);
}

void encode_compress(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    const compress_op *c = &o->compress;
    compress_args a = {.header = e->header,
                       .values = data_of(e, o->in[0]),
                       .scores = data_of(e, o->in[1]),
                       .ape = weight(e, c->ape, FORM_FLOATS),
                       .norm = norm_of(e, c->norm),
                       .rope = e->loaded->ropes + c->rope,
                       .overlap = c->overlap,
                       .pending = *state_of(e->plan, c->pending),
                       .rows = *state_of(e->plan, c->rows)};
    for (int pass = 0; pass <= e->many_rows; pass++) {
        a.pools = pass == 0;
        a.keeps = pass == e->many_rows;
        launch(e, compress_kernel(&a, e->max_rows), &a.header);
    }
}

void encode_row_store(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    const row_store_op *store = &o->row_store;
    row_store_args a = {.header = e->header,
                        .in = data_of(e, o->in[0]),
                        .bias = weight(e, store->bias, FORM_FLOATS),
                        .norm = norm_of(e, store->norm),
                        .rotations = rotations_of(e, store->rope),
                        .rope = e->loaded->ropes + store->rope,
                        .n_normed = store->norm.weight ? (int)store->norm.weight->n_columns : 0,
                        .first_rotary =
                            store->rotary_first ? 0 : width_of(e, o->in[0]) - ROTARY_WIDTH,
                        .rows = *state_of(e->plan, store->rows)};
    launch(e, row_store_kernel(&a, e->max_rows), &a.header);
}

void encode_state(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    state_args a = {e->header, rows_of(e, o->in[0]), rows_of(e, o->out[0]),
                    *state_of(e->plan, o->state.ring)};
    launch(e, state_kernel(&a, e->max_rows), &a.header);
}

void encode_index_query(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    index_query_args a = {e->header,
                          data_of(e, o->in[0]),
                          rotations_of(e, o->index_query.rope),
                          rows_of(e, o->out[0]),
                          o->index_query.plain,
                          o->index_query.unmixed};
    a.header.yields = true;
    launch(e, index_query_kernel(&a, e->max_rows), &a.header);
}

void encode_index_select(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    const index_select_op *select = &o->index_select;
    indexer_args a = {.header = e->header,
                      .queries = rows_of(e, o->in[0]),
                      .head_weights = data_of(e, o->in[1]),
                      .keys = *state_of(e->plan, select->keys),
                      .selection = data_of(e, o->out[0]),
                      .top_k = select->top_k,
                      .shared_rows = e->many_rows ? MIN_OF(MAX_OF(e->max_rows / 8, 4), 32) : 1};
    a.most_keys =
        (int)round_up((size_t)DIV_UP(e->loaded->limits.max_tokens, a.keys.ratio), 4 * SCORE_GROUP);
    int fit = MOST_SCORE_BYTES / (int)sizeof(float) / a.most_keys;
    int most_rows = MIN_OF(e->max_rows, MAX_OF(fit / 32, 1) * 32);
    a.scores =
        take_work(e, most_rows, (a.most_keys + a.most_keys / SCORE_GROUP) * sizeof *a.scores);
    candidates_args c = {a, a, data_of(e, o->in[2]), select->block, width_of(e, o->in[2])};
    if (op_selects_blocks(o)) {
        c.most_blocks = select->top_k;
        c.chosen.block = select->block;
        c.chosen.most_keys = (int)round_up((size_t)DIV_UP(a.most_keys, c.block), 4 * SCORE_GROUP);
        c.chosen.scores = take_work(e, most_rows, 2 * sizeof *a.scores * c.chosen.most_keys);
        a.top_k *= select->block; /* no scores are needed below this */
    }
    for (; a.first_row < e->max_rows; a.first_row += a.n_rows) {
        c.chosen.n_rows = a.n_rows = MIN_OF(e->max_rows - a.first_row, most_rows);
        c.chosen.first_row = a.first_row;
        c.scored = a;
        a.header.yields = true;
        launch(e, index_score_kernel(&a, e->traits), &a.header);
        if (select->block)
            launch(e, candidates_kernel(&c, e->traits), &c.scored.header);
        launch(e, index_select_kernel(&c.chosen), &c.chosen.header);
    }
    /* In decoding, a product beside the scoring would starve it of loads. */
    e->shared_stage = e->many_rows ? 0 : e->index;
}

static attend_args attend_args_of(const encoder *e, const op *o, int rope, state_id rows)
{
    return (attend_args){.header = e->header,
                         .queries = rows_of(e, o->in[0]),
                         .out = rows_of(e, o->out[0]),
                         .selection = data_of(e, o->in[1]),
                         .top_k = width_of(e, o->in[1]),
                         .rotations = rotations_of(e, rope),
                         .compressed = *state_of(e->plan, rows)};
}

static void attend_in_splits(encoder *e, attend_args a)
{
    size_t n_splits = (size_t)e->max_rows * a.queries.width / HEAD_WIDTH * ATTENTION_SPLITS;
    a.split_values = take_work(e, n_splits, HEAD_BYTES);
    a.split_weights = take_work(e, n_splits, sizeof(float));
    a.header.yields = true;
    launch(e, attend_decode_kernel(&a, e->max_rows, e->traits), &a.header);
    launch(e, attend_merge_kernel(&a, e->max_rows), &a.header);
}

void encode_latent_attend(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    attend_args a = attend_args_of(e, o, o->latent_attend.rope, o->latent_attend.rows);
    a.heads = rows_of(e, o->in[2]);
    a.scale = o->latent_attend.scale;
    a.block = o->latent_attend.block;
    if (e->many_rows)
        launch(e, attend_prefill_kernel(&a, e->max_rows, e->traits), &a.header);
    else
        attend_in_splits(e, a);
}

static uint16_t *unpack(encoder *e, unpack_args a, int n_rows)
{
    a.header = e->header;
    a.first_rows = e->memory->step->first_rows;
    a.out = take_work(e, (size_t)n_rows, HEAD_BYTES);
    launch(e, unpack_kernel(e->traits), &a.header);
    return a.out;
}

void encode_attend(encoder *e, const stage *s)
{
    const op *o = stage_last(s);
    attend_args a = attend_args_of(e, o, o->attend.rope, o->attend.compressed);
    a.sinks = weight(e, o->attend.sinks, FORM_FLOATS);
    a.eps = o->attend.eps;
    a.scale = o->attend.raw_queries ? 1 / sqrtf(HEAD_WIDTH) : 0;
    a.window = *state_of(e->plan, o->attend.window);
    a.sees_ahead = o->attend.sees_ahead;
    if (!e->many_rows) {
        attend_in_splits(e, a);
        return;
    }
    uint16_t *window =
        unpack(e, (unpack_args){.window = a.window}, e->max_rows + DECODE_ROWS * a.window.history);
    store_kv(e, s->ops[0], window);
    a.unpacked_window = window;
    if (a.compressed.ratio)
        a.unpacked_compressed = unpack(e, (unpack_args){.compressed = a.compressed},
                                       e->loaded->limits.max_tokens / a.compressed.ratio);
    launch(e, attend_prefill_kernel(&a, e->max_rows, e->traits), &a.header);
}
