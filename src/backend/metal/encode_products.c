/* Projections and experts: vector kernels for decoding, matrix kernels for prefill. The choice
 * never depends on the number of rows, so neither do a row's results. */
#include "backend/metal/encode.h"

#include "base/util.h"

enum { NARROW_SIMDS = NARROW_GROUP / SIMD_LANES, WIDE_SIMDS = WIDE_GROUP / SIMD_LANES };

/* One dispatch of multiply_tiles. */
typedef struct {
    const tensor *weights, *up; /* with `up`, the result is their SwiGLU */
    float limit;
    int n_groups;
    binding input, output;
    int n_tokens;
    /* For routed experts, whose tokens are choices. */
    int n_tiles, choices_per_input;
    binding tiles, choices;
} tiled_product;

static void multiply_tiles(encoder *e, const tiled_product *p)
{
    const tensor *up = p->up ? p->up : p->weights;
    int n_groups = MAX_OF(p->n_groups, 1);
    matmul_args args = {.weights = matrix_args_of(p->weights, n_groups),
                        .up = matrix_args_of(up, n_groups),
                        .n_tokens = p->n_tokens,
                        .n_columns = p->weights->n_columns,
                        .n_groups = n_groups,
                        .choices_per_input = p->choices_per_input,
                        .limit = p->limit};
    int n_matrices = p->up ? 2 : 1;
    int row_tiles = DIV_UP(args.weights.n_rows * n_matrices, MATMUL_TILE);
    bool is_routed = p->n_tiles > 0;
    launch(e, &(dispatch){
                  .kernel = {"matmul",
                             "multiply_tiles",
                             {[MATMUL_TYPE] = p->weights->type,
                              [MATMUL_UP_TYPE] = up->type,
                              [MATMUL_GATED] = p->up != NULL,
                              [MATMUL_ROUTED] = is_routed}},
                  ARGUMENTS(args),
                  .buffers = {constants_of(e), p->input, p->output, matrix_of(e, p->weights),
                              matrix_of(e, up), is_routed ? p->tiles : constants_of(e),
                              is_routed ? p->choices : constants_of(e)},
                  .table_bytes = table_bytes_for(type_bit(p->weights->type) | type_bit(up->type)),
                  .groups = {is_routed ? row_tiles : DIV_UP(p->n_tokens, MATMUL_TILE),
                             is_routed ? p->n_tiles : row_tiles, n_groups},
                  .n_threads = NARROW_GROUP,
                  .multiply_adds = (double)p->n_tokens * n_matrices * (double)p->weights->n_rows *
                                   (double)p->weights->n_columns});
}

/* A matrix with few rows is also cut along them, until there are enough SIMD groups for the
 * largest GPU (80 cores) twice over or a lane would be left with less than two pieces. */
static int count_splits(const tensor *t)
{
    enum { ENOUGH_SIMDS = 4096, LEAST_COLUMNS = 2 * PIECE * SIMD_LANES };
    int n = 1;
    while (n < NARROW_SIMDS && t->n_rows / SIMD_ROWS * n < ENOUGH_SIMDS &&
           t->n_columns / (2 * n) >= LEAST_COLUMNS)
        n *= 2;
    return n;
}

static void project_vectors(encoder *e, const stage *s)
{
    const op *first = s->ops[0];
    int n_rows = rows_of(e, first);
    int n_groups = first->project.n_groups;
    int token_tile = n_rows > 2 ? MAX_TOKEN_TILE : n_rows;
    matvec_args args = {.n_tokens = n_rows,
                        .n_columns = first->project.weights[0]->n_columns,
                        .n_groups = n_groups};
    dispatch d = {
        .kernel = {"matvec", "project_vectors", {[MATVEC_TOKEN_TILE] = token_tile}},
        ARGUMENTS(args),
        .buffers = {constants_of(e), value_of(e, first->in[0]), buffer_of(e, BUFFER_VALUES)},
        .groups = {DIV_UP(n_rows, token_tile), 0, n_groups},
        .n_threads = NARROW_GROUP};
    binding *matrices = &d.buffers[3];
    int n = 0;
    for (int i = 0; i < s->n_ops; i++) {
        const op *o = s->ops[i];
        for (int j = 0; j < o->project.n_weights; j++) {
            const tensor *t = o->project.weights[j];
            d.kernel.constants[MATVEC_TYPES] |= type_bit(t->type); /* one pipeline at any depth */
            if (!is_needed(e, o))
                continue;
            matvec_segment segment = {.weights = matrix_args_of(t, n_groups),
                                      .out_at = value_at(e, o->out[j]),
                                      .n_splits = count_splits(t),
                                      .first_block = d.groups[1]};
            int block_rows = NARROW_SIMDS / segment.n_splits * SIMD_ROWS;
            segment.end_block = d.groups[1] += DIV_UP(segment.weights.n_rows, block_rows);
            args.segments[n] = segment;
            matrices[n++] = matrix_of(e, t);
        }
    }
    while (n < MAX_SEGMENTS)
        matrices[n++] = matrix_of(e, NULL);
    d.table_bytes = table_bytes_for(d.kernel.constants[MATVEC_TYPES]);
    launch(e, &d);
}

void encode_projections(encoder *e, const stage *s)
{
    if (!e->prefill) {
        project_vectors(e, s);
        return;
    }
    for (int i = 0; i < s->n_ops; i++) {
        const op *o = s->ops[i];
        for (int j = 0; is_needed(e, o) && j < o->project.n_weights; j++)
            multiply_tiles(e, &(tiled_product){.weights = o->project.weights[j],
                                               .n_groups = o->project.n_groups,
                                               .input = value_of(e, o->in[0]),
                                               .output = value_of(e, o->out[j]),
                                               .n_tokens = rows_of(e, o)});
    }
}

/* `p` has the input, the output and the tokens. */
static void multiply_swiglu(encoder *e, const ffn_op *ffn, tiled_product p)
{
    binding hidden = take_work(e, (uint64_t)p.n_tokens * ffn->gate->n_rows * sizeof(float));
    tiled_product up = p;
    up.weights = ffn->gate;
    up.up = ffn->up;
    up.limit = ffn->limit;
    up.output = hidden;
    multiply_tiles(e, &up);
    p.weights = ffn->down;
    p.input = hidden;
    p.choices_per_input = 1;
    multiply_tiles(e, &p);
}

static void prefill_routed(encoder *e, const op *o)
{
    int n_rows = rows_of(e, o);
    combine_args combine = {width_of(e, o->out[0]), width_of(e, o->in[1]), o->in[3] != NO_VALUE};
    grouping_args grouping = {.n_choices = n_rows * combine.n_used,
                              .n_experts = o->ffn.gate->n_matrices};
    /* Each expert that is chosen may end with a tile that is not full. */
    grouping.n_tiles =
        grouping.n_choices / MATMUL_TILE + MIN_OF(grouping.n_choices, grouping.n_experts);
    binding tiles = take_work(e, grouping.n_tiles * sizeof(expert_tile));
    binding choices = take_work(e, grouping.n_choices * sizeof(uint32_t));
    binding results = take_work(e, (uint64_t)grouping.n_choices * combine.width * sizeof(float));
    launch(e, &(dispatch){.kernel = {"routing", "group_choices"},
                          ARGUMENTS(grouping),
                          .buffers = {value_of(e, o->in[1]), tiles, choices},
                          .groups = {1},
                          .n_threads = WIDE_GROUP});
    multiply_swiglu(e, &o->ffn,
                    (tiled_product){.input = value_of(e, o->in[0]),
                                    .output = results,
                                    .n_tokens = grouping.n_choices,
                                    .n_tiles = grouping.n_tiles,
                                    .choices_per_input = combine.n_used,
                                    .tiles = tiles,
                                    .choices = choices});
    launch(e, &(dispatch){.kernel = {"routing", "combine_experts"},
                          ARGUMENTS(combine),
                          .buffers = {results, value_of(e, o->in[2]), value_of(e, o->in[3]),
                                      value_of(e, o->out[0])},
                          .groups = {DIV_UP(combine.width, WIDE_GROUP), n_rows},
                          .n_threads = WIDE_GROUP});
}

static swiglu_args swiglu_args_of(const ffn_op *ffn)
{
    return (swiglu_args){matrix_args_of(ffn->gate, 1), matrix_args_of(ffn->up, 1),
                         matrix_args_of(ffn->down, 1), ffn->limit};
}

/* Where the stage lacks the shared or the routed experts, the others stand in and are not read. */
static void decode_experts(encoder *e, const op *first, const op *last)
{
    const ffn_op *shared = &first->ffn;
    const ffn_op *routed = &last->ffn;
    int n_rows = rows_of(e, first);
    experts_args args = {.n_shared = first->kind == OP_FFN,
                         .n_routed = width_of(e, last->in[1]),
                         .has_addend = last->in[3] != NO_VALUE,
                         .n_inputs = width_of(e, first->in[0]),
                         .n_outputs = width_of(e, last->out[0]),
                         .hidden_stride = MAX_OF(shared->gate->n_rows, routed->gate->n_rows),
                         .shared = swiglu_args_of(shared),
                         .routed = swiglu_args_of(routed)};
    int n_slots = args.n_shared + args.n_routed;
    binding hidden = take_work(e, (uint64_t)n_rows * n_slots * args.hidden_stride * sizeof(float));
    uint32_t types = type_bit(shared->gate->type) | type_bit(shared->up->type) |
                     type_bit(routed->gate->type) | type_bit(routed->up->type);
    launch(
        e,
        &(dispatch){
            .kernel = {"matvec", "experts_up", {[MATVEC_TYPES] = types, [MATVEC_TOKEN_TILE] = 1}},
            ARGUMENTS(args),
            .buffers = {constants_of(e), value_of(e, first->in[0]), value_of(e, last->in[1]),
                        hidden, matrix_of(e, shared->gate), matrix_of(e, shared->up),
                        matrix_of(e, routed->gate), matrix_of(e, routed->up)},
            .table_bytes = table_bytes_for(types),
            .groups = {n_rows, args.hidden_stride / UP_ROWS, n_slots},
            .n_threads = WIDE_GROUP});
    types = type_bit(shared->down->type) | type_bit(routed->down->type);
    launch(
        e,
        &(dispatch){
            .kernel = {"matvec", "experts_down", {[MATVEC_TYPES] = types, [MATVEC_TOKEN_TILE] = 1}},
            ARGUMENTS(args),
            .buffers = {constants_of(e), hidden, value_of(e, last->in[1]), value_of(e, last->in[2]),
                        value_of(e, last->in[3]), value_of(e, last->out[0]),
                        matrix_of(e, shared->down), matrix_of(e, routed->down)},
            .table_bytes = table_bytes_for(types),
            .groups = {n_rows, DIV_UP(args.n_outputs, SIMD_ROWS)},
            .n_threads = MIN_OF(n_slots, WIDE_SIMDS) * SIMD_LANES});
}

void encode_experts(encoder *e, const stage *s)
{
    const op *first = s->ops[0];
    const op *last = s->ops[s->n_ops - 1];
    if (!e->prefill) {
        decode_experts(e, first, last);
        return;
    }
    if (first->kind == OP_FFN)
        multiply_swiglu(e, &first->ffn,
                        (tiled_product){.input = value_of(e, first->in[0]),
                                        .output = value_of(e, first->out[0]),
                                        .n_tokens = rows_of(e, first)});
    if (last->kind == OP_EXPERTS)
        prefill_routed(e, last);
}
