/* The table of cases. Each runs as decode steps and as prefill steps. */
#include "selftest/cases.h"

/* name, width, n_heads, query_rank, n_groups, group_rank, index_heads, top_k, expert_width */
#define TINY_WIDTHS 512, 8, 256, 2, 256, 16, 32, 256
const test_shape tiny_shape = {"tiny", TINY_WIDTHS, .is_tiny = true};
static const test_shape harsh = {"harsh", TINY_WIDTHS, .is_tiny = true, .is_harsh = true};
static const test_shape harsh_glm = {"harsh-glm", TINY_WIDTHS, .is_tiny = true, .is_harsh = true,
                                     .unclamped = true};
/* The same widths, for runs too long for an emulator. */
static const test_shape small = {"small", TINY_WIDTHS, .is_tiny = false};
static const test_shape narrow = {"narrow", .width = 256, .expert_width = 256};
static const test_shape few_heads = {"few-heads", .n_heads = 2, .top_k = 32};
static const test_shape flash = {"flash", 4096, 64, 1024, 8, 1024, 64, 512, .expert_width = 2048};
static const test_shape pro = {"pro", 7168, 128, 1536, 16, 1024, 64, 1024, .expert_width = 3072};
static const test_shape glm = {"glm", 6144, 64, 2048, 64, 256, 32, 2048, 2048, .unclamped = true};

enum { DEEP = (1 << 20) - 467 }; /* the prefill steps end at position 2^20 - 1 */

#define TINY &tiny_shape
#define OF_TYPE(name, build, variant, max_rows, type)                                              \
    {                                                                                              \
        name, build, TINY, type, variant, 0, max_rows                                              \
    }
/* The types whose blocks fit any multiple of 32 columns. */
#define EACH_SHORT_TYPE(name, ...)                                                                 \
    OF_TYPE(name "/f32", __VA_ARGS__, TYPE_F32), OF_TYPE(name "/f16", __VA_ARGS__, TYPE_F16),      \
        OF_TYPE(name "/bf16", __VA_ARGS__, TYPE_BF16),                                             \
        OF_TYPE(name "/q8_0", __VA_ARGS__, TYPE_Q8_0),                                             \
        OF_TYPE(name "/q4_0", __VA_ARGS__, TYPE_Q4_0),                                             \
        OF_TYPE(name "/q4_1", __VA_ARGS__, TYPE_Q4_1),                                             \
        OF_TYPE(name "/q5_0", __VA_ARGS__, TYPE_Q5_0),                                             \
        OF_TYPE(name "/q5_1", __VA_ARGS__, TYPE_Q5_1),                                             \
        OF_TYPE(name "/iq4_nl", __VA_ARGS__, TYPE_IQ4_NL),                                         \
        OF_TYPE(name "/mxfp4", __VA_ARGS__, TYPE_MXFP4)
#define EACH_TYPE(name, ...)                                                                       \
    EACH_SHORT_TYPE(name, __VA_ARGS__), OF_TYPE(name "/q2_k", __VA_ARGS__, TYPE_Q2_K),             \
        OF_TYPE(name "/q3_k", __VA_ARGS__, TYPE_Q3_K),                                             \
        OF_TYPE(name "/q4_k", __VA_ARGS__, TYPE_Q4_K),                                             \
        OF_TYPE(name "/q5_k", __VA_ARGS__, TYPE_Q5_K),                                             \
        OF_TYPE(name "/q6_k", __VA_ARGS__, TYPE_Q6_K),                                             \
        OF_TYPE(name "/iq1_s", __VA_ARGS__, TYPE_IQ1_S),                                           \
        OF_TYPE(name "/iq1_m", __VA_ARGS__, TYPE_IQ1_M),                                           \
        OF_TYPE(name "/iq2_xxs", __VA_ARGS__, TYPE_IQ2_XXS),                                       \
        OF_TYPE(name "/iq2_xs", __VA_ARGS__, TYPE_IQ2_XS),                                         \
        OF_TYPE(name "/iq2_s", __VA_ARGS__, TYPE_IQ2_S),                                           \
        OF_TYPE(name "/iq3_xxs", __VA_ARGS__, TYPE_IQ3_XXS),                                       \
        OF_TYPE(name "/iq3_s", __VA_ARGS__, TYPE_IQ3_S),                                           \
        OF_TYPE(name "/iq4_xs", __VA_ARGS__, TYPE_IQ4_XS)

/* name, builder, shape, type, variant, start, max_rows */
const test_case test_cases[] = {
    EACH_TYPE("embed", case_embed, 0, 40),
    {"embed/f16", case_embed, &pro, TYPE_F16, 0, 0, 40},
    {"rms_norm", case_norm, TINY, TYPE_F32, 0, 0, 0},
    {"rms_norm", case_norm, &pro, TYPE_F32, 0, 0, 0},

    {"embed/after", case_embed_after, TINY, TYPE_Q8_0, 0, 0, 40},
    {"add+rms_norm", case_add_norm, TINY, TYPE_F32, 1, 0, 40},
    {"add+norm/6", case_add_norm, TINY, TYPE_F32, 6, 0, 40},
    {"add+rms_norm", case_add_norm, &glm, TYPE_F32, 1, 0, 167},
    {"concat", case_concat, TINY, TYPE_F32, 1, 0, 40},
    {"concat/4", case_concat, TINY, TYPE_F32, 4, 0, 40},
    {"concat/4", case_concat, &pro, TYPE_F32, 4, 0, 167},

    EACH_TYPE("linear", case_linear, 163, 167),
    {"linear/q8_0", case_linear, &small, TYPE_Q8_0, 163, 0, 0},
    {"linear/f16", case_linear, &small, TYPE_F16, 163, 0, 0},
    {"linear/q8_0", case_linear, &pro, TYPE_Q8_0, 384, 0, 167},
    {"linear/f16", case_linear, &pro, TYPE_F16, 384, 0, 167},
    {"linear/q4_k", case_linear, &pro, TYPE_Q4_K, 96, 0, 167},
    {"linear/many", case_linear_many, TINY, TYPE_Q8_0, 0, 0, 20},
    {"linear/many", case_linear_many, &small, TYPE_Q8_0, 0, 0, 167},
    {"linear/many", case_linear_many, &flash, TYPE_Q8_0, 0, 0, 64},
    {"linear/queries", case_linear_queries, &small, TYPE_Q8_0, 0, 0, 167},
    {"linear/queries", case_linear_queries, &flash, TYPE_Q8_0, 0, 0, 40},
    {"linear/grouped/q8_0", case_linear_grouped, TINY, TYPE_Q8_0, 96, 0, 40},
    {"linear/grouped/q8_0", case_linear_grouped, &small, TYPE_Q8_0, 96, 0, 0},
    {"linear/grouped/iq1_m", case_linear_grouped, TINY, TYPE_IQ1_M, 96, 0, 20},
    {"linear/grouped/f32", case_linear_grouped, TINY, TYPE_F32, 32, 0, 167},
    {"linear/grouped/q8_0", case_linear_grouped, &flash, TYPE_Q8_0, 1024, 0, 40},
    {"linear/grouped/q8_0", case_linear_grouped, &pro, TYPE_Q8_0, 64, 0, 167},
    {"linear/output", case_linear_output, &flash, TYPE_Q8_0, 4096, 0, 40},
    {"linear/output", case_linear_output, &pro, TYPE_Q8_0, 256, 0, 167},
    EACH_SHORT_TYPE("linear/absorbed", case_linear_absorbed, 2, 40),
    {"linear/absorbed/q8_0", case_linear_absorbed, &glm, TYPE_Q8_0, 64, 0, 40},
    {"rms_norm+linear", case_norm_linear, TINY, TYPE_Q8_0, 0, 0, 167},
    {"rms_norm+linear", case_norm_linear, &pro, TYPE_Q8_0, 0, 0, 167},

    {"hc_pre/f16", case_hc_in, TINY, TYPE_F16, 0, 0, 0},
    {"hc_pre/f32", case_hc_in, TINY, TYPE_F32, 0, 0, 167},
    {"hc_pre/iq1_s", case_hc_in, TINY, TYPE_IQ1_S, 0, 0, 20},
    {"hc_pre/f16", case_hc_in, &flash, TYPE_F16, 0, 0, 167},
    {"hc_pre/f16", case_hc_in, &pro, TYPE_F16, 0, 0, 167},
    {"hc_pre/sum", case_hc_sum, TINY, TYPE_F16, 0, 0, 40},
    {"hc_post", case_hc_out, TINY, TYPE_F32, 0, 0, 0},
    {"hc_post", case_hc_out, &pro, TYPE_F32, 0, 0, 40},
    {"hc_pre+hc_post", case_hc_chain, TINY, TYPE_Q8_0, 0, 0, 167},
    {"hc_pre+hc_post", case_hc_chain, &flash, TYPE_Q8_0, 0, 0, 29},
    {"gather+head", case_head, TINY, TYPE_Q8_0, 1024, 0, 0},
    {"gather+head", case_head, &flash, TYPE_Q8_0, 1000, 0, 0},
    {"sample/argmax", case_argmax, TINY, TYPE_F32, 1021, 0, 0},
    {"sample/drawn", case_sample, TINY, TYPE_F32, 1021, 0, 60},
    {"sample/argmax", case_argmax, &flash, TYPE_F32, 129280, 0, 200},
    {"sample/drawn", case_sample, &flash, TYPE_F32, 129280, 0, 40},

    {"kv_store", case_kv_store, TINY, TYPE_F32, 0, 0, 0},
    {"kv_store/1M", case_kv_store, TINY, TYPE_F32, 0, DEEP, 0},
    {"compress/4", case_compress, TINY, TYPE_F16, 4, 0, 0},
    {"compress/4/1M", case_compress, &small, TYPE_F32, 4, DEEP, 0},
    {"compress/4/q5_1", case_compress, TINY, TYPE_Q5_1, 4, 0, 20},
    {"compress/keys/iq1_m", case_compress_keys, TINY, TYPE_IQ1_M, 4, 0, 20},
    {"compress/128", case_compress, TINY, TYPE_F16, 128, 0, 0},
    {"compress/128/1M", case_compress, TINY, TYPE_F32, 128, DEEP, 0},
    {"compress/keys", case_compress_keys, TINY, TYPE_F16, 4, 0, 0},
    {"compress/keys/1M", case_compress_keys, TINY, TYPE_F16, 4, DEEP, 0},
    {"row_store", case_row_store, TINY, TYPE_F32, 0, 0, 167},
    {"row_store/1M", case_row_store, &small, TYPE_F32, 0, DEEP, 0},
    {"state_load", case_state_load, TINY, TYPE_F32, 0, 120, 167},
    {"state_load", case_state_load, &glm, TYPE_F32, 0, 0, 0},

    {"index_query/plain", case_index_query_plain, TINY, TYPE_F32, 0, 0, 40},
    {"index_query/plain/1M", case_index_query_plain, &glm, TYPE_F32, 0, DEEP, 167},
    {"index_select/plain", case_index_select_plain, TINY, TYPE_F32, 0, 0, 167},
    {"index_select/plain/2k", case_index_select_plain, &glm, TYPE_F32, 0, 2041, 40},
    {"index_select/plain/20k", case_index_select_plain, &glm, TYPE_F32, 0, 20001, 20},
    {"index_query", case_index_query, TINY, TYPE_F32, 0, 0, 167},
    {"index_query/1M", case_index_query, &flash, TYPE_F32, 0, DEEP, 167},
    {"index_select", case_index_select, TINY, TYPE_F32, 0, 0, 167},
    {"index_select", case_index_select, &small, TYPE_F32, 0, 0, 0},
    {"index_select/ties", case_index_ties, TINY, TYPE_F32, 0, 100, 167},
    {"index_select/4k", case_index_select, &small, TYPE_F32, 0, 4061, 167},
    {"index_select/ties/9k", case_index_ties, &small, TYPE_F32, 0, 9002, 167},
    {"index_select/2k", case_index_select, &flash, TYPE_F32, 0, 2041, 167},
    {"index_select/20k", case_index_select, &pro, TYPE_F32, 0, 20001, 29},
    {"index_select/ties/40k", case_index_ties, &flash, TYPE_F32, 0, 40002, 13},
    {"index_select/1M", case_index_select, &flash, TYPE_F32, 0, (1 << 20) - 256, 2},

    {"attend/window", case_attend, TINY, TYPE_F32, 0, 0, 20},
    {"attend/window", case_attend, &small, TYPE_F32, 0, 0, 0},
    {"attend/4", case_attend, TINY, TYPE_F32, 4, 0, 167},
    {"attend/4", case_attend, &few_heads, TYPE_F32, 4, 0, 167},
    {"attend/4", case_attend, &small, TYPE_F32, 4, 0, 0},
    {"attend/128", case_attend, TINY, TYPE_F32, 128, 5000, 13},
    {"attend/128", case_attend, &small, TYPE_F32, 128, 5000, 167},
    {"attend/4/1M", case_attend, &small, TYPE_F32, 4, DEEP, 40},
    {"attend/128/1M", case_attend, &flash, TYPE_F32, 128, DEEP, 4},
    {"attend/window", case_attend, &flash, TYPE_F32, 0, 0, 167},
    {"attend/4/2k", case_attend, &flash, TYPE_F32, 4, 2041, 40},
    {"attend/4/20k", case_attend, &pro, TYPE_F32, 4, 20001, 20},
    {"attend/ahead", case_attend_ahead, TINY, TYPE_F32, 0, 0, 20},
    {"attend/ahead", case_attend_ahead, &flash, TYPE_F32, 0, 300, 0},
    {"attend/latent", case_attend_latent, TINY, TYPE_F32, 1, 0, 40},
    {"attend/latent", case_attend_latent, &small, TYPE_F32, 1, 0, 0},
    {"attend/latent/2k", case_attend_latent, &glm, TYPE_F32, 1, 2041, 13},
    {"attend/latent/20k", case_attend_latent, &glm, TYPE_F32, 1, 20001, 4},
    {"compress+attend/4", case_attend_fresh, TINY, TYPE_F16, 4, 0, 29},
    {"compress+attend/4", case_attend_fresh, &small, TYPE_F16, 4, 0, 167},
    {"compress+attend/128", case_attend_fresh, TINY, TYPE_F16, 128, 120, 20},
    {"compress+attend/128", case_attend_fresh, &small, TYPE_F16, 128, 0, 300},
    {"attend+linear", case_attend_linear, TINY, TYPE_Q8_0, 0, 0, 20},
    {"attend+linear", case_attend_linear, &small, TYPE_Q8_0, 0, 0, 167},

    {"delta_rule/1", case_delta_rule, TINY, TYPE_F32, 1, 0, 26},
    {"delta_rule/2", case_delta_rule, TINY, TYPE_F32, 2, 215, 60},
    {"delta_rule/11", case_delta_rule, &small, TYPE_F32, 11, 0, 0},
    {"pool/2", case_pool, TINY, TYPE_F32, 2, 0, 40},
    {"pool/4", case_pool, TINY, TYPE_BF16, 4, 230, 60},
    {"pool/4", case_pool, &small, TYPE_F32, 4, 0, 0},
    {"stream_gate/1", case_stream_gate, TINY, TYPE_F32, 1, 0, 20},
    {"stream_gate/2", case_stream_gate, TINY, TYPE_F32, 2, 0, 20},
    {"stream_gate/2", case_stream_gate, &pro, TYPE_F32, 2, 0, 40},
    {"hc_pre/shifted", case_hc_shifted, TINY, TYPE_F16, 0, 0, 20},
    {"hc_pre/shifted", case_hc_shifted, &pro, TYPE_F16, 0, 0, 40},
    {"store/blocks/1", case_store_blocks, TINY, TYPE_F32, 1, 0, 40},
    {"store/blocks/2", case_store_blocks, TINY, TYPE_F32, 2, 230, 60},
    {"store/blocks/2/1M", case_store_blocks, &small, TYPE_F32, 2, DEEP, 0},
    {"index_query/unmixed", case_index_query_unmixed, TINY, TYPE_F32, 0, 0, 20},
    {"index_select/blocks", case_index_blocks, TINY, TYPE_F32, 1, 55, 29},
    {"index_select/blocks/40k", case_index_blocks, &flash, TYPE_F32, 1, 40002, 13},
    {"attend/blocks/2", case_attend_blocks, TINY, TYPE_F32, 2, 0, 20},
    {"attend/blocks/1", case_attend_blocks, TINY, TYPE_F32, 1, 140, 20},
    {"attend/blocks/1/2k", case_attend_blocks, &flash, TYPE_F32, 1, 2041, 40},
    {"attend/latent/pools", case_attend_pools, TINY, TYPE_F32, 4, 0, 40},
    {"attend/latent/pools/2k", case_attend_pools, &glm, TYPE_F32, 4, 2041, 20},

    {"route/16", case_route, TINY, TYPE_F32, 16, 0, 0},
    {"route/216", case_route, TINY, TYPE_F32, 216, 0, 167},
    {"route/256", case_route, &flash, TYPE_F32, 256, 0, 0},
    {"route/384", case_route, &pro, TYPE_F32, 384, 0, 0},
    {"route/sigmoid", case_route_sigmoid, TINY, TYPE_F32, 256, 0, 167},
    {"route/table", case_route_table, TINY, TYPE_F32, 256, 0, 167},
    {"route/nan", case_route_broken, TINY, TYPE_F32, 21, 0, 40},

    EACH_TYPE("ffn", case_ffn, 0, 40),
    {"ffn/q8_0", case_ffn, &small, TYPE_Q8_0, 0, 0, 0},
    {"ffn/q8_0", case_ffn, &flash, TYPE_Q8_0, 0, 0, 40},
    {"ffn/q8_0", case_ffn, &pro, TYPE_Q8_0, 0, 0, 20},
    {"experts/parts", case_experts_parts, TINY, TYPE_IQ2_XXS, 9, 0, 20},
    {"experts/parts", case_experts_parts, &small, TYPE_Q4_K, 21, 0, 167},
    EACH_TYPE("experts", case_experts, 3, 20),
    {"experts/q4_k", case_experts, &small, TYPE_Q4_K, 7, 0, 167},
    {"experts/mxfp4", case_experts, &small, TYPE_MXFP4, 7, 0, 167},
    {"experts/q2/21", case_experts_q2, TINY, TYPE_IQ2_XXS, 21, 0, 45},
    {"experts/q2/21", case_experts_q2, &small, TYPE_IQ2_XXS, 21, 0, 0},
    {"experts/q2/384", case_experts_q2, &narrow, TYPE_IQ2_XXS, 384, 0, 167},
    {"experts/repeated", case_experts_repeated, TINY, TYPE_IQ2_XXS, 16, 0, 20},
    {"experts/repeated", case_experts_repeated, &small, TYPE_IQ2_XXS, 16, 0, 167},
    {"experts/routed/21", case_experts_routed, TINY, TYPE_IQ2_XXS, 21, 0, 6},
    {"experts/routed/384", case_experts_routed, &narrow, TYPE_IQ2_XXS, 384, 0, 20},
    {"experts/block/iq2_xxs", case_experts_block, &small, TYPE_IQ2_XXS, 7, 0, 45},
    {"experts/block/q8_0", case_experts_block, &small, TYPE_Q8_0, 7, 0, 45},
    {"experts/q2", case_experts_q2, &flash, TYPE_IQ2_XXS, 3, 0, 29},
    {"experts/q4_k", case_experts, &flash, TYPE_Q4_K, 3, 0, 13},
    {"experts/mxfp4", case_experts, &flash, TYPE_MXFP4, 3, 0, 13},
    {"experts/q5_k", case_experts, &glm, TYPE_Q5_K, 3, 0, 13},
    {"experts/iq2_xs", case_experts, &flash, TYPE_IQ2_XS, 3, 0, 13},
    {"experts/iq1_s", case_experts, &flash, TYPE_IQ1_S, 3, 0, 13},
    {"experts/q2", case_experts_q2, &pro, TYPE_IQ2_XXS, 3, 0, 13},

    {"embed/q8_0", case_embed, &harsh, TYPE_Q8_0, 0, 0, 20},
    {"rms_norm", case_norm, &harsh, TYPE_F32, 0, 0, 20},
    {"add+rms_norm", case_add_norm, &harsh, TYPE_F32, 1, 0, 20},
    {"concat/4", case_concat, &harsh, TYPE_F32, 4, 0, 20},
    {"concat+linear/q8_0", case_concat_linear, &harsh, TYPE_Q8_0, 64, 0, 20},
    {"concat+linear/f32", case_concat_linear, &harsh, TYPE_F32, 33, 0, 20},
    {"linear/f16", case_linear, &harsh, TYPE_F16, 64, 0, 20},
    {"linear/q8_0", case_linear, &harsh, TYPE_Q8_0, 64, 0, 20},
    {"linear/q2_k", case_linear, &harsh, TYPE_Q2_K, 64, 0, 20},
    {"linear/q4_k", case_linear, &harsh, TYPE_Q4_K, 64, 0, 20},
    {"linear/q5_k", case_linear, &harsh, TYPE_Q5_K, 64, 0, 20},
    {"linear/q6_k", case_linear, &harsh, TYPE_Q6_K, 64, 0, 20},
    {"linear/iq2_xxs", case_linear, &harsh, TYPE_IQ2_XXS, 64, 0, 20},
    {"linear/mxfp4", case_linear, &harsh, TYPE_MXFP4, 64, 0, 20},
    {"rms_norm+linear", case_norm_linear, &harsh, TYPE_Q8_0, 0, 0, 20},
    {"hc_pre/f16", case_hc_in, &harsh, TYPE_F16, 0, 0, 20},
    {"hc_pre/sum", case_hc_sum, &harsh, TYPE_F16, 0, 0, 20},
    {"hc_post", case_hc_out, &harsh, TYPE_F32, 0, 0, 20},
    {"gather+head", case_head, &harsh, TYPE_Q8_0, 64, 0, 167},
    {"sample/argmax", case_argmax, &harsh, TYPE_F32, 1021, 0, 167},
    {"kv_store", case_kv_store, &harsh, TYPE_F32, 0, 0, 20},
    {"compress/4", case_compress, &harsh, TYPE_F16, 4, 0, 20},
    {"compress/keys", case_compress_keys, &harsh, TYPE_F16, 4, 0, 20},
    {"row_store", case_row_store, &harsh, TYPE_F32, 0, 0, 20},
    {"state_load", case_state_load, &harsh, TYPE_F32, 0, 120, 20},
    {"index_query", case_index_query, &harsh, TYPE_F32, 0, 0, 20},
    {"index_query/plain", case_index_query_plain, &harsh, TYPE_F32, 0, 0, 20},
    {"index_select/plain", case_index_select_plain, &harsh, TYPE_F32, 0, 100, 20},
    {"attend/4", case_attend, &harsh, TYPE_F32, 4, 200, 13},
    {"attend/latent", case_attend_latent, &harsh, TYPE_F32, 1, 100, 13},
    {"route/256", case_route, &harsh, TYPE_F32, 256, 0, 20},
    {"route/sigmoid", case_route_sigmoid, &harsh, TYPE_F32, 256, 0, 20},
    {"ffn/q8_0", case_ffn, &harsh, TYPE_Q8_0, 0, 0, 20},
    {"ffn/q8_0", case_ffn, &harsh_glm, TYPE_Q8_0, 0, 0, 20},
    {"experts/q2", case_experts_q2, &harsh, TYPE_IQ2_XXS, 3, 0, 20},
    {"experts/q2", case_experts_q2, &harsh_glm, TYPE_IQ2_XXS, 3, 0, 20},
    {"experts/block/q4_k", case_experts_block, &harsh_glm, TYPE_Q4_K, 3, 0, 13},
    {"experts/parts", case_experts_parts, &harsh_glm, TYPE_IQ2_XXS, 9, 0, 13},
};

const size_t n_test_cases = COUNT_OF(test_cases);
