/* A batch of segments becomes a step: its rows, its submission, and its tokens. */
#include "base/util.h"
#include "engine/engine_private.h"

#include <assert.h>
#include <string.h>

static flat_batch *start_batch(engine *e, bool prefill)
{
    flat_batch *b = e->last = &e->batches[prefill];
    b->step = (step){prefill, .rows = b->rows, .outputs = b->outputs,
                     .inputs = (const void *const *)b->inputs};
    e->n_outputs = 0;
    return b;
}

size_t segment_input_bytes(const plan *p)
{
    size_t size_bytes = 0;
    for (int i = 0; i < p->n_inputs - SAMPLE_INPUTS; i++)
        size_bytes += sizeof(float) * p->values[p->inputs[i]].width;
    return size_bytes;
}

static void add_row(const plan *p, flat_batch *b, step_row row, bool is_output, const float *inputs)
{
    step *s = &b->step;
    for (int i = 0; inputs && i < p->n_inputs - SAMPLE_INPUTS; i++) {
        size_t width = (size_t)p->values[p->inputs[i]].width;
        memcpy((float *)b->inputs[i] + s->n_rows * width, inputs, width * sizeof *inputs);
        inputs += width;
    }
    if (is_output)
        b->outputs[s->n_outputs++] = s->n_rows;
    b->rows[s->n_rows++] = row;
}

static bool add_segment(engine *e, const segment *f, flat_batch *b, error *err)
{
    const backend_limits *limits = &e->memory.limits;
    const step *s = &b->step;
    int most_rows =
        s->prefill ? limits->n_rows - s->n_rows : MIN_OF(ROLLBACK_ROWS, DECODE_ROWS - s->n_rows);
    if (f->n_tokens < 1 || f->n_tokens > most_rows || f->n_outputs < 0 ||
        f->n_outputs > MIN_OF(f->n_tokens, limits->n_outputs - s->n_outputs))
        return error_set(err, ERR_INPUT, "a step takes 1 to %d tokens, and gives up to %d outputs",
                         most_rows, MIN_OF(most_rows, limits->n_outputs));
    if (!f->inputs && segment_input_bytes(&e->model->plan) > 0)
        return error_set(err, ERR_INPUT, "this model needs inputs beside its tokens");
    sequence *q = f->sequence;
    if (!engine_check_tokens(e, f->tokens, f->n_tokens, err) ||
        !sequence_reserve(q, q->length + f->n_tokens, err))
        return false;
    for (int i = 0; i < f->n_tokens; i++) {
        step_row row = {q->sequence_id, q->length + i, f->tokens[i],
                        s->prefill ? sequence_checkpoint_at(q, q->length + i) : 0};
        add_row(&e->model->plan, b, row, i >= f->n_tokens - f->n_outputs, f->inputs);
    }
    return true;
}

/* Returns false. */
static bool abandon(const step_batch *b)
{
    /* A prefill's first layers may have moved their rings on. */
    for (int i = 0; b->prefill && i < b->n_segments; i++)
        sequence_roll_back(b->segments[i].sequence, 0, &(error){0});
    return false;
}

int engine_skippable(const engine *e, int n_tokens)
{
    const plan *p = &e->model->plan;
    int n_skippable = p->tail_layer && !e->runner.group ? n_tokens - p->tail_reach : 0;
    return n_skippable >= PAGE_TOKENS ? n_skippable : 0; /* fewer are not worth a step */
}

/* The layer before which the step ends, or 0. */
static int end_layer_of(const engine *e, const step_batch *b)
{
    const plan *p = &e->model->plan;
    bool skips = b->prefill && b->n_segments == 1 && b->segments->n_outputs == 0 &&
                 !e->runner.group && b->n_following >= p->tail_reach;
    return skips ? p->tail_layer : 0;
}

bool engine_submit(engine *e, const step_batch *b, error *err)
{
    assert(b->n_segments >= 1);
    flat_batch *flat = start_batch(e, b->prefill);
    flat->source = b;
    int all_lengths = 0;
    for (const segment *f = b->segments; f < b->segments + b->n_segments; f++) {
        if (!add_segment(e, f, flat, err))
            return false;
        all_lengths += f->sequence->length + f->n_tokens;
    }
    if (b->prefill && all_lengths > engine_context_tokens(e))
        return error_set(err, ERR_INPUT, "the prompts of a step must together fit the context");
    int end_layer = end_layer_of(e, b), n_layers = end_layer ? end_layer : e->model->n_layers;
    int n_pauses = b->pause && b->prefill && !e->runner.group ? n_layers - 1 : 0;
    for (int layer = 0; layer < n_pauses; layer++) {
        if (!runner_submit(&e->runner, (pass_part){PASS_MAIN, layer, layer + 1}, &flat->step,
                           err) ||
            !runner_wait(&e->runner, err))
            return abandon(b);
        b->pause(b->context);
    }
    e->last = flat;
    return runner_submit(&e->runner, (pass_part){PASS_MAIN, n_pauses, end_layer}, &flat->step,
                         err) ||
           abandon(b);
}

static void set_draw(engine *e, int output, const token_draw *how)
{
    size_t n_words = DIV_UP((size_t)e->model->n_vocab, 32);
    e->params[output] = how ? how->params : (sample_params){0};
    e->params[output].is_masked = how && how->allowed;
    if (e->params[output].is_masked)
        memcpy(e->masks + output * n_words, how->allowed, n_words * sizeof *e->masks);
}

static bool sample(engine *e, int n_outputs, bool sends_masks, error *err)
{
    const plan *p = &e->model->plan;
    const void *inputs[PLAN_MAX_INPUTS] = {0};
    inputs[p->n_inputs - SAMPLE_INPUTS] = e->params;
    inputs[p->n_inputs - SAMPLE_INPUTS + 1] = sends_masks ? e->masks : NULL;
    step s = e->last->step;
    s.n_rows = n_outputs;
    s.inputs = inputs;
    region tokens = {REGION_VALUE, p->token, 0, n_outputs * sizeof *e->tokens};
    return (n_outputs == 0 ||
            runner_submit(&e->runner, (pass_part){.pass = PASS_SAMPLE}, &s, err)) &&
           runner_wait(&e->runner, err) && runner_read(&e->runner, tokens, e->tokens, err);
}

bool engine_collect(engine *e, const token_draw *draws, error *err)
{
    const step_batch *b = e->last->source;
    int n_outputs = e->last->step.n_outputs;
    bool any_mask = false;
    assert(!draws || n_outputs <= DECODE_ROWS);
    for (int i = 0; i < n_outputs; i++) {
        set_draw(e, i, draws ? &draws[i] : NULL);
        any_mask |= e->params[i].is_masked;
    }
    if (!sample(e, n_outputs, any_mask, err))
        return abandon(b);
    e->n_outputs = n_outputs;
    bool commits = !b->prefill && plan_is_recurrent(&e->model->plan);
    for (const segment *f = b->segments; f < b->segments + b->n_segments; f++) {
        sequence *q = f->sequence;
        q->length += f->n_tokens;
        if (end_layer_of(e, b))
            q->whole_from = q->length + e->model->plan.tail_reach;
        q->shortest = MAX_OF(q->shortest, q->length - (commits ? f->n_tokens : ROLLBACK_ROWS));
    }
    return true;
}

bool engine_step(engine *e, bool prefill, const segment *segments, int n_segments, error *err)
{
    step_batch b = {prefill, segments, .n_segments = n_segments};
    return engine_submit(e, &b, err) && engine_collect(e, NULL, err);
}

static region logits_of(const engine *e, int output)
{
    size_t row_bytes = (size_t)e->model->n_vocab * sizeof(float);
    return (region){REGION_VALUE, e->model->plan.logits, output * row_bytes, row_bytes};
}

/* The other outputs are drawn again too, to the same tokens. */
bool engine_redraw(engine *e, int output, const token_draw *how, const float *logits, error *err)
{
    assert(output < e->n_outputs && e->n_outputs <= DECODE_ROWS);
    set_draw(e, output, how);
    return (!logits || runner_write(&e->runner, logits_of(e, output), logits, err)) &&
           sample(e, e->n_outputs, how->allowed, err);
}

bool engine_token(const engine *e, int output, int32_t *out, error *err)
{
    assert(output >= 0 && output < e->n_outputs);
    *out = e->tokens[output];
    if (*out == SAMPLE_NONE_ALLOWED)
        return error_set(err, ERR_INPUT,
                         "no token can come next: the constraints and logit_bias rule out all");
    return *out >= 0 ||
           error_set(err, ERR_BAD_MODEL,
                     "the model gave a logit that is not a finite number at position %d; "
                     "`rorqual check` tells whether the device or the file is at fault, and "
                     "--backend cpu avoids the device",
                     e->last->rows[e->last->outputs[output]].position);
}

bool engine_logits(engine *e, int output, float *out, error *err)
{
    return engine_token(e, output, &(int32_t){0}, err) &&
           runner_read(&e->runner, logits_of(e, output), out, err);
}

bool engine_read_value(engine *e, value v, int n_rows, void *out, error *err)
{
    size_t row_bytes = (size_t)e->model->plan.values[v].width * sizeof(float);
    return runner_read(&e->runner, (region){REGION_VALUE, v, 0, n_rows * row_bytes}, out, err);
}

bool engine_draft(engine *e, const draft_segment *segments, int n_segments, error *err)
{
    const plan *p = &e->model->plan;
    const plan_drafter *d = &p->drafter;
    assert(d->name && n_segments >= 1 && n_segments * d->n_rows <= DECODE_ROWS);
    flat_batch *b = start_batch(e, false);
    for (const draft_segment *f = segments; f < segments + n_segments; f++) {
        sequence *q = f->sequence;
        int start = q->length + f->n_ahead;
        assert(f->n_ahead + d->n_rows <= ROLLBACK_ROWS);
        if (!engine_check_tokens(e, &f->token, 1, err) ||
            !sequence_reserve(q, start + d->n_rows, err))
            return false;
        /* Its rows take ring rows, as those of any step do. */
        q->shortest = MAX_OF(q->shortest, start + d->n_rows - ROLLBACK_ROWS);
        for (int i = 0; i < d->n_rows; i++)
            add_row(p, b, (step_row){q->sequence_id, start + i, i ? d->filler : f->token, 0}, true,
                    NULL);
    }
    return runner_submit(&e->runner, (pass_part){.pass = PASS_DRAFT}, &b->step, err) &&
           runner_wait(&e->runner, err);
}
