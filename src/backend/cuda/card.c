/* Finds the GPU and says how much memory it has: all that NVIDIA and AMD do differently. */
#include "backend/cuda/gpu.h"
#include "backend/gpu_memory.h"
#include "base/host.h"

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
    g->multiprocessor_shared_bytes = 64 << 10;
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
    g->multiprocessor_shared_bytes = (int)card->sharedMemPerMultiprocessor;
}

#endif

void card_make_room(const gpu *g, size_t size_bytes)
{
    enum { DRIVER_ROOM_BYTES = 1 << 30 }; /* for what it allocates itself: its context, graphs */
    if (g->base.device.unified_memory)
        host_reclaim(g->system_root, size_bytes + DRIVER_ROOM_BYTES);
}

bool card_explain(const gpu *g, error *err)
{
    const char *advice = NULL;
    if (err->code == ERR_MEMORY && g->base.device.unified_memory)
        advice = "If the page cache holds the memory, flush it: sudo sh -c 'sync; echo 3 > "
                 "/proc/sys/vm/drop_caches'";
    else if (err->code == ERR_DEVICE && g->loaded.has_run && host_is_wsl(g->system_root))
        advice = "If the screen went dark, Windows' display watchdog (TDR) reset the GPU: start "
                 "rorqual again with --chunk 512";
    size_t used = strlen(err->message);
    if (advice)
        snprintf(err->message + used, sizeof err->message - used, ". %s", advice);
    return false;
}

bool card_open(gpu *g, error *err)
{
    struct cudaDeviceProp card = {0};
    if (!find_card(&g->card_number, &card, err))
        return false;
    snprintf(g->pci_id, sizeof g->pci_id, "%04x:%02x:%02x", card.pciDomainID, card.pciBusID,
             card.pciDeviceID);
    if (!card.integrated)
        snprintf(g->base.device.card_id, sizeof g->base.device.card_id, "%s", g->pci_id);
    g->traits.n_multiprocessors = card.multiProcessorCount;
    g->is_integrated = g->base.device.unified_memory = card.integrated;
    read_card(&card, g);
    card_make_room(g, 0); /* choosing the card makes its context */
    return cuda_ok(cudaSetDevice(g->card_number), "starting", err);
}

static bool choose_features(gpu *g, error *err)
{
    enum { SMALL_SHARED_BYTES = 100 << 10, DRIVER_SHARED_BYTES = 1 << 10 };
    gpu_traits *t = &g->traits;
    int whole = g->multiprocessor_shared_bytes, wanted = t->tuned.values[TUNE_SHARED_PERCENT];
    int room = whole > SMALL_SHARED_BYTES ? whole / 100 * wanted : whole;
    if (g->as_card) {
        bool is_blackwell = strcmp(g->as_card, "rtx5090") == 0;
        if (whole < SMALL_SHARED_BYTES || (is_blackwell && !t->has_overlap))
            return error_set(err, ERR_INPUT,
                             "this GPU or this build lacks features of an %s; leave out --as-card",
                             g->as_card);
        t->has_overlap = t->has_bulk_copies = is_blackwell;
        t->has_wgmma = false;
        room = SMALL_SHARED_BYTES;
        g->most_shared_bytes = room - DRIVER_SHARED_BYTES;
    }
    g->shared_percent = (int)(100.0 * room / whole);
    t->block_shared_bytes = room - DRIVER_SHARED_BYTES;
    t->has_bulk_copies &= t->tuned.values[TUNE_COPIES] == COPY_IN_BULK;
    return true;
}

bool card_describe(gpu *g, error *err)
{
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    if (!choose_features(g, err) ||
        !cuda_ok(cudaMemGetInfo(&free_bytes, &total_bytes), "starting", err))
        return false;
#ifdef RORQUAL_PORTABLE_KERNELS
    const char *kernels = "portable";
#else
    const char *kernels = g->traits.has_wgmma     ? "Hopper"
                          : g->traits.has_overlap ? "Blackwell"
                                                  : "Ampere";
#endif
    device_info *info = &g->base.device;
    size_t used = strlen(info->description);
    snprintf(info->description + used, sizeof info->description - used, "%s kernels%s%s)", kernels,
             g->as_card ? ", as an " : "", g->as_card ? g->as_card : "");
    driver_report driver = {.root = g->system_root,
                            .pci_id = g->pci_id,
                            .is_amd = strcmp(BACKEND_NAME, "rocm") == 0,
                            .is_integrated = g->is_integrated,
                            .free_bytes = free_bytes,
                            .total_bytes = total_bytes};
    info->overlaps = true;
    info->layer_seconds = g->traits.has_overlap ? 40e-6 : 70e-6; /* on an H200, with --as-card */
    gpu_memory_describe(&driver, info);
    /* Long steps give each expert enough rows to fill the tensor cores, for about 3 GiB. */
    info->prefill_rows = total_bytes >> 30 >= 40 ? 8192 : 2048;
    return true;
}
