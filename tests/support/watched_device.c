#include "support/watched_device.h"

#include "base/util.h"
#include "plan/build.h"
#include "support/testing.h"

#include <pthread.h>
#include <time.h>
#include <unistd.h>

enum { MAX_COPIES = 1024, MAX_PINS = 256, PATIENCE_SECONDS = 100 }; /* only a hang takes so long */

typedef enum { SLOT_IDLE, SLOT_FILLING, SLOT_IN_USE } slot_state;

typedef struct {
    const uint8_t *original;
    size_t size_bytes;
    uint8_t *bytes;
    int64_t n_slots; /* 0 unless it is a cache */
    slot_state *slots;
} tensor_copy;

typedef struct {
    backend base;
    backend_api api;
    watch_options options;
    backend *cpu;
    const plan *given;
    plan copied; /* the same, on the copies */
    tensor_copy copies[MAX_COPIES];
    span pins[MAX_PINS];
    int n_copies, n_pins;
    step piece;

    pthread_mutex_t mutex; /* for the rest, and the slots' states */
    pthread_cond_t piece_ended;
    bool is_at_stop, is_filling[MAX_FILLERS];
    const char *broken;
} watched;

static void expect(watched *d, bool holds, const char *otherwise)
{
    d->broken = holds ? d->broken : otherwise;
}

static void unload(watched *d)
{
    for (int i = 0; i < d->n_copies; i++) {
        free(d->copies[i].bytes);
        free(d->copies[i].slots);
    }
    d->n_copies = d->n_pins = 0;
    d->copied.values = NULL;
    d->copied.states = NULL;
    plan_free(&d->copied);
}

static void close_device(backend *b)
{
    watched *d = (watched *)b;
    const char *broken = d->broken;
    d->cpu->api->close(d->cpu);
    unload(d);
    free(d);
    if (broken)
        fail_msg("%s", broken);
}

static bool measure(backend *b, const plan *p, const backend_limits *limits, backend_needs *needs,
                    error *err)
{
    return cpu_backend.measure(((watched *)b)->cpu, p, limits, needs, err);
}

static tensor_copy *copy_of(watched *d, const tensor *t)
{
    tensor_copy *copy = d->copies;
    while (copy < d->copies + d->n_copies &&
           (copy->original != t->data || copy->size_bytes != t->size_bytes))
        copy++;
    return copy;
}

static const tensor *upload(watched *d, const tensor *t, bool in_slots)
{
    error err;
    tensor_copy *copy = copy_of(d, t);
    if (copy == d->copies + d->n_copies) {
        assert_true(++d->n_copies < MAX_COPIES);
        int64_t n_slots = in_slots ? t->n_matrices : 0;
        *copy = (tensor_copy){t->data, t->size_bytes, malloc(t->size_bytes), n_slots,
                              calloc((size_t)n_slots + 1, sizeof(slot_state))};
        assert_ok(in_slots || tensor_read(t, 0, t->size_bytes, copy->bytes, &err), &err);
    }
    tensor moved = *t;
    moved.data = copy->bytes;
    moved.fd = -1;
    return plan_add_view(&d->copied, moved);
}

static bool load(backend *b, const plan *p, const backend_limits *limits, progress report,
                 error *err)
{
    watched *d = (watched *)b;
    unload(d);
    d->given = p;
    d->copied = *p;
    d->copied.views = NULL;
    d->copied.ops = calloc((size_t)p->n_ops, sizeof(op));
    for (int i = 0; d->copied.ops && i < p->n_ops; i++) {
        op *o = &d->copied.ops[i];
        *o = p->ops[i];
        bool in_slots = o->kind == OP_EXPERTS && o->ffn.gate->home == HOME_SLOTS;
        uint64_t largest = b->device.largest_tensor_bytes;
        const tensor **fields[OP_MAX_OUTPUTS];
        for (int k = op_tensor_fields(o, fields); k-- > 0;) {
            const tensor *t = *fields[k];
            expect(d, !in_slots || !largest || t->size_bytes <= largest || t->n_matrices == 1,
                   "a pool is too large");
            *fields[k] = b->device.own_memory && t->home != HOME_FILE ? upload(d, t, in_slots) : t;
        }
    }
    return cpu_backend.load(d->cpu, &d->copied, limits, report, err);
}

static bool map_page(backend *b, int sequence_id, int index, int page, error *err)
{
    return cpu_backend.map_page(((watched *)b)->cpu, sequence_id, index, page, err);
}

static bool read_region(backend *b, region from, void *out, error *err)
{
    return cpu_backend.read(((watched *)b)->cpu, from, out, err);
}

static void use_slots(watched *d, const tensor *t, const int32_t *ids, size_t n)
{
    slot_state *slots = copy_of(d, t)->slots;
    for (size_t i = 0; i < n; i++)
        if (ids[i] >= 0 && ids[i] < t->n_matrices) {
            expect(d, slots[ids[i]] != SLOT_FILLING, "a slot was used while it was being filled");
            slots[ids[i]] = SLOT_IN_USE;
        }
}

static bool write_region(backend *b, region to, const void *data, error *err)
{
    watched *d = (watched *)b;
    pthread_mutex_lock(&d->mutex);
    for (const op *o = d->given->ops; o < d->given->ops + d->given->n_ops; o++) {
        const tensor *tensors[OP_MAX_OUTPUTS];
        if (b->device.own_memory && to.kind == REGION_VALUE && o->kind == OP_EXPERTS &&
            o->ffn.gate->home == HOME_SLOTS && o->in[1] == to.index)
            for (int i = op_tensors(o, tensors); i-- > 0;)
                use_slots(d, tensors[i], data, to.size_bytes / sizeof(int32_t));
    }
    pthread_mutex_unlock(&d->mutex);
    return cpu_backend.write(d->cpu, to, data, err);
}

static bool submit(backend *b, const step *s, error *err)
{
    watched *d = (watched *)b;
    int edges[] = {s->ops.first_op, s->ops.end_op};
    for (const int *at = edges; at < edges + 2; at++) {
        const op *next = d->given->ops + *at;
        assert_true(*at == 0 || *at == d->given->n_ops || next->pass != next[-1].pass ||
                    next->layer != next[-1].layer || op_about(next - 1)->on_host ||
                    next->kind == OP_EXPERTS || next[-1].kind == OP_EXPERTS);
    }
    d->piece = *s;
    return cpu_backend.submit(d->cpu, s, err);
}

static bool wait_for_piece(backend *b, error *err)
{
    watched *d = (watched *)b;
    bool ok = cpu_backend.wait(d->cpu, err);
    const op *last = &d->given->ops[d->piece.ops.end_op - 1];
    pthread_mutex_lock(&d->mutex);
    d->is_at_stop = last->kind == OP_FETCH_EXPERTS;
    for (const tensor_copy *copy = d->copies; copy < d->copies + d->n_copies; copy++)
        for (int64_t i = 0; i < copy->n_slots; i++)
            copy->slots[i] = copy->slots[i] == SLOT_IN_USE ? SLOT_IDLE : copy->slots[i];
    pthread_cond_broadcast(&d->piece_ended);
    pthread_mutex_unlock(&d->mutex);
    if (d->options.after_piece)
        d->options.after_piece(d->options.context, d->given, &d->piece);
    return ok;
}

static bool is_pinned(const watched *d, const char *bytes, size_t size_bytes)
{
    for (const span *pin = d->pins; pin < d->pins + d->n_pins; pin++)
        if ((uintptr_t)bytes >= (uintptr_t)pin->data &&
            (uintptr_t)bytes + size_bytes <= (uintptr_t)pin->data + pin->size)
            return true;
    return false;
}

static bool fill(backend *b, int filler, const tensor *slots, int slot, const void *bytes,
                 error *err)
{
    (void)err;
    watched *d = (watched *)b;
    const tensor_copy *copy = copy_of(d, slots);
    size_t size_bytes = slots->size_bytes / (size_t)slots->n_matrices;
    struct timespec limit = {.tv_sec = time(NULL) + PATIENCE_SECONDS};
    pthread_mutex_lock(&d->mutex);
    expect(d, is_pinned(d, bytes, size_bytes), "a slot was filled from memory that is not pinned");
    expect(d, copy->slots[slot] == SLOT_IDLE, "a slot was filled while it was busy");
    expect(d, !d->is_filling[filler], "two threads had one filler's number");
    copy->slots[slot] = SLOT_FILLING;
    d->is_filling[filler] = true;
    while (d->options.fills_late && d->is_at_stop && !d->broken)
        expect(d, pthread_cond_timedwait(&d->piece_ended, &d->mutex, &limit) == 0,
               "nothing ran while the experts were loading");
    pthread_mutex_unlock(&d->mutex);
    if (d->options.fill_microseconds)
        usleep((useconds_t)d->options.fill_microseconds);
    memcpy(copy->bytes + (size_t)slot * size_bytes, bytes, size_bytes);
    pthread_mutex_lock(&d->mutex);
    copy->slots[slot] = SLOT_IDLE;
    d->is_filling[filler] = false;
    pthread_mutex_unlock(&d->mutex);
    return true;
}

/* read() fails on memory that it may not write. */
static bool is_writable(const void *memory)
{
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    bool writable = write(ends[1], memory, 1) == 1 && read(ends[0], (void *)memory, 1) == 1;
    close(ends[0]);
    close(ends[1]);
    return writable;
}

static bool pin(backend *b, const void *memory, size_t size_bytes)
{
    watched *d = (watched *)b;
    const char *start = memory;
    if (!memory) {
        d->n_pins = 0;
        return true;
    }
    if (d->options.n_refused_pins-- > 0 || (!d->options.pins_files && !is_writable(memory)))
        return false;
    assert_true((uintptr_t)memory % (uintptr_t)sysconf(_SC_PAGESIZE) == 0 && d->n_pins < MAX_PINS);
    assert_false(is_pinned(d, start, 1) || is_pinned(d, start + size_bytes - 1, 1));
    d->pins[d->n_pins++] = (span){start, size_bytes};
    return true;
}

backend *open_watched_device(watch_options options)
{
    error err;
    watched *d = calloc(1, sizeof *d);
    if (!d)
        abort();
    assert_ok(
        cpu_backend.open(&(backend_options){.n_threads = 1, .exact = options.exact}, &d->cpu, &err),
        &err);
    d->api = (backend_api){.name = "watched",
                           .close = close_device,
                           .measure = measure,
                           .load = load,
                           .map_page = map_page,
                           .read = read_region,
                           .write = write_region,
                           .submit = submit,
                           .wait = wait_for_piece,
                           .fill = options.own_memory ? fill : backend_fill_in_place,
                           .pin = options.own_memory ? pin : backend_pin_nothing};
    d->base = (backend){&d->api, .device = d->cpu->device};
    d->base.device.own_memory = options.own_memory;
    d->base.device.unified_memory = options.unified_memory;
    d->base.device.pins_little = !options.pins_files && !options.pins_writable;
    d->base.device.largest_tensor_bytes = options.largest_tensor_bytes;
    if (options.memory_bytes)
        d->base.device.memory_bytes = options.memory_bytes;
    d->options = options;
    pthread_mutex_init(&d->mutex, NULL);
    pthread_cond_init(&d->piece_ended, NULL);
    return &d->base;
}
