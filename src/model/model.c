#include "model/model.h"

#include "base/util.h"
#include "model/architectures.h"

#include <stdio.h>
#include <stdlib.h>

static const struct {
    const char *name;
    bool (*describe)(model *m, error *err);
} architectures[] = {{"deepseek4", deepseek4_describe}};

static bool describe(model *m, error *err)
{
    gguf_string architecture, name;
    if (!gguf_text(gguf_find(m->file, "general.architecture"), &architecture))
        return error_set(err, ERR_BAD_MODEL,
                         "%s does not name its architecture; use a whole DeepSeek V4 file",
                         m->file->path);
    if (!gguf_text(gguf_find(m->file, "general.name"), &name))
        name = architecture;
    gguf_string_show(name, m->name, sizeof m->name);
    for (size_t i = 0; i < COUNT_OF(architectures); i++)
        if (gguf_string_is(architecture, architectures[i].name)) {
            m->architecture = architectures[i].name;
            return architectures[i].describe(m, err);
        }
    char shown[64];
    return error_set(err, ERR_UNSUPPORTED,
                     "%s holds a model of architecture \"%s\", which rorqual does not run; use a "
                     "DeepSeek V4 Flash or PRO file",
                     m->file->path, gguf_string_show(architecture, shown, sizeof shown));
}

bool model_open(const char *path, model **out, error *err)
{
    gguf *file;
    *out = NULL;
    return gguf_open(path, &file, err) && model_from_file(file, out, err);
}

bool model_from_file(gguf *file, model **out, error *err)
{
    *out = NULL;
    model *m = calloc(1, sizeof *m);
    if (!m) {
        gguf_close(file);
        return error_no_memory(err);
    }
    m->file = file;
    if (!describe(m, err)) {
        model_close(m);
        return false;
    }
    *out = m;
    return true;
}

void model_close(model *m)
{
    if (!m)
        return;
    plan_free(&m->plan);
    gguf_close(m->file);
    free(m);
}
