#include "engine/cache/prefix_tree.h"

#include "base/buffer.h"
#include "base/pages.h"
#include "base/util.h"

#include <stdlib.h>

static bool needs_no_snapshot(const prefix_tree *t, int end)
{
    return t->pages_suffice && end % PAGE_TOKENS == 0;
}

static size_t size_of_checkpoint(const prefix_tree *t, int end)
{
    return needs_no_snapshot(t, end) ? 0 : snapshot_bytes(&engine_model(t->engine)->plan, end);
}

static bool is_along(const prefix_node *node, prefix text, int n_tokens)
{
    int start = node->parent->end;
    return node->end <= n_tokens && node->input_key == text.input_key &&
           memcmp(node->tokens, text.tokens + start,
                  (size_t)(node->end - start) * sizeof *text.tokens) == 0;
}

static void prune(prefix_tree *t, prefix_node *node)
{
    while (node->parent && !node->first_child && !node->snapshot) {
        prefix_node *parent = node->parent, **link = &parent->first_child;
        while (*link != node)
            link = &(*link)->next_sibling;
        *link = node->next_sibling;
        if (node->page >= 0)
            engine_release_page(t->engine, node->page);
        free(node);
        node = parent;
    }
}

static void drop_checkpoint(prefix_tree *t, size_t index)
{
    prefix_node *node = t->checkpoints[index];
    t->checkpoints[index] = t->checkpoints[--t->n_checkpoints];
    t->snapshot_bytes -= size_of_checkpoint(t, node->end);
    free(node->snapshot);
    node->snapshot = NULL;
    node->lasting = false;
    prune(t, node);
}

static bool any_checkpoint(const prefix_tree *t, const prefix_node *node)
{
    return node != t->pinned;
}

static bool takes_memory(const prefix_tree *t, const prefix_node *node)
{
    return any_checkpoint(t, node) && !needs_no_snapshot(t, node->end);
}

static bool is_leaf(const prefix_tree *t, const prefix_node *node)
{
    return any_checkpoint(t, node) && !node->first_child;
}

static bool is_idle_leaf(const prefix_tree *t, const prefix_node *node)
{
    int page = node->page >= 0 ? node->page : node->parent->page;
    return is_leaf(t, node) && page >= 0 && !engine_page_is_shared(t->engine, page);
}

static bool drop_oldest(prefix_tree *t, bool (*may_go)(const prefix_tree *, const prefix_node *))
{
    size_t oldest = t->n_checkpoints;
    for (size_t i = 0; i < t->n_checkpoints; i++)
        if (may_go(t, t->checkpoints[i]) &&
            (oldest == t->n_checkpoints ||
             t->checkpoints[i]->last_used < t->checkpoints[oldest]->last_used))
            oldest = i;
    if (oldest == t->n_checkpoints)
        return false;
    drop_checkpoint(t, oldest);
    return true;
}

/* A sequence keeps the pages that it uses, whatever the tree lets go. */
static bool release_pages(void *tree)
{
    return drop_oldest(tree, is_idle_leaf) || drop_oldest(tree, is_leaf);
}

void prefix_tree_init(prefix_tree *t, engine *e, uint64_t snapshot_limit)
{
    *t = (prefix_tree){.engine = e, .root = {.page = -1}, .snapshot_limit = snapshot_limit};
    t->pages_suffice = pages_suffice(&engine_model(e)->plan);
    engine_set_reclaimer(e, (page_reclaimer){release_pages, t});
}

void prefix_tree_free(prefix_tree *t)
{
    while (t->n_checkpoints > 0)
        drop_checkpoint(t, t->n_checkpoints - 1);
    free(t->checkpoints);
    engine_set_reclaimer(t->engine, (page_reclaimer){0});
}

prefix_match prefix_tree_match(prefix_tree *t, prefix text, int n_tokens)
{
    prefix_match match = {&t->root, &t->root};
    for (const prefix_node *parent = NULL; parent != match.last_page;) {
        parent = match.last_page;
        for (prefix_node *node = parent->first_child; node; node = node->next_sibling) {
            if (!is_along(node, text, n_tokens))
                continue;
            if (node->page >= 0)
                match.last_page = node;
            if (node->snapshot && node->end > match.checkpoint->end)
                match.checkpoint = node;
        }
    }
    return match;
}

bool prefix_tree_lend_pages(const prefix_node *node, int n_pages, sequence *s, error *err)
{
    int *pages = calloc((size_t)n_pages + 1, sizeof *pages);
    if (!pages)
        return error_no_memory(err);
    for (; node->parent; node = node->parent)
        if (node->end <= n_pages * PAGE_TOKENS)
            pages[node->parent->end / PAGE_TOKENS] = node->page;
    bool ok = sequence_roll_back(s, 0, err);
    for (int i = 0; ok && i < n_pages; i++)
        ok = sequence_add_shared_page(s, pages[i], err);
    free(pages);
    return ok;
}

bool prefix_tree_resume(prefix_tree *t, prefix_node *checkpoint, sequence *s, error *err)
{
    checkpoint->last_used = ++t->clock;
    t->pinned = checkpoint; /* restoring may need a page, and that may evict */
    const uint8_t *snapshot = needs_no_snapshot(t, checkpoint->end) ? NULL : checkpoint->snapshot;
    bool ok = prefix_tree_lend_pages(checkpoint, checkpoint->end / PAGE_TOKENS, s, err) &&
              sequence_restore(s, checkpoint->end, snapshot, err);
    t->pinned = NULL;
    return ok;
}

static prefix_node *child_ending(prefix_node *parent, sequence *s, prefix text, int end)
{
    prefix_node *node = parent->first_child;
    while (node && !(node->end == end && is_along(node, text, end)))
        node = node->next_sibling;
    if (node)
        return node;
    node = calloc(1, sizeof *node);
    if (!node)
        return NULL;
    node->parent = parent;
    node->end = end;
    node->input_key = text.input_key;
    node->page = end % PAGE_TOKENS ? -1 : sequence_share_page(s, parent->end / PAGE_TOKENS);
    memcpy(node->tokens, text.tokens + parent->end,
           (size_t)(end - parent->end) * sizeof *text.tokens);
    node->next_sibling = parent->first_child;
    parent->first_child = node;
    return node;
}

static bool add_snapshot(prefix_tree *t, prefix_node *node, sequence *s, error *err)
{
    size_t size = size_of_checkpoint(t, node->end);
    uint8_t *snapshot = pages_malloc(size + 1);
    bool has_room = snapshot && array_reserve(&t->checkpoints, &t->checkpoints_capacity,
                                              t->n_checkpoints + 1, sizeof(prefix_node *));
    if (!has_room || (size > 0 && !sequence_save(s, node->end, snapshot, err))) {
        free(snapshot);
        prune(t, node);
        return !has_room;
    }
    node->snapshot = snapshot;
    t->checkpoints[t->n_checkpoints++] = node;
    t->snapshot_bytes += size;
    while (t->snapshot_bytes > t->snapshot_limit && drop_oldest(t, takes_memory)) {
    }
    return true;
}

/* A lack of memory leaves it out. */
static void add_page_checkpoint(prefix_tree *t, prefix_node *node)
{
    if (node->snapshot || !array_reserve(&t->checkpoints, &t->checkpoints_capacity,
                                         t->n_checkpoints + 1, sizeof(prefix_node *)))
        return;
    node->snapshot = malloc(1);
    node->lasting = true;
    if (node->snapshot)
        t->checkpoints[t->n_checkpoints++] = node;
}

bool prefix_tree_keep(prefix_tree *t, sequence *s, prefix text, int length, bool lasting,
                      error *err)
{
    prefix_node *node = &t->root;
    while (node->end < length) {
        prefix_node *child = child_ending(node, s, text, MIN_OF(node->end + PAGE_TOKENS, length));
        if (!child) {
            prune(t, node);
            return true;
        }
        node = child;
        if (needs_no_snapshot(t, node->end)) {
            add_page_checkpoint(t, node);
            node->last_used = t->clock;
        }
    }
    node->last_used = ++t->clock;
    node->lasting = node->lasting || lasting;
    return length == 0 || node->snapshot || add_snapshot(t, node, s, err);
}

static bool is_ancestor(const prefix_node *node, const prefix_node *of)
{
    while (of->end > node->end)
        of = of->parent;
    return of == node;
}

void prefix_tree_thin(prefix_tree *t, prefix text, int n_tokens, int from, int to,
                      void (*dropped)(void *context, int end), void *context)
{
    prefix_match match = prefix_tree_match(t, text, n_tokens);
    /* The last checkpoint stays, and with it the path that is_ancestor() walks. */
    to = MIN_OF(to, match.checkpoint->end);
    for (size_t i = t->n_checkpoints; i-- > 0;) {
        const prefix_node *node = t->checkpoints[i];
        if (node->lasting || node->end < from || node->end >= to ||
            !is_along(node, text, n_tokens) || !is_ancestor(node->parent, match.checkpoint))
            continue;
        dropped(context, node->end);
        drop_checkpoint(t, i);
    }
}
