#include "cli/conversion.h"
#include "cli/core/commands.h"

bool quantize_command(const options *o, error *err)
{
    gguf *file = NULL;
    weight_source source = {0};
    bool ok = gguf_open(o->model, &file, err) && conversion_spares_shards(o, file, err) &&
              source_from_gguf(file, &source, err) &&
              conversion_write(o, &source, recipe_find(o->recipe), err);
    buffer_free(&source.keys.bytes);
    gguf_close(file);
    return ok;
}
