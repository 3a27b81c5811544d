/* The CUDA back end's state, shared by its host files. */
#ifndef RORQUAL_BACKEND_CUDA_GPU_H
#define RORQUAL_BACKEND_CUDA_GPU_H

#include "backend/backend.h"
#include "backend/cuda/kernels.h"

#ifdef RORQUAL_HAVE_ROCM
#include "backend/cuda/hip.h"
#define BACKEND_NAME "rocm"
#else
#include <cuda_runtime_api.h>
#define BACKEND_NAME "cuda"
#endif

enum { MOST_STEP_ROWS = 1 << 14 };

typedef enum { FORM_TILES, FORM_FLOATS, FORM_HALVES, FORM_STORED } weight_form;

typedef struct {
    const tensor *source;
    weight_form form;
    size_t offset;
} device_weight;

typedef struct {
    device_weight *weights; /* sorted; tensors that share bytes appear once */
    int n_weights;
    size_t size_bytes;
    uint8_t *memory;
    int card_number;
    bool is_hybrid;        /* experts in slots follow the CPU's arithmetic, and are not repacked */
    bool drops_file_cache; /* where the file's pages would be a second copy in the same memory */
} weight_store;

/* A step as the kernels see it. The rows follow the outputs. */
typedef struct {
    int32_t n_rows, n_outputs;
    int32_t first_rows[DECODE_ROWS]; /* of each sequence, and then -1 */
    int32_t outputs[];
} device_step;

/* What one kind of step has to itself. */
typedef struct {
    schedule order;
    int n_rows, n_outputs; /* at most */
    rows_format *formats;  /* of each value */
    uint8_t *scratch;
    rotation *rotations; /* [rope][row][pair] */
    device_step *step, *host_step;
    size_t rows_offset; /* in a device_step */
} step_memory;

/* A copy of some device memory. A step, or a copy to the device, empties it. */
typedef struct {
    uint8_t *pinned;
    uintptr_t start;
    size_t size_bytes;
} read_window;

/* The host's writes wait here, so that many go in one launch. */
typedef struct {
    uint32_t *pinned;
    int n_words; /* in use until the stream has been waited for */
    int n_pieces;
    scatter_args waiting;
} write_queue;

typedef struct {
    cudaStream_t streams[MAX_FILLERS];
    uint8_t *staging; /* an equal part for each */
    size_t staging_bytes;
    struct pinned_range *pinned; /* a list of the host memory that was pinned for them */
} slot_fillers;

/* A graph serves any step over these ops that has at most so many rows and outputs. */
typedef struct {
    op_range ops;
    int max_rows, max_outputs;
    bool prefill, resumes;
} graph_shape;

typedef struct cached_graph cached_graph;

typedef struct {
    backend base;
    int card_number;
    gpu_traits traits;
    const char *system_root, *as_card;
    int multiprocessor_shared_bytes;
    int shared_percent;    /* the carveout of kernels that overlap */
    int most_shared_bytes; /* of a block, if as_card limits that */
    char pci_id[32];
    bool is_integrated;
    cudaStream_t stream;
    read_window window, early[4]; /* the second: for what the host reads when a piece has ended */
    write_queue writes;

    /* The rest belongs to the loaded plan. */
    struct loaded {
        const plan *plan;
        backend_limits limits;
        weight_store weights;
        step_memory kinds[2]; /* by `prefill` */
        uint8_t *rings;
        rope_table *ropes;
        uint8_t **page_tables; /* on the device: [sequence][index] */
        uint8_t **page_runs;   /* on the host: each is allocated when one of its pages is mapped */
        cached_graph **graphs; /* a list for each first op */
        int n_graph_lists;
        slot_fillers fillers;
        bool has_run, was_prefill;
    } loaded;
} gpu;

bool cuda_failed(cudaError_t status, const char *doing, error *err);

static inline bool cuda_ok(cudaError_t status, const char *doing, error *err)
{
    return status == cudaSuccess || cuda_failed(status, doing, err);
}

/* Each thread has a current card of its own. A failure shows in the next call. */
static inline gpu *use_card(backend *b)
{
    (void)cudaSetDevice(((gpu *)b)->card_number);
    return (gpu *)b;
}

/* ---- card.c ---- */

/* Takes `card_number` modulo the number of cards. */
bool card_open(gpu *g, error *err);
/* Completes the device_info, once the kernels have reported their traits. */
bool card_describe(gpu *g, error *err);
/* Call this before an allocation. On unified memory the driver may not wait for the page cache to
 * give way, and fails instead. */
void card_make_room(const gpu *g, size_t size_bytes);
/* Adds what else may have caused a failure on this kind of machine. Returns false. */
bool card_explain(const gpu *g, error *err);

/* ---- launch.c ---- */

cudaError_t launch_kernel(kernel_launch kernel, void *args, cudaStream_t stream);

/* ---- transfer.c ---- */

bool copy_to_device(gpu *g, void *to, const void *from, size_t size_bytes, error *err);
/* The same, but the bytes may wait for send_writes(), which other copies call. */
bool queue_write(gpu *g, void *to, const void *from, size_t size_bytes, error *err);
bool send_writes(gpu *g, error *err);
void forget_reads(gpu *g);
/* Copies a small value behind the work on the stream, so that reading it takes no second wait. */
bool read_early(gpu *g, int index, const void *from, size_t size_bytes, error *err);
/* Up to `readable_bytes` from the same start are likely to be read next. */
bool copy_from_device(gpu *g, void *out, const uint8_t *from, size_t size_bytes,
                      size_t readable_bytes, error *err);

/* ---- shapes.c ---- */

bool shapes_check(const plan *p, error *err);

/* ---- weights.c ---- */

bool weights_list(const plan *p, weight_store *store, error *err);
bool weights_upload(weight_store *store, progress report, error *err);
size_t weights_upload_bytes(void);
/* Drops all of their files from the page cache. */
void weights_evict_files(const weight_store *store);
/* Starts to copy rows of `t`, as a file has them, to `staging`, and to repack them from there. */
bool weights_send_tiles(const tensor *t, const void *rows, int n_rows, uint8_t *staging,
                        uint8_t *tiles, cudaStream_t stream, error *err);
const void *weights_find(const weight_store *store, const tensor *t, weight_form form);
size_t tiled_matrix_bytes(const tensor *t);
void weights_free(weight_store *store);

/* ---- slots.c ---- */

size_t slots_staging_bytes(const weight_store *store);
bool slots_open(slot_fillers *f, const weight_store *store, error *err);
void slots_close(slot_fillers *f);
bool slots_fill(backend *b, int filler, const tensor *slots, int slot, const void *bytes,
                error *err);
bool slots_pin(backend *b, const void *memory, size_t size_bytes);

/* ---- values.c ---- */

/* Chooses each value's format, and sets its size. */
bool values_format(step_memory *m, error *err);

static inline device_rows value_rows(const step_memory *m, value v)
{
    return (device_rows){.data = v ? m->scratch + m->order.value_offsets[v] : NULL,
                         .width = m->order.plan->values[v].width,
                         .format = m->formats[v]};
}

/* Both convert from or to float32 in the plan's order. */
bool value_write(gpu *g, region to, const void *data, error *err);
bool value_read(gpu *g, region from, void *out, error *err);

/* ---- encode.c ---- */

extern const fusion_rule cuda_rules[];

/* Goes through the longest step of that kind without the device, to size the work buffers. */
void encode_rehearse(const gpu *g, struct loaded *l, bool prefill);
/* The graph is NULL if there is nothing to run. */
bool encode_graph(gpu *g, graph_shape shape, cudaGraphExec_t *graph, error *err);
/* Runs such a graph, and waits for it. */
bool encode_and_time(gpu *g, graph_shape shape, const stage_timer *timer, error *err);

/* ---- graphs.c ---- */

bool graphs_launch(gpu *g, const step *s, error *err);
void graphs_free(struct loaded *l);

#endif
