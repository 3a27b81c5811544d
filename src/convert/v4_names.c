#include "convert/v4_names.h"

#include "base/util.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NAME_ROOM = 256, MAX_NUMBER = 65535 };

/* Where a name is used. */
enum {
    TOP = 1,
    LAYER = 2,
    DSPARK_FIRST = 4,
    DSPARK_LAST = 8,
    OLD_HEAD = 16,
    STAGE = 32,
    BLOCK = LAYER | STAGE,
    DRAFT_END = DSPARK_LAST | OLD_HEAD,
    ANY_DRAFT = STAGE | DSPARK_FIRST | DRAFT_END,
};

/* transformers has its own names, and by default saves a mix of those and DeepSeek's. In order. */
static const char *const respellings[][2] = {
    {"self_attn.", "attn."},
    {"mlp.", "ffn."},
    {"compressor.indexer.scorer.", "indexer."},
    {"compressor.indexer.q_b_proj", "indexer.wq_b"},
    {"compressor.indexer.", "indexer.compressor."},
    {"compressor.kv_norm", "compressor.norm"},
    {"compressor.gate_proj", "compressor.wgate"},
    {"position_bias", "ape"},
    {"attn.norm", "attn.kv_norm"},
    {"attn.sinks", "attn.attn_sink"},
    {"kv_proj", "wkv"},
    {"q_a_norm", "q_norm"},
    {"q_a_proj", "wq_a"},
    {"q_b_proj", "wq_b"},
    {"o_a_proj", "wo_a"},
    {"o_b_proj", "wo_b"},
    {"input_layernorm", "attn_norm"},
    {"post_attention_layernorm", "ffn_norm"},
    {"attn_hc.", "hc_attn_"},
    {"ffn_hc.", "hc_ffn_"},
    {"hc_head.hc_", "hc_head_"},
    {"e_score_correction_bias", "bias"},
    {"gate_up_proj", "w1_w3"},
    {"gate_proj", "w1"},
    {"up_proj", "w3"},
    {"down_proj", "w2"},
    {"embed_tokens", "embed"},
    {"lm_head", "head"},
};

/* Without ".weight", and without an expert's number. */
static const struct {
    unsigned places;
    const char *stored, *gguf; /* NULL if it is the same */
} names[] = {
    {TOP, "embed", "token_embd"},
    {TOP, "head", "output"},
    {TOP, "norm", "output_norm"},
    {TOP, "hc_head_fn", "output_hc_fn"},
    {TOP, "hc_head_base", "output_hc_base"},
    {TOP, "hc_head_scale", "output_hc_scale"},
    {BLOCK, "hc_attn_fn", NULL},
    {BLOCK, "hc_attn_base", NULL},
    {BLOCK, "hc_attn_scale", NULL},
    {BLOCK, "hc_ffn_fn", NULL},
    {BLOCK, "hc_ffn_base", NULL},
    {BLOCK, "hc_ffn_scale", NULL},
    {BLOCK, "attn_norm", NULL},
    {BLOCK, "ffn_norm", NULL},
    {BLOCK, "attn.q_norm", "attn_q_a_norm"},
    {BLOCK, "attn.kv_norm", "attn_kv_a_norm"},
    {BLOCK, "attn.attn_sink", "attn_sinks"},
    {BLOCK, "attn.wq_a", "attn_q_a"},
    {BLOCK, "attn.wq_b", "attn_q_b"},
    {BLOCK, "attn.wkv", "attn_kv"},
    {BLOCK, "attn.wo_a", "attn_output_a"},
    {BLOCK, "attn.wo_b", "attn_output_b"},
    {LAYER, "attn.compressor.wkv", "attn_compressor_kv"},
    {LAYER, "attn.compressor.wgate", "attn_compressor_gate"},
    {LAYER, "attn.compressor.ape", "attn_compressor_ape"},
    {LAYER, "attn.compressor.norm", "attn_compressor_norm"},
    {LAYER, "attn.indexer.wq_b", "indexer.attn_q_b"},
    {LAYER, "attn.indexer.weights_proj", "indexer.proj"},
    {LAYER, "attn.indexer.compressor.wkv", "indexer_compressor_kv"},
    {LAYER, "attn.indexer.compressor.wgate", "indexer_compressor_gate"},
    {LAYER, "attn.indexer.compressor.ape", "indexer_compressor_ape"},
    {LAYER, "attn.indexer.compressor.norm", "indexer_compressor_norm"},
    {LAYER, "ffn.gate.tid2eid", "ffn_gate_tid2eid"},
    {BLOCK, "ffn.gate", "ffn_gate_inp"},
    {BLOCK, "ffn.gate.bias", "exp_probs_b.bias"},
    {BLOCK, "ffn.shared_experts.w1", "ffn_gate_shexp"},
    {BLOCK, "ffn.shared_experts.w3", "ffn_up_shexp"},
    {BLOCK, "ffn.shared_experts.w2", "ffn_down_shexp"},
    {BLOCK, "ffn.experts.w1", "ffn_gate_exps"},
    {BLOCK, "ffn.experts.w3", "ffn_up_exps"},
    {BLOCK, "ffn.experts.w2", "ffn_down_exps"},
    {DSPARK_FIRST, "main_proj", NULL},
    {DSPARK_FIRST, "main_norm", NULL},
    {DSPARK_LAST, "markov_head.markov_w1", NULL},
    {DSPARK_LAST, "markov_head.markov_w2", NULL},
    {DSPARK_LAST, "confidence_head.proj", NULL},
    {DRAFT_END, "norm", NULL},
    {DRAFT_END, "hc_head_fn", NULL},
    {DRAFT_END, "hc_head_base", NULL},
    {DRAFT_END, "hc_head_scale", NULL},
    {OLD_HEAD, "e_proj", NULL},
    {OLD_HEAD, "h_proj", NULL},
    {OLD_HEAD, "enorm", NULL},
    {OLD_HEAD, "hnorm", NULL},
};

static const char *after(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0 ? text + strlen(start) : NULL;
}

/* What follows `start`, a number and a dot; or NULL. */
static const char *after_number(const char *text, const char *start, int *number)
{
    char *end;
    text = after(text, start);
    if (!text || !isdigit((unsigned char)*text))
        return NULL;
    long parsed = strtol(text, &end, 10);
    if (*end != '.' || parsed > MAX_NUMBER)
        return NULL;
    *number = (int)parsed;
    return end + 1;
}

static void respell(char name[NAME_ROOM], const char *from, const char *to)
{
    char changed[NAME_ROOM];
    const char *at = strstr(name, from);
    if (!at)
        return;
    snprintf(changed, sizeof changed, "%.*s%s%s", (int)(at - name), name, to, at + strlen(from));
    memcpy(name, changed, sizeof changed);
}

static void spell(size_t row, unsigned place, int layer, char out[64])
{
    char prefix[16] = "";
    const char *name = names[row].gguf ? names[row].gguf : names[row].stored;
    if (place != TOP)
        snprintf(prefix, sizeof prefix, "%s.%d.", place == LAYER ? "blk" : "mtp", layer);
    snprintf(out, 64, "%s%s%s", prefix, name, strstr(name, ".bias") ? "" : ".weight");
}

static bool look_up(const char *stored, unsigned place, int layer, char out[64])
{
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if ((names[i].places & place) && strcmp(names[i].stored, stored) == 0) {
            spell(i, place, layer, out);
            return true;
        }
    return false;
}

static const char *without_model(const char *name)
{
    return after(name, "model.") ? after(name, "model.") : name;
}

bool v4_is_draft(const char *stored_name)
{
    return after(without_model(stored_name), "mtp.") != NULL;
}

bool v4_translate(const char *stored_name, v4_name *out)
{
    *out = (v4_name){.expert = ALL_MATRICES};
    int layer = 0;
    const char *whole = without_model(stored_name);
    const char *local = after_number(whole, v4_is_draft(whole) ? "mtp." : "layers.", &layer);
    unsigned place = !local ? TOP : v4_is_draft(whole) ? ANY_DRAFT : LAYER;
    char name[NAME_ROOM], unnumbered[NAME_ROOM];
    snprintf(name, sizeof name, "%s", local ? local : whole);
    char *dot = strrchr(name, '.');
    if (dot && strcmp(dot, ".weight") == 0)
        *dot = '\0';
    for (size_t i = 0; i < COUNT_OF(respellings); i++)
        respell(name, respellings[i][0], respellings[i][1]);
    const char *part = after_number(name, "ffn.experts.", &out->expert);
    snprintf(unnumbered, sizeof unnumbered, "%s%.200s", part ? "ffn.experts." : "",
             part ? part : name);
    if (strcmp(unnumbered, "ffn.experts.w1_w3") == 0)
        return look_up("ffn.experts.w1", place, layer, out->text) &&
               look_up("ffn.experts.w3", place, layer, out->second);
    return look_up(unnumbered, place, layer, out->text);
}

bool v4_draft_needs(bool is_dspark, int stage, int n_stages, int index, v4_name *out)
{
    unsigned places = STAGE | OLD_HEAD;
    if (is_dspark)
        places =
            STAGE | (stage == 0 ? DSPARK_FIRST : 0) | (stage + 1 == n_stages ? DSPARK_LAST : 0);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if ((names[i].places & places) && index-- == 0) {
            spell(i, STAGE, stage, out->text);
            return true;
        }
    return false;
}
