#include "cli/core/output_file.h"

#include <errno.h>
#include <sys/stat.h>

bool output_file_open(output_file *f, const char *path, const char *model_path, error *err)
{
    struct stat target, model;
    *f = (output_file){.path = path};
    if (stat(path, &target) == 0 && stat(model_path, &model) == 0 &&
        target.st_dev == model.st_dev && target.st_ino == model.st_ino)
        return error_set(err, ERR_INPUT, "%s is the model; name another file to write", path);
    if (lstat(path, &target) != 0 || S_ISREG(target.st_mode))
        buffer_format(&f->partial_path, "%s.partial", path);
    f->stream = fopen(f->partial_path.data ? f->partial_path.data : path, "wb");
    if (f->stream)
        return true;
    error_format(err, ERR_IO, "cannot write %s: %s", path, strerror(errno));
    buffer_free(&f->partial_path);
    return false;
}

bool output_file_close(output_file *f, bool ok, error *err)
{
    const char *partial = f->partial_path.data;
    bool write_failed = ferror(f->stream);
    bool close_failed = fclose(f->stream) != 0;
    if (write_failed || (ok && (close_failed || (partial && rename(partial, f->path) != 0))))
        ok = error_set(err, ERR_IO, "cannot write %s: %s", f->path, strerror(errno));
    if (!ok && partial)
        remove(partial);
    buffer_free(&f->partial_path);
    return ok;
}
