/* Puts kernels on a stream, and lets those that do not depend on each other run side by side. */
#ifndef RORQUAL_BACKEND_CUDA_LAUNCH_H
#define RORQUAL_BACKEND_CUDA_LAUNCH_H

#include "backend/cuda/gpu.h"

enum { MOST_ACCESSES = 8, GROUP_KERNELS = 8 };

/* The buffers that a kernel touches, each known by where it starts. NULL is skipped. */
typedef struct {
    const void *reads[MOST_ACCESSES], *writes[MOST_ACCESSES];
} accesses;

typedef struct {
    cudaStream_t stream;
    bool overlap;
    cudaError_t status; /* the first failure */
    int n_launched;
    int op_index; /* the caller keeps this current */
    accesses group[GROUP_KERNELS];
    int group_size, group_first_op;
#ifdef TUNING
    const char *name;
#endif
} launcher;

/* `args` starts with a launch_header, whose `joins` is set here. */
void launcher_add(launcher *l, kernel_launch kernel, launch_header *args, accesses touched);

/* Whether the buffer is complete by the time that the next kernel starts, before its turn. */
bool launcher_settled(const launcher *l, const void *buffer);

#endif
