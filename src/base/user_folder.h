/* Where rorqual keeps a user's files, by the XDG rules, on macOS too. */
#ifndef RORQUAL_BASE_USER_FOLDER_H
#define RORQUAL_BASE_USER_FOLDER_H

#include "base/buffer.h"
#include "base/error.h"

typedef enum {
    USER_CACHE, /* $XDG_CACHE_HOME/rorqual, or ~/.cache/rorqual */
    USER_STATE, /* $XDG_STATE_HOME/rorqual, or ~/.local/state/rorqual */
} user_folder;

/* Sets `path` to `name`, which may hold slashes, within the folder. It creates nothing, and fails
 * if the user has no home. The caller frees `path` either way. */
bool user_folder_path(user_folder folder, const char *name, buffer *path, error *err);

/* Creates the missing folders above a file, for their owner only. */
bool user_folder_make_parents(const char *path, error *err);

#endif
