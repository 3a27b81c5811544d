/* Turns a step into dispatches. The same code runs ahead of time on the largest steps, to size the
 * working memory and to compile the pipelines, so nothing is allocated or compiled for a token. */
#ifndef RORQUAL_BACKEND_METAL_ENCODE_H
#define RORQUAL_BACKEND_METAL_ENCODE_H

#include "backend/backend.h"
#include "backend/metal/arguments.h"
#include "backend/metal/context.h"
#include "backend/metal/tables.h"
#include "backend/metal/tunables.h"
#include "backend/metal/weights.h"

typedef enum {
    /* Each kind of step has these three, decode's first. */
    BUFFER_VALUES, /* and what the dispatches of one stage hand to each other */
    BUFFER_ROWS,
    BUFFER_OUTPUTS,
    BUFFER_PAGE_TABLE = 2 * (BUFFER_OUTPUTS + 1),
    BUFFER_RINGS, /* each sequence's block, then a long window for each kv_store, for prefill */
    BUFFER_COUNT,
    BUFFER_PAGES = BUFFER_COUNT, /* the context's view */
} buffer_role;

static inline int buffer_index(buffer_role role, bool prefill)
{
    return role <= BUFFER_OUTPUTS && prefill ? role + BUFFER_OUTPUTS + 1 : role;
}

/* A plan, laid out for the GPU. */
typedef struct {
    const plan *plan;
    backend_limits limits;
    tuning tuning;
    schedule schedules[2]; /* by `prefill` */
    /* For each op. The indexer's queries are of no use until a position sees more keys than are
     * chosen, so a step whose positions are all below this leaves the op out. */
    int *first_needed_position;
    weight_map weights;
    int pages_per_sequence;
    int most_experts; /* that the rows of one step can choose between them */
    uint64_t buffer_bytes[BUFFER_COUNT];
    obj buffers[BUFFER_COUNT];
    uint8_t *contents[BUFFER_COUNT];
    context_memory context;
    residency wired; /* all else */
} program;

typedef enum { ENCODE_TO_SIZE, ENCODE_TO_COMPILE, ENCODE_TO_RUN } encode_purpose;

typedef struct encoder {
    gpu *gpu;
    const program *program;
    encode_purpose purpose;
    bool prefill;
    int n_rows, n_outputs;
    op_range ops;
    int last_position; /* the highest in the step */
    const stage_timer *timer;
    stage *stage; /* in hand */
    uint64_t work_bytes;
    bool has_launched; /* in that stage */
    int n_ended;       /* the stages that lie before the last barrier */
    bool failed;       /* later dispatches are dropped */
    error *err;
} encoder;

/* Leaves the last dispatches uncommitted. */
bool encode_step(encoder *e);

/* fusion.c */
extern const fusion_rule metal_rules[];
bool find_needed_positions(program *g, error *err);

/* Bytes of the long windows of the ops before `end`. */
uint64_t long_window_bytes(const program *g, const op *end);

/* The rest is for the encode_*.c files. */

/* A stage's first dispatch waits for the stages that the schedule names. A later one waits for all
 * before it, unless it `is_beside`. */
void launch(encoder *e, const dispatch *d);

/* Lasts until the end of the stage. A larger step must never ask for less. */
binding take_work(encoder *e, uint64_t size_bytes);

static inline binding buffer_of(const encoder *e, buffer_role role)
{
    const program *g = e->program;
    return (binding){
        role == BUFFER_PAGES ? g->context.view : g->buffers[buffer_index(role, e->prefill)], 0};
}

static inline int tuned(const encoder *e, metal_tunable which)
{
    return e->program->tuning.values[which];
}

static inline binding constants_of(const encoder *e)
{
    return (binding){e->program->weights.constants, 0};
}

/* Metal wants every parameter bound, so NO_VALUE and NULL give a place that is never read. */
static inline binding value_of(const encoder *e, value v)
{
    return (binding){buffer_of(e, BUFFER_VALUES).buffer,
                     e->program->schedules[e->prefill].value_offsets[v]};
}

static inline binding matrix_of(const encoder *e, const tensor *t)
{
    return t ? weights_matrix(&e->program->weights, t) : constants_of(e);
}

static inline uint32_t value_at(const encoder *e, value v)
{
    return (uint32_t)(e->program->schedules[e->prefill].value_offsets[v] / sizeof(float));
}

static inline uint32_t vector_at(const encoder *e, const tensor *t)
{
    return t ? weights_vector(&e->program->weights, t) : 0;
}

static inline int width_of(const encoder *e, value v)
{
    return e->program->plan->values[v].width;
}

static inline const state_info *state_at(const encoder *e, state_id id)
{
    return state_of(e->program->plan, id);
}

static inline int rows_of(const encoder *e, const op *o)
{
    return op_is_per_output(e->program->plan, o) ? e->n_outputs : e->n_rows;
}

static inline bool is_needed(const encoder *e, const op *o)
{
    return e->last_position >= e->program->first_needed_position[o - e->program->plan->ops];
}

static inline binding after_words(binding b, uint64_t n_words)
{
    return (binding){b.buffer, b.offset + n_words * sizeof(uint32_t)};
}

static inline matrix_args matrix_args_of(const tensor *t, int n_groups)
{
    return (matrix_args){t->type, (uint32_t)t->row_bytes, (uint32_t)(t->n_rows / n_groups),
                         (uint32_t)t->gap_bytes};
}

static inline bool uses_tensor_ops(const encoder *e)
{
    return e->prefill && tuned(e, TUNE_METAL_VERSION) >= 4;
}

/* Rows as half floats, each divided by its scale. */
typedef struct {
    binding halves, scales;
} narrowed;

narrowed narrow_value(encoder *e, value v, int n_rows);
route_args route_args_of(const encoder *e, const op *o);
held_experts held_by(const op *o);
ring_args ring_args_of(const encoder *e, const state_info *ring);
paged_args paged_args_of(const encoder *e, const state_info *cache);
/* In prefill, the long window that stands in for it. */
ring_args window_in_use(const encoder *e, const state_info *window);

void sum_runs(encoder *e, sum_args args, binding base, binding runs, binding out, int n_rows);

typedef void stage_encoder(encoder *e, const stage *s);
stage_encoder encode_embed, encode_hyper, encode_route, encode_gather, encode_add, encode_concat,
    encode_sample;                                                    /* encode.c */
stage_encoder encode_linear_tiles, encode_expert_tiles;               /* encode_matmul.c */
stage_encoder encode_linears, encode_experts;                         /* encode_matvec.c */
stage_encoder encode_row_tasks, encode_state;                         /* encode_caches.c */
stage_encoder encode_index_query, encode_index_select, encode_attend; /* encode_attention.c */
stage_encoder encode_delta_rule, encode_pool, encode_stream_gate;     /* encode_memories.c */

#endif
