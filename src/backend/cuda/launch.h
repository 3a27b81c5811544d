/* Puts kernels on a stream, and lets those that do not depend on each other run side by side. */
#ifndef RORQUAL_BACKEND_CUDA_LAUNCH_H
#define RORQUAL_BACKEND_CUDA_LAUNCH_H

#include "backend/cuda/gpu.h"

enum {
    MOST_ACCESSES = OP_MAX_OUTPUTS,
    MOST_TOGETHER = 8,
    MOST_HELD = 4,
    HELD_ARGUMENT_BYTES = 256
};

/* The buffers that a kernel touches, each known by where it starts. NULL is skipped. */
typedef struct {
    const void *reads[MOST_ACCESSES], *writes[MOST_ACCESSES];
    size_t weight_bytes; /* a measure of how long it runs */
} accesses;

typedef struct {
    kernel_launch kernel;
    union {
        launch_header header;
        char bytes[HELD_ARGUMENT_BYTES];
    } args;
    accesses touched;
    int op_index;
} held_kernel;

typedef struct {
    cudaStream_t stream;
    bool overlap;
    cudaError_t status; /* the first failure */
    int n_launched;
    int op_index; /* the caller keeps this current */
    accesses group[MOST_TOGETHER];
    int group_size, group_first_op;
    bool group_yields;
    held_kernel held[MOST_HELD];
    int n_held;
} launcher;

/* `args` starts with a launch_header, whose `joins` is set here. `yields` is a wish. */
void launcher_add(launcher *l, kernel_launch kernel, launch_header *args, accesses touched);

/* For a short kernel whose result is not needed at once: it waits for a long one to run beside. */
void launcher_hold(launcher *l, kernel_launch kernel, launch_header *args, size_t args_bytes,
                   accesses touched);

/* Launches what is still held. */
void launcher_finish(launcher *l);

/* Whether the buffer is complete by the time that the next kernel starts, before its turn. */
bool launcher_settled(const launcher *l, const void *buffer);

#endif
