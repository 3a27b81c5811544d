/* From the options to a running engine, for every command that loads a model. */
#ifndef RORQUAL_CLI_CORE_STARTUP_H
#define RORQUAL_CLI_CORE_STARTUP_H

#include "cli/core/options.h"
#include "engine/scheduler.h"

engine_options startup_engine_options(const options *o);

/* Warnings go to standard error. */
scheduler_options startup_scheduler_options(const options *o);

/* engine_open() with a progress bar, and a line that names the model and the device. */
bool startup_open_engine(const model *m, engine_options settings, engine **out, error *err);

typedef struct {
    char text[24];
} size_text;

/* Such as "80.8 GiB". */
size_text size_show(uint64_t bytes);

#endif
