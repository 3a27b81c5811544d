#include "model/deepseek4/dspark.h"

#include "base/util.h"
#include "plan/build.h"

#include <stdio.h>

enum { MAX_MARKOV_RANK = 4096 };

/* Publishers differ in the prefix of the keys. */
static const char *key_prefix(const gguf *support)
{
    return gguf_find(support, "deepseek4.dspark.block_size") ? "deepseek4.dspark" : "dspark";
}

static int count_stages(const gguf *support)
{
    for (int n = 0;; n++) {
        char name[48];
        snprintf(name, sizeof name, "mtp.%d.attn_norm.weight", n);
        if (n == DSPARK_MAX_STAGES || !gguf_find_tensor(support, name))
            return n;
    }
}

static void read_shape(binder *b, const v4_shape *s, dspark_weights *w)
{
    const gguf_value *taps = binder_find(b, "target_layer_ids");
    w->n_stages = binder_find(b, "stage_count")
                      ? bind_integer(b, "stage_count", 1, DSPARK_MAX_STAGES)
                      : MAX_OF(count_stages(b->file), 1);
    w->block_rows = bind_integer(b, "block_size", 1, DECODE_ROWS - 1);
    w->noise_token = bind_integer(b, "noise_token_id", 0, s->n_vocab - 1);
    if (taps && taps->count > DSPARK_MAX_TAPS)
        binder_complain(b, "it reads more than %d of the model's layers", DSPARK_MAX_TAPS);
    w->n_taps = taps ? (int)MAX_OF(MIN_OF(taps->count, DSPARK_MAX_TAPS), 1) : 1;
    for (int i = 0; i < w->n_taps; i++)
        w->tapped_layers[i] = bind_integer_at(b, "target_layer_ids", i, 0, s->n_layers - 1);
}

bool dspark_bind(const gguf *support, const v4_shape *shape, const char *model_name,
                 dspark_weights *out, error *err)
{
    gguf_string architecture;
    if (!gguf_text(gguf_find(support, "general.architecture"), &architecture) ||
        !gguf_string_is(architecture, "deepseek4-dspark"))
        return error_set(err, ERR_BAD_MODEL,
                         "%s is not a DSpark support file, which is the drafter that %s takes",
                         support->path, model_name);
    binder b = {.file = support, .architecture = key_prefix(support), .block_name = "mtp"};
    read_shape(&b, shape, out);
    int rank = bind_integer(&b, "markov_rank", 1, MAX_MARKOV_RANK);
    out->tap_merge = bind_matrix(&b, "main_proj.weight", out->n_taps * shape->width, shape->width);
    out->tap_norm = (norm_op){bind_vector(&b, "main_norm.weight", shape->width), shape->eps};
    v4_layer_kind kind = {.swiglu_limit = shape->swiglu_limit[shape->n_layers - 1]};
    for (b.layer = 0; b.layer < out->n_stages; b.layer++)
        v4_bind_layer(&b, shape, kind, &out->stages[b.layer]);
    b.layer = out->n_stages - 1;
    out->head = v4_bind_head(&b, shape, "hc_head", "norm.weight");
    out->markov_in = bind_matrix(&b, "markov_head.markov_w1.weight", rank, shape->n_vocab);
    out->markov_out = bind_matrix(&b, "markov_head.markov_w2.weight", rank, shape->n_vocab);
    out->confidence = bind_matrix(&b, "confidence_head.proj.weight", shape->width + rank, 1);
    error cause;
    return binder_finish(&b, &cause) ||
           error_set(err, cause.code, "this support file is not for %s: %s", model_name,
                     cause.message);
}

/* A stage's window holds the main model's last positions, and during its pass the block too. */
static void keep_context(plan *p, const v4_shape *s, const dspark_weights *w, int rope,
                         const value *streams, ring_cache *windows)
{
    value taps[DSPARK_MAX_TAPS], rows[DSPARK_MAX_STAGES];
    const tensor *weights[DSPARK_MAX_STAGES];
    for (int i = 0; i < w->n_taps; i++)
        taps[i] = streams[w->tapped_layers[i]];
    for (int i = 0; i < w->n_stages; i++)
        weights[i] = w->stages[i].attention.kv;
    value merged = op_project(p, w->tap_merge, op_join(p, taps, w->n_taps, HC_STREAMS));
    op_project_many(p, weights, w->n_stages, op_norm(p, w->tap_norm, merged), rows);
    for (int i = 0; i < w->n_stages; i++)
        windows[i] = op_kv_store(p, w->stages[i].attention.kv_norm, rope,
                                 s->window_tokens + w->block_rows, rows[i]);
}

/* Row i's logits depend on the token that row i - 1 proposes. Every round works on all rows, for
 * the same weight bytes as one, and settles one more of them. */
static void propose(plan *p, const v4_weights *base, const dspark_weights *w, value streams)
{
    hc_pre_op head = w->head;
    head.norm.weight = NULL;
    value pair[2] = {op_hc_pre(p, head, streams).x};
    value plain = op_project(p, base->output, op_norm(p, w->head.norm, pair[0]));
    value logits = NO_VALUE, tokens = NO_VALUE;
    for (int round = 0; round < w->block_rows; round++) {
        pair[1] = op_embed_after(p, (embed_op){w->markov_in, 1}, tokens);
        logits = op_add(p, plain, op_project(p, w->markov_out, pair[1]));
        tokens = op_argmax(p, logits);
    }
    p->drafter.logits = plan_keep(p, logits);
    p->drafter.tokens = plan_keep(p, tokens);
    p->drafter.confidence = plan_keep(p, op_project(p, w->confidence, op_join(p, pair, 2, 1)));
}

void dspark_forward(plan *p, const v4_shape *shape, const v4_weights *base, const dspark_weights *w,
                    int rope, const value *streams)
{
    ring_cache windows[DSPARK_MAX_STAGES];
    p->layer = shape->n_layers;
    keep_context(p, shape, w, rope, streams, windows);
    plan_start_drafter(
        p, (plan_drafter){.name = "DSpark", .n_rows = w->block_rows, .filler = w->noise_token});
    value block = op_embed(p, (embed_op){base->embedding, HC_STREAMS});
    for (int i = 0; i < w->n_stages; i++) {
        p->layer = shape->n_layers + i;
        block = v4_layer_forward(p, shape, &w->stages[i], rope, &windows[i], block);
    }
    propose(p, base, w, block);
}
