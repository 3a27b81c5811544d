#include "base/util.h"
#include "cli/core/commands.h"
#include "cli/core/output_file.h"
#include "cli/core/progress_bar.h"
#include "cli/core/startup.h"
#include "cli/core/text_file.h"
#include "engine/draft/setup.h"

#include <ctype.h>
#include <stdlib.h>

static bool parse_tokens(span text, const char *name, int n_vocab, token_list *out, error *err)
{
    const char *end = text.data + text.size;
    for (const char *at = text.data; at < end;) {
        if (isspace((unsigned char)*at)) {
            at++;
            continue;
        }
        char *after, shown[24];
        long id = strtol(at, &after, 10);
        if (after == at || (after < end && !isspace((unsigned char)*after)))
            return error_set(
                err, ERR_INPUT, "%s: item %zu, '%s', is not a token id; give whole numbers", name,
                out->count + 1,
                gguf_string_show((gguf_string){at, strcspn(at, " \t\n")}, shown, sizeof shown));
        if (id < 0 || id >= n_vocab)
            return error_set(err, ERR_INPUT,
                             "%s: token id %ld (item %zu) is outside the vocabulary of 0 to %d",
                             name, id, out->count + 1, n_vocab - 1);
        token_list_add(out, &(int32_t){(int32_t)id}, 1);
        at = after;
    }
    if (out->failed)
        return error_no_memory(err);
    return out->count > 0 || error_set(err, ERR_INPUT, "%s holds no token ids", name);
}

/* NumPy's format 1.0: magic, a 16-bit length, and a Python literal padded to a multiple of 64. */
static void write_npy_header(FILE *out, int n_rows, int n_columns)
{
    enum { PREFIX_BYTES = 10, LITERAL_BYTES = 128 - PREFIX_BYTES };
    const uint8_t prefix[PREFIX_BYTES] = {0x93, 'N', 'U', 'M', 'P', 'Y', 1, 0, LITERAL_BYTES, 0};
    fwrite(prefix, 1, sizeof prefix, out);
    int used = fprintf(out, "{'descr': '<f4', 'fortran_order': False, 'shape': (%d, %d), }", n_rows,
                       n_columns);
    fprintf(out, "%*s\n", LITERAL_BYTES - 1 - used, "");
}

typedef struct {
    FILE *stream;
    size_t n_vocab;
} row_writer;

static bool write_row(void *context, int position, const float *logits)
{
    const row_writer *w = context;
    (void)position;
    return fwrite(logits, sizeof *logits, w->n_vocab, w->stream) == w->n_vocab;
}

static bool write_logits(const options *o, model *m, const token_list *tokens, FILE *out,
                         error *err)
{
    int n_tokens = (int)tokens->count;
    progress_bar bar = {.label = "computing"};
    append_request request = {
        .tokens = tokens->ids,
        .n_tokens = n_tokens,
        .n_decoded = MIN_OF(o->decode, n_tokens),
        .n_logits = o->last ? MIN_OF(o->last, n_tokens) : n_tokens,
        .on_logits = write_row,
        .context = &(row_writer){out, (size_t)m->n_vocab},
        .report = progress_bar_report(&bar),
    };
    engine_options settings = startup_engine_options(o);
    settings.all_logits = request.n_logits - request.n_decoded > 1;
    if (!settings.context_tokens)
        settings.context_tokens = MIN_OF(n_tokens, m->max_context_tokens);
    engine *e;
    /* Nothing is drafted here, but a named drafter keeps its state, which changes no logit. */
    if ((draft_mode_of(&settings) == DRAFT_FILE && !startup_add_drafter(m, &settings, err)) ||
        !startup_open_engine(m, settings, &e, err))
        return false;
    write_npy_header(out, request.n_logits, m->n_vocab);
    bool ok = engine_append(sequence_open(e), &request, err);
    progress_bar_end(&bar);
    engine_close(e);
    return ok;
}

bool logits_command(const options *o, error *err)
{
    model *m = NULL;
    buffer text = {0};
    token_list tokens = {0};
    output_file out;
    bool ok = startup_open_model(o, &m, err) && text_file_read(o->tokens_file, &text, err) &&
              parse_tokens(buffer_span(&text), text_file_name(o->tokens_file), m->n_vocab, &tokens,
                           err) &&
              output_file_open(&out, o->out, o->model, err) &&
              output_file_close(&out, write_logits(o, m, &tokens, out.stream, err), err);
    token_list_free(&tokens);
    buffer_free(&text);
    model_close(m);
    return ok;
}
