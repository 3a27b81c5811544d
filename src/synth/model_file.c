#include "synth/model_file.h"

#include "base/util.h"
#include "synth/gguf_writer.h"

#include <math.h>
#include <stdio.h>

enum { ROTARY = 64, INDEX_WIDTH = 128, STREAMS = 4, HASH_LAYERS = 3 };

typedef struct {
    const char *name;
    int n_layers, width, n_vocab, n_heads, head_width, query_rank, n_groups, output_rank;
    int n_experts, n_used, expert_width, n_index_heads, top_k;
    int n_leading_layers, leading_ratio; /* after them the ratio is 4 and 128 by turns */
    float route_scale;
} dimensions;

static const dimensions shapes[] = {
    [SYNTH_MICRO] = {"DeepSeek V4 Micro", 4, 256, 512, 8, 512, 256, 2, 128, 8, 6, 256, 16, 32, 2, 0,
                     1.5F},
    [SYNTH_TINY] = {"DeepSeek V4 Tiny", 6, 512, 1024, 8, 512, 256, 2, 256, 16, 6, 256, 16, 32, 2, 0,
                    1.5F},
    [SYNTH_FLASH] = {"DeepSeek V4 Flash", 43, 4096, 129280, 64, 512, 1024, 8, 1024, 256, 6, 2048,
                     64, 512, 2, 0, 1.5F},
    [SYNTH_PRO] = {"DeepSeek V4 Pro", 61, 7168, 129280, 128, 512, 1536, 16, 1024, 384, 6, 3072, 64,
                   1024, 2, 128, 2.5F},
    [SYNTH_SPECK] = {"DeepSeek V4 Speck", 2, 32, 512, 1, 128, 32, 1, 32, 4, 2, 32, 16, 8, 0, 0,
                     1.5F},
};

typedef struct {
    tensor_type gate_and_up, down, dense, plain;
} type_mix;

static const type_mix mixes[] = {
    [SYNTH_Q2] = {TYPE_IQ2_XXS, TYPE_Q2_K, TYPE_Q8_0, TYPE_F16},
    [SYNTH_Q4] = {TYPE_Q4_K, TYPE_Q4_K, TYPE_Q8_0, TYPE_F16},
    [SYNTH_MXFP4] = {TYPE_MXFP4, TYPE_MXFP4, TYPE_Q8_0, TYPE_F16},
    [SYNTH_F32] = {TYPE_F32, TYPE_F32, TYPE_F32, TYPE_F32},
    [SYNTH_F16] = {TYPE_F16, TYPE_F16, TYPE_F16, TYPE_F16},
    [SYNTH_BF16] = {TYPE_BF16, TYPE_BF16, TYPE_BF16, TYPE_BF16},
};

typedef struct {
    gguf_writer writer;
    const dimensions *d;
    type_mix types;
    char prefix[20]; /* of tensor names */
} generator;

static int ratio_of(const dimensions *d, int layer)
{
    if (layer < d->n_leading_layers)
        return d->leading_ratio;
    return layer % 2 ? 128 : 4;
}

static int hash_layers_of(const dimensions *d)
{
    return MIN_OF(HASH_LAYERS, d->n_layers - 1);
}

static void add_shape_keys(gguf_writer *w, const dimensions *d)
{
    const struct {
        const char *key;
        gguf_type type;
        double number;
    } keys[] = {
        {"block_count", GGUF_U32, d->n_layers},
        {"context_length", GGUF_U32, 1 << 20},
        {"embedding_length", GGUF_U32, d->width},
        {"vocab_size", GGUF_U32, d->n_vocab},
        {"attention.head_count", GGUF_U32, d->n_heads},
        {"attention.head_count_kv", GGUF_U32, 1},
        {"attention.key_length", GGUF_U32, d->head_width},
        {"attention.value_length", GGUF_U32, d->head_width},
        {"attention.q_lora_rank", GGUF_U32, d->query_rank},
        {"attention.output_group_count", GGUF_U32, d->n_groups},
        {"attention.output_lora_rank", GGUF_U32, d->output_rank},
        {"attention.sliding_window", GGUF_U32, 128},
        {"attention.layer_norm_rms_epsilon", GGUF_F32, 1e-6},
        {"attention.compress_rope_freq_base", GGUF_F32, 160000},
        {"attention.indexer.head_count", GGUF_U32, d->n_index_heads},
        {"attention.indexer.key_length", GGUF_U32, INDEX_WIDTH},
        {"attention.indexer.top_k", GGUF_U32, d->top_k},
        {"rope.dimension_count", GGUF_U32, ROTARY},
        {"rope.freq_base", GGUF_F32, 10000},
        {"rope.scaling.factor", GGUF_F32, 16},
        {"rope.scaling.original_context_length", GGUF_U32, 65536},
        {"rope.scaling.yarn_beta_fast", GGUF_F32, 32},
        {"rope.scaling.yarn_beta_slow", GGUF_F32, 1},
        {"expert_count", GGUF_U32, d->n_experts},
        {"expert_used_count", GGUF_U32, d->n_used},
        {"expert_shared_count", GGUF_U32, 1},
        {"expert_feed_forward_length", GGUF_U32, d->expert_width},
        {"expert_weights_scale", GGUF_F32, d->route_scale},
        {"expert_weights_norm", GGUF_BOOL, 1},
        {"hash_layer_count", GGUF_U32, hash_layers_of(d)},
        {"hyper_connection.count", GGUF_U32, STREAMS},
        {"hyper_connection.sinkhorn_iterations", GGUF_U32, 20},
        {"hyper_connection.epsilon", GGUF_F32, 1e-6},
    };
    writer_add_text(w, "general.architecture", "deepseek4");
    writer_add_text(w, "general.name", d->name);
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        char key[96];
        snprintf(key, sizeof key, "deepseek4.%s", keys[i].key);
        writer_add_number(w, key, keys[i].type, keys[i].number);
    }
    buffer ratios = {0}, limits = {0};
    for (int layer = 0; layer < d->n_layers; layer++) {
        encode_number(&ratios, GGUF_I32, ratio_of(d, layer));
        encode_number(&limits, GGUF_F32, 10);
    }
    encode_number(&ratios, GGUF_I32, 0); /* for the prediction layer, which is in another file */
    writer_add_array(w, "deepseek4.attention.compress_ratios", GGUF_I32, d->n_layers + 1, &ratios);
    writer_add_array(w, "deepseek4.swiglu_clamp_exp", GGUF_F32, d->n_layers, &limits);
}

typedef struct {
    buffer tokens, types, merges;
    int n_tokens, n_merges;
} vocabulary;

enum { TOKEN_NORMAL = 1, TOKEN_CONTROL = 3, TOKEN_USER_DEFINED = 4 };

static void add_token(vocabulary *v, const char *text, int type)
{
    encode_text(&v->tokens, text);
    encode_number(&v->types, GGUF_I32, type);
    v->n_tokens++;
}

/* In byte-level BPE, the bytes that do not print stand as the code points from 256 up. */
static void add_bytes(vocabulary *v)
{
    for (int byte = 0, next_spare = 256; byte < 256; byte++) {
        bool prints = (byte > ' ' && byte < 127) || (byte > 160 && byte != 173);
        int code = prints ? byte : next_spare++;
        char ascii[] = {(char)code, 0};
        char two_bytes[] = {(char)(0xc0 | code >> 6), (char)(0x80 | (code & 63)), 0};
        add_token(v, code < 128 ? ascii : two_bytes, TOKEN_NORMAL);
    }
}

/* Words in order of length, each merged from an earlier one and a letter. "Ġ" is a space. */
static void add_words(vocabulary *v, int end)
{
    enum { N_LETTERS = 26, N_STARTS = N_LETTERS + 1, LONGEST = 8 };
    static const char letters[] = "etaoinsrhldcumfpgwybvkxjqz";
    for (int index = N_STARTS; v->n_tokens < end; index++) {
        char tail[LONGEST + 1] = "", word[2 * LONGEST], merge[2 * LONGEST + 2];
        int at = LONGEST, start = index;
        for (; start >= N_STARTS; start = (start - N_STARTS) / N_LETTERS)
            tail[--at] = letters[(start - N_STARTS) % N_LETTERS];
        char first[] = {letters[MAX_OF(start - 1, 0)], 0};
        int length = snprintf(word, sizeof word, "%s%s", start ? first : "Ġ", tail + at);
        snprintf(merge, sizeof merge, "%.*s %c", length - 1, word, word[length - 1]);
        add_token(v, word, TOKEN_NORMAL);
        encode_text(&v->merges, merge);
        v->n_merges++;
    }
}

static void add_vocabulary(gguf_writer *w, int n_vocab)
{
    static const char *const leading[] = {"<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>",
                                          "<｜▁pad▁｜>"};
    static const char *const chat[] = {"<｜User｜>", "<｜Assistant｜>", "<think>",
                                       "</think>",   "｜DSML｜",        "<｜latest_reminder｜>"};
    vocabulary v = {0};
    for (size_t i = 0; i < COUNT_OF(leading); i++)
        add_token(&v, leading[i], TOKEN_CONTROL);
    add_bytes(&v);
    add_words(&v, n_vocab - (int)COUNT_OF(chat));
    for (size_t i = 0; i < COUNT_OF(chat); i++)
        add_token(&v, chat[i], TOKEN_USER_DEFINED);
    writer_add_text(w, "tokenizer.ggml.model", "gpt2");
    writer_add_text(w, "tokenizer.ggml.pre", "joyai-llm");
    writer_add_array(w, "tokenizer.ggml.tokens", GGUF_STRING, v.n_tokens, &v.tokens);
    writer_add_array(w, "tokenizer.ggml.token_type", GGUF_I32, v.n_tokens, &v.types);
    writer_add_array(w, "tokenizer.ggml.merges", GGUF_STRING, v.n_merges, &v.merges);
    writer_add_number(w, "tokenizer.ggml.bos_token_id", GGUF_U32, 0);
    writer_add_number(w, "tokenizer.ggml.eos_token_id", GGUF_U32, 1);
}

static tensor_recipe recipe(const generator *g, const char *stem, const char *part,
                            tensor_type type, int n_columns, int n_rows, random_spread spread)
{
    tensor_recipe t = {"", type, n_columns, n_rows, 1, spread, 0, NULL};
    snprintf(t.name, sizeof t.name, "%s%s%s%s", g->prefix, stem, part,
             strstr(part, ".bias") ? "" : ".weight");
    return t;
}

static void add_vector(generator *g, const char *stem, const char *part, int length, float mean,
                       float std)
{
    random_spread spread = {mean, std};
    writer_add_tensor(&g->writer, recipe(g, stem, part, TYPE_F32, length, 1, spread));
}

static void add_norm(generator *g, const char *stem, int length, float gain)
{
    add_vector(g, stem, "_norm", length, gain, gain / 5);
}

/* The gain is the spread of its outputs, for inputs of spread 1. */
static tensor_recipe matrix(const generator *g, const char *stem, const char *part,
                            tensor_type type, int n_columns, int n_rows, float gain)
{
    if (n_columns % type_lookup(type)->block_values != 0)
        type = TYPE_Q8_0;
    random_spread spread = {0, gain / sqrtf((float)n_columns)};
    return recipe(g, stem, part, type, n_columns, n_rows, spread);
}

static void add_matrix(generator *g, const char *stem, const char *part, tensor_type type,
                       int n_columns, int n_rows, float gain)
{
    writer_add_tensor(&g->writer, matrix(g, stem, part, type, n_columns, n_rows, gain));
}

static void add_hyper_connection(generator *g, const char *stem, int n_mixes, int n_scales)
{
    add_matrix(g, stem, "_fn", g->types.plain, STREAMS * g->d->width, n_mixes, 1);
    add_vector(g, stem, "_base", n_mixes, 0, 1.5F);
    add_vector(g, stem, "_scale", n_scales, 0.5F, 0.12F);
}

static void add_compressor(generator *g, const char *stem, int ratio, int row_width, float gain)
{
    int n_channels = ratio == 4 ? 2 * row_width : row_width;
    add_matrix(g, stem, "_ape", g->types.plain, n_channels, ratio, sqrtf((float)n_channels));
    add_matrix(g, stem, "_kv", g->types.plain, g->d->width, n_channels, 1);
    add_matrix(g, stem, "_gate", g->types.plain, g->d->width, n_channels, 1);
    add_norm(g, stem, row_width, gain);
}

/* Rounding and top-k turn a last-bit difference into a jump. The branches behind them get small
 * gains, here and in add_experts(), so that two correct kernels give close logits. */
static void add_attention(generator *g, int ratio)
{
    const dimensions *d = g->d;
    tensor_type dense = g->types.dense;
    int all_heads = d->n_heads * d->head_width, low_rank = d->n_groups * d->output_rank;
    float output_gain = sqrtf(0.42F / sqrtf((float)d->n_layers));
    add_hyper_connection(g, "hc_attn", STREAMS * (2 + STREAMS), 3);
    add_norm(g, "attn", d->width, 1);
    add_vector(g, "attn", "_sinks", d->n_heads, 3.5F, 1);
    add_matrix(g, "attn", "_q_a", dense, d->width, d->query_rank, 1.5F);
    add_norm(g, "attn_q_a", d->query_rank, 1);
    add_matrix(g, "attn", "_q_b", dense, d->query_rank, all_heads, 0.6F);
    add_matrix(g, "attn", "_kv", dense, d->width, d->head_width, 1.5F);
    add_norm(g, "attn_kv_a", d->head_width, 1.5F);
    add_matrix(g, "attn", "_output_a", dense, all_heads / d->n_groups, low_rank, output_gain);
    add_matrix(g, "attn", "_output_b", dense, low_rank, d->width, output_gain);
    if (ratio != 0)
        add_compressor(g, "attn_compressor", ratio, d->head_width, 2);
    if (ratio != 4)
        return;
    add_compressor(g, "indexer_compressor", ratio, INDEX_WIDTH, 1);
    add_matrix(g, "indexer", ".attn_q_b", g->types.plain, d->query_rank,
               d->n_index_heads * INDEX_WIDTH, 1);
    add_matrix(g, "indexer", ".proj", g->types.plain, d->width, d->n_index_heads, 1);
}

static void add_routed(generator *g, const char *stem, tensor_type type, int n_columns, int n_rows,
                       float gain)
{
    tensor_recipe t = matrix(g, stem, "_exps", type, n_columns, n_rows, gain);
    t.n_matrices = g->d->n_experts;
    t.sharing = g->writer.options->share_experts ? stem : NULL;
    writer_add_tensor(&g->writer, t);
}

static void add_experts(generator *g, bool is_hashed)
{
    const dimensions *d = g->d;
    float depth = sqrtf((float)d->n_layers);
    float input_gain = is_hashed ? 3 : 1; /* reaches the SwiGLU clamp */
    add_hyper_connection(g, "hc_ffn", STREAMS * (2 + STREAMS), 3);
    add_norm(g, "ffn", d->width, input_gain);
    add_matrix(g, "ffn_gate", "_inp", g->types.plain, d->width, d->n_experts, 1.5F / input_gain);
    if (is_hashed) {
        tensor_recipe table =
            recipe(g, "ffn_gate", "_tid2eid", TYPE_I32, d->n_used, d->n_vocab, (random_spread){0});
        table.n_experts = d->n_experts;
        writer_add_tensor(&g->writer, table);
    } else {
        add_vector(g, "exp_probs_b", ".bias", d->n_experts, 0, 0.06F);
    }
    add_matrix(g, "ffn_gate", "_shexp", g->types.dense, d->width, d->expert_width, 1 / input_gain);
    add_matrix(g, "ffn_up", "_shexp", g->types.dense, d->width, d->expert_width, 1 / input_gain);
    add_matrix(g, "ffn_down", "_shexp", g->types.dense, d->expert_width, d->width, 1.1F / depth);
    add_routed(g, "ffn_gate", g->types.gate_and_up, d->width, d->expert_width, 1);
    add_routed(g, "ffn_up", g->types.gate_and_up, d->width, d->expert_width, 1);
    add_routed(g, "ffn_down", g->types.down, d->expert_width, d->width,
               0.3F / (depth * d->route_scale));
}

bool synth_write_model(const char *path, const synth_options *options, error *err)
{
    const dimensions *d = &shapes[options->shape];
    generator g = {.writer = {.options = options}, .d = d, .types = mixes[options->weights]};
    add_shape_keys(&g.writer, d);
    add_vocabulary(&g.writer, d->n_vocab);
    add_matrix(&g, "token_embd", "", g.types.plain, d->width, d->n_vocab, sqrtf((float)d->width));
    add_hyper_connection(&g, "output_hc", STREAMS, 1);
    add_norm(&g, "output", d->width, 1);
    add_matrix(&g, "output", "", g.types.dense, d->width, d->n_vocab, 2.5F);
    for (int layer = 0; layer < d->n_layers; layer++) {
        snprintf(g.prefix, sizeof g.prefix, "blk.%d.", layer);
        add_attention(&g, ratio_of(d, layer));
        add_experts(&g, layer < hash_layers_of(d));
    }
    return writer_finish(&g.writer, path, err);
}
