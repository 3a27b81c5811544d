#include "base/user_folder.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

bool user_folder_path(user_folder folder, const char *name, buffer *path, error *err)
{
    const char *variable = folder == USER_CACHE ? "XDG_CACHE_HOME" : "XDG_STATE_HOME";
    const char *base = getenv(variable), *home = getenv("HOME");
    buffer_clear(path);
    if (base && *base == '/')
        buffer_format(path, "%s/rorqual/%s", base, name);
    else if (home && *home == '/')
        buffer_format(path, "%s/%s/rorqual/%s", home,
                      folder == USER_CACHE ? ".cache" : ".local/state", name);
    else
        return error_set(err, ERR_IO, "there is no home folder; set HOME or %s to a full path",
                         variable);
    return !path->failed || error_no_memory(err);
}

bool user_folder_make_parents(const char *path, error *err)
{
    char *folder = strdup(path);
    bool ok = folder || error_no_memory(err);
    for (size_t i = 0; ok && path[i]; i++) {
        if (i == 0 || path[i] != '/')
            continue;
        folder[i] = 0;
        struct stat status;
        if (stat(folder, &status) != 0 && mkdir(folder, 0700) != 0 && errno != EEXIST)
            ok = error_set(err, ERR_IO, "cannot create the folder %s: %s", folder, strerror(errno));
        folder[i] = '/';
    }
    free(folder);
    return ok;
}
