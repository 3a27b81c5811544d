/* What engine_options.draft means. Unless it is "off", the scheduler drafts by prompt lookup, and
 * unless it is "lookup", also with the drafter of the model's plan, which is added here. */
#ifndef RORQUAL_ENGINE_DRAFT_SETUP_H
#define RORQUAL_ENGINE_DRAFT_SETUP_H

#include "engine/engine.h"

typedef enum { DRAFT_AUTO, DRAFT_OFF, DRAFT_LOOKUP, DRAFT_FILE } draft_mode;

draft_mode draft_mode_of(const engine_options *options);

typedef struct {
    char text[sizeof(error) + 64]; /* for the log: which drafter, or why not; may be empty */
} draft_note;

/* Call this before engine_open() or engine_plan_memory(), with the same options. It fails only if
 * a file that `draft` names cannot be used. Auto takes the model's own drafter, or else
 * `draft_found`, if that belongs to the model and there is memory to spare for it. */
bool draft_setup(model *m, const engine_options *options, draft_note *note, error *err);

#endif
