/* The table of cases. Each runs as decode steps and as prefill steps. */
#include "selftest/inputs.h"

#include "base/util.h"

#include <math.h>

/* name, width, n_heads, query_rank, n_groups, group_rank, index_heads, top_k, expert_width */
const test_shape tiny_shape = {"tiny", 512, 8, 256, 2, 256, 16, 32, 256};
/* The same widths, for runs too long for an emulator. */
static const test_shape small = {"small", 512, 8, 256, 2, 256, 16, 32, 256};
static const test_shape narrow = {"narrow", .width = 256, .expert_width = 256};
static const test_shape flash = {"flash", 4096, 64, 1024, 8, 1024, 64, 512, 2048};
static const test_shape pro = {"pro", 7168, 128, 1536, 16, 1024, 64, 1024, 3072};

static const float eps = 1e-6F;

/* Keeps the size of its input, times the gain. */
static const tensor *matrices(fixture *f, tensor_type type, int n_columns, int n_rows,
                              int n_matrices, float gain)
{
    random_spread spread = {0, gain / sqrtf((float)n_columns)};
    return fixture_tensor(f, type, n_columns, n_rows, n_matrices, spread);
}

static const tensor *matrix(fixture *f, tensor_type type, int n_columns, int n_rows)
{
    return matrices(f, type, n_columns, n_rows, 1, 1);
}

static const tensor *vector(fixture *f, int n, float mean, float std)
{
    return fixture_tensor(f, TYPE_F32, n, 1, 1, (random_spread){mean, std});
}

static norm_op norm_of(fixture *f, int n)
{
    return (norm_op){vector(f, n, 1, 0.2F), eps};
}

static value floats(fixture *f, int width, input_maker *maker)
{
    return fixture_input(f, width, false, maker);
}

static void embed(fixture *f)
{
    embed_op e = {matrix(f, f->test->type, f->shape->width, VOCABULARY), HC_STREAMS};
    fixture_check(f, "streams", op_embed(&f->plan, e), MATCH_FLOAT);
}

/* The large epsilon shows whether it is used. */
static void norm(fixture *f)
{
    value x = floats(f, f->shape->width, make_varied);
    norm_op n = {vector(f, f->shape->width, 1, 0.2F), 0.25F};
    fixture_check(f, "out", op_norm(&f->plan, n, x), MATCH_FLOAT);
}

static void project_one(fixture *f, int n_columns, int n_rows, int n_groups)
{
    const tensor *weight = matrix(f, f->test->type, n_columns, n_rows);
    value x = floats(f, n_columns * n_groups, make_unrounded);
    fixture_check(f, "out", op_project_grouped(&f->plan, weight, n_groups, x), MATCH_PRODUCT);
}

/* The variant is the number of rows. */
static void project(fixture *f)
{
    project_one(f, f->shape->width, f->test->variant, 1);
}

static void project_queries(fixture *f)
{
    project_one(f, f->shape->query_rank, f->shape->n_heads * HEAD_WIDTH, 1);
}

/* The variant is the number of rows in a group. */
static void project_grouped(fixture *f)
{
    const test_shape *s = f->shape;
    project_one(f, s->n_heads / s->n_groups * HEAD_WIDTH, s->n_groups * f->test->variant,
                s->n_groups);
}

static void project_output(fixture *f)
{
    project_one(f, f->shape->n_groups * f->shape->group_rank, f->test->variant, 1);
}

/* What an attention block with an indexer takes from its input. */
static void project_many(fixture *f)
{
    static const char *const names[] = {"q_a",          "kv",           "values",      "scores",
                                        "index values", "index scores", "head weights"};
    const int n_rows[] = {f->shape->query_rank, 512, 1024, 1024, 256, 256, f->shape->index_heads};
    const tensor *weights[COUNT_OF(names)];
    value out[COUNT_OF(names)];
    for (size_t i = 0; i < COUNT_OF(names); i++)
        weights[i] = matrix(f, i < 2 ? f->test->type : TYPE_F16, f->shape->width, n_rows[i]);
    op_project_many(&f->plan, weights, COUNT_OF(names), floats(f, f->shape->width, make_unrounded),
                    out);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        fixture_check(f, names[i], out[i], MATCH_PRODUCT);
}

static void norm_project(fixture *f)
{
    int rank = f->shape->query_rank;
    value x = floats(f, rank, make_normal);
    x = fixture_check(f, "normed", op_norm(&f->plan, norm_of(f, rank), x), MATCH_CHAIN);
    const tensor *weights[2] = {matrix(f, f->test->type, rank, 512)};
    weights[1] = matrix(f, TYPE_F16, rank, 256);
    value out[2];
    op_project_many(&f->plan, weights, 2, x, out);
    fixture_check(f, "queries", out[0], MATCH_CHAIN);
    fixture_check(f, "index queries", out[1], MATCH_CHAIN);
}

static hc_input hc_pre(fixture *f, tensor_type type, value streams, bool is_head)
{
    int n_mixes = is_head ? HC_STREAMS : HC_STREAMS + HC_MIX_WIDTH;
    hc_pre_op pre = {.n_rounds = 20, .hc_eps = eps};
    pre.fn = matrix(f, type, HC_STREAMS * f->shape->width, n_mixes);
    pre.scale = vector(f, is_head ? 1 : 3, 1, 0.3F);
    pre.base = vector(f, n_mixes, 0, 1);
    pre.norm = norm_of(f, f->shape->width);
    return op_hc_pre(&f->plan, pre, streams);
}

static void hc_in(fixture *f)
{
    value streams = floats(f, HC_STREAMS * f->shape->width, make_unrounded);
    hc_input in = hc_pre(f, f->test->type, streams, false);
    fixture_check(f, "x", in.x, MATCH_PRODUCT);
    fixture_check(f, "mix", in.mix, MATCH_PRODUCT);
}

static void hc_out(fixture *f)
{
    value streams = floats(f, HC_STREAMS * f->shape->width, make_normal);
    value y = floats(f, f->shape->width, make_normal);
    value mix = floats(f, HC_MIX_WIDTH, make_normal);
    fixture_check(f, "streams", op_hc_post(&f->plan, streams, y, mix), MATCH_FLOAT);
}

/* Two blocks in a row, which a back end may fuse across. */
static void hc_chain(fixture *f)
{
    int width = f->shape->width;
    embed_op e = {matrices(f, TYPE_F16, width, VOCABULARY, 1, sqrtf((float)width)), HC_STREAMS};
    value streams = op_embed(&f->plan, e);
    for (int block = 0; block < 2; block++) {
        hc_input in = hc_pre(f, TYPE_F16, streams, false);
        value y = op_project(&f->plan, matrix(f, f->test->type, width, width), in.x);
        streams = op_hc_post(&f->plan, streams, y, in.mix);
    }
    fixture_check(f, "streams", streams, MATCH_CHAIN);
}

/* The variant is the size of the vocabulary. */
static void head(fixture *f)
{
    value streams = floats(f, HC_STREAMS * f->shape->width, make_unrounded);
    streams = fixture_check(f, "gathered", op_gather(&f->plan, streams), MATCH_BITS);
    value x = hc_pre(f, TYPE_F16, streams, true).x;
    const tensor *output = matrix(f, f->test->type, f->shape->width, f->test->variant);
    fixture_check(f, "logits", op_project(&f->plan, output, x), MATCH_CHAIN);
}

static void argmax(fixture *f)
{
    value logits = op_gather(&f->plan, floats(f, f->test->variant, make_logits));
    fixture_check(f, "token", op_argmax(&f->plan, logits), MATCH_BITS);
}

static void kv_store(fixture *f)
{
    value kv = floats(f, HEAD_WIDTH, make_varied);
    op_kv_store(&f->plan, norm_of(f, HEAD_WIDTH), TEST_ROPE, WINDOW, kv);
}

/* The variant is the ratio, here and in attention. */
static paged_cache compressor(fixture *f, row_format format, norm_op n, input_maker *make_values)
{
    int ratio = f->test->variant;
    int width = (int)n.weight->n_columns * (ratio == 4 ? 2 : 1);
    const tensor *ape = fixture_tensor(f, f->test->type, width, ratio, 1, (random_spread){0, 1});
    value values = floats(f, width, make_values);
    value scores = floats(f, width, make_varied);
    return fixture_paged(f, op_compress(&f->plan, ape, n, TEST_ROPE, format, values, scores));
}

static void compress(fixture *f)
{
    compressor(f, ROW_FP8, norm_of(f, HEAD_WIDTH), make_normal);
}

static void compress_keys(fixture *f)
{
    compressor(f, ROW_FP4, norm_of(f, INDEX_WIDTH), make_normal);
}

static value index_queries(fixture *f, input_maker *maker)
{
    value heads = floats(f, f->shape->index_heads * INDEX_WIDTH, maker);
    return op_index_query(&f->plan, (index_query_op){f->shape->index_heads, TEST_ROPE}, heads);
}

static void index_query(fixture *f)
{
    fixture_check(f, "queries", index_queries(f, make_varied), MATCH_FP4);
}

static paged_cache filled_cache(fixture *f, row_format format, int width, int ratio)
{
    row_layout row = row_layout_of(format, width, ROTARY_WIDTH);
    return fixture_paged(f, plan_add_paged(&f->plan, row, ratio));
}

static value select_with(fixture *f, input_maker *make_weights)
{
    index_select_op s = {f->shape->index_heads, f->shape->top_k,
                         filled_cache(f, ROW_FP4, INDEX_WIDTH, 4)};
    value queries = index_queries(f, make_index_heads);
    value weights = floats(f, s.n_heads, make_weights);
    value chosen = op_index_select(&f->plan, s, queries, weights);
    return fixture_check(f, "selection", chosen, MATCH_SELECTION);
}

static void index_select(fixture *f)
{
    select_with(f, make_head_weights);
}

static void index_ties(fixture *f)
{
    select_with(f, make_tying_weights);
}

/* The sinks range from negligible to more than all the rows together. */
static value attend_to(fixture *f, paged_cache compressed, value selection)
{
    attend_op a = {.n_heads = f->shape->n_heads, .eps = eps, .rope = TEST_ROPE};
    a.sinks = vector(f, a.n_heads, 2, 2);
    a.compressed = compressed;
    norm_op unit = {vector(f, HEAD_WIDTH, 1, 0), eps};
    a.window =
        op_kv_store(&f->plan, unit, TEST_ROPE, WINDOW, floats(f, HEAD_WIDTH, make_window_row));
    return op_attend(&f->plan, a, floats(f, a.n_heads * HEAD_WIDTH, make_varied), selection);
}

static void attend(fixture *f)
{
    int ratio = f->test->variant;
    paged_cache rows = ratio ? filled_cache(f, ROW_FP8, HEAD_WIDTH, ratio) : (paged_cache){0};
    value selection = ratio == 4 ? fixture_input(f, f->shape->top_k, true, make_selection) : 0;
    fixture_check(f, "heads", attend_to(f, rows, selection), MATCH_PRODUCT);
}

/* A row must be seen by the very position that completes it. */
static void attend_fresh(fixture *f)
{
    norm_op unit = {vector(f, HEAD_WIDTH, 1, 0), eps};
    paged_cache rows = compressor(f, ROW_FP8, unit, make_group_values);
    value selection = rows.ratio == 4 ? select_with(f, make_head_weights) : NO_VALUE;
    fixture_check(f, "heads", attend_to(f, rows, selection), MATCH_PRODUCT);
}

static void attend_project(fixture *f)
{
    const test_shape *s = f->shape;
    value heads = attend_to(f, (paged_cache){0}, NO_VALUE);
    int low_width = s->n_groups * s->group_rank;
    const tensor *a = matrix(f, f->test->type, s->n_heads / s->n_groups * HEAD_WIDTH, low_width);
    value low = op_project_grouped(&f->plan, a, s->n_groups, heads);
    value y = op_project(&f->plan, matrix(f, f->test->type, low_width, s->width), low);
    fixture_check(f, "y", y, MATCH_CHAIN);
}

static route_op route_by_score(fixture *f, int n_experts, int n_used)
{
    tensor *bias = fixture_tensor(f, TYPE_F32, n_experts, 1, 1, (random_spread){0, 1});
    float *values = (void *)bias->data;
    for (int e = 0; values && e < n_experts; e++)
        values[e] = 0.11F * (float)random_below(&f->random, 4);
    return (route_op){.bias = bias, .n_used = n_used, .scale = 1.5F};
}

/* Some tokens name one expert twice, and some name only one. */
static route_op route_by_table(fixture *f, int n_experts, int n_used)
{
    tensor *table = fixture_tensor(f, TYPE_I32, n_used, VOCABULARY, 1, (random_spread){0});
    int32_t *ids = (void *)table->data;
    for (int token = 0; ids && token < VOCABULARY; token++, ids += n_used) {
        random_expert_table(&f->random, n_experts, n_used, ids, 1);
        for (int k = token % 4 == 0 ? 1 : n_used - 1; token % 2 == 0 && k < n_used; k++)
            ids[k] = ids[0];
    }
    return (route_op){.table = table, .n_used = n_used, .scale = 2.5F};
}

static void check_route(fixture *f, route_op r, int n_experts)
{
    expert_choice choice = op_route(&f->plan, r, floats(f, n_experts, make_router_scores));
    fixture_check(f, "ids", choice.ids, MATCH_BITS);
    fixture_check(f, "weights", choice.weights, MATCH_FLOAT);
}

/* The variant is the number of experts, here and below. */
static void route(fixture *f)
{
    check_route(f, route_by_score(f, f->test->variant, 6), f->test->variant);
}

static void route_table(fixture *f)
{
    check_route(f, route_by_table(f, f->test->variant, 6), f->test->variant);
}

static void route_broken(fixture *f)
{
    route_op r = route_by_score(f, f->test->variant, 6);
    value scores = floats(f, f->test->variant, make_broken_scores);
    fixture_check(f, "ids", op_route(&f->plan, r, scores).ids, MATCH_EXPERT_IDS);
}

/* About one value in ten is clamped. */
static ffn_op swiglu(fixture *f, int n_experts, tensor_type down_type)
{
    int width = f->shape->width;
    ffn_op ffn = {.limit = 10};
    ffn.gate = matrices(f, f->test->type, width, f->shape->expert_width, n_experts, 7);
    ffn.up = matrices(f, f->test->type, width, f->shape->expert_width, n_experts, 7);
    ffn.down = matrices(f, down_type, f->shape->expert_width, width, n_experts, 0.05F);
    return ffn;
}

static void ffn(fixture *f)
{
    ffn_op weights = swiglu(f, 1, f->test->type);
    value x = floats(f, f->shape->width, make_unrounded);
    fixture_check(f, "y", op_ffn(&f->plan, weights, x), MATCH_CHAIN);
}

static void check_experts(fixture *f, route_op r, tensor_type down_type, bool with_shared)
{
    ffn_op weights = swiglu(f, f->test->variant, down_type);
    value x = floats(f, f->shape->width, make_unrounded);
    expert_choice choice = op_route(&f->plan, r, floats(f, f->test->variant, make_head_weights));
    value addend = with_shared ? op_ffn(&f->plan, swiglu(f, 1, TYPE_Q8_0), x)
                               : floats(f, f->shape->width, make_normal);
    fixture_check(f, "y", op_experts(&f->plan, weights, choice, x, addend), MATCH_CHAIN);
}

static int experts_used(const fixture *f)
{
    return MIN_OF(f->test->variant - 1, 6);
}

static void experts(fixture *f)
{
    check_experts(f, route_by_score(f, f->test->variant, experts_used(f)), f->test->type, false);
}

static void experts_q2(fixture *f)
{
    check_experts(f, route_by_score(f, f->test->variant, experts_used(f)), TYPE_Q2_K, false);
}

static void experts_repeated(fixture *f)
{
    check_experts(f, route_by_table(f, f->test->variant, experts_used(f)), TYPE_Q2_K, true);
}

/* The whole block, which a back end may fuse across, with a gate and an up of different types. */
static void experts_block(fixture *f)
{
    int width = f->shape->width, n_experts = f->test->variant;
    ffn_op weights = swiglu(f, n_experts, TYPE_Q4_K);
    weights.up = matrices(f, TYPE_Q2_K, width, f->shape->expert_width, n_experts, 7);
    value streams = floats(f, HC_STREAMS * width, make_normal);
    value mix = floats(f, HC_MIX_WIDTH, make_normal);
    value x = floats(f, width, make_unrounded);
    value scores = op_project(&f->plan, matrix(f, TYPE_F16, width, n_experts), x);
    expert_choice choice =
        op_route(&f->plan, route_by_table(f, n_experts, experts_used(f)), scores);
    value shared = op_ffn(&f->plan, swiglu(f, 1, TYPE_Q8_0), x);
    value y = op_experts(&f->plan, weights, choice, x, shared);
    fixture_check(f, "streams", op_hc_post(&f->plan, streams, y, mix), MATCH_CHAIN);
}

enum { DEEP = (1 << 20) - 467 }; /* the prefill steps end at position 2^20 - 1 */

#define TINY &tiny_shape
#define EACH_TYPE(name, build, variant, max_rows)                                                  \
    {name "/f32", build, TINY, TYPE_F32, variant, 0, max_rows},                                    \
        {name "/f16", build, TINY, TYPE_F16, variant, 0, max_rows},                                \
        {name "/bf16", build, TINY, TYPE_BF16, variant, 0, max_rows},                              \
        {name "/q8_0", build, TINY, TYPE_Q8_0, variant, 0, max_rows},                              \
        {name "/q2_k", build, TINY, TYPE_Q2_K, variant, 0, max_rows},                              \
        {name "/q4_k", build, TINY, TYPE_Q4_K, variant, 0, max_rows},                              \
        {name "/iq2_xxs", build, TINY, TYPE_IQ2_XXS, variant, 0, max_rows},                        \
    {                                                                                              \
        name "/mxfp4", build, TINY, TYPE_MXFP4, variant, 0, max_rows                               \
    }

/* name, builder, shape, type, variant, start, max_rows */
const test_case test_cases[] = {
    EACH_TYPE("embed", embed, 0, 40),
    {"embed/f16", embed, &pro, TYPE_F16, 0, 0, 40},
    {"norm", norm, TINY, TYPE_F32, 0, 0, 0},
    {"norm", norm, &pro, TYPE_F32, 0, 0, 0},

    EACH_TYPE("project", project, 163, 167),
    {"project/q8_0", project, &small, TYPE_Q8_0, 163, 0, 0},
    {"project/f16", project, &small, TYPE_F16, 163, 0, 0},
    {"project/q8_0", project, &pro, TYPE_Q8_0, 384, 0, 167},
    {"project/f16", project, &pro, TYPE_F16, 384, 0, 167},
    {"project/q4_k", project, &pro, TYPE_Q4_K, 96, 0, 167},
    {"project/many", project_many, TINY, TYPE_Q8_0, 0, 0, 20},
    {"project/many", project_many, &small, TYPE_Q8_0, 0, 0, 167},
    {"project/many", project_many, &flash, TYPE_Q8_0, 0, 0, 64},
    {"project/queries", project_queries, &small, TYPE_Q8_0, 0, 0, 167},
    {"project/queries", project_queries, &flash, TYPE_Q8_0, 0, 0, 40},
    {"project/grouped/q8_0", project_grouped, TINY, TYPE_Q8_0, 96, 0, 40},
    {"project/grouped/q8_0", project_grouped, &small, TYPE_Q8_0, 96, 0, 0},
    {"project/grouped/f32", project_grouped, TINY, TYPE_F32, 32, 0, 167},
    {"project/grouped/q8_0", project_grouped, &flash, TYPE_Q8_0, 1024, 0, 40},
    {"project/grouped/q8_0", project_grouped, &pro, TYPE_Q8_0, 64, 0, 167},
    {"project/output", project_output, &flash, TYPE_Q8_0, 4096, 0, 40},
    {"project/output", project_output, &pro, TYPE_Q8_0, 256, 0, 167},
    {"norm+project", norm_project, TINY, TYPE_Q8_0, 0, 0, 167},
    {"norm+project", norm_project, &pro, TYPE_Q8_0, 0, 0, 167},

    {"hc_pre/f16", hc_in, TINY, TYPE_F16, 0, 0, 0},
    {"hc_pre/f32", hc_in, TINY, TYPE_F32, 0, 0, 167},
    {"hc_pre/f16", hc_in, &flash, TYPE_F16, 0, 0, 167},
    {"hc_pre/f16", hc_in, &pro, TYPE_F16, 0, 0, 167},
    {"hc_post", hc_out, TINY, TYPE_F32, 0, 0, 0},
    {"hc_post", hc_out, &pro, TYPE_F32, 0, 0, 40},
    {"hc_pre+hc_post", hc_chain, TINY, TYPE_Q8_0, 0, 0, 167},
    {"hc_pre+hc_post", hc_chain, &flash, TYPE_Q8_0, 0, 0, 29},
    {"gather+head", head, TINY, TYPE_Q8_0, 1024, 0, 0},
    {"gather+head", head, &flash, TYPE_Q8_0, 1000, 0, 0},
    {"argmax", argmax, TINY, TYPE_F32, 1021, 0, 0},
    {"argmax", argmax, &flash, TYPE_F32, 129280, 0, 200},

    {"kv_store", kv_store, TINY, TYPE_F32, 0, 0, 0},
    {"kv_store/1M", kv_store, TINY, TYPE_F32, 0, DEEP, 0},
    {"compress/4", compress, TINY, TYPE_F16, 4, 0, 0},
    {"compress/4/1M", compress, &small, TYPE_F32, 4, DEEP, 0},
    {"compress/128", compress, TINY, TYPE_F16, 128, 0, 0},
    {"compress/128/1M", compress, TINY, TYPE_F32, 128, DEEP, 0},
    {"compress/keys", compress_keys, TINY, TYPE_F16, 4, 0, 0},
    {"compress/keys/1M", compress_keys, TINY, TYPE_F16, 4, DEEP, 0},

    {"index_query", index_query, TINY, TYPE_F32, 0, 0, 167},
    {"index_query/1M", index_query, &flash, TYPE_F32, 0, DEEP, 167},
    {"index_select", index_select, TINY, TYPE_F32, 0, 0, 167},
    {"index_select", index_select, &small, TYPE_F32, 0, 0, 0},
    {"index_select/ties", index_ties, TINY, TYPE_F32, 0, 100, 167},
    {"index_select/4k", index_select, &small, TYPE_F32, 0, 4061, 167},
    {"index_select/ties/9k", index_ties, &small, TYPE_F32, 0, 9002, 167},
    {"index_select/2k", index_select, &flash, TYPE_F32, 0, 2041, 167},
    {"index_select/20k", index_select, &pro, TYPE_F32, 0, 20001, 29},
    {"index_select/ties/40k", index_ties, &flash, TYPE_F32, 0, 40002, 13},
    {"index_select/1M", index_select, &flash, TYPE_F32, 0, (1 << 20) - 256, 2},

    {"attend/window", attend, TINY, TYPE_F32, 0, 0, 20},
    {"attend/window", attend, &small, TYPE_F32, 0, 0, 0},
    {"attend/4", attend, TINY, TYPE_F32, 4, 0, 167},
    {"attend/4", attend, &small, TYPE_F32, 4, 0, 0},
    {"attend/128", attend, TINY, TYPE_F32, 128, 5000, 13},
    {"attend/128", attend, &small, TYPE_F32, 128, 5000, 167},
    {"attend/4/1M", attend, &small, TYPE_F32, 4, DEEP, 40},
    {"attend/128/1M", attend, &flash, TYPE_F32, 128, DEEP, 4},
    {"attend/window", attend, &flash, TYPE_F32, 0, 0, 167},
    {"attend/4/2k", attend, &flash, TYPE_F32, 4, 2041, 40},
    {"attend/4/20k", attend, &pro, TYPE_F32, 4, 20001, 20},
    {"compress+attend/4", attend_fresh, TINY, TYPE_F16, 4, 0, 29},
    {"compress+attend/4", attend_fresh, &small, TYPE_F16, 4, 0, 167},
    {"compress+attend/128", attend_fresh, TINY, TYPE_F16, 128, 120, 20},
    {"compress+attend/128", attend_fresh, &small, TYPE_F16, 128, 0, 300},
    {"attend+project", attend_project, TINY, TYPE_Q8_0, 0, 0, 20},
    {"attend+project", attend_project, &small, TYPE_Q8_0, 0, 0, 167},

    {"route/16", route, TINY, TYPE_F32, 16, 0, 0},
    {"route/216", route, TINY, TYPE_F32, 216, 0, 167},
    {"route/256", route, &flash, TYPE_F32, 256, 0, 0},
    {"route/384", route, &pro, TYPE_F32, 384, 0, 0},
    {"route/table", route_table, TINY, TYPE_F32, 256, 0, 167},
    {"route/nan", route_broken, TINY, TYPE_F32, 21, 0, 40},

    EACH_TYPE("ffn", ffn, 0, 40),
    {"ffn/q8_0", ffn, &small, TYPE_Q8_0, 0, 0, 0},
    {"ffn/q8_0", ffn, &flash, TYPE_Q8_0, 0, 0, 40},
    {"ffn/q8_0", ffn, &pro, TYPE_Q8_0, 0, 0, 20},
    EACH_TYPE("experts", experts, 3, 20),
    {"experts/q4_k", experts, &small, TYPE_Q4_K, 7, 0, 167},
    {"experts/mxfp4", experts, &small, TYPE_MXFP4, 7, 0, 167},
    {"experts/q2/21", experts_q2, TINY, TYPE_IQ2_XXS, 21, 0, 45},
    {"experts/q2/21", experts_q2, &small, TYPE_IQ2_XXS, 21, 0, 0},
    {"experts/q2/384", experts_q2, &narrow, TYPE_IQ2_XXS, 384, 0, 167},
    {"experts/repeated", experts_repeated, TINY, TYPE_IQ2_XXS, 16, 0, 20},
    {"experts/repeated", experts_repeated, &small, TYPE_IQ2_XXS, 16, 0, 167},
    {"experts/block/iq2_xxs", experts_block, &small, TYPE_IQ2_XXS, 7, 0, 45},
    {"experts/block/q8_0", experts_block, &small, TYPE_Q8_0, 7, 0, 45},
    {"experts/q2", experts_q2, &flash, TYPE_IQ2_XXS, 3, 0, 29},
    {"experts/q4_k", experts, &flash, TYPE_Q4_K, 3, 0, 13},
    {"experts/mxfp4", experts, &flash, TYPE_MXFP4, 3, 0, 13},
    {"experts/q2", experts_q2, &pro, TYPE_IQ2_XXS, 3, 0, 13},
};

const size_t n_test_cases = COUNT_OF(test_cases);
