#include "support/checkpoints.h"

#include "base/util.h"
#include "chat/json.h"

#include <math.h>
#include <stdio.h>
#include <sys/stat.h>

/* GGUF's, DeepSeek's and transformers'. A name that ends in a dot is followed by "weight". */
static const char *const names[][3] = {
    {"token_embd", "embed.", "model.embed_tokens."},
    {"output", "head.", "lm_head."},
    {"output_norm", "norm.", "model.norm."},
    {"output_hc_fn", "hc_head_fn", "model.hc_head.hc_fn"},
    {"output_hc_base", "hc_head_base", "model.hc_head.hc_base"},
    {"output_hc_scale", "hc_head_scale", "model.hc_head.hc_scale"},
    {"hc_attn_fn", "hc_attn_fn", "attn_hc.fn"},
    {"hc_attn_base", "hc_attn_base", "attn_hc.base"},
    {"hc_attn_scale", "hc_attn_scale", "attn_hc.scale"},
    {"hc_ffn_fn", "hc_ffn_fn", "ffn_hc.fn"},
    {"hc_ffn_base", "hc_ffn_base", "ffn_hc.base"},
    {"hc_ffn_scale", "hc_ffn_scale", "ffn_hc.scale"},
    {"attn_norm", "attn_norm.", "input_layernorm."},
    {"ffn_norm", "ffn_norm.", "post_attention_layernorm."},
    {"attn_q_a_norm", "attn.q_norm.", "self_attn.q_a_norm."},
    {"attn_kv_a_norm", "attn.kv_norm.", "attn.norm."}, /* as it saves this one by default */
    {"attn_sinks", "attn.attn_sink", "self_attn.sinks"},
    {"attn_q_a", "attn.wq_a.", "self_attn.q_a_proj."},
    {"attn_q_b", "attn.wq_b.", "self_attn.q_b_proj."},
    {"attn_kv", "attn.wkv.", "self_attn.kv_proj."},
    {"attn_output_a", "attn.wo_a.", "self_attn.o_a_proj."},
    {"attn_output_b", "attn.wo_b.", "self_attn.o_b_proj."},
    {"attn_compressor_kv", "attn.compressor.wkv.", "self_attn.compressor.kv_proj."},
    {"attn_compressor_gate", "attn.compressor.wgate.", "self_attn.compressor.gate_proj."},
    {"attn_compressor_ape", "attn.compressor.ape", "self_attn.compressor.position_bias"},
    {"attn_compressor_norm", "attn.compressor.norm.", "self_attn.compressor.kv_norm."},
    {"indexer.attn_q_b", "attn.indexer.wq_b.", "self_attn.compressor.indexer.q_b_proj."},
    {"indexer.proj", "attn.indexer.weights_proj.",
     "self_attn.compressor.indexer.scorer.weights_proj."},
    {"indexer_compressor_kv", "attn.indexer.compressor.wkv.",
     "self_attn.compressor.indexer.kv_proj."},
    {"indexer_compressor_gate", "attn.indexer.compressor.wgate.",
     "self_attn.compressor.indexer.gate_proj."},
    {"indexer_compressor_ape", "attn.indexer.compressor.ape",
     "self_attn.compressor.indexer.position_bias"},
    {"indexer_compressor_norm", "attn.indexer.compressor.norm.",
     "self_attn.compressor.indexer.kv_norm."},
    {"ffn_gate_inp", "ffn.gate.", "mlp.gate."},
    {"ffn_gate_tid2eid", "ffn.gate.tid2eid", "mlp.gate.tid2eid"},
    {"exp_probs_b", "ffn.gate.bias", "mlp.gate.e_score_correction_bias"},
    {"ffn_gate_shexp", "ffn.shared_experts.w1.", "mlp.shared_experts.gate_proj."},
    {"ffn_up_shexp", "ffn.shared_experts.w3.", "mlp.shared_experts.up_proj."},
    {"ffn_down_shexp", "ffn.shared_experts.w2.", "mlp.shared_experts.down_proj."},
    {"ffn_gate_exps", "w1", "mlp.experts.gate_up_proj"},
    {"ffn_up_exps", "w3", NULL},
    {"ffn_down_exps", "w2", "mlp.experts.down_proj"},
    {"hc_head_fn", "hc_head_fn"},
    {"hc_head_base", "hc_head_base"},
    {"hc_head_scale", "hc_head_scale"},
    {"norm", "norm."},
    {"main_norm", "main_norm."},
    {"main_proj", "main_proj."},
    {"markov_head.markov_w1", "markov_head.markov_w1."},
    {"markov_head.markov_w2", "markov_head.markov_w2."},
    {"confidence_head.proj", "confidence_head.proj."},
};

typedef struct {
    const char *folder;
    checkpoint_style style;
    buffer header, data, index;
    char shard[32];
} writer;

static void write_text(const writer *w, const char *name, buffer *text)
{
    char path[128];
    snprintf(path, sizeof path, "%s/%s", w->folder, name);
    assert_false(text->failed);
    scratch_write(path, buffer_span(text));
    buffer_free(text);
}

static void end_shard(writer *w)
{
    if (!w->header.size)
        return;
    buffer file = {0};
    buffer_add_string(&w->header, "}");
    buffer_add(&file, &(uint64_t){w->header.size}, 8);
    buffer_add(&file, w->header.data, w->header.size);
    buffer_add(&file, w->data.data, w->data.size);
    write_text(w, w->shard, &file);
    buffer_free(&w->header);
    buffer_free(&w->data);
}

/* For the data from `start` on. Sizes of 0 are left out. */
static void add_entry(writer *w, const char *stem, const char *suffix, const char *dtype,
                      const int64_t shape[3], size_t start)
{
    buffer_format(&w->header, "%s, \"%s%s\": {\"dtype\": \"%s\", \"shape\": [",
                  w->header.size ? "" : "{\"__metadata__\": {}", stem, suffix, dtype);
    for (int axis = 0; axis < 3; axis++)
        if (shape[axis])
            buffer_format(&w->header, "%lld%s", (long long)shape[axis], axis < 2 ? ", " : "");
    buffer_format(&w->header, "], \"data_offsets\": [%zu, %zu]}", start, w->data.size);
    buffer_format(&w->index, "%s\"%s%s\": \"%s\"", w->index.size ? ", " : "{\"weight_map\": {",
                  stem, suffix, w->shard);
}

static uint8_t fp8_code(const tensor *t, int64_t row, int64_t column)
{
    uint8_t code = t->data[row * t->row_bytes + column / 32 * 34 + 2 + column % 32];
    return (code & 0x7f) == 0x7f ? code - 1 : code;
}

static int fp8_exponent(int64_t tile_row, int64_t tile_column)
{
    return (int)((3 * tile_row + tile_column) % 5) - 13;
}

float checkpoint_fp8_value(const tensor *t, int64_t row, int64_t column)
{
    int code = fp8_code(t, row, column), exponent = code >> 3 & 15;
    float magnitude = (float)(exponent ? (8 + (code & 7)) << (exponent - 1) : code & 7);
    return ldexpf(code & 0x80 ? -magnitude : magnitude, fp8_exponent(row / 128, column / 128) - 9);
}

static void add_fp8(writer *w, const char *stem, const tensor *t)
{
    size_t start = w->data.size;
    buffer_add(&w->data, t->data, (size_t)(t->n_rows * t->n_columns));
    for (int64_t row = 0; row < t->n_rows; row++)
        for (int64_t column = 0; column < t->n_columns; column++)
            w->data.data[start + row * t->n_columns + column] = (char)fp8_code(t, row, column);
    add_entry(w, stem, "weight", "F8_E4M3", (int64_t[]){0, t->n_rows, t->n_columns}, start);
    int64_t tiles[] = {0, DIV_UP(t->n_rows, 128), DIV_UP(t->n_columns, 128)};
    bool as_floats = w->style == STYLE_TRANSFORMERS;
    start = w->data.size;
    for (int64_t i = 0; i < tiles[1] * tiles[2]; i++) {
        int exponent = fp8_exponent(i / tiles[2], i % tiles[2]);
        if (as_floats)
            buffer_add(&w->data, &(float){ldexpf(1, exponent)}, 4);
        else
            buffer_add(&w->data, &(uint8_t){(uint8_t)(127 + exponent)}, 1);
    }
    add_entry(w, stem, as_floats ? "weight_scale_inv" : "scale", as_floats ? "F32" : "F8_E8M0",
              tiles, start);
}

static void add_fp4(writer *w, const char *stem, const tensor *t, const uint8_t *blocks)
{
    int64_t n_blocks = t->n_rows * t->n_columns / 32;
    size_t start = w->data.size;
    for (const uint8_t *block = blocks; block < blocks + 17 * n_blocks; block += 17) {
        uint8_t pairs[16] = {0};
        for (int i = 0; i < 32; i++)
            pairs[i / 2] |= (block[1 + i % 16] >> 4 * (i / 16) & 15) << 4 * (i % 2);
        buffer_add(&w->data, pairs, sizeof pairs);
    }
    add_entry(w, stem, "weight", "I8", (int64_t[]){0, t->n_rows, t->n_columns / 2}, start);
    start = w->data.size;
    for (int64_t block = 0; block < n_blocks; block++)
        buffer_add(&w->data, &blocks[17 * block], 1);
    add_entry(w, stem, "scale", "F8_E8M0", (int64_t[]){0, t->n_rows, t->n_columns / 32}, start);
}

/* With `second`, each matrix of `t` is followed by one of that. */
static void add_plain(writer *w, const char *stem, const tensor *t, const tensor *second)
{
    size_t start = w->data.size, matrix_bytes = t->size_bytes / (size_t)t->n_matrices;
    for (size_t at = 0; t->type == TYPE_I32 && at < t->size_bytes; at += 4)
        buffer_add(&w->data, &(int64_t){t->data[at]}, 8);
    for (size_t at = 0; t->type != TYPE_I32 && at < t->size_bytes; at += matrix_bytes) {
        buffer_add(&w->data, t->data + at, matrix_bytes);
        if (second)
            buffer_add(&w->data, second->data + at, matrix_bytes);
    }
    int64_t shape[] = {t->n_matrices > 1 ? t->n_matrices : 0,
                       t->n_rows > 1 ? t->n_rows * (second ? 2 : 1) : 0, t->n_columns};
    add_entry(w, stem, stem[strlen(stem) - 1] == '.' ? "weight" : "",
              t->type == TYPE_I32 ? "I64" : type_lookup(t->type)->name, shape, start);
}

static void add_tensor(writer *w, const gguf *file, const tensor *t)
{
    char prefix[32] = "", stem[128], shard[sizeof w->shard] = "model.safetensors";
    bool is_deepseek = w->style == STYLE_DEEPSEEK, in_layer = t->name[3] == '.';
    const char *local = in_layer ? strchr(t->name + 4, '.') + 1 : t->name;
    if (in_layer)
        snprintf(prefix, sizeof prefix, "%s%.*s",
                 t->name[0] == 'm' ? "mtp"
                 : is_deepseek     ? "layers"
                                   : "model.layers",
                 (int)(local - t->name - 3), t->name + 3);
    if (is_deepseek)
        snprintf(shard, sizeof shard, "%.16ssafetensors", in_layer ? prefix : "ends.");
    if (strcmp(shard, w->shard) != 0)
        end_shard(w);
    memcpy(w->shard, shard, sizeof shard);
    size_t row = 0;
    while (
        !span_equal(span_of(names[row][0]), (span){local, (size_t)(strrchr(local, '.') - local)}))
        assert_true(++row < COUNT_OF(names));
    const char *name = names[row][1 + w->style];
    if (!name)
        return;
    snprintf(stem, sizeof stem, "%s%s", prefix, name);
    if (t->type == TYPE_MXFP4) {
        for (int64_t expert = 0; expert < t->n_matrices; expert++) {
            snprintf(stem, sizeof stem, "%sffn.experts.%d.%s.", prefix, (int)expert, name);
            add_fp4(w, stem, t, t->data + expert * t->n_rows * t->row_bytes);
        }
    } else if (t->type == TYPE_Q8_0) {
        add_fp8(w, stem, t);
    } else {
        char up[64];
        snprintf(up, sizeof up, "%.*sffn_up_exps.weight", (int)(local - t->name), t->name);
        add_plain(w, stem, t, strstr(name, "gate_up") ? gguf_find_tensor(file, up) : NULL);
    }
}

static double number_at(const gguf *file, const char *prefix, const char *key, size_t index)
{
    char full[96];
    double number = 0;
    snprintf(full, sizeof full, "%s.%s", prefix, key);
    assert_true(gguf_number(gguf_find(file, full), index, &number));
    return number;
}

static void add_layer_kinds(buffer *text, const gguf *model, checkpoint_style style)
{
    static const char yarn[] = "\"factor\": 16, \"original_max_position_embeddings\": 65536";
    size_t n_layers = (size_t)number_at(model, "deepseek4", "block_count", 0);
    size_t n_hashed = (size_t)number_at(model, "deepseek4", "hash_layer_count", 0);
    buffer_add_string(text,
                      style == STYLE_DEEPSEEK ? "\"compress_ratios\": [" : "\"layer_types\": [");
    for (size_t i = 0; i < n_layers; i++) {
        int ratio = (int)number_at(model, "deepseek4", "attention.compress_ratios", i);
        if (style == STYLE_DEEPSEEK)
            buffer_format(text, "%d, ", ratio);
        else
            buffer_format(text, "%s\"%s_attention\"", i ? ", " : "",
                          ratio == 0   ? "sliding"
                          : ratio == 4 ? "compressed_sparse"
                                       : "heavily_compressed");
    }
    if (style == STYLE_DEEPSEEK) {
        buffer_format(
            text,
            "0, 0, 0], \"num_hash_layers\": %zu, \"rope_theta\": 10000, "
            "\"compress_rope_theta\": 160000, \"rope_scaling\": {\"type\": \"yarn\", %s}}",
            n_hashed, yarn);
        return;
    }
    buffer_add_string(text, "], \"mlp_layer_types\": [");
    for (size_t i = 0; i < n_layers; i++)
        buffer_format(text, "%s\"%smoe\"", i ? ", " : "", i < n_hashed ? "hash_" : "");
    buffer_format(text,
                  "], \"rope_parameters\": {\"main\": {\"rope_theta\": 10000.0}, \"compress\": "
                  "{\"rope_type\": \"yarn\", \"rope_theta\": 160000.0, %s}}}",
                  yarn);
}

static void write_config(const writer *w, const gguf *model, const gguf *draft)
{
    static const char *const keys[][2] = {
        {"num_hidden_layers", "block_count"},
        {"hidden_size", "embedding_length"},
        {"vocab_size", "vocab_size"},
        {"num_attention_heads", "attention.head_count"},
        {"head_dim", "attention.key_length"},
        {"q_lora_rank", "attention.q_lora_rank"},
        {"o_groups", "attention.output_group_count"},
        {"o_lora_rank", "attention.output_lora_rank"},
        {"index_n_heads", "attention.indexer.head_count"},
        {"index_topk", "attention.indexer.top_k"},
        {"n_routed_experts", "expert_count"},
        {"num_experts_per_tok", "expert_used_count"},
        {"moe_intermediate_size", "expert_feed_forward_length"},
    };
    buffer text = {0};
    buffer_add_string(
        &text, "{\"model_type\": \"deepseek_v4\", \"max_position_embeddings\": 1048576, "
               "\"sliding_window\": 128, \"rms_norm_eps\": 1e-06, \"index_head_dim\": 128, "
               "\"qk_rope_head_dim\": 64, \"routed_scaling_factor\": 1.5, \"hc_mult\": 4, "
               "\"hc_sinkhorn_iters\": 20, \"hc_eps\": 1e-06, \"swiglu_limit\": 10.0, "
               "\"scoring_func\": \"sqrtsoftplus\", \"bos_token_id\": 0, \"eos_token_id\": 1, ");
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        buffer_format(&text, "\"%s\": %g, ", keys[i][0],
                      number_at(model, "deepseek4", keys[i][1], 0));
    if (draft) {
        static const char *const draft_keys[] = {"block_size", "markov_rank", "noise_token_id"};
        for (size_t i = 0; i < COUNT_OF(draft_keys); i++)
            buffer_format(&text, "\"dspark_%s\": %g, ", draft_keys[i],
                          number_at(draft, "dspark", draft_keys[i], 0));
        for (size_t i = 0; i < gguf_find(draft, "dspark.target_layer_ids")->count; i++)
            buffer_format(&text, "%s%g", i ? ", " : "\"dspark_target_layer_ids\": [",
                          number_at(draft, "dspark", "target_layer_ids", i));
        buffer_add_string(&text, "], ");
    }
    add_layer_kinds(&text, model, w->style);
    write_text(w, "config.json", &text);
}

static span next_text(const uint8_t **cursor)
{
    gguf_string text = gguf_next_string(cursor);
    return (span){text.bytes, text.length};
}

static void add_merges(buffer *text, const gguf_value *merges, bool as_pairs)
{
    const uint8_t *cursor = merges->data;
    for (size_t i = 0; i < merges->count; i++) {
        span merge = next_text(&cursor);
        int cut = (int)((const char *)memchr(merge.data, ' ', merge.size) - merge.data);
        buffer_format(text, as_pairs ? "%s[\"%.*s\", \"%.*s\"]" : "%s\"%.*s %.*s\"", i ? ", " : "",
                      cut, merge.data, (int)merge.size - cut - 1, merge.data + cut + 1);
    }
}

static void write_tokenizer(const writer *w, const gguf *model)
{
    const gguf_value *tokens = gguf_find(model, "tokenizer.ggml.tokens");
    const uint8_t *cursor = tokens->data;
    buffer text = {0}, added = {0};
    for (size_t id = 0; id < tokens->count; id++) {
        double type = number_at(model, "tokenizer.ggml", "token_type", id);
        if (type == 1) {
            buffer_add_string(&text, text.size ? ", " : "{\"model\": {\"vocab\": {");
            json_dump_string(next_text(&cursor), &text);
            buffer_format(&text, ": %zu", id);
        } else {
            buffer_format(&added,
                          "%s{\"id\": %zu, \"special\": %s, \"content\": ", added.size ? "}, " : "",
                          id, type == 3 ? "true" : "false");
            json_dump_string(next_text(&cursor), &added);
        }
    }
    buffer_add_string(&text, "}, \"type\": \"BPE\", \"merges\": [");
    add_merges(&text, gguf_find(model, "tokenizer.ggml.merges"), w->style == STYLE_TRANSFORMERS);
    buffer_format(&text, "]}, \"added_tokens\": [%s}], \"pre_tokenizer\": {\"pretokenizers\": [",
                  added.data);
    static const char *const rules[] = {
        "\\p{N}{1,3}", "[一-龥\u3040-ゟ゠-ヿ]+",
        ("[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?"
         "[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+")};
    for (size_t i = 0; i < COUNT_OF(rules); i++) {
        buffer_add_string(&text, "{\"pattern\": {\"Regex\": ");
        json_dump_string(span_of(rules[i]), &text);
        buffer_add_string(&text, "}}, ");
    }
    buffer_add_string(&text, "{\"type\": \"ByteLevel\"}]}}");
    write_text(w, "tokenizer.json", &text);
    buffer_free(&added);
}

const char *scratch_checkpoint(const char *name, const gguf *model, const gguf *draft,
                               checkpoint_style style)
{
    writer w = {.folder = name, .style = style};
    mkdir(scratch_path(name), 0700);
    for (int i = 0; i < model->n_tensors; i++)
        add_tensor(&w, model, &model->tensors[i]);
    for (int i = 0; draft && i < draft->n_tensors; i++)
        add_tensor(&w, draft, &draft->tensors[i]);
    end_shard(&w);
    buffer_add_string(&w.index, "}}");
    if (style == STYLE_DEEPSEEK)
        write_text(&w, "model.safetensors.index.json", &w.index);
    buffer_free(&w.index);
    write_config(&w, model, draft);
    write_tokenizer(&w, model);
    return scratch_path(name);
}
