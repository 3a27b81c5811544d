/* Generated models, and engines and schedulers on them. Any failure stops the test. */
#ifndef RORQUAL_TESTS_ENGINES_H
#define RORQUAL_TESTS_ENGINES_H

#include "engine/scheduler.h"
#include "support/testing.h"
#include "synth/model_file.h"

/* Writes the model to scratch_path(name), and returns that. */
const char *write_model(const char *name, synth_options options);
model *open_model(const char *name, synth_options options);

/* On the CPU, and on one thread unless the options say otherwise. */
engine *open_engine(const model *m, engine_options options);
/* The least memory that holds one context, so that there is no page to spare. */
engine_options with_least_memory(const model *m, engine_options options);
scheduler *open_scheduler(engine *e, scheduler_options options);

/* Ordinary tokens of every generated model. */
void draw_tokens(uint64_t seed, int32_t *tokens, int n);

enum { REPLY_MAX_TOKENS = 640 };

/* Records all that a request was told. Log-probabilities show a state that is off by a bit. */
typedef struct {
    int32_t tokens[REPLY_MAX_TOKENS];
    float logprobs[REPLY_MAX_TOKENS];
    int n_tokens, n_finishes;
    request_result result;
} reply;

/* Sampled with a seed, and recorded into `out`. */
generation_request request_for(const int32_t *prompt, int n_prompt, int max_tokens, reply *out);
request_id submit(scheduler *s, generation_request request);
void run_until_idle(scheduler *s);
reply generate(scheduler *s, const int32_t *prompt, int n_prompt, int max_tokens);

/* What an engine of its own answers, with nothing cached. */
reply generate_afresh(const model *m, const int32_t *prompt, int n_prompt, int max_tokens);
void assert_same_reply(const reply *a, const reply *b);

static inline int tokens_computed(const reply *r)
{
    return r->result.n_prompt_tokens - r->result.n_cached_tokens;
}

#endif
