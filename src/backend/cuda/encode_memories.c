/* What carries the past beside attention: the delta rule, pooling, and Engram's gate. */
#include "backend/cuda/encode.h"

void encode_delta_rule(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    const delta_rule_op *rule = &o->delta_rule;
    delta_rule_args a = {.header = e->header,
                         .first_rows = e->memory->step->first_rows,
                         .decay_bias = weight(e, rule->decay_bias, FORM_FLOATS),
                         .rates = weight(e, rule->rates, FORM_FLOATS),
                         .norm = norm_of(e, rule->norm),
                         .out = rows_of(e, o->out[0]),
                         .recent = *state_of(e->plan, rule->recent),
                         .memory = *state_of(e->plan, rule->memory),
                         .decay_bound = rule->decay_bound,
                         .rates_are_logs = rule->rates_are_logs,
                         .prefill = e->shape.prefill};
    for (int i = 0; i < OP_MAX_INPUTS; i++)
        a.in[i] = data_of(e, o->in[i]);
    for (size_t i = 0; i < COUNT_OF(a.taps); i++)
        a.taps[i] = weight(e, rule->taps[i], FORM_FLOATS);
    launch(e, delta_rule_kernel(&a, e->max_rows), &a.header);
}

void encode_pool(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    pool_args a = {.header = e->header,
                   .values = data_of(e, o->in[0]),
                   .scores = data_of(e, o->in[1]),
                   .ape = weight(e, o->pool.ape, FORM_FLOATS),
                   .bias = weight(e, o->pool.bias, FORM_FLOATS),
                   .norm = norm_of(e, o->pool.norm),
                   .out = rows_of(e, o->out[0]),
                   .value_ring = *state_of(e->plan, o->pool.values),
                   .score_ring = *state_of(e->plan, o->pool.scores)};
    launch(e, pool_kernel(&a, e->max_rows), &a.header);
}

void encode_stream_gate(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    const stream_gate_op *gate = &o->stream_gate;
    stream_gate_args a = {.header = e->header,
                          .streams = data_of(e, o->in[0]),
                          .keys = data_of(e, o->in[1]),
                          .weights = {weight(e, gate->weights[0], FORM_FLOATS),
                                      weight(e, gate->weights[1], FORM_FLOATS)},
                          .out = rows_of(e, o->out[0]),
                          .eps = gate->eps};
    launch(e, stream_gate_kernel(e->max_rows), &a.header);
}
