/* What carries the past beside attention: the delta rule, pooling, and Engram's gate. */
#include "backend/metal/encode.h"

#include "base/util.h"

void encode_delta_rule(encoder *e, const stage *s)
{
    _Static_assert(DELTA_WIDTH == 128 && DELTA_TAPS == 4 && ROLLBACK_ROWS == 16,
                   "as in the kernel");
    const op *o = s->ops[0];
    const delta_rule_op *rule = &o->delta_rule;
    delta_rule_args args = {.recent = ring_args_of(e, state_at(e, rule->recent)),
                            .memory = ring_args_of(e, state_at(e, rule->memory)),
                            .decay_bias_at = vector_at(e, rule->decay_bias),
                            .rates_at = vector_at(e, rule->rates),
                            .norm_at = vector_at(e, rule->norm.weight),
                            .out_at = value_at(e, o->out[0]),
                            .n_heads = width_of(e, o->out[0]) / DELTA_WIDTH,
                            .rates_are_logs = rule->rates_are_logs,
                            .is_prefill = e->prefill,
                            .decay_bound = rule->decay_bound,
                            .eps = rule->norm.eps};
    for (size_t i = 0; i < COUNT_OF(args.in_at); i++)
        args.in_at[i] = value_at(e, o->in[i]);
    for (size_t i = 0; i < COUNT_OF(args.taps_at); i++)
        args.taps_at[i] = vector_at(e, rule->taps[i]);
    launch(e, &(dispatch){.kernel = {"memories", "scan_delta_rule"},
                          ARGUMENTS(args),
                          .buffers = {constants_of(e), buffer_of(e, BUFFER_ROWS),
                                      buffer_of(e, BUFFER_VALUES), buffer_of(e, BUFFER_RINGS)},
                          .groups = {args.n_heads, e->n_rows},
                          .n_threads = WIDE_GROUP,
                          .multiply_adds = 4.0 * e->n_rows * DELTA_WIDTH * width_of(e, o->out[0])});
}

void encode_pool(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    const state_info *values = state_at(e, o->pool.values);
    pool_args args = {.values = ring_args_of(e, values),
                      .scores = ring_args_of(e, state_at(e, o->pool.scores)),
                      .width = values->row.width,
                      .group = values->group,
                      .values_at = value_at(e, o->in[0]),
                      .scores_at = value_at(e, o->in[1]),
                      .out_at = value_at(e, o->out[0]),
                      .ape_at = vector_at(e, o->pool.ape),
                      .norm_at = vector_at(e, o->pool.norm.weight),
                      .bias_at = vector_at(e, o->pool.bias),
                      .eps = o->pool.norm.eps};
    launch(e, &(dispatch){.kernel = {"memories", "pool_rows"},
                          ARGUMENTS(args),
                          .buffers = {constants_of(e), buffer_of(e, BUFFER_ROWS),
                                      buffer_of(e, BUFFER_VALUES), buffer_of(e, BUFFER_RINGS)},
                          .groups = {rows_of(e, o)},
                          .n_threads = WIDE_GROUP});
}

void encode_stream_gate(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    const stream_gate_op *gate = &o->stream_gate;
    stream_gate_args args = {width_of(e, o->in[0]) / HC_STREAMS,
                             {vector_at(e, gate->weights[0]), vector_at(e, gate->weights[1])},
                             gate->eps};
    launch(e, &(dispatch){.kernel = {"memories", "gate_streams"},
                          ARGUMENTS(args),
                          .buffers = {constants_of(e), value_of(e, o->in[0]), value_of(e, o->in[1]),
                                      value_of(e, o->out[0])},
                          .groups = {HC_STREAMS, rows_of(e, o)},
                          .n_threads = WIDE_GROUP});
}
