#include "cli/conversion.h"
#include "cli/core/commands.h"
#include "convert/checkpoint.h"

#include <stdlib.h>

/* Whatever folder they are in, these names are a checkpoint's own. */
static bool check_out_name(const char *path, error *err)
{
    const char *dot = strrchr(path, '.');
    return !dot || (strcmp(dot, ".safetensors") != 0 && strcmp(dot, ".json") != 0) ||
           error_set(err, ERR_INPUT, "convert writes GGUF, so --out may not end in %s", dot);
}

bool convert_command(const options *o, error *err)
{
    char *full_path = realpath(o->argument, NULL);
    const char *folder_name = full_path ? strrchr(full_path, '/') + 1 : o->argument;
    checkpoint_options wanted = {o->argument, span_of(o->name ? o->name : folder_name),
                                 o->draft_stages};
    checkpoint *c = NULL;
    bool ok =
        check_out_name(o->out, err) && checkpoint_open(&wanted, &c, err) &&
        conversion_write(o, checkpoint_source(c),
                         o->recipe ? recipe_find(o->recipe) : checkpoint_default_recipe(c), err);
    checkpoint_close(c);
    free(full_path);
    return ok;
}
