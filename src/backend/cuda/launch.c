#include "backend/cuda/launch.h"

#include <assert.h>
#include <string.h>

#ifdef RORQUAL_HAVE_ROCM
cudaError_t launch_kernel(kernel_launch kernel, void *args, cudaStream_t stream, bool overlap)
{
    (void)overlap;
    dim3 grid = {(unsigned)kernel.grid[0], (unsigned)kernel.grid[1], (unsigned)kernel.grid[2]};
    return hipLaunchKernel(kernel.function, grid, (dim3){(unsigned)kernel.n_threads, 1, 1}, &args,
                           (size_t)kernel.shared_bytes, stream);
}
#else
cudaError_t launch_kernel(kernel_launch kernel, void *args, cudaStream_t stream, bool overlap)
{
    /* Kernels share a multiprocessor only if they divide its L1 and shared memory alike. Less L1
     * than this leaves slows the loads of the short kernels; measured on an H200. */
    enum { SHARED_PERCENT = 85 };
    struct cudaFuncAttributes allowed;
    cudaError_t status = cudaFuncGetAttributes(&allowed, kernel.function);
    if (status == cudaSuccess && allowed.maxDynamicSharedSizeBytes < kernel.shared_bytes)
        status = cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      kernel.shared_bytes);
    if (status != cudaSuccess)
        return status;
    cudaLaunchAttribute attributes[] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                         .val.programmaticStreamSerializationAllowed = 1},
                                        {.id = cudaLaunchAttributePreferredSharedMemoryCarveout,
                                         .val.sharedMemCarveout = SHARED_PERCENT}};
    cudaLaunchConfig_t config = {
        .gridDim = {(unsigned)kernel.grid[0], (unsigned)kernel.grid[1], (unsigned)kernel.grid[2]},
        .blockDim = {(unsigned)kernel.n_threads, 1, 1},
        .dynamicSmemBytes = (size_t)kernel.shared_bytes,
        .stream = stream,
        .attrs = attributes,
        .numAttrs = overlap ? COUNT_OF(attributes) : 0};
    return cudaLaunchKernelExC(&config, kernel.function, &args);
}
#endif

static bool contains(const void *const *buffers, const void *buffer)
{
    for (int i = 0; buffer && i < MOST_ACCESSES; i++)
        if (buffers[i] == buffer)
            return true;
    return false;
}

static bool clash(const accesses *earlier, const accesses *later)
{
    for (int i = 0; i < MOST_ACCESSES; i++)
        if (contains(earlier->writes, later->reads[i]) ||
            contains(earlier->writes, later->writes[i]) ||
            contains(earlier->reads, later->writes[i]))
            return true;
    return false;
}

static bool must_join(const launcher *l, const accesses *touched)
{
    bool joins = !l->overlap || l->n_launched == 0 || l->group_yields ||
                 l->group_size == MOST_TOGETHER ||
                 l->op_index - l->group_first_op >= DECODE_SLACK_OPS;
    for (int i = 0; i < l->group_size; i++)
        joins |= clash(&l->group[i], touched);
    return joins;
}

static void launch(launcher *l, kernel_launch kernel, launch_header *args, const accesses *touched,
                   int op_index)
{
    args->joins = must_join(l, touched);
    l->group_yields = args->yields = args->yields && args->joins && l->overlap;
    if (args->joins)
        l->group_size = 0;
    l->group_first_op = args->joins ? op_index : MIN_OF(l->group_first_op, op_index);
    l->group[l->group_size++] = *touched;
    if (l->status == cudaSuccess)
        l->status = launch_kernel(kernel, args, l->stream, l->overlap && l->n_launched > 0);
    l->n_launched++;
}

static void release(launcher *l, int index)
{
    held_kernel *held = &l->held[index];
    launch(l, held->kernel, &held->args.header, &held->touched, held->op_index);
    memmove(held, held + 1, (size_t)(--l->n_held - index) * sizeof *held);
}

/* Those that the next kernel depends on, or whose values would soon lose their bytes. */
static void release_due(launcher *l, const accesses *next)
{
    for (int i = l->n_held; i-- > 0;)
        if (clash(&l->held[i].touched, next) ||
            l->op_index - l->held[i].op_index >= DECODE_SLACK_OPS - 2)
            release(l, i);
}

/* Each launch takes a microsecond, and a short kernel two or three; measured on an H200, this many
 * bytes of weights hide one. The newest tends to be needed first. */
static void release_into_group(launcher *l)
{
    enum { HIDING_BYTES = 12 << 20 };
    size_t bytes = 0;
    int n_short = 0;
    for (int i = 0; i < l->group_size; i++) {
        bytes += l->group[i].weight_bytes;
        n_short += i > 0 && l->group[i].weight_bytes == 0;
    }
    for (int i = l->n_held; i-- > 0 && (size_t)n_short < bytes / HIDING_BYTES;)
        if (!must_join(l, &l->held[i].touched)) {
            release(l, i);
            n_short++;
        }
}

void launcher_add(launcher *l, kernel_launch kernel, launch_header *args, accesses touched)
{
    release_due(l, &touched);
    if (must_join(l, &touched))
        release_into_group(l);
    launch(l, kernel, args, &touched, l->op_index);
}

void launcher_hold(launcher *l, kernel_launch kernel, launch_header *args, size_t args_bytes,
                   accesses touched)
{
    if (!l->overlap || l->n_held == MOST_HELD) {
        launcher_add(l, kernel, args, touched);
        return;
    }
    release_due(l, &touched);
    held_kernel *held = &l->held[l->n_held++];
    *held = (held_kernel){.kernel = kernel, .touched = touched, .op_index = l->op_index};
    assert(args_bytes <= sizeof held->args);
    memcpy(&held->args, args, args_bytes);
}

void launcher_finish(launcher *l)
{
    while (l->n_held)
        release(l, 0);
}

bool launcher_settled(const launcher *l, const void *buffer)
{
    for (int i = 0; i < l->group_size; i++)
        if (contains(l->group[i].writes, buffer))
            return false;
    for (int i = 0; i < l->n_held; i++)
        if (contains(l->held[i].touched.writes, buffer))
            return false;
    return !l->group_yields;
}
