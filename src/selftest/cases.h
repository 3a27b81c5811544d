/* The builders that the table in cases.c names, and what they share. */
#ifndef RORQUAL_SELFTEST_CASES_H
#define RORQUAL_SELFTEST_CASES_H

#include "base/util.h"
#include "selftest/inputs.h"

#include <math.h>

typedef void case_builder(fixture *f);

/* cases_dense.c */
case_builder case_embed, case_norm, case_linear, case_linear_queries, case_linear_grouped,
    case_linear_output, case_linear_many, case_norm_linear, case_hc_in, case_hc_out, case_hc_chain,
    case_head, case_argmax, case_sample, case_embed_after, case_add_norm, case_concat,
    case_concat_linear, case_linear_absorbed, case_hc_sum;
/* cases_attention.c */
case_builder case_kv_store, case_compress, case_compress_keys, case_index_query, case_index_select,
    case_index_ties, case_attend, case_attend_fresh, case_attend_linear, case_attend_ahead,
    case_row_store, case_index_query_plain, case_index_select_plain, case_attend_latent,
    case_state_load;
/* cases_memories.c */
case_builder case_delta_rule, case_pool, case_stream_gate, case_hc_shifted, case_store_blocks,
    case_index_query_unmixed, case_index_blocks, case_attend_blocks, case_attend_pools;
/* cases_experts.c */
case_builder case_route, case_route_table, case_route_broken, case_ffn, case_experts,
    case_experts_q2, case_experts_repeated, case_experts_routed, case_experts_block,
    case_route_sigmoid, case_experts_parts;

static const float eps = 1e-6F;

/* Keeps the size of its input, times the gain. */
static inline const tensor *matrices(fixture *f, tensor_type type, int n_columns, int n_rows,
                                     int n_matrices, float gain)
{
    random_spread spread = {0, gain / sqrtf((float)n_columns)};
    return fixture_tensor(f, type, n_columns, n_rows, n_matrices, spread);
}

static inline const tensor *matrix(fixture *f, tensor_type type, int n_columns, int n_rows)
{
    return matrices(f, type, n_columns, n_rows, 1, 1);
}

static inline const tensor *vector(fixture *f, int n, float mean, float std)
{
    return fixture_tensor(f, TYPE_F32, n, 1, 1, (random_spread){mean, std});
}

static inline rms_norm_op norm_of(fixture *f, int n)
{
    return (rms_norm_op){vector(f, n, 1, 0.2F), eps};
}

static inline value floats(fixture *f, int width, input_maker *maker)
{
    return fixture_input(f, width, false, maker);
}

/* In a harsh shape it has outliers. Those of a residual stream are beyond half floats. */
enum { NORMED_PEAK = 1024, STREAM_PEAK = 98304 };

static inline value peaked(fixture *f, int width, input_maker *maker, float peak)
{
    f->peaks[f->plan.n_inputs] = f->shape->is_harsh ? peak : 0;
    return floats(f, width, maker);
}

static inline value streams_of(fixture *f, input_maker *maker)
{
    return peaked(f, HC_STREAMS * f->shape->width, maker, STREAM_PEAK);
}

#endif
