#include "chat/json.h"
#include "chat/tokenizer.h"
#include "cli/core/commands.h"
#include "cli/core/text_file.h"
#include "cli/token_output.h"

typedef struct {
    const options *options;
    tokenizer *tokenizer;
} tokenize_job;

static bool tokenize_text(const tokenize_job *job, span text, error *err)
{
    token_list tokens = {0};
    encode_mode mode = job->options->plain ? ENCODE_PLAIN : ENCODE_ADDED;
    bool ok = tokenizer_encode(job->tokenizer, text, mode, &tokens, err);
    if (ok)
        print_token_ids(&tokens, job->options->jsonl);
    token_list_free(&tokens);
    return ok;
}

static bool tokenize_line(void *job, span line, error *err)
{
    json_object *request;
    if (!json_parse(line, &request, err))
        return false;
    json_object *text = json_member(request, "text");
    bool ok = json_object_is_type(text, json_type_string)
                  ? tokenize_text(job, json_text(text), err)
                  : error_set(err, ERR_INPUT, "expected an object with a string named \"text\"");
    json_object_put(request);
    return ok;
}

bool tokenize_command(const options *o, error *err)
{
    gguf *file = NULL;
    tokenize_job job = {.options = o};
    buffer text = {0};
    bool ok = gguf_open(o->model, &file, err) && tokenizer_open(file, &job.tokenizer, err) &&
              (o->jsonl ? text_file_each_line("-", tokenize_line, &job, err)
                        : text_file_read("-", &text, err) &&
                              tokenize_text(&job, buffer_span(&text), err));
    buffer_free(&text);
    tokenizer_close(job.tokenizer);
    gguf_close(file);
    return ok;
}
