#include "backend/metal/gpu.h"

#include "base/util.h"

#include <stdio.h>
#include <string.h>

/* The first command buffer is short, so that the GPU starts while the rest is encoded. */
enum { FIRST_DISPATCHES = 48, LATER_DISPATCHES = 256 };

/* macOS kills a command buffer after about 5 seconds, and sooner if the display suffers. At the
 * rated speed of the slowest Apple GPU this is a tenth of a second. */
static const double COMMIT_MULTIPLY_ADDS = 1.3e11;

bool gpu_open(gpu *g, error *err)
{
    const objc_runtime *rt = &g->rt;
    g->pipelines.rt = rt;
    g->device = g->pipelines.device = rt->default_device();
    if (!g->device)
        return error_set(err, ERR_UNSUPPORTED, "this Mac offers no GPU to this process");
    snprintf(g->name, sizeof g->name, "%s", SEND(rt, SEND(rt, g->device, device_name), utf8));
    if (!SEND(rt, g->device, supports_family, MTLGPUFamilyApple7))
        return error_set(err, ERR_UNSUPPORTED,
                         "the Metal back end needs the GPU of an M1 or later, and this is %s; use "
                         "--backend cpu",
                         g->name);
    if (!SEND(rt, g->device, supports_family, MTLGPUFamilyMetal3))
        return error_set(err, ERR_DEVICE, "%s lacks Metal 3; update to macOS 13 or later", g->name);
    g->working_set_bytes = SEND(rt, g->device, working_set);
    g->max_buffer_bytes = SEND(rt, g->device, max_buffer_length);
    g->has_residency_sets = RESPONDS(rt, g->device, new_residency_set);
    g->queue = SEND(rt, g->device, new_queue);
    return g->queue || error_set(err, ERR_DEVICE, "%s gave no command queue; try again", g->name);
}

void gpu_close(gpu *g)
{
    pipelines_free(&g->pipelines);
    objc_drop(&g->rt, &g->queue);
    objc_drop(&g->rt, &g->device);
}

bool gpu_allocate(gpu *g, uint64_t size_bytes, const char *what, obj *buffer, error *err)
{
    *buffer = SEND(&g->rt, g->device, new_buffer, round_up(MAX_OF(size_bytes, 1), 16),
                   MTLResourceStorageModeShared);
    return *buffer || error_set(err, ERR_MEMORY,
                                "Metal refused %.0f MiB for %s (one buffer may have %.0f MiB); "
                                "lower --ctx or close other programs",
                                MIB(size_bytes), what, MIB(g->max_buffer_bytes));
}

bool gpu_wrap(gpu *g, const void *pages, uint64_t size_bytes, obj *buffer, error *err)
{
    *buffer = SEND(&g->rt, g->device, new_view, (void *)pages, size_bytes,
                   MTLResourceStorageModeShared, NULL);
    return *buffer || error_set(err, ERR_MEMORY,
                                "Metal refused to map %.0f MiB of the model (one buffer may have "
                                "%.0f MiB); use a smaller file or close other programs",
                                MIB(size_bytes), MIB(g->max_buffer_bytes));
}

void *gpu_contents(const gpu *g, obj buffer)
{
    return SEND(&g->rt, buffer, contents);
}

bool gpu_add_resident(gpu *g, obj buffer, error *err)
{
    const objc_runtime *rt = &g->rt;
    if (!g->has_residency_sets)
        return true;
    if (!g->residency_set) {
        obj failure = NULL;
        obj descriptor = objc_create(rt, "MTLResidencySetDescriptor");
        g->residency_set = SEND(rt, g->device, new_residency_set, descriptor, &failure);
        objc_drop(rt, &descriptor);
        if (!g->residency_set)
            return error_set(err, ERR_DEVICE,
                             "Metal gave no residency set (%s); close other programs and try again",
                             objc_error_text(rt, failure));
        SEND(rt, g->queue, add_residency_set, g->residency_set);
    }
    SEND(rt, g->residency_set, residency_add, buffer);
    return true;
}

void gpu_pin(gpu *g)
{
    if (!g->residency_set)
        return;
    SEND(&g->rt, g->residency_set, residency_commit);
    SEND(&g->rt, g->residency_set, residency_request);
}

void gpu_unpin(gpu *g)
{
    if (!g->residency_set)
        return;
    SEND(&g->rt, g->queue, remove_residency_set, g->residency_set);
    SEND(&g->rt, g->residency_set, residency_end);
    objc_drop(&g->rt, &g->residency_set);
}

static const char *remedy_for(const char *message)
{
    if (strstr(message, "OutOfMemory"))
        return "Close other programs, lower --ctx, or " RAISE_WIRED_LIMIT;
    if (strstr(message, "Interactivity") || strstr(message, "Timeout"))
        return "macOS stopped work that kept the display waiting. Set "
               "AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1 in the environment, or let the display sleep";
    return "Start rorqual again; if it recurs, report it with the output of `rorqual selftest`";
}

/* Waits for the oldest `n` command buffers and reports the first that failed. A queue runs them in
 * order, so after the wait for the last the others rarely need one. */
static bool retire(gpu *g, int n, error *err)
{
    const objc_runtime *rt = &g->rt;
    bool ok = true;
    if (n > 0)
        SEND(rt, g->in_flight[n - 1], wait);
    for (int i = 0; i < n; i++) {
        obj commands = g->in_flight[i];
        if (SEND(rt, commands, status) < MTLCommandBufferStatusCompleted)
            SEND(rt, commands, wait);
        if (ok && SEND(rt, commands, status) != MTLCommandBufferStatusCompleted) {
            const char *message = objc_error_text(rt, SEND(rt, commands, error));
            ok = error_set(err, ERR_DEVICE, "the GPU failed: %s. %s", message, remedy_for(message));
        }
        g->busy_seconds += SEND(rt, commands, gpu_end) - SEND(rt, commands, gpu_start);
        SEND(rt, commands, release);
    }
    g->n_in_flight -= n;
    memmove(g->in_flight, g->in_flight + n, (size_t)g->n_in_flight * sizeof(obj));
    return ok;
}

static void send_off(gpu *g)
{
    const objc_runtime *rt = &g->rt;
    if (!g->encoder)
        return;
    SEND(rt, g->encoder, end_encoding);
    SEND(rt, g->commands, commit);
    g->in_flight[g->n_in_flight++] = SEND(rt, g->commands, retain);
    g->commands = g->encoder = NULL;
    g->n_dispatches = 0;
    g->multiply_adds = 0;
}

bool gpu_finish(gpu *g, error *err)
{
    send_off(g);
    return retire(g, g->n_in_flight, err);
}

/* Returns false, for a failure that is already reported. */
static bool abandon(gpu *g)
{
    error later;
    (void)gpu_finish(g, &later);
    return false;
}

bool gpu_commit(gpu *g, error *err)
{
    send_off(g);
    return g->n_in_flight < MAX_IN_FLIGHT || retire(g, MAX_IN_FLIGHT / 2, err) || abandon(g);
}

static bool prepare_encoder(gpu *g, double multiply_adds, error *err)
{
    bool is_full = g->n_dispatches >= (g->n_in_flight ? LATER_DISPATCHES : FIRST_DISPATCHES) ||
                   g->multiply_adds + multiply_adds > COMMIT_MULTIPLY_ADDS;
    if (is_full && !gpu_commit(g, err))
        return false;
    if (g->encoder)
        return true;
    g->commands = SEND(&g->rt, g->queue, commands);
    g->encoder = g->commands ? SEND(&g->rt, g->commands, encoder, MTLDispatchTypeSerial) : NULL;
    return g->encoder ||
           error_set(err, ERR_DEVICE, "Metal gave no command buffer. %s", remedy_for(""));
}

bool gpu_dispatch(gpu *g, const dispatch *d, error *err)
{
    const objc_runtime *rt = &g->rt;
    obj state = pipelines_get(&g->pipelines, &d->kernel, d->n_threads, err);
    if (!state || !prepare_encoder(g, d->multiply_adds, err))
        return abandon(g);
    SEND(rt, g->encoder, set_pipeline, state);
    SEND(rt, g->encoder, set_bytes, d->arguments, d->argument_bytes, 0);
    for (uint64_t i = 0; i < MAX_BINDINGS && d->buffers[i].buffer; i++)
        SEND(rt, g->encoder, set_buffer, d->buffers[i].buffer, d->buffers[i].offset, i + 1);
    if (d->table_bytes)
        SEND(rt, g->encoder, set_threadgroup_memory, (uint64_t)d->table_bytes, 0);
    if (d->part_bytes)
        SEND(rt, g->encoder, set_threadgroup_memory, (uint64_t)d->part_bytes, 1);
    mtl_size groups = {d->groups[0], MAX_OF(d->groups[1], 1), MAX_OF(d->groups[2], 1)};
    SEND(rt, g->encoder, dispatch, groups, (mtl_size){d->n_threads, 1, 1});
    g->n_dispatches++;
    g->multiply_adds += d->multiply_adds;
    return true;
}
