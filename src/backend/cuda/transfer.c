/* Copies between the host and the device. A copy to ordinary memory is slow and each has a fixed
 * cost, while callers read rings a row at a time. So reads go through a pinned window,
 * which also takes what follows them. */
#include "backend/cuda/gpu.h"

#include <string.h>

enum {
    WINDOW_BYTES = 8 << 20, /* the logits of a whole decode step */
    EARLY_BYTES = 512 << 10,
    QUEUE_WORDS = 4 << 20,
    PIECE_WORDS = 16 << 10, /* for one block */
};

static const char doing[] = "copying from the device", writing[] = "copying to the device";

void forget_reads(gpu *g)
{
    g->window.size_bytes = 0;
    for (size_t i = 0; i < COUNT_OF(g->early); i++)
        g->early[i].size_bytes = 0;
}

/* A copy from ordinary memory has taken its bytes by the time that it returns. */
bool copy_to_device(gpu *g, void *to, const void *from, size_t size_bytes, error *err)
{
    forget_reads(g);
    return send_writes(g, err) &&
           cuda_ok(cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyHostToDevice, g->stream),
                   writing, err);
}

bool send_writes(gpu *g, error *err)
{
    int n_pieces = g->writes.n_pieces;
    g->writes.n_pieces = 0;
    return n_pieces == 0 ||
           cuda_ok(launch_kernel(scatter_kernel(n_pieces), &g->writes.waiting, g->stream), writing,
                   err);
}

/* The pieces of a launch are written in any order, so they must not overlap. */
static bool may_join(const write_queue *q, const uint32_t *to, int n_words)
{
    bool is_apart = q->n_pieces < SCATTER_PIECES;
    for (const struct scatter_piece *p = q->waiting.pieces; p < q->waiting.pieces + q->n_pieces;
         p++)
        is_apart &= (uintptr_t)to >= (uintptr_t)(p->to + p->n_words) ||
                    (uintptr_t)(to + n_words) <= (uintptr_t)p->to;
    return is_apart;
}

/* A resumed sequence writes hundreds of rings and page addresses, and hybrid mode as many experts'
 * results for a layer of a prompt. */
bool queue_write(gpu *g, void *to, const void *from, size_t size_bytes, error *err)
{
    write_queue *q = &g->writes;
    size_t n_words = size_bytes / sizeof *q->pinned;
    if (((uintptr_t)to | size_bytes) % sizeof *q->pinned || q->n_words + n_words > QUEUE_WORDS)
        return copy_to_device(g, to, from, size_bytes, err);
    forget_reads(g);
    if (!q->pinned && !cuda_ok(cudaMallocHost((void **)&q->pinned, QUEUE_WORDS * sizeof *q->pinned),
                               writing, err))
        return false;
    const uint32_t *words = memcpy(q->pinned + q->n_words, from, size_bytes);
    q->n_words += (int)n_words;
    for (size_t at = 0; at < n_words; at += PIECE_WORDS) {
        struct scatter_piece piece = {words + at, (uint32_t *)to + at,
                                      (int)MIN_OF(n_words - at, PIECE_WORDS)};
        if (!may_join(q, piece.to, piece.n_words) && !send_writes(g, err))
            return false;
        q->waiting.pieces[q->n_pieces++] = piece;
    }
    return true;
}

/* The bytes are there once the stream has been waited for. */
static bool start_reading(gpu *g, read_window *w, size_t capacity, const void *from,
                          size_t size_bytes, error *err)
{
    w->size_bytes = 0;
    if (!send_writes(g, err) ||
        (!w->pinned && !cuda_ok(cudaMallocHost((void **)&w->pinned, capacity), doing, err)) ||
        !cuda_ok(cudaMemcpyAsync(w->pinned, from, size_bytes, cudaMemcpyDeviceToHost, g->stream),
                 doing, err))
        return false;
    w->start = (uintptr_t)from;
    w->size_bytes = size_bytes;
    return true;
}

bool read_early(gpu *g, int index, const void *from, size_t size_bytes, error *err)
{
    return size_bytes == 0 || size_bytes > EARLY_BYTES ||
           start_reading(g, &g->early[index], EARLY_BYTES, from, size_bytes, err);
}

static bool move_window(gpu *g, const uint8_t *from, size_t size_bytes, error *err)
{
    bool ok = start_reading(g, &g->window, WINDOW_BYTES, from, size_bytes, err) &&
              cuda_ok(cudaStreamSynchronize(g->stream), doing, err);
    if (!ok)
        forget_reads(g);
    return ok;
}

static const read_window *window_with(const gpu *g, const uint8_t *address)
{
    for (const read_window *w = g->early; w < g->early + COUNT_OF(g->early); w++)
        if ((uintptr_t)address - w->start < w->size_bytes)
            return w;
    return (uintptr_t)address - g->window.start < g->window.size_bytes ? &g->window : NULL;
}

bool copy_from_device(gpu *g, void *out, const uint8_t *from, size_t size_bytes,
                      size_t readable_bytes, error *err)
{
    readable_bytes = MAX_OF(readable_bytes, size_bytes);
    for (size_t done = 0; done < size_bytes;) {
        const read_window *w = window_with(g, from + done);
        if (!w && !move_window(g, from + done, MIN_OF(readable_bytes - done, WINDOW_BYTES), err))
            return false;
        w = w ? w : &g->window;
        size_t offset = (uintptr_t)(from + done) - w->start;
        size_t n = MIN_OF(size_bytes - done, w->size_bytes - offset);
        memcpy((uint8_t *)out + done, w->pinned + offset, n);
        done += n;
    }
    return true;
}
