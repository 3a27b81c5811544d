#include "synth/dialect.h"

#include "base/util.h"

bool dialect_omits_key(synth_dialect dialect, const char *key)
{
    static const char *const derived[] = {"deepseek4.vocab_size", "hyper_connection",
                                          "output_group_count", "output_lora_rank",
                                          "hash_layer_count"};
    for (size_t i = 0; dialect == DIALECT_RENAMED && i < COUNT_OF(derived); i++)
        if (strstr(key, derived[i]))
            return true;
    return false;
}

void dialect_tensor_name(synth_dialect dialect, const char *published, buffer *out)
{
    static const struct {
        synth_dialect dialect;
        const char *from, *to;
    } changes[] = {
        {DIALECT_RENAMED, "output_hc_", "hc_head_"},
        {DIALECT_RENAMED, "attn_kv.", "attn_kv_latent."},
        {DIALECT_RENAMED, "attn_compressor_", "attn_compress_"},
        {DIALECT_RENAMED, "indexer_compressor_", "indexer.compress_"},
        {DIALECT_RENAMED, "probs_b.bias", "probs_b.weight"},
        {DIALECT_BARE, "attn_kv.weight", "attn_kv_a_mqa"},
        {DIALECT_BARE, "probs_b.bias", "probs_b"},
        {DIALECT_BARE, ".weight", ""},
    };
    for (size_t i = 0; i < COUNT_OF(changes); i++) {
        const char *at = changes[i].dialect == dialect ? strstr(published, changes[i].from) : NULL;
        if (at) {
            buffer_format(out, "%.*s%s%s", (int)(at - published), published, changes[i].to,
                          at + strlen(changes[i].from));
            return;
        }
    }
    buffer_add_string(out, published);
}
