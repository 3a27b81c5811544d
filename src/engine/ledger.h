/* Divides a memory budget between weights, scratch, context and the prefix cache. */
#ifndef RORQUAL_ENGINE_LEDGER_H
#define RORQUAL_ENGINE_LEDGER_H

#include "engine/engine.h"

/* As engine_plan_memory(), on a back end that is open. */
bool ledger_plan(backend *b, const model *m, const engine_options *options, memory_plan *out,
                 error *err);

#endif
