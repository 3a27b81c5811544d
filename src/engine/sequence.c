#include "base/util.h"
#include "engine/engine_private.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

static region page_region(const engine *e, int page)
{
    return (region){.kind = REGION_PAGE, .index = page, .size_bytes = e->model->plan.page_bytes};
}

bool sequence_read_page(sequence *s, int index, uint8_t *bytes, error *err)
{
    region from = page_region(s->engine, s->pages[index]);
    return from.size_bytes == 0 || runner_read(&s->engine->runner, from, bytes, err);
}

void engine_release_page(engine *e, int page)
{
    if (--e->page_users[page] == 0)
        e->free_pages[e->n_free_pages++] = page;
}

bool engine_page_is_shared(const engine *e, int page)
{
    return e->page_users[page] > 1;
}

int engine_pages_used(const engine *e)
{
    return e->memory.limits.n_pages - e->n_free_pages;
}

void engine_set_reclaimer(engine *e, page_reclaimer reclaimer)
{
    e->reclaimer = reclaimer;
}

int sequence_share_page(sequence *s, int index)
{
    assert((index + 1) * PAGE_TOKENS <= s->length);
    s->shortest = MAX_OF(s->shortest, (index + 1) * PAGE_TOKENS);
    s->engine->page_users[s->pages[index]]++;
    return s->pages[index];
}

bool sequence_add_shared_page(sequence *s, int page, error *err)
{
    if (!runner_map_page(&s->engine->runner, s->sequence_id, s->n_pages, page, err))
        return false;
    s->engine->page_users[page]++;
    s->pages[s->n_pages++] = page;
    return true;
}

static bool add_free_page(sequence *s, error *err)
{
    engine *e = s->engine;
    while (e->n_free_pages == 0)
        if (!e->reclaimer.release || !e->reclaimer.release(e->reclaimer.context))
            return error_set(err, ERR_MEMORY,
                             "the sequences together need more than the %d tokens that fit in "
                             "memory; run fewer or shorter ones",
                             e->memory.limits.n_pages * PAGE_TOKENS);
    if (!sequence_add_shared_page(s, e->free_pages[e->n_free_pages - 1], err))
        return false;
    e->n_free_pages--;
    return true;
}

bool sequence_add_stored_page(sequence *s, const uint8_t *bytes, error *err)
{
    if (!add_free_page(s, err))
        return false;
    region to = page_region(s->engine, s->pages[s->n_pages - 1]);
    return to.size_bytes == 0 || runner_write(&s->engine->runner, to, bytes, err);
}

static void drop_pages_from(sequence *s, int index)
{
    while (s->n_pages > index)
        engine_release_page(s->engine, s->pages[--s->n_pages]);
}

static void drop_checkpoints(const sequence *s)
{
    for (int i = 0; i < ENGINE_MAX_CHECKPOINTS; i++)
        if (s->engine->checkpoints[i].owner == s)
            s->engine->checkpoints[i].owner = NULL;
}

int sequence_checkpoint_at(const sequence *s, int position)
{
    const engine *e = s->engine;
    for (int i = 0; i < ENGINE_MAX_CHECKPOINTS; i++)
        if (e->checkpoints[i].owner == s &&
            position / PAGE_TOKENS + 1 == e->checkpoints[i].length / PAGE_TOKENS)
            return engine_most_sequences(e) + i;
    return 0;
}

bool sequence_reserve(sequence *s, int length, error *err)
{
    int context = engine_context_tokens(s->engine);
    if (length > context)
        return error_set(err, ERR_CONTEXT,
                         "%d tokens do not fit the context of %d; use fewer, or a larger --ctx",
                         length, context);
    while (s->n_pages * PAGE_TOKENS < length)
        if (!add_free_page(s, err))
            return false;
    return true;
}

sequence *sequence_open(engine *e)
{
    size_t table_length = DIV_UP((size_t)engine_context_tokens(e), PAGE_TOKENS);
    for (int sequence_id = 0; sequence_id < engine_most_sequences(e); sequence_id++) {
        sequence *s = &e->sequences[sequence_id];
        if (s->engine)
            continue;
        *s = (sequence){.engine = e,
                        .sequence_id = sequence_id,
                        .pages = e->page_tables + sequence_id * table_length};
        return s;
    }
    return NULL;
}

void sequence_close(sequence *s)
{
    if (!s)
        return;
    drop_pages_from(s, 0);
    drop_checkpoints(s);
    s->engine = NULL;
}

int sequence_length(const sequence *s)
{
    return s->length;
}

bool sequence_roll_back(sequence *s, int length, error *err)
{
    if (length != 0 && (length < s->shortest || length > s->length))
        return error_set(err, ERR_INPUT,
                         "a sequence of %d tokens cannot roll back to %d, only as far as %d",
                         s->length, length, s->shortest);
    drop_pages_from(s, DIV_UP(length, PAGE_TOKENS));
    drop_checkpoints(s);
    s->length = length;
    s->shortest = MIN_OF(s->shortest, length);
    s->whole_from = length ? s->whole_from : 0;
    return true;
}

typedef struct {
    int first, end;
} position_range;

/* The positions whose rows a snapshot needs of a state. A recurrent state's count from 0. */
static position_range needed_rows(const state_info *s, int length, int end)
{
    if (s->kind != STATE_RING)
        return (position_range){0, s->kind == STATE_RECURRENT && end == length ? s->capacity : 0};
    return (position_range){MAX_OF(0, length - length % s->group - s->history), end};
}

static size_t ring_part_bytes(const plan *p, int length)
{
    size_t bytes = 0;
    for (const state_info *s = p->states; s < p->states + p->n_states; s++) {
        position_range rows = needed_rows(s, length, length);
        bytes += (size_t)(rows.end - rows.first) * (size_t)s->row.size_bytes;
    }
    return bytes;
}

size_t snapshot_bytes(const plan *p, int length)
{
    return ring_part_bytes(p, length) + (length % PAGE_TOKENS ? p->page_bytes : 0);
}

int snapshot_interval(const plan *p)
{
    return p->tail_layer || plan_is_recurrent(p) ? 16384 : 2048;
}

bool sequence_is_whole(const sequence *s, int length)
{
    return length >= s->whole_from;
}

bool pages_suffice(const plan *p)
{
    for (const state_info *s = p->states; s < p->states + p->n_states; s++)
        if (s->kind != STATE_PAGED && !s->only_drafts)
            return false;
    return true;
}

/* The rows of a sequence's rings that are needed to go on at `length`, as far as they lie before
 * `end`.
 */
typedef struct {
    int sequence_id, length, end;
} ring_rows;

/* Reads them into `to`, or else writes them from `from`. */
static bool transfer_rings(engine *e, ring_rows rows, uint8_t *to, const uint8_t *from, error *err)
{
    const plan *p = &e->model->plan;
    size_t at = 0;
    for (const state_info *ring = p->states; ring < p->states + p->n_states; ring++) {
        position_range needed = needed_rows(ring, rows.length, rows.end);
        for (int position = needed.first; position < needed.end;) {
            int row = position % ring->capacity;
            int n_rows = MIN_OF(needed.end - position, ring->capacity - row);
            size_t row_bytes = (size_t)ring->row.size_bytes;
            region run = {REGION_RINGS, rows.sequence_id, ring->offset + row * row_bytes,
                          n_rows * row_bytes};
            if (!(to ? runner_read(&e->runner, run, to + at, err)
                     : runner_write(&e->runner, run, from + at, err)))
                return false;
            at += run.size_bytes;
            position += n_rows;
        }
    }
    return true;
}

int engine_free_checkpoints(engine *e)
{
    memset(e->checkpoints, 0, sizeof e->checkpoints);
    return e->memory.limits.n_checkpoints;
}

/* One at the end of the sequence's present page also needs rows from before the step. */
bool sequence_add_checkpoint(sequence *s, int length, error *err)
{
    engine *e = s->engine;
    int index = 0;
    while (index < e->memory.limits.n_checkpoints && e->checkpoints[index].owner)
        index++;
    assert(index < e->memory.limits.n_checkpoints);
    e->checkpoints[index] = (struct checkpoint){s, length};
    if (length - s->length >= PAGE_TOKENS)
        return true;
    ring_rows own = {s->sequence_id, length, s->length}, checkpointed = own;
    checkpointed.sequence_id = sequence_checkpoint_at(s, s->length);
    uint8_t *bytes = malloc(ring_part_bytes(&e->model->plan, length) + 1);
    bool ok = (bytes || error_no_memory(err)) && transfer_rings(e, own, bytes, NULL, err) &&
              transfer_rings(e, checkpointed, NULL, bytes, err);
    free(bytes);
    return ok;
}

bool sequence_save(sequence *s, int length, uint8_t *snapshot, error *err)
{
    int checkpoint_sequence =
        length > 0 && length % PAGE_TOKENS == 0 ? sequence_checkpoint_at(s, length - 1) : 0;
    assert((checkpoint_sequence || length >= s->shortest) && length <= s->length);
    ring_rows rows = {checkpoint_sequence ? checkpoint_sequence : s->sequence_id, length, length};
    uint8_t *last_page = snapshot + ring_part_bytes(&s->engine->model->plan, length);
    return transfer_rings(s->engine, rows, snapshot, NULL, err) &&
           (length % PAGE_TOKENS == 0 ||
            sequence_read_page(s, length / PAGE_TOKENS, last_page, err));
}

bool sequence_restore(sequence *s, int length, const uint8_t *snapshot, error *err)
{
    assert(s->n_pages >= length / PAGE_TOKENS);
    drop_pages_from(s, length / PAGE_TOKENS);
    drop_checkpoints(s);
    size_t ring_bytes = ring_part_bytes(&s->engine->model->plan, length);
    assert(snapshot || length % PAGE_TOKENS == 0);
    uint8_t *zeros = snapshot ? NULL : calloc(ring_bytes + 1, 1);
    bool ok =
        (snapshot || zeros || error_no_memory(err)) &&
        transfer_rings(s->engine, (ring_rows){s->sequence_id, length, length}, NULL,
                       snapshot ? snapshot : zeros, err) &&
        (length % PAGE_TOKENS == 0 || sequence_add_stored_page(s, snapshot + ring_bytes, err));
    free(zeros);
    if (ok)
        s->length = s->shortest = s->whole_from = length;
    return ok;
}

bool sequence_copy(sequence *to, sequence *from, error *err)
{
    const plan *p = &from->engine->model->plan;
    uint8_t *bytes = malloc(snapshot_bytes(p, from->length) + p->page_bytes + 1);
    bool ok = bytes || error_no_memory(err);
    for (int i = 0; ok && i < from->length / PAGE_TOKENS; i++)
        ok = sequence_read_page(from, i, bytes, err) && sequence_add_stored_page(to, bytes, err);
    ok = ok && sequence_save(from, from->length, bytes, err) &&
         sequence_restore(to, from->length, bytes, err);
    free(bytes);
    return ok;
}
