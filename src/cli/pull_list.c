#include "cli/pull_list.h"

#include "base/size_text.h"
#include "base/user_folder.h"
#include "base/util.h"
#include "bench/forecast.h"
#include "cli/core/commands.h"
#include "engine/memory_plan.h"
#include "hub/store.h"
#include "runtime/offload/host_tier.h"

#include <stdio.h>

/* Beside the weights: scratch, a modest context, and when streaming the smallest expert cache. The
 * real plan needs the file's header, so `inspect` has the last word. */
static const uint64_t working_bytes = (uint64_t)5 << 30;

/* There is no file yet to time the disk with. */
static const double usual_disk_rate = 3e9;

static double all_expert_bytes(const catalogue_entry *e)
{
    return (double)(e->size_bytes - e->network->table_bytes - e->network->dense_bytes);
}

/* Of the experts; negative if even the rest does not fit. */
static double share_that_fits(const catalogue_entry *e, uint64_t memory_bytes)
{
    double room = (double)memory_bytes - (double)(e->network->dense_bytes + working_bytes);
    return MIN_OF(room / all_expert_bytes(e), 1);
}

static const char *verdict(const catalogue_entry *e, uint64_t memory_bytes)
{
    double share = e->network                      ? share_that_fits(e, memory_bytes)
                   : e->size_bytes <= memory_bytes ? 1
                                                   : -1;
    return share >= 1 ? "fits" : share >= 0 ? "streams" : "too large";
}

/* For experts of two bits, and of four. */
static bool measure_rates(const backend *b, host_rates rates[2], error *err)
{
    static const tensor_type types[][2] = {
        {TYPE_IQ2_XXS, TYPE_Q2_K}, {TYPE_Q4_K, TYPE_Q4_K}, {TYPE_Q8_0, TYPE_Q8_0}};
    double found[COUNT_OF(types)] = {0};
    bool uses_cpu = b->api == &cpu_backend || !device_uses_host_memory(&b->device);
    for (size_t i = 0; uses_cpu && i < COUNT_OF(types); i++)
        if (!forecast_time_cpu((expert_shape){types[i][0], types[i][1], 4096, 2048, 256, 6}, 0,
                               &found[i], err))
            return false;
    for (int i = 0; i < 2; i++)
        rates[i] = (host_rates){found[2], found[i], usual_disk_rate};
    return true;
}

static void print_entry(const catalogue_entry *e, const backend *b, uint64_t memory_bytes,
                        const host_rates rates[2], const char *disk)
{
    const catalogue_network *n = e->network;
    char speed[16] = "-";
    if (n && share_that_fits(e, memory_bytes) >= 0) {
        /* A token reads one row of the embedding. */
        token_work work = {n->n_layers, 0.9 * (double)n->dense_bytes,
                           n->used_share * all_expert_bytes(e), share_that_fits(e, memory_bytes),
                           .share_in_ram = host_tier_share(-1, all_expert_bytes(e))};
        work.is_hybrid = !device_uses_host_memory(&b->device) && hybrid_pays(work.cached_share);
        double rate = forecast_speed(b->api->name, &b->device, rates[e->expert_bits > 2], work);
        snprintf(speed, sizeof speed, "%.*f", rate < 10, rate);
    }
    printf("%-10s %9s  %-10s %-8s %8s  %s\n", e->name, size_show(e->size_bytes).text,
           verdict(e, memory_bytes), disk, speed, e->description);
}

typedef struct {
    buffer folder, default_name;
    file_list pulled;
    uint64_t free_bytes;
} stock;

static bool stock_open(stock *s, error *err)
{
    *s = (stock){0};
    if (!user_folder_path(USER_CACHE, "models", &s->folder, err))
        return false;
    s->free_bytes = store_free_bytes(s->folder.data);
    store_read_default(&s->default_name);
    return store_list(&s->pulled, err);
}

static void stock_close(stock *s)
{
    buffer_free(&s->folder);
    buffer_free(&s->default_name);
    file_list_free(&s->pulled);
}

static const char *disk_state(const stock *s, const char *name, uint64_t size_bytes)
{
    const listed_file *f = file_list_find(&s->pulled, name);
    if (!f)
        return size_bytes > s->free_bytes ? "no room" : "-";
    if (f->has_partial || f->n_missing > 0)
        return "partly";
    return store_is_default(name) ? "default" : "pulled";
}

static void print_file(const stock *s, const listed_file *f, const char *name)
{
    printf("%10s  %-8s %s", size_show(f->size_bytes).text, disk_state(s, f->name, f->size_bytes),
           name);
    if (f->n_shards > 1)
        printf(" (%d shards)", f->n_shards);
    putchar('\n');
}

static void print_others(const stock *s)
{
    bool has_heading = false;
    for (size_t i = 0; i < s->pulled.count; i++) {
        const listed_file *f = &s->pulled.files[i];
        hub_source source;
        error ignored;
        if (hub_source_parse(f->name, &source, &ignored) && source.entry)
            continue;
        if (!has_heading)
            printf("\n%10s  %-8s %s\n", "HERE", "DISK", "OTHER FILES");
        has_heading = true;
        print_file(s, f, f->name);
    }
}

bool pull_list_models(const options *o, error *err)
{
    stock s;
    backend *device = NULL;
    host_rates rates[2];
    bool ok = stock_open(&s, err) &&
              backend_open(o->backend, &(backend_options){.probe_bytes = 1 << 29}, &device, err) &&
              measure_rates(device, rates, err);
    if (ok) {
        uint64_t memory_bytes = o->memory_bytes ? o->memory_bytes : device->device.memory_bytes;
        printf("%-10s %9s  %-10s %-8s %8s  %s\n", "NAME", "SIZE", "MEMORY", "DISK", "TOKENS/S",
               "MODEL");
        for (const catalogue_entry *e = catalogue; e->name; e++)
            print_entry(e, device, memory_bytes, rates, disk_state(&s, e->source, e->size_bytes));
        print_others(&s);
        printf(
            "\nMemory:  %s on %s. A model that streams reads its experts from disk, more slowly.\n"
            "Speed:   %s, from this machine's rates and an SSD of 3 GB/s\n"
            "Disk:    %s free in %s\n",
            size_show(memory_bytes).text, device->api->name,
            strcmp(device->api->name, "metal") == 0 ? "upper bounds" : "estimates",
            size_show(s.free_bytes).text, s.folder.data);
        if (s.default_name.size > 0)
            printf("Default: %s\n", s.default_name.data);
        printf("\n`rorqual pull NAME` downloads one of these, and `rorqual pull OWNER/REPO` lists "
               "any other repository.\n");
    }
    if (device)
        device->api->close(device);
    stock_close(&s);
    return ok;
}

bool pull_list_files(const file_list *offered, error *err)
{
    stock s;
    bool ok = stock_open(&s, err);
    if (ok) {
        printf("%10s  %-8s %s\n", "SIZE", "DISK", "NAME");
        for (size_t i = 0; i < offered->count; i++)
            print_file(&s, &offered->files[i], offered->files[i].name);
        printf("\n`rorqual pull NAME` downloads one of these.\n");
    }
    stock_close(&s);
    return ok;
}

bool list_command(const options *o, error *err)
{
    (void)o;
    stock s;
    bool ok = stock_open(&s, err);
    if (ok)
        printf("%10s  %-8s %s\n", "SIZE", "DISK", "NAME");
    for (size_t i = 0; ok && i < s.pulled.count; i++) {
        const listed_file *f = &s.pulled.files[i];
        hub_source source;
        print_file(&s, f,
                   hub_source_parse(f->name, &source, err) && source.entry ? source.entry->name
                                                                           : f->name);
    }
    if (ok && s.pulled.count == 0)
        fputs("No model has been pulled. `rorqual pull` shows what there is; `rorqual -m demo` "
              "needs none.\n",
              stderr);
    stock_close(&s);
    return ok;
}

bool remove_command(const options *o, error *err)
{
    uint64_t freed_bytes;
    if (!store_remove(o->argument, &freed_bytes, err))
        return false;
    fprintf(stderr, "%s: deleted, which frees %s\n", o->argument, size_show(freed_bytes).text);
    return true;
}
