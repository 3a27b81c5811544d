/* Whatever parses is dumped as JSON that parses, and that dumps the same. */
#include "chat/json.h"
#include "support/fuzz.h"

#include <stdlib.h>

static bool respell(span text, buffer *out)
{
    json_object *value;
    error err;
    if (!json_parse(text, &value, &err))
        return false;
    json_dump(value, out);
    json_object_put(value);
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    buffer once = {0}, twice = {0};
    if (respell((span){(const char *)data, size}, &once) &&
        !(respell(buffer_span(&once), &twice) &&
          span_equal(buffer_span(&once), buffer_span(&twice))))
        abort();
    buffer_free(&once);
    buffer_free(&twice);
    return 0;
}

void fuzz_seeds(void (*add)(const void *data, size_t size))
{
    static const char *const seeds[] = {
        "{\"a\": [1, -2.5e-7, true, null], \"b\": {\"c\": {}}, \"\": []}",
        "\"\\ud83d\\ude00 \\u0000\\u00e9\\n\\\\ 中\"",
        "[123456789012345678901234567890,0.30000000000000004,1E22]",
        NULL,
    };
    for (const char *const *seed = seeds; *seed; seed++)
        add(*seed, strlen(*seed));
}
