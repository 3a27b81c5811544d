#include "support/reference_math.h"

#include "support/testing.h"

#include <math.h>
#include <stdio.h>

typedef struct allocation {
    struct allocation *next;
    double values[];
} allocation;

static allocation *allocations;

vec vec_zeros(int n)
{
    allocation *a = calloc(1, sizeof *a + (size_t)n * sizeof(double));
    if (!a)
        abort();
    a->next = allocations;
    allocations = a;
    return (vec){n, a->values};
}

void vec_free_all(void)
{
    for (allocation *next; allocations; allocations = next) {
        next = allocations->next;
        free(allocations);
    }
}

vec vec_of(const float *values, int n)
{
    vec x = vec_zeros(n);
    for (int i = 0; i < n; i++)
        x.at[i] = values[i];
    return x;
}

vec vec_part(vec x, int first, int n)
{
    assert_true(first + n <= x.n);
    return (vec){n, x.at + first};
}

vec vec_join(vec a, vec b)
{
    vec x = vec_zeros(a.n + b.n);
    vec_add(vec_part(x, 0, a.n), 1, a);
    vec_add(vec_part(x, a.n, b.n), 1, b);
    return x;
}

void vec_add(vec to, double factor, vec x)
{
    assert_int_equal(to.n, x.n);
    for (int i = 0; i < x.n; i++)
        to.at[i] += factor * x.at[i];
}

double vec_dot(vec a, vec b)
{
    assert_int_equal(a.n, b.n);
    double sum = 0;
    for (int i = 0; i < a.n; i++)
        sum += a.at[i] * b.at[i];
    return sum;
}

vec vec_softmax(vec x)
{
    vec y = vec_zeros(x.n);
    double largest = x.at[(int)vec_top(x, 1).at[0]], sum = 0;
    for (int i = 0; i < x.n; i++)
        sum += y.at[i] = exp(x.at[i] - largest);
    for (int i = 0; i < x.n; i++)
        y.at[i] /= sum;
    return y;
}

vec vec_top(vec x, int k)
{
    vec left = vec_join(x, (vec){0}), top = vec_zeros(k < x.n ? k : x.n);
    for (int n = 0; n < top.n; n++) {
        int best = 0;
        for (int i = 1; i < x.n; i++)
            best = left.at[i] > left.at[best] ? i : best;
        top.at[n] = best;
        left.at[best] = -INFINITY;
    }
    return top;
}

vec vec_centred(vec x)
{
    double sum = 0;
    vec y = vec_zeros(x.n);
    for (int i = 0; i < x.n; i++)
        sum += x.at[i];
    for (int i = 0; i < x.n; i++)
        y.at[i] = x.at[i] - sum / x.n;
    return y;
}

double vec_error(vec expected, vec actual)
{
    vec difference = vec_join(actual, (vec){0}), spread = vec_centred(expected);
    vec_add(difference, -1, expected);
    double relative = sqrt(vec_dot(difference, difference) / vec_dot(spread, spread));
    return isnan(relative) ? INFINITY : relative;
}

scope ref_scope_of(const gguf *file, const char *stem, int number)
{
    scope s = {.file = file};
    snprintf(s.prefix, sizeof s.prefix, "%s.%d.", stem, number);
    return s;
}

double ref_key_of(const gguf *file, const char *key, size_t index)
{
    double number = 0;
    if (!gguf_number(gguf_find(file, key), index, &number))
        fail_msg("there is no key %s", key);
    return number;
}

const tensor *ref_tensor_of(scope s, const char *name)
{
    char whole[128];
    snprintf(whole, sizeof whole, "%s%s%s", s.prefix, name, strstr(name, ".bias") ? "" : ".weight");
    const tensor *t = gguf_find_tensor(s.file, whole);
    if (!t) {
        fail_msg("there is no tensor %s", whole);
        abort();
    }
    return t;
}

static float *decode_row(const tensor *t, int64_t row, float *out)
{
    assert_true(row < t->n_rows * t->n_matrices);
    type_decode(t->type, t->data + (size_t)row * t->row_bytes, out, (size_t)t->n_columns);
    return out;
}

vec ref_row_of(scope s, const char *name, int row)
{
    const tensor *t = ref_tensor_of(s, name);
    float *values = malloc((size_t)t->n_columns * sizeof *values);
    vec x = vec_of(decode_row(t, row, values), (int)t->n_columns);
    free(values);
    return x;
}

vec ref_times_part(scope s, const char *name, int index, int n, vec x)
{
    const tensor *t = ref_tensor_of(s, name);
    assert_int_equal(t->n_columns, x.n);
    vec y = vec_zeros(n);
    float *values = malloc((size_t)x.n * sizeof *values);
    for (int row = 0; row < n; row++) {
        double sum = 0;
        decode_row(t, (int64_t)index * n + row, values);
        for (int i = 0; i < x.n; i++)
            sum += values[i] * x.at[i];
        y.at[row] = sum;
    }
    free(values);
    return y;
}

vec ref_times(scope s, const char *name, vec x)
{
    return ref_times_part(s, name, 0, (int)ref_tensor_of(s, name)->n_rows, x);
}

double ref_sigmoid(double x)
{
    return 1 / (1 + exp(-x));
}

vec ref_rms(vec x, double eps)
{
    vec y = vec_zeros(x.n);
    vec_add(y, 1 / sqrt(vec_dot(x, x) / x.n + eps), x);
    return y;
}

vec ref_norm(scope s, const char *name, vec x, double eps)
{
    vec y = ref_rms(x, eps), weight = ref_row_of(s, name, 0);
    assert_int_equal(weight.n, x.n);
    for (int i = 0; i < x.n; i++)
        y.at[i] *= weight.at[i];
    return y;
}

void ref_rope(vec x, int position, double base)
{
    for (int i = 0; i < x.n; i += 2) {
        double angle = position * pow(base, -(double)i / x.n), a = x.at[i], b = x.at[i + 1];
        x.at[i] = a * cos(angle) - b * sin(angle);
        x.at[i + 1] = a * sin(angle) + b * cos(angle);
    }
}

static vec times_expert(scope s, const char *part, const char *suffix, int expert, vec x)
{
    char name[32];
    snprintf(name, sizeof name, "ffn_%s%s", part, suffix);
    return ref_times_part(s, name, expert, (int)ref_tensor_of(s, name)->n_rows, x);
}

static vec swiglu(scope s, const char *suffix, int expert, double limit, vec x)
{
    vec gate = times_expert(s, "gate", suffix, expert, x);
    vec up = times_expert(s, "up", suffix, expert, x);
    for (int i = 0; i < up.n; i++) {
        double g = fmin(gate.at[i], limit);
        up.at[i] = g * ref_sigmoid(g) * fmax(fmin(up.at[i], limit), -limit);
    }
    return times_expert(s, "down", suffix, expert, up);
}

vec ref_mixture(scope s, vec scores, int n_used, double scale, double limit, vec x)
{
    vec biased = ref_row_of(s, "exp_probs_b.bias", 0), y = swiglu(s, "_shexp", 0, limit, x);
    vec_add(biased, 1, scores);
    vec chosen = vec_top(biased, n_used);
    double sum = 1e-20;
    for (int i = 0; i < chosen.n; i++)
        sum += scores.at[(int)chosen.at[i]];
    for (int i = 0; i < chosen.n; i++) {
        int expert = (int)chosen.at[i];
        vec_add(y, scale * scores.at[expert] / sum, swiglu(s, "_exps", expert, limit, x));
    }
    return y;
}
