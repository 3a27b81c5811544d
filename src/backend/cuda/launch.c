#include "backend/cuda/launch.h"

#ifdef TUNING
#include "/work/main/.gpu/tuning.inc"
#endif

cudaError_t launch_kernel(kernel_launch kernel, void *args, cudaStream_t stream, bool overlap)
{
    /* Kernels share a multiprocessor only if they divide its L1 and shared memory alike. */
    int shared_percent = overlap ? tune("CARVE", 100) : cudaSharedmemCarveoutDefault;
    cudaError_t status = cudaFuncSetAttribute(
        kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes);
    if (status != cudaSuccess)
        return status;
    cudaLaunchAttribute attributes[] = {
        {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
         .val.programmaticStreamSerializationAllowed = 1},
        {.id = cudaLaunchAttributePreferredSharedMemoryCarveout,
         .val.sharedMemCarveout = (unsigned)shared_percent}};
    cudaLaunchConfig_t config = {
        .gridDim = {(unsigned)kernel.grid[0], (unsigned)kernel.grid[1], (unsigned)kernel.grid[2]},
        .blockDim = {(unsigned)kernel.n_threads, 1, 1},
        .dynamicSmemBytes = (size_t)kernel.shared_bytes,
        .stream = stream,
        .attrs = attributes,
        .numAttrs = overlap ? COUNT_OF(attributes) : 0};
    return cudaLaunchKernelExC(&config, kernel.function, &args);
}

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

void launcher_add(launcher *l, kernel_launch kernel, launch_header *args, accesses touched)
{
    args->joins = !l->overlap || l->n_launched == 0 || l->group_size == GROUP_KERNELS ||
                  l->op_index - l->group_first_op >= DECODE_SLACK_OPS - 1;
    for (int i = 0; i < l->group_size; i++)
        args->joins |= clash(&l->group[i], &touched);
    if (args->joins) {
        l->group_size = 0;
        l->group_first_op = l->op_index;
    }
    l->group[l->group_size++] = touched;
#ifdef TUNING
    args->trace = trace_slot(l, kernel, args->joins);
#endif
    if (l->status == cudaSuccess)
        l->status = launch_kernel(kernel, args, l->stream, l->overlap && l->n_launched > 0);
    l->n_launched++;
}

bool launcher_settled(const launcher *l, const void *buffer)
{
    for (int i = 0; i < l->group_size; i++)
        if (contains(l->group[i].writes, buffer))
            return false;
    return true;
}
