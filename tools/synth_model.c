/* Writes a DeepSeek V4 file with random weights, for trying rorqual without a download. */
#include "base/util.h"
#include "synth/model_file.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "usage: synth_model OUT.gguf [--shape micro|tiny|flash|pro|speck] [--seed N]\n"
    "                   [--weights q2|q4|mxfp4|f32|f16|bf16] [--share-experts]\n"
    "The defaults are tiny, 1 and q2. --share-experts stores one layer's routed experts for all.\n";

static bool choose(const char *text, const char *const *names, size_t n_names, int *out)
{
    for (*out = 0; (size_t)*out < n_names; ++*out)
        if (strcmp(text, names[*out]) == 0)
            return true;
    return false;
}

static bool set_option(const char *name, const char *text, synth_options *options)
{
    static const char *const shapes[] = {"micro", "tiny", "flash", "pro", "speck"};
    static const char *const weights[] = {"q2", "q4", "mxfp4", "f32", "f16", "bf16"};
    int choice;
    if (strcmp(name, "--shape") == 0 && choose(text, shapes, COUNT_OF(shapes), &choice)) {
        options->shape = (synth_shape)choice;
        return true;
    }
    if (strcmp(name, "--weights") == 0 && choose(text, weights, COUNT_OF(weights), &choice)) {
        options->weights = (synth_weights)choice;
        return true;
    }
    char *end;
    errno = 0;
    options->seed = strtoull(text, &end, 10);
    return strcmp(name, "--seed") == 0 && text[0] >= '0' && text[0] <= '9' && !*end && errno == 0;
}

int main(int argc, char **argv)
{
    synth_options options = {.shape = SYNTH_TINY, .seed = 1};
    const char *path = NULL;
    bool ok = true;
    for (int i = 1; ok && i < argc; i++) {
        if (argv[i][0] != '-' && !path) {
            path = argv[i];
        } else if (strcmp(argv[i], "--share-experts") == 0) {
            options.share_experts = true;
        } else {
            ok = i + 1 < argc && set_option(argv[i], argv[i + 1], &options);
            i++;
        }
    }
    if (!ok || !path) {
        fputs(usage, stderr);
        return 2;
    }
    error err;
    if (synth_write_model(path, &options, &err))
        return 0;
    fprintf(stderr, "synth_model: %s\n", err.message);
    return 1;
}
