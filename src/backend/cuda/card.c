/* Finds the GPU and says how much memory it has: all that NVIDIA and AMD do differently. */
#include "backend/cpu/host.h"
#include "backend/cuda/gpu.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#ifdef RORQUAL_HAVE_ROCM

static bool find_card(int *number, struct cudaDeviceProp *card, error *err)
{
    int n_devices = 0;
    hipError_t status = hipGetDeviceCount(&n_devices);
    if (status != hipSuccess && access("/dev/kfd", F_OK) == 0 && access("/dev/kfd", W_OK) != 0)
        return error_set(err, ERR_DEVICE,
                         "this user may not open /dev/kfd, the AMD GPU; join the groups render and "
                         "video and log in again, or use --backend cpu");
    if (status != hipSuccess || n_devices == 0)
        return error_set(
            err, ERR_UNSUPPORTED,
            "no AMD GPU with a driver was found; check rocminfo, or use --backend cpu");
    *number %= n_devices;
    if (!cuda_ok(hipGetDeviceProperties(card, *number), "starting", err))
        return false;
    return strncmp(card->gcnArchName, "gfx11", 5) == 0 ||
           error_set(err, ERR_DEVICE,
                     "the %.100s is a %.20s, and rorqual needs RDNA 3 (gfx11); choose another GPU "
                     "with HIP_VISIBLE_DEVICES, or use --backend cpu",
                     card->name, card->gcnArchName);
}

static void read_card(const struct cudaDeviceProp *card, gpu *g)
{
    device_info *info = &g->base.device;
    snprintf(info->description, sizeof info->description, "%.100s (%.20s, ", card->name,
             card->gcnArchName);
    g->traits.shared_bytes = 128 << 10; /* HIP counts pairs of compute units as multiprocessors */
    if (card->integrated)
        info->memory_advice = "let the GPU use more of the memory with ttm.pages_limit";
}

/* The GPU has either memory that the firmware set aside, or a capped share of the system's. */
static uint64_t integrated_bytes(uint64_t free_bytes, uint64_t total_bytes)
{
    uint64_t system_bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    return total_bytes > system_bytes ? free_bytes : MIN_OF(free_bytes, host_memory_bytes(""));
}

#else

static bool find_card(int *number, struct cudaDeviceProp *card, error *err)
{
    int driver = 0;
    int n_devices = 0;
    cudaDriverGetVersion(&driver);
    cudaError_t status = cudaGetDeviceCount(&n_devices);
    if (driver == 0 || status == cudaErrorNoDevice || status == cudaErrorStubLibrary)
        return error_set(
            err, ERR_UNSUPPORTED,
            "no NVIDIA GPU with a driver was found; check nvidia-smi, or use --backend cpu");
    if (status == cudaErrorInsufficientDriver)
        return error_set(err, ERR_DEVICE,
                         "the NVIDIA driver supports CUDA %d.%d and this build needs %d; update "
                         "the driver, or use --backend cpu",
                         driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (status != cudaSuccess)
        return error_set(err, ERR_DEVICE,
                         "the NVIDIA driver does not start: %s; check nvidia-smi, or use "
                         "--backend cpu",
                         cudaGetErrorString(status));
    *number %= MAX_OF(n_devices, 1);
    if (!cuda_ok(cudaGetDeviceProperties(card, *number), "starting", err))
        return false;
    return card->major >= 8 ||
           error_set(err, ERR_DEVICE,
                     "the %s has compute capability %d.%d, and rorqual needs 8.0 (Ampere) or "
                     "later; use --backend cpu",
                     card->name, card->major, card->minor);
}

static void read_card(const struct cudaDeviceProp *card, gpu *g)
{
    device_info *info = &g->base.device;
    snprintf(info->description, sizeof info->description, "%.100s (sm_%d%d, ", card->name,
             card->major, card->minor);
    g->traits.shared_bytes = (int)card->sharedMemPerMultiprocessor;
}

/* The driver leaves out the file cache, which the system gives up when it is asked for. */
static uint64_t integrated_bytes(uint64_t free_bytes, uint64_t total_bytes)
{
    (void)free_bytes;
    return MIN_OF(total_bytes, host_memory_bytes(""));
}

#endif

bool card_open(gpu *g, error *err)
{
    struct cudaDeviceProp card = {0};
    if (!find_card(&g->card_number, &card, err) ||
        !cuda_ok(cudaSetDevice(g->card_number), "starting", err))
        return false;
    if (!card.integrated)
        snprintf(g->base.device.card_id, sizeof g->base.device.card_id, "%04x:%02x:%02x",
                 card.pciDomainID, card.pciBusID, card.pciDeviceID);
    g->traits.n_multiprocessors = card.multiProcessorCount;
    g->is_integrated = card.integrated;
    read_card(&card, g);
    return true;
}

bool card_describe(gpu *g, error *err)
{
    /* Nothing else plans for the program and the prefix cache, or leaves the system any room. */
    const uint64_t kept_for_host = (uint64_t)4 << 30;
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    if (!cuda_ok(cudaMemGetInfo(&free_bytes, &total_bytes), "starting", err))
        return false;
#ifdef RORQUAL_PORTABLE_KERNELS
    const char *kernels = "portable";
#else
    const char *kernels = g->traits.has_wgmma ? "Hopper" : "Ampere";
#endif
    device_info *info = &g->base.device;
    size_t used = strlen(info->description);
    snprintf(info->description + used, sizeof info->description - used, "%s kernels)", kernels);
    info->memory_bytes = free_bytes;
    if (g->is_integrated) {
        uint64_t shared_bytes = integrated_bytes(free_bytes, total_bytes);
        info->memory_bytes = shared_bytes - MIN_OF(shared_bytes / 4, kept_for_host);
    }
    info->own_memory = true;
    /* Long steps give each expert enough rows to fill the tensor cores, for about 3 GiB. */
    info->prefill_rows = total_bytes >> 30 >= 40 ? 8192 : 2048;
    return true;
}
