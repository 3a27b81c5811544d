/* The input is a model's header. The tensor data of a small model follows it, so that a mutation
 * can get as far as binding, and what binds must also run. */
#include "base/util.h"
#include "support/engines.h"
#include "support/fuzz.h"

static const gguf *original(void)
{
    static model *m;
    if (!m) /* the vocabulary would take most of the mutations, and is not read here */
        m = open_model("seed.gguf",
                       (synth_options){SYNTH_SPECK, .fault = FAULT_OMIT, .target = "tokenizer."});
    return m->file;
}

void fuzz_seeds(void (*add)(const void *data, size_t size))
{
    add(original()->bytes, original()->header_bytes);
}

static void run(const model *m)
{
    engine_options options = {
        .backend = "cpu", .n_threads = 1, .context_tokens = 16, .memory_bytes = 256 << 20};
    append_request request = {
        .tokens = (int32_t[5]){0}, .n_tokens = 5, .n_decoded = 1, .n_logits = 1};
    engine *e;
    error err;
    if (engine_open(m, &options, &e, &err))
        engine_append(sequence_open(e), &request, &err);
    engine_close(e);
}

static void open_and_run(const uint8_t *bytes, size_t size)
{
    gguf *file;
    model *m = NULL;
    error err = {0};
    if (gguf_open_memory("input", bytes, size, &file, &err) && model_from_file(file, &m, &err))
        run(m);
    else if (err.code == ERR_NONE || !strstr(err.message, "input"))
        abort();
    model_close(m);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    size_t data_start = round_up(original()->header_bytes, 32);
    size_t data_bytes = original()->size_bytes - data_start, padded = round_up(size, 32);
    uint8_t *header = malloc(MAX_OF(size, 1)), *whole = calloc(padded + data_bytes, 1);
    if (!header || !whole)
        abort();
    open_and_run(memcpy(header, data, size), size);
    memcpy(whole + padded, original()->bytes + data_start, data_bytes);
    open_and_run(memcpy(whole, data, size), padded + data_bytes);
    free(header);
    free(whole);
    return 0;
}
