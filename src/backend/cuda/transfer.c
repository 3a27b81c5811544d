/* Copies between the host and the device. A copy to ordinary memory is slow and each has a fixed
 * cost, while callers read logits and rings a row at a time. So reads go through a pinned window,
 * which also takes what follows them. */
#include "backend/cuda/gpu.h"

#include <string.h>

enum { WINDOW_BYTES = 8 << 20 }; /* the logits of a whole decode step */

/* A copy from ordinary memory has taken its bytes by the time that it returns. */
bool copy_to_device(gpu *g, void *to, const void *from, size_t size_bytes, error *err)
{
    g->window.size_bytes = 0;
    return cuda_ok(cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyHostToDevice, g->stream),
                   "copying to the device", err);
}

static bool move_window(gpu *g, const uint8_t *from, size_t size_bytes, error *err)
{
    const char *doing = "copying from the device";
    read_window *w = &g->window;
    w->size_bytes = 0;
    if ((!w->pinned && !cuda_ok(cudaMallocHost((void **)&w->pinned, WINDOW_BYTES), doing, err)) ||
        !cuda_ok(cudaMemcpyAsync(w->pinned, from, size_bytes, cudaMemcpyDeviceToHost, g->stream),
                 doing, err) ||
        !cuda_ok(cudaStreamSynchronize(g->stream), doing, err))
        return false;
    w->start = (uintptr_t)from;
    w->size_bytes = size_bytes;
    return true;
}

bool copy_from_device(gpu *g, void *out, const uint8_t *from, size_t size_bytes,
                      size_t readable_bytes, error *err)
{
    const read_window *w = &g->window;
    readable_bytes = MAX_OF(readable_bytes, size_bytes);
    for (size_t done = 0; done < size_bytes;) {
        if ((uintptr_t)(from + done) - w->start >= w->size_bytes &&
            !move_window(g, from + done, MIN_OF(readable_bytes - done, WINDOW_BYTES), err))
            return false;
        size_t offset = (uintptr_t)(from + done) - w->start;
        size_t n = MIN_OF(size_bytes - done, w->size_bytes - offset);
        memcpy((uint8_t *)out + done, w->pinned + offset, n);
        done += n;
    }
    return true;
}
