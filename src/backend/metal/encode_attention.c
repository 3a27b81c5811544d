/* The ops that read the caches: the indexer and attention. */
#include "backend/metal/encode.h"

#include "base/util.h"

#include <math.h>

/* Work that grows with the context is done for a batch of rows at a time, within these. */
static const uint64_t BATCH_BYTES = 64 << 20;
static const double BATCH_MULTIPLY_ADDS = 1e11;

static int most_visible(const encoder *e, const state_info *cache)
{
    return cache->ratio ? (e->last_position + 1) / cache->ratio : 0;
}

void encode_index_query(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    index_query_args args = {weights_rope(e->program->plan, o->index_query.rope),
                             o->index_query.n_heads, o->index_query.plain, o->index_query.unmixed};
    launch(e, &(dispatch){.kernel = {"indexer", "make_index_queries"},
                          ARGUMENTS(args),
                          .buffers = {constants_of(e), buffer_of(e, BUFFER_ROWS),
                                      value_of(e, o->in[0]), value_of(e, o->out[0])},
                          .groups = {DIV_UP(args.n_heads, WIDE_GROUP / SIMD_LANES), e->n_rows},
                          .n_threads = WIDE_GROUP});
}

typedef struct {
    binding work;
    int n_rows;
} row_batch;

/* A decode step is always one batch. */
static row_batch take_batch(encoder *e, uint64_t row_bytes, double row_multiply_adds)
{
    uint64_t room_bytes = MIN_OF(BATCH_BYTES, e->gpu->max_buffer_bytes / 4);
    uint64_t size_bytes =
        MIN_OF(e->n_rows * row_bytes, MAX_OF(room_bytes, DECODE_ROWS * row_bytes));
    double n_rows = MIN_OF(e->n_rows, MAX_OF(BATCH_MULTIPLY_ADDS / row_multiply_adds, DECODE_ROWS));
    if (row_bytes)
        n_rows = MIN_OF(n_rows, (int)(size_bytes / row_bytes));
    return (row_batch){take_work(e, size_bytes), (int)n_rows};
}

/* Long lists are ranked in chunks, and then the winners of all chunks by one threadgroup. The two
 * rounds take equally long with sqrt(n_keys / top_k) chunks. */
static int count_chunks(int n_keys, int top_k)
{
    enum { LEAST_CHUNK = 8192 };
    return MIN_OF(DIV_UP(n_keys, LEAST_CHUNK), (int)sqrt((double)n_keys / top_k) + 1);
}

void encode_index_select(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    const index_select_op *select = &o->index_select;
    const state_info *keys = state_at(e, select->keys);
    int n_keys = most_visible(e, keys);
    int n_blocks = select->block ? DIV_UP(n_keys, select->block) : 0;
    int n_candidates = op_selects_blocks(o) ? n_blocks : n_keys;
    int n_chunks = count_chunks(n_candidates, select->top_k);
    bool has_choice = n_candidates > select->top_k;
    /* A decode step needs many threadgroups from few rows; prefill, few loads of the queries. */
    select_args args = {.keys = paged_args_of(e, keys),
                        .n_heads = select->n_heads,
                        .top_k = select->top_k,
                        .keys_per_group = e->prefill     ? 32 * ROW_TILE
                                          : n_chunks > 2 ? 8 * ROW_TILE
                                                         : 2 * ROW_TILE,
                        .score_stride = n_keys + 1 + n_blocks,
                        .candidate_stride = n_chunks * select->top_k,
                        .chunk_keys = n_chunks > 2 ? DIV_UP(n_candidates, n_chunks) : 0,
                        .block = select->block,
                        .most_blocks = o->in[2] ? width_of(e, o->in[2]) : select->top_k,
                        .selects_blocks = op_selects_blocks(o)};
    double row_work = (double)args.score_stride * select->n_heads * INDEX_WIDTH;
    row_batch batch =
        take_batch(e, (args.score_stride + 2ULL * args.candidate_stride) * sizeof(float), row_work);
    binding scores = batch.work;
    binding ranked = after_words(scores, args.selects_blocks ? n_keys : 0);
    binding best_scores = after_words(scores, (uint64_t)batch.n_rows * args.score_stride);
    binding candidates = after_words(best_scores, (uint64_t)batch.n_rows * args.candidate_stride);
    binding rows = buffer_of(e, BUFFER_ROWS), queries = value_of(e, o->in[0]);
    kernel_choice scorer = {"indexer", "score_keys", {[INDEX_KEY_FORMAT] = keys->row.format}};
    if (has_choice && uses_tensor_ops(e)) {
        scorer.family = "tensor_indexer";
        scorer.name = "score_key_tensors";
        scorer.constants[INDEX_HEADS] = select->n_heads <= 32 ? 32 : INDEX_MAX_HEADS;
        queries = narrow_value(e, o->in[0], e->n_rows).halves;
    }
    for (int first = 0; first < e->n_rows; first += batch.n_rows) {
        int n_rows = MIN_OF(batch.n_rows, e->n_rows - first);
        args.first_row = first;
        if (has_choice)
            launch(e,
                   &(dispatch){.kernel = scorer,
                               ARGUMENTS(args),
                               .buffers = {constants_of(e), rows, buffer_of(e, BUFFER_PAGE_TABLE),
                                           buffer_of(e, BUFFER_PAGES), queries,
                                           value_of(e, o->in[1]), scores},
                               .groups = {n_rows, DIV_UP(n_keys, args.keys_per_group)},
                               .n_threads = NARROW_GROUP,
                               .multiply_adds = n_rows * row_work});
        if (n_blocks > (int)args.most_blocks)
            launch(e, &(dispatch){.kernel = {"indexer", "score_blocks"},
                                  ARGUMENTS(args),
                                  .buffers = {rows, value_of(e, o->in[2]), scores, ranked},
                                  .groups = {DIV_UP(n_blocks, WIDE_GROUP), n_rows},
                                  .n_threads = WIDE_GROUP});
        if (args.chunk_keys)
            launch(e, &(dispatch){.kernel = {"indexer", "select_candidates"},
                                  ARGUMENTS(args),
                                  .buffers = {rows, ranked, best_scores, candidates},
                                  .groups = {n_rows, n_chunks},
                                  .n_threads = WIDE_GROUP});
        launch(e, &(dispatch){.kernel = {"indexer", "select_keys"},
                              ARGUMENTS(args),
                              .buffers = {rows, args.chunk_keys ? best_scores : ranked,
                                          args.chunk_keys ? candidates : scores,
                                          value_of(e, o->out[0])},
                              .groups = {n_rows},
                              .n_threads = WIDE_GROUP});
    }
}

typedef struct {
    attend_args args;
    kernel_choice kernel; /* without a name */
    const state_info *rows;
    int most_splits;
    bool by_matrix;
} attention;

/* A list is split only where that gains more than the merge's dispatch costs. No list of selected
 * rows is so long. */
enum { VECTOR_SPLIT_TILES = 40, MOST_VECTOR_SPLITS = 5 };

static attention windowed_attention(const encoder *e, const attend_op *a)
{
    const state_info *ring = state_at(e, a->window), *compressed = state_at(e, a->compressed);
    const row_layout *window = &ring->row;
    rope_args rope = weights_rope(e->program->plan, a->rope);
    return (attention){
        .args = {.window = window_in_use(e, ring),
                 .rope = rope,
                 .n_heads = a->n_heads,
                 .window_tokens = ring->history + 1,
                 .split_tiles = VECTOR_SPLIT_TILES,
                 .sinks_at = vector_at(e, a->sinks),
                 .sees_ahead = a->sees_ahead && !e->prefill,
                 .eps = a->eps,
                 .raw_queries = a->raw_queries,
                 .block = 1,
                 .scale = 1 / sqrtf((float)window->width)},
        .kernel.constants = {[ATTEND_WIDTH] = window->width,
                             [ATTEND_ROTARY] = 2 * rope.n_pairs,
                             [ATTEND_HEADS] = tuned(e, TUNE_ATTENTION_HEADS),
                             [ATTEND_WINDOW_FORMAT] = window->format,
                             [ATTEND_COMPRESSED_FORMAT] =
                                 compressed->ratio ? compressed->row.format : window->format},
        .rows = compressed,
        .most_splits = MOST_VECTOR_SPLITS,
        .by_matrix = e->prefill && window->width <= MATRIX_MAX_WIDTH};
}

/* With more splits, the partial sums of 64 heads would be more bytes than their 2048 rows. */
static attention latent_attention(const encoder *e, const op *o)
{
    const latent_attend_op *a = &o->latent_attend;
    rope_args rope = weights_rope(e->program->plan, a->rope);
    return (attention){.args = {.rope = rope,
                                .n_heads = a->n_heads,
                                .rotary_stride = width_of(e, o->in[2]) / a->n_heads,
                                .split_tiles = 1,
                                .scale = a->scale,
                                .block = MAX_OF(a->block, 1)},
                       .kernel.constants = {[ATTEND_WIDTH] = width_of(e, o->in[0]) / a->n_heads,
                                            [ATTEND_ROTARY] = 2 * rope.n_pairs,
                                            [ATTEND_COMPRESSED_FORMAT] = ROW_F16,
                                            [ATTEND_LATENT] = true},
                       .rows = state_at(e, a->rows),
                       .most_splits = MAX_SPLITS,
                       .by_matrix = true};
}

void encode_attend(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    attention a = o->kind == OP_ATTEND ? windowed_attention(e, &o->attend) : latent_attention(e, o);
    attend_args *args = &a.args;
    int width = (int)a.kernel.constants[ATTEND_WIDTH];
    args->compressed = paged_args_of(e, a.rows);
    args->top_k = width_of(e, o->in[1]);
    uint32_t n_paged = most_visible(e, a.rows);
    int n_tiles =
        DIV_UP(MIN_OF(args->window_tokens, e->last_position + 1U), ROW_TILE) +
        DIV_UP(args->top_k ? MIN_OF(n_paged, (args->top_k + 1) * args->block - 1) : n_paged,
               ROW_TILE);
    args->n_splits =
        e->prefill ? 1 : MIN_OF(DIV_UP(n_tiles, (int)args->split_tiles), a.most_splits);
    args->leaves_partials = a.by_matrix ? !e->prefill : args->n_splits > 1;
    int group_heads = a.by_matrix ? MATRIX_HEADS : tuned(e, TUNE_ATTENTION_HEADS);
    double row_work = 2.0 * n_tiles * ROW_TILE * args->n_heads * width;
    uint64_t partial_bytes = sizeof(float) * args->n_heads * args->n_splits * (width + 4);
    row_batch batch = take_batch(e, args->leaves_partials ? partial_bytes : 0, row_work);
    binding rows = buffer_of(e, BUFFER_ROWS);
    binding out = value_of(e, o->out[0]);
    a.kernel.family = "attention";
    for (int first = 0; first < e->n_rows; first += batch.n_rows) {
        int n_rows = MIN_OF(batch.n_rows, e->n_rows - first);
        args->first_row = first;
        a.kernel.name = a.by_matrix ? "attend_matrix" : "attend_vector";
        launch(e,
               &(dispatch){.kernel = a.kernel,
                           ARGUMENTS(*args),
                           .buffers = {constants_of(e), rows, buffer_of(e, BUFFER_PAGE_TABLE),
                                       buffer_of(e, BUFFER_RINGS), buffer_of(e, BUFFER_PAGES),
                                       value_of(e, o->in[0]), value_of(e, o->in[1]),
                                       args->leaves_partials ? batch.work : out,
                                       value_of(e, o->in[2]), out},
                           .groups = {DIV_UP(args->n_heads, group_heads), args->n_splits, n_rows},
                           .n_threads = WIDE_GROUP,
                           .multiply_adds = n_rows * row_work});
        a.kernel.name = "attend_merge";
        if (args->leaves_partials)
            launch(e,
                   &(dispatch){.kernel = a.kernel,
                               ARGUMENTS(*args),
                               .buffers = {constants_of(e), rows, batch.work, out},
                               .groups = {args->n_heads, n_rows},
                               .n_threads = width > 4 * NARROW_GROUP ? WIDE_GROUP : NARROW_GROUP});
    }
}
