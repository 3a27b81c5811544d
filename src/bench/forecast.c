#include "bench/forecast.h"

#include "base/clock.h"
#include "base/pages.h"
#include "base/pool.h"
#include "base/util.h"
#include "plan/build.h"
#include "runtime/offload/host_tier.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { TIMED_BYTES = 512 << 20, MOST_USED = 16, DISK_READERS = 4, DISK_READS = 64 };

/* Fitted to the measurements of docs/performance.md and docs/memory.md. */
static const double share_of_bandwidth = 0.85, stop_seconds = 40e-6, unhidden_share = 0.85;
static const double cpu_share_in_products = 0.9;
/* In hybrid mode the CPU has fewer threads and fewer experts at a time than when it is timed. */
static const double host_share_in_hybrid = 0.7;
static const double staged_share = 0.5; /* that reading through the page cache leaves of a rate */

/* The best of two passes over all experts. */
static bool time_experts(backend *cpu, const plan *p, expert_shape shape, double *seconds,
                         error *err)
{
    float *x = malloc(sizeof *x * shape.width);
    int32_t ids[MOST_USED];
    step s = {.n_rows = 1,
              .inputs = (const void *[]){x, ids, x},
              .ops = p->passes[PASS_MAIN],
              .resumes = true};
    for (int i = 0; x && i < shape.width; i++)
        x[i] = i % 2 ? 1 : -1;
    backend_limits limits = {DECODE_ROWS, DECODE_ROWS, .max_tokens = 1};
    bool ok = (x || error_no_memory(err)) && cpu->api->load(cpu, p, &limits, (progress){0}, err);
    *seconds = INFINITY;
    for (int pass = 0; ok && pass < 2; pass++) {
        double start = clock_seconds();
        for (int first = 0; ok && first < shape.n_experts; first += shape.n_used) {
            for (int k = 0; k < shape.n_used; k++)
                ids[k] = first + k;
            ok = cpu->api->submit(cpu, &s, err) && cpu->api->wait(cpu, err);
        }
        *seconds = fmin(*seconds, clock_seconds() - start);
    }
    free(x);
    return ok;
}

bool forecast_time_cpu(expert_shape shape, int n_threads, double *bytes_per_second, error *err)
{
    size_t each_bytes =
        3 * tensor_shaped("", shape.down_type, shape.width, shape.n_hidden, 1).size_bytes;
    shape.n_used = MIN_OF(shape.n_used, MOST_USED);
    shape.n_experts = MIN_OF(shape.n_experts, (int)(TIMED_BYTES / each_bytes));
    shape.n_experts = MAX_OF(shape.n_experts / shape.n_used, 1) * shape.n_used;
    tensor gate = tensor_shaped("", shape.gate_type, shape.width, shape.n_hidden, shape.n_experts);
    tensor up = gate,
           down = tensor_shaped("", shape.down_type, shape.n_hidden, shape.width, shape.n_experts);
    size_t size_bytes = 2 * gate.size_bytes + down.size_bytes;
    uint8_t *weights = pages_allocate(size_bytes);
    if (!weights)
        return error_no_memory(err);
    memset(weights, 0x3c, size_bytes); /* ordinary numbers in every type */
    gate.data = weights;
    up.data = gate.data + gate.size_bytes;
    down.data = up.data + up.size_bytes;
    plan p = {0};
    value x = op_input(&p, shape.width, false), ids = op_input(&p, shape.n_used, true);
    expert_choice choice = {ids, op_input(&p, shape.n_used, false)};
    op_experts(&p, (ffn_op){&gate, &up, &down, .limit = 10}, choice, x, NO_VALUE);
    backend *cpu = NULL;
    double seconds = 1;
    bool ok = plan_finish(&p, err) &&
              cpu_backend.open(&(backend_options){.n_threads = n_threads}, &cpu, err) &&
              time_experts(cpu, &p, shape, &seconds, err);
    *bytes_per_second = (double)size_bytes / seconds;
    if (cpu)
        cpu->api->close(cpu);
    plan_free(&p);
    munmap(weights, size_bytes);
    return ok;
}

typedef struct {
    const sources *files;
    const tensor *experts;
    uint8_t *buffers;
    size_t buffer_bytes;
} disk_trial;

static void read_matrix(const void *context, int task, int thread)
{
    const disk_trial *t = context;
    size_t size_bytes = matrix_bytes(t->experts);
    size_t offset = (size_t)(task * 37 % t->experts->n_matrices) * size_bytes;
    uint8_t *out = t->buffers + thread * t->buffer_bytes;
    sources_read(t->files, t->experts, offset, size_bytes,
                 out + (t->experts->file_offset + offset) % DISK_BLOCK, &(error){0});
}

/* As the readers of a streamed model do. */
static bool time_disk(const plan *p, const tensor *experts, double *bytes_per_second, error *err)
{
    sources files = {0};
    disk_trial t = {&files, experts, NULL,
                    round_up(matrix_bytes(experts), DISK_BLOCK) + DISK_BLOCK};
    thread_pool *pool = NULL;
    bool ok =
        ((t.buffers = pages_allocate(DISK_READERS * t.buffer_bytes)) || error_no_memory(err)) &&
        sources_open(&files, p, err) && pool_open(DISK_READERS, &pool, err);
    double start = clock_seconds();
    if (ok)
        pool_run(pool, DISK_READS, read_matrix, &t);
    *bytes_per_second = DISK_READS * (double)matrix_bytes(experts) / (clock_seconds() - start);
    pool_close(pool);
    sources_close(&files);
    if (t.buffers)
        munmap(t.buffers, DISK_READERS * t.buffer_bytes);
    return ok;
}

double forecast_speed(const char *backend_name, const device_info *device, host_rates rates,
                      token_work work)
{
    bool is_cpu = strcmp(backend_name, cpu_backend.name) == 0;
    double seconds = is_cpu ? (work.dense_bytes / rates.dense + work.expert_bytes / rates.experts) /
                                  cpu_share_in_products
                            : (work.dense_bytes + work.expert_bytes) /
                                      (share_of_bandwidth * device->bytes_per_second) +
                                  work.n_layers * device->layer_seconds;
    if (work.cached_share >= 1)
        return 1 / seconds;
    double missed = (1 - work.cached_share) * work.expert_bytes;
    double from_ram = device_uses_host_memory(device) ? 0 : work.share_in_ram * missed;
    double missing = missed > from_ram ? (missed - from_ram) / rates.disk : 0;
    /* The bus and the CPU read the same memory, and dense products come near its bandwidth. */
    double bus = device->bus_bytes_per_second;
    double both = fmin(bus + host_share_in_hybrid * rates.experts,
                       fmax(rates.dense / share_of_bandwidth, bus));
    if (from_ram > 0)
        missing += from_ram / (work.is_hybrid ? both : bus);
    if (!device_uses_host_memory(device) && (device->pins_little || work.share_in_ram < 1))
        missing /= staged_share;
    /* Both sides take whole experts, so one of them waits: that costs what reading ahead hides. */
    return 1 / (seconds + (work.is_hybrid ? 1 : unhidden_share) * missing +
                (is_cpu ? 0 : work.n_layers * stop_seconds));
}

bool forecast_model(const model *m, const memory_plan *memory, int n_threads, double *out,
                    error *err)
{
    const plan *p = &m->plan;
    const op *experts = NULL;
    token_work work = {m->n_layers, .cached_share = 1, .is_hybrid = memory->limits.rounding};
    for (const op *o = p->ops; o < p->ops + p->passes[PASS_MAIN].end_op; o++) {
        experts = o->kind == OP_EXPERTS ? o : experts;
        *(o == experts ? &work.expert_bytes : &work.dense_bytes) += op_weight_bytes(p, o, 1);
    }
    if (!experts)
        return error_set(err, ERR_UNSUPPORTED, "the model has no routed experts");
    const ffn_op *ffn = &experts->ffn;
    if (memory->cache_bytes) {
        double all_bytes = (double)memory->streamed_bytes;
        work.cached_share = (double)memory->cache_bytes / all_bytes;
        work.share_in_ram = host_tier_share(ffn->gate->fd, all_bytes);
    }
    expert_shape shape = {ffn->gate->type,        ffn->down->type, m->width,
                          (int)ffn->gate->n_rows, m->n_experts,    m->n_experts_used};
    expert_shape dense = shape;
    dense.gate_type = dense.down_type = producer_of(p, p->logits)->linear.weights[0]->type;
    bool is_cpu = strcmp(memory->backend, cpu_backend.name) == 0;
    bool reads_disk = work.cached_share < 1 &&
                      (device_uses_host_memory(&memory->device) || work.share_in_ram < 1);
    host_rates rates = {0};
    bool ok = (!(is_cpu || work.is_hybrid) ||
               (forecast_time_cpu(dense, n_threads, &rates.dense, err) &&
                forecast_time_cpu(shape, n_threads, &rates.experts, err))) &&
              (!reads_disk || time_disk(p, ffn->gate, &rates.disk, err));
    *out = ok ? forecast_speed(memory->backend, &memory->device, rates, work) : 0;
    return ok;
}
