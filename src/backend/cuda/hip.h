/* ROCm is built from the CUDA sources: this gives HIP's functions CUDA's names. The kernels need a
 * wave of 32 lanes. Macros, because which of these HIP has itself depends on its version. */
#ifndef RORQUAL_BACKEND_CUDA_HIP_H
#define RORQUAL_BACKEND_CUDA_HIP_H

#ifndef __HIP__

#include <hip/hip_runtime_api.h>

#define cudaDeviceProp hipDeviceProp_t
#define cudaError_t hipError_t
#define cudaErrorMemoryAllocation hipErrorOutOfMemory
#define cudaErrorNoKernelImageForDevice hipErrorNoBinaryForGpu
#define cudaErrorUnsupportedPtxVersion hipErrorInvalidDeviceFunction
#define cudaEvent_t hipEvent_t
#define cudaEventCreate hipEventCreate
#define cudaEventDestroy hipEventDestroy
#define cudaEventElapsedTime hipEventElapsedTime
#define cudaFree hipFree
#define cudaFreeHost hipHostFree
#define cudaGetErrorString hipGetErrorString
#define cudaGetLastError hipGetLastError
#define cudaGraph_t hipGraph_t
#define cudaGraphDestroy hipGraphDestroy
#define cudaGraphExec_t hipGraphExec_t
#define cudaGraphExecDestroy hipGraphExecDestroy
#define cudaGraphInstantiate(out, graph, flags) hipGraphInstantiate(out, graph, NULL, NULL, 0)
#define cudaGraphLaunch hipGraphLaunch
#define cudaHostRegister hipHostRegister
#define cudaHostRegisterDefault hipHostRegisterDefault
#define cudaHostRegisterReadOnly hipHostRegisterDefault /* which finds that out by itself */
#define cudaHostUnregister hipHostUnregister
#define cudaMalloc hipMalloc
#define cudaMallocHost(out, size_bytes) hipHostMalloc(out, size_bytes, hipHostMallocDefault)
#define cudaMemcpyAsync hipMemcpyAsync
#define cudaMemcpyDeviceToDevice hipMemcpyDeviceToDevice
#define cudaMemcpyDeviceToHost hipMemcpyDeviceToHost
#define cudaMemcpyHostToDevice hipMemcpyHostToDevice
#define cudaMemGetInfo hipMemGetInfo
#define cudaMemsetAsync hipMemsetAsync
#define cudaSetDevice hipSetDevice
#define cudaStream_t hipStream_t
#define cudaStreamBeginCapture hipStreamBeginCapture
#define cudaStreamCaptureModeRelaxed hipStreamCaptureModeRelaxed
#define cudaStreamCreateWithFlags hipStreamCreateWithFlags
#define cudaStreamDestroy hipStreamDestroy
#define cudaStreamEndCapture hipStreamEndCapture
#define cudaStreamNonBlocking hipStreamNonBlocking
#define cudaStreamSynchronize hipStreamSynchronize
#define cudaSuccess hipSuccess

/* Only the timing of single ops needs this, which came with ROCm 6.4. */
#ifdef hipEventRecordExternal
#define cudaEventRecordWithFlags(e, s, flags) hipEventRecordWithFlags(e, s, hipEventRecordExternal)
#else
#define cudaEventRecordWithFlags(e, s, flags) hipErrorNotSupported
#endif

#else

#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>

#define __grid_constant__
#define __shfl_sync(mask, x, lane) __shfl(x, lane, 32)
#define __shfl_up_sync(mask, x, distance) __shfl_up(x, distance, 32)
#define __shfl_down_sync(mask, x, distance) __shfl_down(x, distance, 32)
#define __shfl_xor_sync(mask, x, distance) __shfl_xor(x, distance, 32)
#define __ballot_sync(mask, is_set) __builtin_amdgcn_ballot_w32(is_set)
#define __any_sync(mask, is_set) (__builtin_amdgcn_ballot_w32(is_set) != 0)

#endif

#endif
