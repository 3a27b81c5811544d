/* Downloads a model, or lists those that have short names. */
#include "backend/backend.h"
#include "base/size_text.h"
#include "base/user_folder.h"
#include "cli/core/commands.h"
#include "cli/core/progress_bar.h"
#include "hub/download/download.h"
#include "hub/store.h"
#include "model/model.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

/* Beside the weights: scratch, a modest context, and when streaming the smallest expert cache. The
 * real plan needs the file's header, so `inspect` has the last word. */
static const uint64_t working_bytes = (uint64_t)5 << 30;

static const char *verdict(const catalogue_entry *e, uint64_t memory_bytes)
{
    if (e->size_bytes + (e->dense_bytes ? working_bytes : 0) <= memory_bytes)
        return "fits";
    return e->dense_bytes && e->dense_bytes + working_bytes <= memory_bytes ? "streams"
                                                                            : "too large";
}

static void print_entry(const catalogue_entry *e, uint64_t memory_bytes, uint64_t free_bytes,
                        const char *default_name)
{
    buffer path = {0};
    hub_source source;
    error ignored;
    bool has_path =
        hub_source_parse(e->name, &source, &ignored) && store_path(&source, &path, &ignored);
    bool is_pulled = has_path && access(path.data, F_OK) == 0;
    buffer_add_string(&path, ".partial");
    bool is_begun = has_path && access(path.data, F_OK) == 0;
    const char *disk = is_pulled  ? strcmp(default_name, e->name) ? "pulled" : "default"
                       : is_begun ? "partly"
                       : e->size_bytes > free_bytes ? "no room"
                                                    : "-";
    printf("%-10s %9s  %-10s %-8s %s\n", e->name, size_show(e->size_bytes).text,
           verdict(e, memory_bytes), disk, e->description);
    buffer_free(&path);
}

static bool list(const options *o, error *err)
{
    buffer folder = {0}, default_name = {0};
    backend *device;
    bool ok = user_folder_path(USER_CACHE, "models", &folder, err) &&
              backend_open(o->backend, &(backend_options){.n_threads = 1}, &device, err);
    if (ok) {
        uint64_t memory_bytes = o->memory_bytes ? o->memory_bytes : device->device.memory_bytes;
        uint64_t free_bytes = store_free_bytes(folder.data);
        bool has_default = store_read_default(&default_name);
        printf("%-10s %9s  %-10s %-8s %s\n", "NAME", "SIZE", "MEMORY", "DISK", "MODEL");
        for (const catalogue_entry *e = catalogue; e->name; e++)
            print_entry(e, memory_bytes, free_bytes, buffer_span(&default_name).data);
        printf(
            "\nMemory:  %s on %s. A model that streams reads its experts from disk, more slowly.\n"
            "Disk:    %s free in %s\n",
            size_show(memory_bytes).text, device->api->name, size_show(free_bytes).text,
            folder.data);
        if (has_default)
            printf("Default: %s\n", default_name.data);
        printf("\n`rorqual pull NAME` downloads one of these, and `rorqual pull OWNER/REPO:FILE` "
               "any other.\n");
        device->api->close(device);
    }
    buffer_free(&folder);
    buffer_free(&default_name);
    return ok;
}

static hub_client client; /* for the signal handler */
static volatile sig_atomic_t caught_signal;

static void on_signal(int number)
{
    caught_signal = number;
    client.stop = true;
}

static void print_notice(void *name, const char *line)
{
    fprintf(stderr, "%s%s: %s\n", isatty(STDERR_FILENO) ? "\r\033[K" : "", (const char *)name,
            line);
}

static void show_progress(void *context, download_phase phase, uint64_t done, uint64_t total)
{
    progress_bar *bar = context;
    const char *label = phase == DOWNLOAD_FETCHING ? "fetching" : "checking";
    if (strcmp(bar->label, label) != 0)
        progress_bar_end(bar);
    bar->label = label;
    progress_bar_update(bar, done, total);
}

static bool download(const options *o, const hub_source *source, error *err)
{
    client.endpoint = getenv("HF_ENDPOINT");
    client.token = getenv("HF_TOKEN");
    client.certificates = getenv("CURL_CA_BUNDLE");
    client.notice = print_notice;
    client.context = (void *)o->argument;
    /* The first signal lets the progress be saved; a second ends the process. */
    struct sigaction stop = {.sa_handler = on_signal, .sa_flags = SA_RESETHAND | SA_RESTART};
    sigaction(SIGINT, &stop, NULL);
    sigaction(SIGTERM, &stop, NULL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    progress_bar bar = {.label = "", .counts_bytes = true};
    bool ok = download_model(
        source, &(download_options){&client, o->connections, show_progress, &bar}, err);
    progress_bar_end(&bar);
    if (caught_signal && !ok) {
        print_notice(client.context, "stopped; the same command resumes");
        raise(caught_signal);
    }
    return ok;
}

/* Only a model that can run takes the place of the default. */
static bool adopt(const char *name, const hub_source *source, const char *path, error *err)
{
    model *m = NULL;
    error why;
    if (source->entry && !source->entry->dense_bytes) {
        print_notice((void *)name,
                     "ready; --draft auto finds it for the models that it belongs to");
    } else if (!model_open(path, &m, &why)) {
        fprintf(stderr, "%s: complete, but not a model that rorqual runs: %s\n", name, why.message);
    } else {
        model_close(m);
        if (!store_write_default(source, err))
            return false;
        print_notice((void *)name, "ready, and now the default; `rorqual` chats with it");
    }
    puts(path);
    return true;
}

bool pull_command(const options *o, error *err)
{
    if (!o->argument)
        return list(o, err);
    hub_source source;
    buffer path = {0};
    bool ok = hub_source_parse(o->argument, &source, err) && store_path(&source, &path, err) &&
              download(o, &source, err) && adopt(o->argument, &source, path.data, err);
    buffer_free(&path);
    return ok;
}
