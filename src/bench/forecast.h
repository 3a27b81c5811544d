/* Predicts the speed of one reply from this machine's measured rates, without loading a model. It
 * assumes even routing. A trained model's is skewed, so it misses its expert cache less. */
#ifndef RORQUAL_BENCH_FORECAST_H
#define RORQUAL_BENCH_FORECAST_H

#include "engine/engine.h"

typedef struct {
    tensor_type gate_type, down_type;
    int width, n_hidden, n_experts, n_used;
} expert_shape;

/* In bytes a second. */
typedef struct {
    double dense, experts; /* of the CPU's products */
    double disk;
} host_rates;

typedef struct {
    int n_layers;
    double dense_bytes, expert_bytes; /* that a token reads */
    double cached_share;              /* of the experts; 1 if they are resident */
    double share_in_ram;              /* what the host can hold of them beside a card */
    bool is_hybrid;
} token_work;

bool forecast_time_cpu(expert_shape shape, int n_threads, double *bytes_per_second, error *err);

/* `device` has its bandwidth. For Metal, where nothing has been timed, this is only what that
 * bandwidth would allow. */
double forecast_speed(const char *backend_name, const device_info *device, host_rates rates,
                      token_work work);

/* Measures what the plan needs, which was made with probe_bytes. In tokens a second. */
bool forecast_model(const model *m, const memory_plan *memory, int n_threads, double *out,
                    error *err);

#endif
