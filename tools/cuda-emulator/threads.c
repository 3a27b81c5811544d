/* Every GPU thread is a fiber. A lane runs alone until it needs its warp, and a warp until it
 * reaches a barrier: the most uneven schedule that CUDA allows. Every other launch takes blocks,
 * warps and lanes last to first, so a missing barrier shows in one of the two orders. */
#include "include/emulator.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum {
    MOST_WARPS = EMU_MOST_THREADS / EMU_LANES,
    MOST_KERNELS = 512,
    MOST_COPIES = 64, /* that a thread has in flight */
    STACK_BYTES = 256 << 10,
    GUARD_BYTES = 4096,
};

typedef struct {
    void *to;
    const void *from;
    uint32_t size_bytes, group;
} async_copy;

typedef struct fiber {
    void *stack_pointer;
    struct fiber *next; /* of the warp's lanes that are still in the kernel */
    unsigned index;
    uint32_t n_issued, n_copied, n_groups;
    async_copy *copies; /* a ring, at the top of the stack's mapping */
    char *stack;
} fiber;

typedef struct {
    void *offers[EMU_LANES];
    emu_combine *combine; /* what the lanes that have arrived wait for */
    fiber *first;         /* NULL when all have left */
    int barrier, barrier_threads;
    bool waits;
} warp;

struct emu_core {
    const emu_launch *launch;
    bool reverse;
    fiber *fiber;
    warp *warp;
    void *scheduler_stack_pointer;
    warp warps[MOST_WARPS];
    fiber fibers[EMU_MOST_THREADS];
};

emu_place emu_here;
static pthread_mutex_t device = PTHREAD_MUTEX_INITIALIZER; /* held by the kernel that runs */
static emu_core *core;
static _Thread_local const char *running_name;

void emu_fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "CUDA emulator: %s: ", running_name ? running_name : "the host");
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    abort();
}

const emu_kernel *emu_register(emu_kernel kernel)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static emu_kernel kernels[MOST_KERNELS];
    pthread_mutex_lock(&lock);
    emu_kernel *found = kernels;
    while (found->function && found->function != kernel.function)
        if (++found == kernels + MOST_KERNELS)
            emu_fail("more than %d kernels", MOST_KERNELS);
    if (!found->function)
        *found = kernel;
    pthread_mutex_unlock(&lock);
    return found;
}

/* It ends in a jump: a return would be predicted to go where the last fiber came from. */
__attribute__((visibility("hidden"))) void emu_switch_fiber(void **save, void *load);
__asm__(".text\n.globl emu_switch_fiber\n.hidden emu_switch_fiber\nemu_switch_fiber:\n"
        "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov %rsi, %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rax; jmp *%rax\n");

static void switch_to(void **save, fiber *to)
{
    core->fiber = to;
    emu_here.thread.x = to->index;
    emu_switch_fiber(save, to->stack_pointer);
}

/* Lanes take their turns in the order of the list, so after the last, all have arrived. */
__attribute__((noinline)) static void end_round(fiber *last)
{
    warp *w = core->warp;
    if (w->combine)
        w->combine(w->offers);
    w->combine = NULL;
    if (w->waits || !w->first)
        emu_switch_fiber(&last->stack_pointer, core->scheduler_stack_pointer);
    else if (w->first != last)
        switch_to(&last->stack_pointer, w->first);
}

static void pass_on(fiber *f)
{
    if (f->next)
        switch_to(&f->stack_pointer, f->next);
    else
        end_round(f);
}

void emu_meet(emu_combine *combine, void *offer)
{
    warp *w = core->warp;
    fiber *f = core->fiber;
    if (w->combine != combine && w->combine)
        emu_fail("the lanes of warp %u wait at different instructions", f->index / EMU_LANES);
    w->combine = combine;
    w->offers[f->index % EMU_LANES] = offer;
    pass_on(f);
}

static void start_waiting(void *const offers[EMU_LANES])
{
    (void)offers;
    core->warp->waits = true;
}

void emu_barrier(int id, int n_threads)
{
    if (id < 0 || id > 15 || n_threads % EMU_LANES)
        emu_fail("barrier %d for %d threads", id, n_threads);
    core->warp->barrier = id;
    core->warp->barrier_threads = n_threads;
    emu_meet(start_waiting, NULL);
}

static _Noreturn void fiber_main(void)
{
    for (;;) {
        core->launch->kernel->call(core->launch->kernel->function, core->launch->args);
        fiber *f = core->fiber;
        fiber **link = &core->warp->first;
        while (*link != f)
            link = &(*link)->next;
        *link = f->next;
        core->warp->offers[f->index % EMU_LANES] = NULL;
        pass_on(f);
    }
}

static void make_stack(fiber *f, unsigned index)
{
    char *stack =
        mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stack == MAP_FAILED || mprotect(stack, GUARD_BYTES, PROT_NONE) != 0)
        emu_fail("no memory for a stack");
    async_copy *end =
        (void *)(stack + STACK_BYTES - index % 64 * 576); /* staggered for the cache */
    void **top = (void *)(end - MOST_COPIES);
    top[-2] = (void *)fiber_main;
    *f = (fiber){
        .stack_pointer = top - 8, .index = index, .copies = end - MOST_COPIES, .stack = stack};
}

static unsigned nth(unsigned i, unsigned n)
{
    return core->reverse ? n - 1 - i : i;
}

static void start_threads(unsigned n_threads)
{
    memset(core->warps, 0, (n_threads + EMU_LANES - 1) / EMU_LANES * sizeof(warp));
    for (unsigned i = n_threads; i-- > 0;) {
        unsigned index = nth(i, n_threads);
        fiber *f = &core->fibers[index];
        if (!f->stack)
            make_stack(f, index);
        f->n_issued = f->n_copied = f->n_groups = 0;
        f->next = core->warps[index / EMU_LANES].first;
        core->warps[index / EMU_LANES].first = f;
    }
}

/* Returns whether it was complete. */
static bool open_barrier(warp *warps, unsigned n_warps, const warp *one)
{
    int n_live = 0;
    int n_waiting = 0;
    for (const warp *w = warps; w < warps + n_warps; w++) {
        n_live += w->first != NULL;
        n_waiting += w->waits && w->barrier == one->barrier;
    }
    if (n_waiting != (one->barrier_threads ? one->barrier_threads / EMU_LANES : n_live))
        return false;
    for (warp *w = warps; w < warps + n_warps; w++)
        w->waits = w->waits && w->barrier != one->barrier;
    return true;
}

static void run_block(void)
{
    unsigned n_warps = (emu_here.block_size.x + EMU_LANES - 1) / EMU_LANES;
    warp *warps = core->warps;
    memset(emu_here.shared, 0xff, emu_here.shared_bytes);
    start_threads(emu_here.block_size.x);
    for (;;) {
        const warp *waiting = NULL;
        for (unsigned i = 0; i < n_warps; i++) {
            warp *w = core->warp = &warps[nth(i, n_warps)];
            while (w->first && !w->waits) {
                switch_to(&core->scheduler_stack_pointer, w->first);
                if (w->waits && w->barrier_threads) /* a few warps may run ahead of the rest */
                    open_barrier(warps, n_warps, w);
            }
        }
        bool any_ready = false;
        for (const warp *w = warps; w < warps + n_warps; w++) {
            waiting = w->waits ? w : waiting;
            any_ready |= w->first && !w->waits;
        }
        if (!any_ready && !waiting)
            return;
        if (!any_ready && !open_barrier(warps, n_warps, waiting))
            emu_fail("barrier %d never fills", waiting->barrier);
    }
}

void emu_run(emu_core *c, const emu_launch *launch)
{
    const emu_index grid = launch->grid;
    running_name = launch->kernel->name;
    if (launch->block.y != 1 || launch->block.z != 1)
        emu_fail("only blocks of one dimension are emulated");
    uint8_t *shared = malloc(launch->shared_bytes + !launch->shared_bytes);
    if (!shared)
        emu_fail("no memory");
    pthread_mutex_lock(&device);
    core = c;
    c->launch = launch;
    c->reverse = !c->reverse;
    emu_here = (emu_place){.block_size = launch->block,
                           .grid = grid,
                           .shared = shared,
                           .shared_bytes = launch->shared_bytes};
    for (unsigned z = 0; z < grid.z; z++)
        for (unsigned y = 0; y < grid.y; y++)
            for (unsigned x = 0; x < grid.x; x++) {
                emu_here.block = (emu_index){nth(x, grid.x), nth(y, grid.y), nth(z, grid.z)};
                run_block();
            }
    pthread_mutex_unlock(&device);
    free(shared);
    running_name = NULL;
}

void emu_copy_async(void *to, const void *from, size_t size_bytes)
{
    fiber *f = core->fiber;
    if (((uintptr_t)to | (uintptr_t)from) & (size_bytes - 1))
        emu_fail("a copy of %zu bytes is not aligned", size_bytes);
    if (f->n_issued - f->n_copied == MOST_COPIES)
        emu_fail("a thread has more than %d copies in flight", MOST_COPIES);
    f->copies[f->n_issued++ % MOST_COPIES] =
        (async_copy){to, from, (uint32_t)size_bytes, f->n_groups};
}

void emu_copies_commit(void)
{
    core->fiber->n_groups++;
}

void emu_copies_wait(int still_pending)
{
    for (fiber *f = core->fiber; f->n_copied < f->n_issued; f->n_copied++) {
        const async_copy *copy = &f->copies[f->n_copied % MOST_COPIES];
        if (copy->group + (uint32_t)still_pending >= f->n_groups)
            return;
        memcpy(copy->to, copy->from, copy->size_bytes);
    }
}

emu_core *emu_core_new(void)
{
    return calloc(1, sizeof(emu_core));
}

void emu_core_free(emu_core *c)
{
    for (int i = 0; c && i < EMU_MOST_THREADS; i++)
        if (c->fibers[i].stack)
            munmap(c->fibers[i].stack, STACK_BYTES);
    free(c);
}
