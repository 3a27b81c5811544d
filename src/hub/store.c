#define _GNU_SOURCE /* dladdr */
#include "hub/store.h"

#include "base/user_folder.h"

#include <ctype.h>
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

static const char default_file[] = "models/default", demo_file[] = "share/rorqual/demo.gguf";

static bool is_file(const buffer *path)
{
    struct stat status;
    return !path->failed && stat(buffer_span(path).data, &status) == 0 && !S_ISDIR(status.st_mode);
}

static const char *base_name(const char *path)
{
    return strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
}

bool store_path(const hub_source *source, buffer *path, error *err)
{
    if (!user_folder_path(USER_CACHE, "models", path, err))
        return false;
    buffer_format(path, "/%s/%s", source->repository, source->file);
    return !path->failed || error_no_memory(err);
}

uint64_t store_free_bytes(const char *path)
{
    char *folder = strdup(path);
    uint64_t free_bytes = UINT64_MAX; /* if the disk does not tell, a failed write will */
    for (char *slash; folder && (slash = strrchr(folder, '/')); *slash = 0) {
        struct statvfs disk;
        if (statvfs(folder, &disk) == 0) {
            free_bytes = disk.f_blocks ? (uint64_t)disk.f_bavail * disk.f_frsize : free_bytes;
            break;
        }
    }
    free(folder);
    return free_bytes;
}

/* From PREFIX/bin or PREFIX/lib/ARCH, or from the build folder, which has a link of that name. */
static bool find_demo_above(const char *program, buffer *path)
{
    char *folder = realpath(program, NULL), *slash;
    bool found = false;
    for (int up = 0; folder && !found && up < 3 && (slash = strrchr(folder, '/')); up++) {
        *slash = 0;
        buffer_clear(path);
        buffer_format(path, "%s/%s", folder, demo_file);
        found = is_file(path);
    }
    free(folder);
    return found;
}

/* No prefix is compiled in, so an installation can be moved. */
static bool find_demo(buffer *path, error *err)
{
    Dl_info code;
    /* For a program, as opposed to a library, Linux gives only the name that it was called by. */
    return (dladdr(demo_file, &code) && strchr(code.dli_fname, '/') &&
            find_demo_above(code.dli_fname, path)) ||
           find_demo_above("/proc/self/exe", path) ||
           error_set(err, ERR_IO, "the demo model is missing; `make install` puts it in PREFIX/%s",
                     demo_file);
}

bool store_find(const char *name, buffer *path, error *err)
{
    hub_source source;
    buffer_clear(path);
    buffer_add_string(path, name);
    if (is_file(path))
        return true;
    if (strcmp(name, "demo") == 0)
        return find_demo(path, err);
    if (!hub_source_parse(name, &source, err))
        return !path->failed || error_no_memory(err);
    return store_path(&source, path, err) &&
           (is_file(path) ||
            error_set(err, ERR_IO, "%s is not on this machine; `rorqual pull %s` downloads it",
                      name, name));
}

bool store_find_drafter(const char *model_path, buffer *path)
{
    char *real_path = realpath(model_path, NULL);
    /* Either name may tell: a link can have a short name, and so can its target. */
    const char *model =
        real_path && !catalogue_drafter(base_name(model_path)) ? real_path : model_path;
    const char *drafter = catalogue_drafter(base_name(model));
    hub_source source;
    error ignored;
    bool found = drafter && hub_source_parse(drafter, &source, &ignored);
    if (found) {
        buffer_clear(path);
        buffer_add(path, model, (size_t)(base_name(model) - model));
        buffer_add_string(path, source.file);
        found = is_file(path) || (store_path(&source, path, &ignored) && is_file(path));
    }
    free(real_path);
    return found;
}

bool store_read_default(buffer *name)
{
    char line[sizeof(hub_source)] = "";
    error ignored;
    FILE *file =
        user_folder_path(USER_CACHE, default_file, name, &ignored) ? fopen(name->data, "r") : NULL;
    if (file && !fgets(line, sizeof line, file))
        line[0] = 0;
    if (file)
        fclose(file);
    buffer_clear(name);
    size_t length = strlen(line);
    while (length > 0 && isspace((unsigned char)line[length - 1]))
        length--;
    buffer_add(name, line, length);
    return name->size > 0;
}

bool store_write_default(const hub_source *source, error *err)
{
    buffer path = {0}, temporary = {0};
    bool ok = user_folder_path(USER_CACHE, default_file, &path, err);
    if (ok) {
        buffer_format(&temporary, "%s.%d", path.data, (int)getpid());
        FILE *file = temporary.failed ? NULL : fopen(temporary.data, "w");
        if (file && source->entry)
            fprintf(file, "%s\n", source->entry->name);
        else if (file)
            fprintf(file, "%s:%s\n", source->repository, source->file);
        ok = (file && fclose(file) == 0 && rename(temporary.data, path.data) == 0) ||
             error_set(err, ERR_IO, "cannot write %s: %s", path.data, strerror(errno));
        if (!ok && file)
            remove(temporary.data);
    }
    buffer_free(&path);
    buffer_free(&temporary);
    return ok;
}
