/* Sizes and allocates all that a step uses, brings the weights into memory, and measures it. */
#include "backend/cpu/cpu.h"

#include "base/clock.h"
#include "base/host.h"
#include "base/pages.h"

#include <stdlib.h>
#include <string.h>

enum { MIB = 1 << 20, SMALLEST_PAGE_BYTES = 4096 };

typedef struct {
    const uint8_t *data;
    size_t size_bytes;
    bool in_slots; /* not filled yet */
    int fd;
} span;

static int by_address(const void *a, const void *b)
{
    uintptr_t first = (uintptr_t)((const span *)a)->data;
    uintptr_t second = (uintptr_t)((const span *)b)->data;
    return (first > second) - (first < second);
}

/* The plan's weights in the order of the file, shared bytes once, and then an empty span. */
static span *weight_spans(const plan *p, uint64_t *total_bytes)
{
    span *spans = calloc((size_t)p->n_ops * OP_MAX_OUTPUTS + 1, sizeof *spans);
    plan_weight *weights = spans ? plan_list_weights(p) : NULL;
    if (!weights) {
        free(spans);
        return NULL;
    }
    size_t n = 0;
    for (const tensor *t; (t = weights[n].tensor) != NULL; n++)
        spans[n] = (span){t->data, t->size_bytes, t->home == HOME_SLOTS, t->fd};
    free(weights);
    qsort(spans, n, sizeof *spans, by_address);
    size_t n_distinct = 0;
    for (size_t i = 0; i < n; i++) {
        span *last = n_distinct ? &spans[n_distinct - 1] : NULL;
        size_t distance = last ? (uintptr_t)spans[i].data - (uintptr_t)last->data : 0;
        if (last && distance < last->size_bytes)
            last->size_bytes = MAX_OF(last->size_bytes, distance + spans[i].size_bytes);
        else
            spans[n_distinct++] = spans[i];
    }
    spans[n_distinct] = (span){0};
    *total_bytes = 0;
    for (size_t i = 0; i < n_distinct; i++)
        *total_bytes += spans[i].size_bytes;
    return spans;
}

typedef struct {
    const uint8_t *data;
    size_t skip_bytes, end_bytes; /* from the start of its first huge page */
    size_t first_turn;
    uint64_t nodes;
} touch_work;

/* Any thread may take any task, so on several NUMA nodes the weights are interleaved. */
static void touch_huge_page(const void *context, int task, int thread)
{
    (void)thread;
    const touch_work *work = context;
    size_t first = MAX_OF((size_t)task * HUGE_PAGE_BYTES, work->skip_bytes);
    size_t size_bytes = MIN_OF(((size_t)task + 1) * HUGE_PAGE_BYTES, work->end_bytes) - first;
    const uint8_t *data = work->data + (first - work->skip_bytes);
    for (size_t at = 0; at < size_bytes; at += SMALLEST_PAGE_BYTES)
        (void)((const volatile uint8_t *)data)[at];
    if (work->nodes & (work->nodes - 1))
        pages_move(data, size_bytes, work->nodes, work->first_turn + task);
}

/* Reading the file in order now is much faster than faulting in one expert at a time. Weights
 * that do not fit would only push each other out. */
static bool touch_weights(const cpu_device *cpu, progress report, error *err)
{
    uint64_t total = 0;
    uint64_t done = 0;
    span *spans = weight_spans(cpu->plan, &total);
    if (!spans)
        return error_no_memory(err);
    bool going = true;
    uint64_t nodes = host_numa_nodes("");
    for (span *s = spans; going && s->data; s++) {
        if ((total < cpu->base.device.memory_bytes || host_is_memory_file(s->fd)) && !s->in_slots) {
            pages_prefer_huge(s->data, s->size_bytes);
            size_t skip = (uintptr_t)s->data % HUGE_PAGE_BYTES;
            touch_work work = {s->data, skip, skip + s->size_bytes, done / HUGE_PAGE_BYTES, nodes};
            pool_run(cpu->pool, (int)DIV_UP(work.end_bytes, HUGE_PAGE_BYTES), touch_huge_page,
                     &work);
        }
        done += s->size_bytes;
        going = progress_report(report, done, total);
    }
    free(spans);
    return going || error_set(err, ERR_CANCELLED, "loading was cancelled");
}

static int most_rows(const backend_limits *limits, bool per_output)
{
    return per_output ? limits->n_outputs : limits->n_rows;
}

static bool compile(const plan *p, const backend_limits *limits, cpu_memory *memory, error *err)
{
    for (int prefill = 0; prefill < 2; prefill++) {
        schedule *order = &memory->kinds[prefill].order;
        if (!schedule_fuse(order, p, NULL, prefill, false, err))
            return false;
        schedule_size_values(order, prefill ? limits->n_rows : DECODE_ROWS,
                             prefill ? limits->n_outputs : DECODE_ROWS);
        if (!schedule_place(order, err))
            return false;
    }
    memory->window_offsets = calloc((size_t)p->n_states + 1, sizeof(size_t));
    return memory->window_offsets || error_no_memory(err);
}

static void free_compiled(cpu_memory *memory)
{
    schedule_free(&memory->kinds[0].order);
    schedule_free(&memory->kinds[1].order);
    free(memory->window_offsets);
}

static void lay_out(const cpu_device *cpu, const plan *p, const backend_limits *limits,
                    cpu_memory *memory, carver *block)
{
    carver windows = {0};
    size_t shared_bytes = 0;
    for (const op *o = p->ops; o < p->ops + p->n_ops; o++) {
        op_call call = {cpu, p, o, most_rows(limits, op_is_per_output(p, o)), limits->max_tokens};
        carver shared = {0};
        carver own = {0};
        if (cpu_op_of(o->kind)->measure)
            cpu_op_of(o->kind)->measure(&call, &shared, &own);
        shared_bytes = MAX_OF(shared_bytes, shared.used_bytes);
        memory->thread_scratch_bytes = MAX_OF(memory->thread_scratch_bytes, own.used_bytes);
        if (o->kind != OP_KV_STORE)
            continue;
        memory->window_offsets[o->kv_store.window] = windows.used_bytes;
        carve(&windows, (size_t)limits->n_rows,
              (size_t)state_of(p, o->kv_store.window)->row.size_bytes);
    }
    for (int prefill = 0; prefill < 2; prefill++) {
        step_memory *own = &memory->kinds[prefill];
        size_t n_rows = (size_t)(prefill ? limits->n_rows : DECODE_ROWS);
        own->values = carve(block, own->order.size_bytes, 1);
        own->turns = carve(block, n_rows * p->n_ropes, sizeof(rotation));
    }
    memory->pages_per_sequence = DIV_UP(limits->max_tokens, PAGE_TOKENS);
    memory->shared_scratch = carve(block, shared_bytes, 1);
    memory->thread_scratch = carve(block, (size_t)cpu->n_threads, memory->thread_scratch_bytes);
    memory->window_rows = carve(block, windows.used_bytes, 1);
    memory->pages = carve(block, (size_t)limits->n_pages, sizeof(uint8_t *));
    memory->page_tables =
        carve(block, (size_t)limits->n_sequences * memory->pages_per_sequence, sizeof(uint8_t *));
}

bool cpu_memory_measure(const cpu_device *cpu, const plan *p, const backend_limits *limits,
                        backend_needs *needs, error *err)
{
    cpu_memory memory = {0};
    carver count = {0};
    bool measured = compile(p, limits, &memory, err);
    if (measured)
        lay_out(cpu, p, limits, &memory, &count);
    free_compiled(&memory);
    *needs = (backend_needs){.scratch_bytes = count.used_bytes};
    span *spans = weight_spans(p, &needs->weight_bytes);
    measured = measured && (spans || error_no_memory(err));
    free(spans);
    return measured;
}

bool cpu_memory_allocate(cpu_device *cpu, progress report, error *err)
{
    const plan *p = cpu->plan;
    cpu_memory *memory = &cpu->memory;
    carver count = {0};
    if (!compile(p, &cpu->limits, memory, err))
        return false;
    lay_out(cpu, p, &cpu->limits, memory, &count);
    /* calloc() leaves the system to supply pages as they are used; aligned_alloc() does not
     * clear. */
    memory->block = calloc(count.used_bytes + SMALLEST_PAGE_BYTES, 1);
    memory->rings = calloc((size_t)cpu->limits.n_sequences * p->ring_bytes + 1, 1);
    if (!memory->block || !memory->rings)
        return error_no_memory(err);
    /* Prefill strides over many rows, each on a page of its own. A small model would only grow. */
    if (count.used_bytes >= (size_t)128 * MIB)
        pages_prefer_huge(memory->block, count.used_bytes);
    carver block = {memory->block + -(uintptr_t)memory->block % SMALLEST_PAGE_BYTES, 0};
    lay_out(cpu, p, &cpu->limits, memory, &block);
    return touch_weights(cpu, report, err);
}

void cpu_memory_free(cpu_device *cpu)
{
    cpu_memory *memory = &cpu->memory;
    for (int i = 0; memory->pages && i < cpu->limits.n_pages; i++)
        free(memory->pages[i]);
    free(memory->block);
    free(memory->rings);
    free_compiled(memory);
    *memory = (cpu_memory){0};
}

static void fill_mebibyte(const void *context, int task, int thread)
{
    (void)thread;
    memset((uint8_t *)context + (size_t)task * MIB, 1 + task % 255, MIB);
}

/* One word of a cache line brings all of it, so the core is not what is measured. */
static void read_mebibyte(const void *context, int task, int thread)
{
    (void)thread;
    uint8_t *data = (uint8_t *)context + (size_t)task * MIB, sum = 0;
    for (size_t at = 0; at < MIB; at += 64) {
        __builtin_prefetch(data + at + SMALLEST_PAGE_BYTES);
        sum += data[at];
    }
    data[0] = sum; /* so that the reads cannot be left out */
}

bool cpu_measure_bandwidth(cpu_device *cpu, uint64_t most_bytes, error *err)
{
    enum { N_PASSES = 5 };
    device_info *device = &cpu->base.device;
    uint64_t free_mib = MIN_OF(device->memory_bytes / 4, most_bytes / 2) / MIB;
    int n_mib = (int)MIN_OF(cpu->n_threads > 8 ? 4096U : 1024U, MAX_OF(free_mib, 1));
    uint8_t *buffer = calloc((size_t)n_mib + 1, MIB);
    if (!buffer)
        return error_no_memory(err);
    pool_run(cpu->pool, n_mib, fill_mebibyte, buffer);
    for (int pass = 0; pass < N_PASSES; pass++) {
        double start = clock_seconds();
        pool_run(cpu->pool, n_mib, read_mebibyte, buffer);
        double rate = (double)n_mib * MIB / (clock_seconds() - start);
        device->bytes_per_second = fmax(device->bytes_per_second, rate);
    }
    free(buffer);
    return true;
}
