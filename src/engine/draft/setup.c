#include "engine/draft/setup.h"

#include "base/util.h"
#include "runtime/offload/host_tier.h"

#include <stdio.h>
#include <string.h>

/* Auto gives up context for a drafter only down to this, or to half of what it was. */
enum { AMPLE_CONTEXT = 131072 };

draft_mode draft_mode_of(const engine_options *options)
{
    const char *draft = options->draft ? options->draft : "auto";
    return strcmp(draft, "auto") == 0     ? DRAFT_AUTO
           : strcmp(draft, "off") == 0    ? DRAFT_OFF
           : strcmp(draft, "lookup") == 0 ? DRAFT_LOOKUP
                                          : DRAFT_FILE;
}

/* Each draft brings misses of its own, and the drafter takes from the cache. That pays only while
 * most experts are cached, and no miss waits for a disk. */
static bool streams_fast(const model *m, const memory_plan *p)
{
    return !device_uses_host_memory(&p->device) && 2 * p->cache_bytes >= p->streamed_bytes &&
           host_tier_share(m->file->fd, (double)p->streamed_bytes) >= 1;
}

static const char cache_needs_it[] = "the expert cache needs the memory of a draft model";

/* With the drafter added. The plan without it fits. */
static bool can_spare(const model *m, const engine_options *options, const memory_plan *without,
                      error *why)
{
    memory_plan with;
    bool fits = engine_plan_memory(m, options, &with, why);
    if (!fits && why->code != ERR_MEMORY)
        return false;
    int least_context = MIN_OF(DIV_UP(without->limits.max_tokens, 2), AMPLE_CONTEXT);
    /* Hybrid mode must not come with the drafter, since it changes a reply's last bits. */
    if (fits && without->cache_bytes &&
        (!streams_fast(m, &with) || with.limits.rounding != without->limits.rounding))
        return error_set(why, ERR_MEMORY, "%s", cache_needs_it);
    return (fits && (with.cache_bytes > 0) == (without->cache_bytes > 0) &&
            with.limits.max_tokens >= least_context) ||
           error_set(why, ERR_MEMORY, "there is no memory to spare for %s beside the model",
                     m->plan.drafter.name);
}

static bool try_drafter(model *m, const engine_options *options, draft_note *note, error *err)
{
    const char *path = m->has_own_drafter ? NULL : options->draft_found;
    memory_plan without;
    error why;
    /* If the model itself cannot run, engine_open() will say so. */
    if (!(m->has_own_drafter || path) || !engine_plan_memory(m, options, &without, &why))
        return true;
    if (without.cache_bytes > 0 && !streams_fast(m, &without))
        error_format(&why, ERR_MEMORY, "%s", cache_needs_it);
    else if (model_add_drafter(m, path, &why) && can_spare(m, options, &without, &why))
        return true;
    snprintf(note->text, sizeof note->text, "drafting by prompt lookup only: %s", why.message);
    return !m->plan.drafter.name || model_drop_drafter(m, err);
}

bool draft_setup(model *m, const engine_options *options, draft_note *note, error *err)
{
    draft_mode mode = draft_mode_of(options);
    note->text[0] = 0;
    if (mode == DRAFT_FILE && !model_add_drafter(m, options->draft, err)) {
        error cause = *err;
        if (cause.code == ERR_IO) /* perhaps a misspelt word */
            error_format(err, ERR_IO, "--draft takes auto, off, lookup or a support file: %s",
                         cause.message);
        return false;
    }
    if (mode == DRAFT_AUTO && !try_drafter(m, options, note, err))
        return false;
    if (m->plan.drafter.name)
        snprintf(note->text, sizeof note->text, "drafting by prompt lookup and with %s%s%s",
                 m->plan.drafter.name, m->draft_file ? " from " : "",
                 m->draft_file ? m->draft_file->path : "");
    return true;
}
