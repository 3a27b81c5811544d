/* What the kernels and the mock runtime ask of threads.c. x86-64 only. A breach of CUDA's rules
 * prints a message and aborts. */
#ifndef RORQUAL_CUDA_EMULATOR_H
#define RORQUAL_CUDA_EMULATOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { EMU_LANES = 32, EMU_MOST_THREADS = 1024 };

typedef struct {
    unsigned x, y, z;
} emu_index;

/* A kernel's address on the host is one of these. */
typedef struct {
    const char *name; /* of its arguments' type */
    void (*function)(void);
    void (*call)(void (*function)(void), const void *args);
    size_t args_bytes;
    int most_shared_bytes; /* what cudaFuncSetAttribute() allowed; the runtime guards it */
} emu_kernel;

typedef struct {
    const emu_kernel *kernel;
    void *args;
    emu_index grid, block;
    size_t shared_bytes;
} emu_launch;

/* Where the running thread is. One kernel runs at a time, so this and `__shared__` are static. */
typedef struct {
    emu_index thread, block, block_size, grid;
    uint8_t *shared; /* exactly as long as the launch asked, and all ones when a block starts */
    size_t shared_bytes;
} emu_place;
extern emu_place emu_here;

__attribute__((format(printf, 1, 2), noreturn)) void emu_fail(const char *format, ...);

/* ---- For the runtime ---- */

/* The stacks on which one stream runs its kernels. */
typedef struct emu_core emu_core;
emu_core *emu_core_new(void);
void emu_core_free(emu_core *core);
void emu_run(emu_core *core, const emu_launch *launch);

/* ---- For kernels ---- */

const emu_kernel *emu_register(emu_kernel kernel);

/* Waits for the warp's other lanes, after which `combine` has seen what each offered. Lanes that
 * have left the kernel offer NULL. */
typedef void emu_combine(void *const offers[EMU_LANES]);
void emu_meet(emu_combine *combine, void *offer);

/* With `n_threads` 0, it waits for all that have not left the kernel. */
void emu_barrier(int id, int n_threads);

/* A copy happens only when it is waited for. */
void emu_copy_async(void *to, const void *from, size_t size_bytes);
void emu_copies_commit(void);
void emu_copies_wait(int still_pending);

#ifdef __cplusplus
}
#endif

#endif
