/* The cases for routing and experts. */
#include "selftest/cases.h"

static route_op route_by_score(fixture *f, int n_experts, int n_used)
{
    tensor *bias = fixture_tensor(f, TYPE_F32, n_experts, 1, 1, (random_spread){0, 1});
    float *values = (void *)bias->data;
    for (int e = 0; values && e < n_experts; e++)
        values[e] = 0.11F * (float)random_below(&f->random, 4) + (f->shape->is_harsh ? 34.5F : 0);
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
void case_route(fixture *f)
{
    check_route(f, route_by_score(f, f->test->variant, 6), f->test->variant);
}

void case_route_table(fixture *f)
{
    check_route(f, route_by_table(f, f->test->variant, 6), f->test->variant);
}

void case_route_broken(fixture *f)
{
    route_op r = route_by_score(f, f->test->variant, 6);
    value scores = floats(f, f->test->variant, make_broken_scores);
    fixture_check(f, "ids", op_route(&f->plan, r, scores).ids, MATCH_EXPERT_IDS);
}

/* About one value in ten is clamped. Unclamped and harsh, many are beyond half floats. */
static ffn_op swiglu(fixture *f, int n_experts, tensor_type down_type)
{
    int width = f->shape->width;
    ffn_op ffn = {.limit = f->shape->unclamped ? INFINITY : 10};
    float gain = f->shape->is_harsh && !f->shape->unclamped ? 0.1F : 7;
    ffn.gate = matrices(f, f->test->type, width, f->shape->expert_width, n_experts, gain);
    ffn.up = matrices(f, f->test->type, width, f->shape->expert_width, n_experts, gain);
    ffn.down = matrices(f, down_type, f->shape->expert_width, width, n_experts, 0.05F);
    return ffn;
}

void case_ffn(fixture *f)
{
    ffn_op weights = swiglu(f, 1, f->test->type);
    value x = peaked(f, f->shape->width, make_unrounded, NORMED_PEAK);
    fixture_check(f, "y", op_ffn(&f->plan, weights, x), MATCH_CHAIN);
}

static void check_experts(fixture *f, route_op r, tensor_type down_type, bool with_shared)
{
    ffn_op weights = swiglu(f, f->test->variant, down_type);
    value x = peaked(f, f->shape->width, make_unrounded, NORMED_PEAK);
    expert_choice choice = op_route(&f->plan, r, floats(f, f->test->variant, make_head_weights));
    value addend = with_shared ? op_ffn(&f->plan, swiglu(f, 1, TYPE_Q8_0), x)
                               : floats(f, f->shape->width, make_normal);
    fixture_check(f, "y", op_experts(&f->plan, weights, choice, x, addend), MATCH_CHAIN);
}

static int experts_used(const fixture *f)
{
    return MIN_OF(f->test->variant - 1, 6);
}

void case_experts(fixture *f)
{
    check_experts(f, route_by_score(f, f->test->variant, experts_used(f)), f->test->type, false);
}

void case_experts_q2(fixture *f)
{
    check_experts(f, route_by_score(f, f->test->variant, experts_used(f)), TYPE_Q2_K, false);
}

void case_experts_repeated(fixture *f)
{
    check_experts(f, route_by_table(f, f->test->variant, experts_used(f)), TYPE_Q2_K, true);
}

/* The whole block, which a back end may fuse across, with a gate and an up of different types. */
void case_experts_block(fixture *f)
{
    int width = f->shape->width, n_experts = f->test->variant;
    ffn_op weights = swiglu(f, n_experts, TYPE_Q4_K);
    weights.up = matrices(f, TYPE_Q2_K, width, f->shape->expert_width, n_experts, 7);
    value streams = floats(f, HC_STREAMS * width, make_normal);
    value mix = floats(f, HC_MIX_WIDTH, make_normal);
    value x = peaked(f, width, make_unrounded, NORMED_PEAK);
    value scores = op_linear(&f->plan, matrix(f, TYPE_F16, width, n_experts), x);
    expert_choice choice =
        op_route(&f->plan, route_by_table(f, n_experts, experts_used(f)), scores);
    value shared = op_ffn(&f->plan, swiglu(f, 1, TYPE_Q8_0), x);
    value y = op_experts(&f->plan, weights, choice, x, shared);
    fixture_check(f, "streams", op_hc_post(&f->plan, streams, y, mix), MATCH_CHAIN);
}

/* A step of one row may route inside the experts' kernels. The bias leaves the choice no doubt. */
void case_experts_routed(fixture *f)
{
    int width = f->shape->width, n_experts = f->test->variant;
    route_op r = route_by_score(f, n_experts, 6);
    for (int i = 0; r.bias->data && i < n_experts; i++)
        ((float *)r.bias->data)[i] = (float)(100 * (i * 37 % n_experts));
    ffn_op weights = swiglu(f, n_experts, TYPE_Q2_K);
    value x = peaked(f, width, make_unrounded, NORMED_PEAK);
    expert_choice choice =
        op_route(&f->plan, r, op_linear(&f->plan, matrix(f, TYPE_F16, width, n_experts), x));
    value shared = op_ffn(&f->plan, swiglu(f, 1, TYPE_Q8_0), x);
    fixture_check(f, "y", op_experts(&f->plan, weights, choice, x, shared), MATCH_CHAIN);
}

void case_route_sigmoid(fixture *f)
{
    route_op r = route_by_score(f, f->test->variant, 8);
    r.sigmoid = true;
    expert_choice choice = op_route(&f->plan, r, floats(f, f->test->variant, make_head_weights));
    fixture_check(f, "ids", choice.ids, MATCH_BITS);
    fixture_check(f, "weights", choice.weights, MATCH_FLOAT);
}

/* One device's share of the experts, whole and then in the pieces that streaming makes. */
void case_experts_parts(fixture *f)
{
    plan *p = &f->plan;
    int n_experts = f->test->variant;
    ffn_op weights = swiglu(f, n_experts - 3, TYPE_Q2_K), shared = swiglu(f, 1, TYPE_Q8_0);
    weights.first_expert = 2;
    value x = peaked(f, f->shape->width, make_unrounded, NORMED_PEAK);
    expert_choice choice =
        op_route(p, route_by_table(f, n_experts, 6), floats(f, n_experts, make_head_weights));
    fixture_check(f, "y", op_experts(p, weights, choice, x, op_ffn(p, shared, x)), MATCH_CHAIN);
    plan_append(p, (op){OP_EXCHANGE, .in = {choice.ids}});
    value addend = op_ffn(p, shared, x);
    plan_append(p, (op){OP_EXCHANGE, .in = {NO_VALUE}});
    value parts = op_experts(p, weights, choice, x, NO_VALUE);
    plan_append(p, (op){OP_EXCHANGE, .in = {addend}});
    fixture_check(f, "y from parts", op_add(p, addend, parts), MATCH_TWIN);
}
