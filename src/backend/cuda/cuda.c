/* The CUDA back end: a step is one copy and one graph. */
#include "backend/cuda/gpu.h"
#include "base/clock.h"

#include <stdlib.h>
#include <string.h>

enum {
    RUN_PAGES = 32,           /* pages are allocated this many at a time */
    DRIVER_BYTES = 256 << 20, /* kernels, graphs and stacks, which the driver allocates late */
    /* Saved states are a miss where this differs. Count up when a kernel rounds otherwise. */
    ROUNDING_REVISION = 1,
};

bool cuda_failed(cudaError_t status, const char *doing, error *err)
{
    cudaGetLastError();
    if (status == cudaErrorMemoryAllocation)
        return error_set(err, ERR_MEMORY,
                         "the GPU ran out of memory while %s; close other programs that use it, "
                         "or lower --ctx",
                         doing);
    if (status == cudaErrorLaunchTimeout)
        return error_set(err, ERR_DEVICE,
                         "the display watchdog stopped the GPU while %s; start rorqual again with "
                         "--chunk 512, or use a card that drives no screen",
                         doing);
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion)
        return error_set(err, ERR_DEVICE,
                         "this build has no kernels for this GPU; run make clean && make on this "
                         "machine, or use --backend cpu");
    return error_set(err, ERR_DEVICE,
                     "the GPU failed while %s: %s; run rorqual selftest and report what it prints",
                     doing, cudaGetErrorString(status));
}

static int pages_per_sequence(const backend_limits *limits)
{
    return DIV_UP(limits->max_tokens, PAGE_TOKENS);
}

static void unload(struct loaded *l)
{
    graphs_free(l);
    slots_close(&l->fillers);
    for (int i = 0; l->page_runs && i < DIV_UP(l->limits.n_pages, RUN_PAGES); i++)
        cudaFree(l->page_runs[i]);
    free(l->page_runs);
    weights_free(&l->weights);
    for (step_memory *m = l->kinds; m < l->kinds + COUNT_OF(l->kinds); m++) {
        schedule_free(&m->order);
        free(m->formats);
        cudaFree(m->scratch);
        cudaFree(m->rotations);
        cudaFree(m->step);
        cudaFreeHost(m->host_step);
    }
    cudaFree(l->rings);
    cudaFree(l->ropes);
    cudaFree(l->page_tables);
    *l = (struct loaded){0};
}

static void cuda_close(backend *b)
{
    gpu *g = use_card(b);
    unload(&g->loaded);
    cudaFreeHost(g->window.pinned);
    cudaFreeHost(g->writes.pinned);
    for (size_t i = 0; i < COUNT_OF(g->early); i++)
        cudaFreeHost(g->early[i].pinned);
    if (g->stream)
        cudaStreamDestroy(g->stream);
    free(g);
}

static bool read_traits(gpu *g, error *err)
{
    const char *doing = "starting";
    traits_args args = {0};
    bool ok = cuda_ok(cudaMallocHost((void **)&args.out, sizeof *args.out), doing, err);
    if (ok)
        *args.out = g->traits;
    ok = ok && cuda_ok(launch_kernel(traits_kernel(), &args, g->stream), doing, err) &&
         cuda_ok(cudaStreamSynchronize(g->stream), doing, err);
    if (ok)
        g->traits = *args.out;
    cudaFreeHost(args.out);
    return ok;
}

static bool measure_bandwidth(gpu *g, uint64_t most_bytes, error *err)
{
    enum { ROUNDS = 4, PASSES = 8 };
    const char *doing = "measuring the bandwidth";
    device_info *info = &g->base.device;
    stream_args args = {.size_bytes = MIN_OF(MIN_OF(info->memory_bytes, most_bytes) / 2,
                                             (size_t)g->traits.n_multiprocessors << 25)};
    card_make_room(g, args.size_bytes);
    bool ok = cuda_ok(cudaMalloc((void **)&args.sink, args.size_bytes), doing, err) &&
              cuda_ok(cudaMemsetAsync(args.sink, 1, args.size_bytes, g->stream), doing, err);
    args.data = args.sink;
    for (int round = 0; ok && round < ROUNDS; round++) {
        double start = clock_seconds();
        for (int i = 0; ok && i < PASSES; i++)
            ok = cuda_ok(launch_kernel(stream_kernel(&g->traits), &args, g->stream), doing, err);
        ok = ok && cuda_ok(cudaStreamSynchronize(g->stream), doing, err);
        double rate = PASSES * (double)args.size_bytes / (clock_seconds() - start);
        info->bytes_per_second = MAX_OF(info->bytes_per_second, rate);
    }
    void *pinned = NULL;
    size_t sent_bytes = MIN_OF(args.size_bytes, 64 << 20);
    ok = ok && cuda_ok(cudaMallocHost(&pinned, sent_bytes), doing, err);
    for (int round = 0; ok && round < ROUNDS; round++) {
        double start = clock_seconds();
        ok = copy_to_device(g, args.sink, pinned, sent_bytes, err) &&
             cuda_ok(cudaStreamSynchronize(g->stream), doing, err);
        double rate = (double)sent_bytes / (clock_seconds() - start);
        info->bus_bytes_per_second = MAX_OF(info->bus_bytes_per_second, rate);
    }
    cudaFreeHost(pinned);
    cudaFree(args.sink);
    return ok;
}

static bool start_device(gpu *g, uint64_t probe_bytes, error *err)
{
    return card_open(g, err) &&
           cuda_ok(cudaStreamCreateWithFlags(&g->stream, cudaStreamNonBlocking), "starting", err) &&
           read_traits(g, err) && card_describe(g, err) &&
           (!probe_bytes || measure_bandwidth(g, probe_bytes, err));
}

static bool cuda_open(const backend_options *options, backend **out, error *err)
{
    gpu *g = calloc(1, sizeof *g);
    if (!g)
        return error_no_memory(err);
    backend_init(&g->base, &cuda_backend, &options->tuning);
    g->base.device.state_salt += ROUNDING_REVISION;
    g->traits.tuned = g->base.tuning;
    g->card_number = options->device_number;
    g->as_card = options->as_card;
    g->system_root = options->system_root ? options->system_root : "";
    if (!start_device(g, options->probe_bytes, err)) {
        card_explain(g, err);
        cuda_close(&g->base);
        return false;
    }
    *out = &g->base;
    return true;
}

static bool compile(const gpu *g, struct loaded *l, bool prefill, error *err)
{
    step_memory *m = &l->kinds[prefill];
    m->n_rows = prefill ? l->limits.n_rows : DECODE_ROWS;
    m->n_outputs = prefill ? l->limits.n_outputs : DECODE_ROWS;
    m->rows_offset = round_up(sizeof(device_step) + (size_t)m->n_outputs * sizeof(int32_t), 32);
    if (!schedule_fuse(&m->order, l->plan, cuda_rules, prefill, g->base.device.overlaps, err) ||
        !values_format(m, err))
        return false;
    encode_rehearse(g, l, prefill);
    return schedule_place(&m->order, err);
}

static bool lay_out(const gpu *g, struct loaded *l, const plan *p, const backend_limits *limits,
                    error *err)
{
    l->plan = p;
    l->limits = *limits;
    if (limits->n_rows > MOST_STEP_ROWS || limits->n_outputs > MOST_STEP_ROWS)
        return error_set(err, ERR_INPUT, "a step on the GPU has at most %d rows; lower --chunk",
                         MOST_STEP_ROWS);
    return shapes_check(p, err) && weights_list(p, &l->weights, err) && compile(g, l, false, err) &&
           compile(g, l, true, err);
}

static size_t rotation_bytes(const step_memory *m)
{
    return (size_t)PLAN_MAX_ROPES * m->n_rows * (ROTARY_WIDTH / 2) * sizeof(rotation);
}

static size_t scratch_bytes(const struct loaded *l)
{
    return l->kinds[0].order.size_bytes + l->kinds[1].order.size_bytes +
           rotation_bytes(&l->kinds[1]);
}

static bool cuda_measure(backend *b, const plan *p, const backend_limits *limits,
                         backend_needs *needs, error *err)
{
    size_t n_upload_buffers = b->device.unified_memory ? 2 : 1; /* the host's counts too */
    struct loaded l = {0};
    bool ok = lay_out((gpu *)b, &l, p, limits, err);
    *needs = (backend_needs){.weight_bytes = l.weights.size_bytes,
                             .scratch_bytes =
                                 scratch_bytes(&l) + slots_staging_bytes(&l.weights) + DRIVER_BYTES,
                             .load_bytes = n_upload_buffers * weights_upload_bytes()};
    unload(&l);
    return ok;
}

static bool allocate(gpu *g, void *pointer, size_t size_bytes, const char *doing, error *err)
{
    size_bytes = MAX_OF(size_bytes, 1);
    card_make_room(g, size_bytes);
    return cuda_ok(cudaMalloc(pointer, size_bytes), doing, err) &&
           cuda_ok(cudaMemsetAsync(*(void **)pointer, 0, size_bytes, g->stream), doing, err);
}

static bool allocate_scratch(gpu *g, step_memory *m, error *err)
{
    const char *doing = "allocating scratch memory";
    size_t step_bytes = m->rows_offset + (size_t)m->n_rows * sizeof(device_row);
    return allocate(g, &m->scratch, m->order.size_bytes, doing, err) &&
           allocate(g, &m->rotations, rotation_bytes(m), doing, err) &&
           allocate(g, &m->step, step_bytes, doing, err) &&
           cuda_ok(cudaMallocHost((void **)&m->host_step, step_bytes), doing, err);
}

static bool allocate_state(gpu *g, error *err)
{
    struct loaded *l = &g->loaded;
    const char *doing = "allocating the context";
    size_t n_sequences = (size_t)l->limits.n_sequences;
    size_t table_bytes = n_sequences * (size_t)pages_per_sequence(&l->limits) * sizeof(uint8_t *);
    size_t ring_bytes = n_sequences * l->plan->ring_bytes;
    l->page_runs = calloc((size_t)l->limits.n_pages / RUN_PAGES + 1, sizeof *l->page_runs);
    if (!l->page_runs)
        return error_no_memory(err);
    return allocate_scratch(g, &l->kinds[0], err) && allocate_scratch(g, &l->kinds[1], err) &&
           slots_open(&l->fillers, &l->weights, err) &&
           allocate(g, &l->rings, ring_bytes, doing, err) &&
           allocate(g, &l->page_tables, table_bytes, doing, err) &&
           allocate(g, &l->ropes, sizeof l->plan->ropes, doing, err) &&
           copy_to_device(g, l->ropes, l->plan->ropes, sizeof l->plan->ropes, err);
}

static bool upload_weights(gpu *g, progress report, error *err)
{
    weight_store *weights = &g->loaded.weights;
    weights->card_number = g->card_number;
    weights->drops_file_cache = g->base.device.unified_memory;
    if (weights->drops_file_cache)
        weights_evict_files(weights);
    card_make_room(g, weights->size_bytes);
    return weights_upload(weights, report, err);
}

static bool cuda_load(backend *b, const plan *p, const backend_limits *limits, progress report,
                      error *err)
{
    gpu *g = use_card(b);
    g->writes.n_pieces = 0; /* they are for memory that goes now */
    unload(&g->loaded);
    if (lay_out(g, &g->loaded, p, limits, err) && upload_weights(g, report, err) &&
        allocate_state(g, err)) {
        b->device.n_readers = g->loaded.weights.is_hybrid ? HYBRID_READERS : 0;
        return true;
    }
    unload(&g->loaded);
    return card_explain(g, err);
}

static uint8_t *page_address(const struct loaded *l, int page)
{
    return l->page_runs[page / RUN_PAGES] + (size_t)(page % RUN_PAGES) * l->plan->page_bytes;
}

static bool cuda_map_page(backend *b, int sequence_id, int index, int page, error *err)
{
    gpu *g = use_card(b);
    struct loaded *l = &g->loaded;
    uint8_t **run = &l->page_runs[page / RUN_PAGES];
    size_t run_pages = (size_t)MIN_OF(RUN_PAGES, l->limits.n_pages - page / RUN_PAGES * RUN_PAGES);
    if (!*run && !allocate(g, run, run_pages * l->plan->page_bytes, "growing the context", err))
        return card_explain(g, err);
    uint8_t *address = page_address(l, page);
    size_t entry = (size_t)sequence_id * (size_t)pages_per_sequence(&l->limits) + (size_t)index;
    return queue_write(g, l->page_tables + entry, &address, sizeof address, err);
}

static uint8_t *state_address(const struct loaded *l, region r)
{
    return r.offset + (r.kind == REGION_PAGE ? page_address(l, r.index)
                                             : l->rings + (size_t)r.index * l->plan->ring_bytes);
}

static bool cuda_read(backend *b, region from, void *out, error *err)
{
    gpu *g = use_card(b);
    if (from.kind == REGION_VALUE)
        return value_read(g, from, out, err);
    size_t rest_bytes = from.kind == REGION_RINGS ? g->loaded.plan->ring_bytes - from.offset : 0;
    return copy_from_device(g, out, state_address(&g->loaded, from), from.size_bytes, rest_bytes,
                            err);
}

static bool cuda_write(backend *b, region to, const void *data, error *err)
{
    gpu *g = use_card(b);
    if (to.kind == REGION_VALUE)
        return value_write(g, to, data, err);
    return queue_write(g, state_address(&g->loaded, to), data, to.size_bytes, err);
}

static int32_t checkpoint_distance(const plan *p, const step_row *row)
{
    return row->checkpoint_sequence ? (row->checkpoint_sequence - row->sequence_id) *
                                          (int32_t)(p->ring_bytes / ROW_ALIGNMENT)
                                    : 0;
}

static bool send_step(gpu *g, const step *s, error *err)
{
    struct loaded *l = &g->loaded;
    const step_memory *m = &l->kinds[s->prefill];
    m->host_step->n_rows = s->n_rows;
    m->host_step->n_outputs = s->n_outputs;
    for (int i = 0; i < s->n_outputs; i++)
        m->host_step->outputs[i] = s->outputs[i];
    device_row *rows = (void *)((char *)m->host_step + m->rows_offset);
    memset(m->host_step->first_rows, 0xff, sizeof m->host_step->first_rows);
    for (int first = 0, end, n_sequences = 0, n_tokens = 0; first < s->n_rows; first = end) {
        size_t sequence_id = (size_t)s->rows[first].sequence_id;
        end = step_sequence_end(s, first);
        for (int i = first; i < end; i++)
            rows[i] = (device_row){.position = s->rows[i].position,
                                   .token = s->rows[i].token,
                                   .n_before = (int16_t)(i - first),
                                   .n_after = (int16_t)(end - 1 - i),
                                   .checkpoint_distance = checkpoint_distance(l->plan, &s->rows[i]),
                                   .n_sequences_before = n_sequences,
                                   .n_tokens_before = n_tokens,
                                   .rings = l->rings + sequence_id * l->plan->ring_bytes,
                                   .pages = l->page_tables +
                                            sequence_id * (size_t)pages_per_sequence(&l->limits)};
        m->host_step->first_rows[n_sequences++] = first;
        n_tokens += s->rows[end - 1].position + 1;
    }
    return copy_to_device(g, m->step, m->host_step,
                          m->rows_offset + (size_t)s->n_rows * sizeof *rows, err);
}

/* The inputs of a host op, or the tokens, at the end of a piece. */
static bool read_for_host(gpu *g, const step *s, error *err)
{
    const plan *p = g->loaded.plan;
    const op *o = &p->ops[MAX_OF(s->ops.end_op - 1, 0)];
    bool samples = o->kind == OP_SAMPLE;
    for (int i = 0; (samples || op_about(o)->on_host) && i < (int)COUNT_OF(g->early); i++) {
        device_rows rows = value_rows(&g->loaded.kinds[s->prefill], samples ? o->out[i] : o->in[i]);
        size_t element_bytes = rows.format == ROWS_F32 ? sizeof(float) : sizeof(uint16_t);
        if (!read_early(g, i, rows.data, element_bytes * step_rows_of(p, s, o) * rows.width, err))
            return false;
    }
    return true;
}

static bool enqueue_exchange(gpu *g, const step *s, const op *o, error *err)
{
    const step_memory *m = &g->loaded.kinds[s->prefill];
    const stream_link *link = g->loaded.limits.link;
    int n_rows = step_rows_of(g->loaded.plan, s, o);
    void *received[OP_MAX_OUTPUTS];
    for (int i = 0; i < OP_MAX_OUTPUTS; i++) {
        received[i] = value_rows(m, o->out[i]).data;
        if (m->formats[o->out[i]] != ROWS_F32 || m->formats[o->in[0]] != ROWS_F32)
            return error_set(err, ERR_UNSUPPORTED, "the GPU holds this value as half floats");
    }
    size_t size_bytes = sizeof(float) * n_rows * o->exchange.whole_width;
    if (o->out[0] && !o->exchange.from)
        return cuda_ok(cudaMemsetAsync(received[0], 0, size_bytes, g->stream), "running a step",
                       err);
    return n_rows == 0 || link->enqueue(link->context, g->loaded.plan, o, n_rows,
                                        value_rows(m, o->in[0]).data, received, g->stream, err);
}

/* A message's size is not known when a graph is built, so exchanges go between graphs. */
static bool cuda_submit(backend *b, const step *s, error *err)
{
    gpu *g = use_card(b);
    struct loaded *l = &g->loaded;
    l->has_run = true;
    l->was_prefill = s->prefill;
    forget_reads(g);
    bool ok = (s->resumes || send_step(g, s, err)) && step_write_inputs(b, l->plan, s, err) &&
              send_writes(g, err);
    step rest = *s;
    for (int i = s->ops.first_op; ok && l->limits.link && i < s->ops.end_op; i++)
        if (l->plan->ops[i].kind == OP_EXCHANGE) {
            rest.ops.end_op = i;
            ok = graphs_launch(g, &rest, err) && enqueue_exchange(g, s, &l->plan->ops[i], err);
            rest.ops = (op_range){i + 1, s->ops.end_op};
            rest.resumes = true;
        }
    return ok && graphs_launch(g, &rest, err) && read_for_host(g, s, err);
}

static bool cuda_wait(backend *b, error *err)
{
    gpu *g = use_card(b);
    if (!send_writes(g, err))
        return false;
    cudaError_t status = cudaStreamSynchronize(g->stream);
    g->writes.n_words = 0;
    /* Windows' watchdog does not always give its own status. */
    return cuda_ok(status, "running a step", err) ||
           (status != cudaErrorLaunchTimeout && card_explain(g, err));
}

/* The defaults were measured on an H200. */
static const tunable tunables[] = {
    /* Enough warps to keep the memory busy, and the stages of their rings. */
    [TUNE_MATVEC_WARPS] = {"matvec_warps",
                           {2048, 1024, 4096},
                           .changes_bits = true,
                           .in_decode = true},
    [TUNE_EXPERT_WARPS] = {"expert_warps",
                           {1536, 3072, 768},
                           .changes_bits = true,
                           .in_decode = true},
    [TUNE_EXPERT_STAGES] = {"expert_stages", {2, 3, 1}, .in_decode = true},
    /* Kernels share a multiprocessor only if they divide its L1 and shared memory alike. Less L1
     * slows the loads of the short kernels. */
    [TUNE_SHARED_PERCENT] = {"shared_percent", {85, 100}, .in_decode = true},
    [TUNE_COPIES] = {"copies", {COPY_IN_BULK, COPY_BY_LANES}, .in_decode = true},
    [TUNE_OVERLAP] = {"overlap",
                      {OVERLAP_AS_ABLE, OVERLAP_BRANCHES, OVERLAP_NONE},
                      .in_decode = true},
    /* The skinny kernel takes steps of up to so many rows, and experts with so many on average. */
    [TUNE_SKINNY_ROWS] = {"skinny_rows", {32, 16, 128}, .in_prefill = true},
    [TUNE_SKINNY_EXPERT_ROWS] = {"skinny_expert_rows", {12, 3, 24, 48}, .in_prefill = true},
    [TUNE_PREFETCH_TILES] = {"prefetch_tiles", {2, 1, 4}, .in_prefill = true},
    {0},
};

const backend_api cuda_backend = {
    .name = BACKEND_NAME,
    .rules = cuda_rules,
    .tunables = tunables,
#ifndef RORQUAL_HAVE_ROCM
    .has_streams = true,
#endif
    .open = cuda_open,
    .close = cuda_close,
    .measure = cuda_measure,
    .load = cuda_load,
    .map_page = cuda_map_page,
    .read = cuda_read,
    .write = cuda_write,
    .submit = cuda_submit,
    .wait = cuda_wait,
    .fill = slots_fill,
    .pin = slots_pin,
};
