/* A hash table gives the last place where the text's last 3 tokens occurred, and where its last 8
 * did. It keeps one place a slot and may forget, which only delays a match by a token or two: once
 * found, a match is followed by its distance. The work for a token is the same at any length.
 *
 * Before the recent tokens, only every 8th long run is indexed. Short runs mean little so far back,
 * and to index all of a long prompt would take more time than a short reply can gain. */
#include "engine/draft/drafter.h"

#include "base/util.h"

#include <stdlib.h>

enum {
    SHORT_RUN = 3,
    LONG_RUN = 8,
    LONGEST_COMPARED = 64,
    FEWEST_RECENT = 2048,
    MOST_RECENT = 16384,
};

static int recent_of(int n_tokens)
{
    return MIN_OF(MAX_OF(n_tokens, FEWEST_RECENT), MOST_RECENT);
}

/* Twice the runs of the recent tokens, of as many to come, and of the earlier ones. */
static int slots_for(int n_tokens)
{
    return 2 * (4 * recent_of(n_tokens) + n_tokens / LONG_RUN);
}

size_t lookup_index_bytes(int n_tokens)
{
    return (size_t)slots_for(n_tokens) * sizeof(int32_t);
}

void lookup_index_free(lookup_index *index)
{
    free(index->ends);
    *index = (lookup_index){0};
}

static int32_t *slot_of(const lookup_index *index, const int32_t *text, int end, int run)
{
    uint64_t hash = (uint64_t)run;
    for (int i = MAX_OF(end - run, 0); i < end; i++)
        hash = (hash + (uint64_t)text[i]) * 0x9e3779b97f4a7c15U;
    return &index->ends[(hash >> 32) * (uint64_t)index->n_slots >> 32];
}

static bool start_afresh(lookup_index *index, const int32_t *text, int n_text)
{
    free(index->ends);
    *index =
        (lookup_index){.ends = calloc(1, lookup_index_bytes(n_text)), .distance = index->distance};
    if (!index->ends)
        return false;
    index->n_slots = slots_for(n_text);
    index->n_indexed = MAX_OF(n_text - MOST_RECENT, SHORT_RUN);
    index->full_at = n_text + recent_of(n_text);
    for (int end = LONG_RUN; end < index->n_indexed; end += LONG_RUN)
        *slot_of(index, text, end, LONG_RUN) = end;
    return true;
}

/* Indexes the runs that have a token after them. False if there is no memory for that. */
static bool catch_up(lookup_index *index, const int32_t *text, int n_text)
{
    if (n_text > index->full_at && !start_afresh(index, text, n_text))
        return false;
    for (int end; (end = index->n_indexed) < n_text; index->n_indexed++)
        *slot_of(index, text, end, SHORT_RUN) = *slot_of(index, text, end, LONG_RUN) = end;
    return true;
}

static int match_length(const int32_t *text, int n_text, int end)
{
    int n = 0;
    while (end < n_text && n < MIN_OF(end, LONGEST_COMPARED) &&
           text[end - 1 - n] == text[n_text - 1 - n])
        n++;
    return n;
}

static void look_up(const draft_order *order, int n_tokens)
{
    lookup_index *index = order->index;
    const int32_t *text = order->text->ids;
    int n_text = (int)order->text->count;
    proposal *out = order->out;
    out->n_tokens = 0;
    if (!catch_up(index, text, n_text))
        return;
    int ends[] = {n_text - index->distance, *slot_of(index, text, n_text, LONG_RUN),
                  *slot_of(index, text, n_text, SHORT_RUN)};
    int longest = SHORT_RUN - 1;
    for (size_t i = 0; i < COUNT_OF(ends); i++) {
        int length = match_length(text, n_text, ends[i]);
        if (length <= longest)
            continue;
        longest = length;
        index->distance = n_text - ends[i];
        out->n_tokens = n_tokens;
    }
    for (int i = 0; i < out->n_tokens; i++) {
        int from = i - index->distance;
        out->tokens[i] = from < 0 ? text[n_text + from] : out->tokens[from];
        /* A first guess, which the controller corrects: the longer a copy, the likelier more. */
        out->confidences[i] = 1 - (SHORT_RUN - 1.0F) / (float)(longest + i);
    }
}

bool draft_by_lookup(engine *e, const draft_order *orders, int n_orders, int n_tokens, error *err)
{
    (void)e, (void)err;
    for (int i = 0; i < n_orders; i++)
        look_up(&orders[i], n_tokens);
    return true;
}
