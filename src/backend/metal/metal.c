/* The Metal back end. Memory is unified, so steps, results and saved states are plain copies to
 * and from buffers that both sides see. */
#include "backend/metal/budget.h"
#include "backend/metal/keep_alive.h"
#include "backend/metal/program.h"
#include "base/util.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(TOKENS_A_PAGE == PAGE_TOKENS, "kernels cannot include the plan");
_Static_assert(sizeof(draw_args) == sizeof(sample_params), "kernels read them as they are");

enum {
    SCRATCH_BYTES_PER_ROW = 1 << 20,
    STREAMED_ROWS = 4096, /* a prefill step reads every expert that is not cached */
    BEATS_PER_LAPSE = 4,
    /* Saved states are a miss where these differ. Count up when a kernel rounds otherwise. */
    ROUNDING_REVISION = 2,
    TENSOR_OPS_SALT = 1 << 16,
};

typedef struct {
    backend base;
    gpu gpu;
    program program;
    memory_claim claim;
    keep_alive keeper;
    obj spare;        /* for its dispatch, while a plan is loaded */
    bool was_prefill; /* the last piece */
    bool will_resume; /* it was part of a decode step, and the host is about to act on it */
} metal;

/* Runs `call` with the device to itself, inside an autorelease pool, and returns its result. */
#define RETURN_POOLED(m, call)                                                                     \
    do {                                                                                           \
        keep_alive_hold(&(m)->keeper);                                                             \
        void *pool = (m)->gpu.rt.push_pool();                                                      \
        bool result = (call);                                                                      \
        (m)->gpu.rt.pop_pool(pool);                                                                \
        keep_alive_release(&(m)->keeper);                                                          \
        return result;                                                                             \
    } while (0)

static bool metal_measure(backend *b, const plan *p, const backend_limits *limits,
                          backend_needs *needs, error *err)
{
    metal *m = (metal *)b;
    program g;
    bool ok = program_arrange(&g, &m->gpu, p, limits, &b->tuning, err);
    if (ok)
        *needs = (backend_needs){.weight_bytes = g.weights.view_bytes,
                                 .scratch_bytes = program_fixed_bytes(&g) -
                                                  (uint64_t)limits->n_sequences * p->ring_bytes};
    program_free(&g, &m->gpu);
    return ok;
}

static void beat(void *context)
{
    metal *m = context;
    if (!m->spare || m->gpu.n_in_flight > 0)
        return;
    void *pool = m->gpu.rt.push_pool();
    residency_renew(&m->program.wired, &m->gpu);
    residency_renew(&m->program.context.wired, &m->gpu);
    (void)gpu_touch(&m->gpu, (binding){m->program.weights.constants}, m->spare, &(error){0});
    m->gpu.rt.pop_pool(pool);
}

static void unload(metal *m)
{
    (void)gpu_finish(&m->gpu, &(error){0});
    objc_drop(&m->gpu.rt, &m->spare);
    program_free(&m->program, &m->gpu);
    budget_release(&m->claim);
}

static bool prepare(metal *m, const plan *p, const backend_limits *limits, error *err)
{
    program *g = &m->program;
    unload(m);
    return program_arrange(g, &m->gpu, p, limits, &m->base.tuning, err) &&
           budget_claim(&m->claim, &m->gpu,
                        g->weights.view_bytes + program_fixed_bytes(g) + program_context_bytes(g),
                        err) &&
           program_compile(g, &m->gpu, err);
}

/* If that helps, the fault was in tensor ops. */
static bool prepare_without_tensor_ops(metal *m, const plan *p, const backend_limits *limits,
                                       error *err)
{
    int *version = &m->base.tuning.values[TUNE_METAL_VERSION];
    if (*version < 4 || err->code != ERR_DEVICE)
        return false;
    error reason = *err;
    *version = 3;
    if (!prepare(m, p, limits, err)) {
        *version = 4;
        return false;
    }
    device_info *info = &m->base.device;
    info->state_salt -= TENSOR_OPS_SALT;
    snprintf(info->warning, sizeof info->warning,
             "tensor ops are off, so prefill is slower: %.400s", reason.message);
    return true;
}

/* Compiling comes before the weights, so that a compiler's error does not wait for the disk. */
static bool load(metal *m, const plan *p, const backend_limits *limits, progress report, error *err)
{
    bool ok = (prepare(m, p, limits, err) || prepare_without_tensor_ops(m, p, limits, err)) &&
              program_load(&m->program, &m->gpu, report, err) &&
              gpu_allocate(&m->gpu, 16, "scratch", &m->spare, err);
    if (!ok)
        unload(m);
    return ok;
}

static bool metal_load(backend *b, const plan *p, const backend_limits *limits, progress report,
                       error *err)
{
    metal *m = (metal *)b;
    RETURN_POOLED(m, load(m, p, limits, report, err));
}

static uint8_t *contents_of(const metal *m, buffer_role role)
{
    return m->program.contents[buffer_index(role, m->was_prefill)];
}

static bool metal_map_page(backend *b, int sequence_id, int index, int page, error *err)
{
    metal *m = (metal *)b;
    program *g = &m->program;
    int32_t *table = (int32_t *)contents_of(m, BUFFER_PAGE_TABLE);
    table[(size_t)sequence_id * g->pages_per_sequence + index] = page;
    RETURN_POOLED(m, context_reach(&g->context, &m->gpu, (page + 1ULL) * g->plan->page_bytes, err));
}

static uint8_t *address_of(const metal *m, region r)
{
    const program *g = &m->program;
    if (r.kind == REGION_VALUE)
        return contents_of(m, BUFFER_VALUES) + g->schedules[m->was_prefill].value_offsets[r.index] +
               r.offset;
    if (r.kind == REGION_PAGE)
        return g->context.pages + (size_t)r.index * g->plan->page_bytes + r.offset;
    return contents_of(m, BUFFER_RINGS) + (size_t)r.index * g->plan->ring_bytes + r.offset;
}

static bool metal_read(backend *b, region from, void *out, error *err)
{
    (void)err;
    memcpy(out, address_of((metal *)b, from), from.size_bytes);
    return true;
}

static bool metal_write(backend *b, region to, const void *data, error *err)
{
    (void)err;
    memcpy(address_of((metal *)b, to), data, to.size_bytes);
    return true;
}

static void describe_rows(const step *s, row_args *out)
{
    for (int i = 0, n_before = 0; i < s->n_rows; n_before++)
        for (int end = step_sequence_end(s, i); i < end; i++) {
            const step_row *row = &s->rows[i];
            out[i] = (row_args){row->sequence_id,         row->position, row->token,
                                row->checkpoint_sequence, end - 1 - i,   n_before};
        }
}

static bool metal_submit(backend *b, const step *s, error *err)
{
    metal *m = (metal *)b;
    const plan *p = m->program.plan;
    m->was_prefill = s->prefill;
    m->will_resume = !s->prefill && s->ops.first_op < s->ops.end_op &&
                     s->ops.end_op < p->passes[p->ops[s->ops.first_op].pass].end_op;
    if (!s->resumes)
        describe_rows(s, (void *)contents_of(m, BUFFER_ROWS));
    if (!s->resumes && s->n_outputs > 0)
        memcpy(contents_of(m, BUFFER_OUTPUTS), s->outputs, s->n_outputs * sizeof *s->outputs);
    if (!step_write_inputs(b, p, s, err))
        return false;
    encoder e = {.gpu = &m->gpu,
                 .program = &m->program,
                 .purpose = ENCODE_TO_RUN,
                 .prefill = s->prefill,
                 .n_rows = s->n_rows,
                 .n_outputs = s->n_outputs,
                 .ops = s->ops,
                 .timer = s->timer,
                 .err = err};
    for (int i = 0; i < s->n_rows; i++)
        e.last_position = MAX_OF(e.last_position, s->rows[i].position);
    RETURN_POOLED(m, encode_step(&e) && gpu_commit(&m->gpu, m->will_resume, err));
}

static bool metal_wait(backend *b, error *err)
{
    metal *m = (metal *)b;
    double poll_seconds = 1e-6 * b->tuning.values[TUNE_POLL_US];
    RETURN_POOLED(m,
                  m->will_resume ? gpu_poll(&m->gpu, poll_seconds, err) : gpu_finish(&m->gpu, err));
}

static bool time_reading(gpu *device, obj memory, uint64_t size_bytes, double *bytes_per_second,
                         error *err)
{
    enum { N_RUNS = 4, THREAD_WORDS = 64 };
    obj spare = NULL;
    bool ok = gpu_allocate(device, 16, "the bandwidth test", &spare, err);
    uint32_t n_words = (uint32_t)(size_bytes / 16);
    dispatch d = {.kernel = {"ends", "read_through"},
                  ARGUMENTS(n_words),
                  .buffers = {{memory}, {spare}},
                  .groups = {DIV_UP(n_words, THREAD_WORDS * WIDE_GROUP)},
                  .n_threads = WIDE_GROUP};
    double best_seconds = INFINITY;
    for (int i = 0; ok && i < N_RUNS; i++) {
        double before = device->busy_seconds;
        ok = gpu_dispatch(device, &d, err) && gpu_finish(device, err);
        best_seconds = fmin(best_seconds, device->busy_seconds - before);
    }
    objc_drop(&device->rt, &spare);
    *bytes_per_second = (double)size_bytes / best_seconds;
    return ok;
}

/* The largest system cache has 192 MB. */
static bool measure_bandwidth(metal *m, uint64_t most_bytes, error *err)
{
    uint64_t size_bytes = MIN_OF(MIN_OF(1U << 30, m->gpu.max_buffer_bytes),
                                 MIN_OF(most_bytes, m->base.device.memory_bytes) / 2);
    double *bytes_per_second = &m->base.device.bytes_per_second;
    obj memory = NULL;
    if (!gpu_allocate(&m->gpu, size_bytes, "the bandwidth test", &memory, err))
        return false;
    memset(gpu_contents(&m->gpu, memory), 1, size_bytes);
    bool ok = time_reading(&m->gpu, memory, size_bytes, bytes_per_second, err);
    objc_drop(&m->gpu.rt, &memory);
    return ok;
}

static void metal_close(backend *b)
{
    metal *m = (metal *)b;
    keep_alive_stop(&m->keeper);
    void *pool = m->gpu.rt.push_pool();
    unload(m);
    gpu_close(&m->gpu);
    m->gpu.rt.pop_pool(pool);
    free(m);
}

/* What is saved for a device goes by its description, so that has nothing that comes and goes. */
static void describe(metal *m)
{
    const gpu *g = &m->gpu;
    int *chosen = m->base.tuning.values;
    device_info *info = &m->base.device;
    if (!g->has_tensor_units)
        chosen[TUNE_METAL_VERSION] = 3;
    info->state_salt += ROUNDING_REVISION + (chosen[TUNE_METAL_VERSION] >= 4 ? TENSOR_OPS_SALT : 0);
    snprintf(info->description, sizeof info->description, "%s%s, %.0f GiB, macOS %s", g->name,
             g->has_tensor_units ? " with tensor units" : "", GIB(g->installed_bytes),
             g->system_version);
    budget_describe(g, info);
    info->overlaps = g->is_concurrent;
    /* A view has whole pages, and a tensor may start anywhere in the first. */
    info->largest_tensor_bytes = g->max_buffer_bytes / GPU_PAGE * GPU_PAGE - GPU_PAGE;
    int most_rows = (int)MAX_OF(g->max_buffer_bytes / SCRATCH_BYTES_PER_ROW, MATMUL_TILE);
    info->prefill_rows = MIN_OF(chosen[TUNE_STEP_ROWS], most_rows);
    info->streamed_rows = MIN_OF(STREAMED_ROWS, most_rows);
    info->n_readers = chosen[TUNE_READERS];
}

static bool open_pooled(metal *m, uint64_t probe_bytes, error *err)
{
    if (!gpu_open(&m->gpu, err))
        return false;
    describe(m);
    return !probe_bytes || measure_bandwidth(m, probe_bytes, err);
}

static bool open_device(metal *m, uint64_t probe_bytes, error *err)
{
    RETURN_POOLED(m, open_pooled(m, probe_bytes, err));
}

static bool metal_open(const backend_options *options, backend **out, error *err)
{
    objc_runtime rt;
    if (!objc_open(&rt, err))
        return false;
    metal *m = calloc(1, sizeof *m);
    if (!m)
        return error_no_memory(err);
    backend_init(&m->base, &metal_backend, &options->tuning);
    const int *chosen = m->base.tuning.values;
    m->gpu = (gpu){rt, chosen[TUNE_OVERLAP] > 1, chosen[TUNE_COMMIT_DISPATCHES]};
    m->keeper = (keep_alive){beat, m, rt.wiring_seconds / BEATS_PER_LAPSE};
    if (!keep_alive_start(&m->keeper, err)) {
        free(m);
        return false;
    }
    if (!open_device(m, options->probe_bytes, err)) {
        metal_close(&m->base);
        return false;
    }
    *out = &m->base;
    return true;
}

const backend_api metal_backend = {
    .name = "metal",
    .rules = metal_rules,
    .tunables = metal_tunables,
    .is_unproven = true,
    .open = metal_open,
    .close = metal_close,
    .measure = metal_measure,
    .load = metal_load,
    .map_page = metal_map_page,
    .read = metal_read,
    .write = metal_write,
    .submit = metal_submit,
    .wait = metal_wait,
    .fill = backend_fill_in_place,
    .pin = backend_pin_nothing,
};
