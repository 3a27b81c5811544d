/* Stands in for this folder in a build without libcurl. */
#include "hub/download/download.h"

bool download_model(const hub_source *source, const download_options *options, error *err)
{
    (void)source;
    (void)options;
    return error_set(err, ERR_UNSUPPORTED,
                     "this build cannot download; install libcurl4-openssl-dev and libssl-dev, or "
                     "your system's equivalents, and run make again");
}
