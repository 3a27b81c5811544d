#include "convert/checkpoint.h"

#include "convert/stored_weight.h"
#include "convert/v4_keys.h"
#include "convert/v4_names.h"

#include <stdlib.h>

enum { MAX_PIECES = 1 << 20 };

/* One matrix of one of GGUF's tensors, as a run of a stored weight's rows. */
typedef struct {
    char name[sizeof((v4_name *)0)->text];
    int64_t matrix;
    stored_weight weight;
    int64_t first_row, n_rows;
} piece;

struct checkpoint {
    safetensors files;
    piece *pieces; /* sorted by name and matrix */
    size_t n_pieces, capacity;
    tensor *tensors;
    size_t *first_pieces; /* by tensor */
    int64_t n_experts;
    weight_source source;
};

static bool add_piece(checkpoint *c, const char *name, piece p, error *err)
{
    if (c->n_pieces == MAX_PIECES)
        return error_set(err, ERR_UNSUPPORTED, "%s has more than 2^20 matrices", c->source.path);
    if (!array_reserve(&c->pieces, &c->capacity, c->n_pieces + 1, sizeof p))
        return error_no_memory(err);
    snprintf(p.name, sizeof p.name, "%s", name);
    c->pieces[c->n_pieces++] = p;
    return true;
}

static bool add_stored(checkpoint *c, const stored_tensor *stored, error *err)
{
    const tensor *t = &stored->data;
    v4_name name;
    piece p = {.matrix = 0};
    if (!v4_translate(t->name, &name))
        return error_set(err, ERR_UNSUPPORTED, "%s has a tensor %s, which DeepSeek V4 does not",
                         c->source.path, t->name);
    if (!stored_weight_open(&c->files, stored, &p.weight, err))
        return false;
    bool is_pair = name.second[0] != '\0';
    if (is_pair && t->n_rows % 2 != 0)
        return error_set(err, ERR_BAD_MODEL, "%s has an odd number of rows", t->name);
    p.n_rows = is_pair ? t->n_rows / 2 : t->n_rows;
    for (int64_t matrix = 0; matrix < t->n_matrices; matrix++) {
        p.matrix = name.expert == ALL_MATRICES ? matrix : name.expert;
        p.first_row = matrix * t->n_rows;
        if (!add_piece(c, name.text, p, err))
            return false;
        p.first_row += p.n_rows;
        if (is_pair && !add_piece(c, name.second, p, err))
            return false;
    }
    return true;
}

static int compare_pieces(const void *first, const void *second)
{
    const piece *a = first, *b = second;
    int order = strcmp(a->name, b->name);
    return order ? order : (a->matrix > b->matrix) - (a->matrix < b->matrix);
}

static bool stack_pieces(checkpoint *c, error *err)
{
    qsort(c->pieces, c->n_pieces, sizeof *c->pieces, compare_pieces);
    c->source.tensors = c->tensors = calloc(c->n_pieces, sizeof *c->tensors);
    c->first_pieces = calloc(c->n_pieces, sizeof *c->first_pieces);
    if (!c->tensors || !c->first_pieces)
        return error_no_memory(err);
    for (size_t start = 0, n; start < c->n_pieces; start += n) {
        const piece *p = &c->pieces[start];
        for (n = 0; start + n < c->n_pieces && strcmp(p[n].name, p->name) == 0; n++) {
            const char *stored_name = p[n].weight.values->data.name;
            if (p[n].matrix < (int64_t)n)
                return error_set(err, ERR_BAD_MODEL, "%s has %s twice, under two names",
                                 c->source.path, stored_name);
            if (p[n].matrix > (int64_t)n)
                return error_set(err, ERR_BAD_MODEL, "%s lacks expert %zu, before %s",
                                 c->source.path, n, stored_name);
            if (p[n].weight.type != p->weight.type || p[n].n_rows != p->n_rows ||
                p[n].weight.n_columns != p->weight.n_columns)
                return error_set(err, ERR_BAD_MODEL, "%s differs from expert 0 in shape or type",
                                 stored_name);
        }
        c->first_pieces[c->source.n_tensors] = start;
        tensor *t = &c->tensors[c->source.n_tensors++];
        *t = tensor_shaped(p->name, p->weight.type, p->weight.n_columns, p->n_rows, (int64_t)n);
        if (tensor_is_routed(t) && t->n_matrices != c->n_experts)
            return error_set(err, ERR_BAD_MODEL,
                             "%s has %zu experts for %s, and n_routed_experts is %lld",
                             c->source.path, n, t->name, (long long)c->n_experts);
    }
    return true;
}

static bool list_tensors(checkpoint *c, bool draft_stages, error *err)
{
    for (size_t i = 0; i < c->files.n_tensors; i++) {
        const stored_tensor *t = &c->files.tensors[i];
        if (v4_is_draft(t->data.name) == draft_stages && !stored_is_scale(&c->files, t) &&
            !add_stored(c, t, err))
            return false;
    }
    if (c->n_pieces == 0)
        return error_set(err, ERR_BAD_MODEL, "%s has no %s", c->source.path,
                         draft_stages ? "draft stages" : "main model");
    return stack_pieces(c, err);
}

static bool read_rows(const void *context, row_range rows, void *out, error *err)
{
    const checkpoint *c = context;
    const piece *p = &c->pieces[c->first_pieces[rows.tensor] + (size_t)rows.matrix];
    return stored_weight_read(&p->weight, p->first_row + rows.first_row, rows.n_rows, c->n_experts,
                              out, err);
}

static bool describe_draft(checkpoint *c, json_object *config, error *err)
{
    int n_stages = 0;
    for (int i = 0; i < c->source.n_tensors; i++) {
        int stage = (int)strtol(strchr(c->tensors[i].name, '.') + 1, NULL, 10);
        n_stages = stage >= n_stages ? stage + 1 : n_stages;
    }
    v4_name name;
    for (int stage = 0; stage < n_stages; stage++)
        for (int i = 0; v4_draft_needs(v4_has_dspark(config), stage, n_stages, i, &name); i++) {
            piece wanted = {.matrix = 0};
            memcpy(wanted.name, name.text, sizeof wanted.name);
            if (!bsearch(&wanted, c->pieces, c->n_pieces, sizeof wanted, compare_pieces))
                return error_set(err, ERR_BAD_MODEL, "the draft stages in %s lack %s",
                                 c->source.path, name.text);
        }
    return v4_add_draft_keys(config, n_stages, &c->source.keys, err);
}

static bool describe_model(checkpoint *c, json_object *config, error *err)
{
    json_object *tokenizer = NULL;
    c->source.check_loads = true;
    bool ok = v4_add_model_keys(config, &c->source.keys, err) &&
              checkpoint_json(c->source.path, "tokenizer.json", &tokenizer, err) &&
              add_tokenizer_keys(tokenizer, config, &c->source.keys, err);
    json_object_put(tokenizer);
    return ok;
}

bool checkpoint_open(const checkpoint_options *options, checkpoint **out, error *err)
{
    checkpoint *c = *out = calloc(1, sizeof *c);
    if (!c)
        return error_no_memory(err);
    c->source = (weight_source){.path = options->folder, .read = read_rows, .context = c};
    json_object *config;
    bool ok = checkpoint_json(options->folder, "config.json", &config, err);
    c->n_experts = json_object_get_int64(json_member(config, "n_routed_experts"));
    ok = ok && v4_check_config(config, err) && safetensors_open(options->folder, &c->files, err) &&
         list_tensors(c, options->draft_stages, err) &&
         (options->draft_stages ? describe_draft : describe_model)(c, config, err);
    keys_add_text(&c->source.keys, "general.name", options->name);
    json_object_put(config);
    if (!ok) {
        checkpoint_close(c);
        *out = NULL;
    }
    return ok;
}

void checkpoint_close(checkpoint *c)
{
    if (!c)
        return;
    safetensors_close(&c->files);
    buffer_free(&c->source.keys.bytes);
    free(c->pieces);
    free(c->tensors);
    free(c->first_pieces);
    free(c);
}

weight_source *checkpoint_source(checkpoint *c)
{
    return &c->source;
}

const recipe *checkpoint_default_recipe(const checkpoint *c)
{
    for (int i = 0; i < c->source.n_tensors; i++)
        if (tensor_is_routed(&c->tensors[i]) && c->tensors[i].type != TYPE_MXFP4)
            return recipe_find("f32");
    return recipe_find("mxfp4");
}
