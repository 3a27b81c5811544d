/* What the operating system lets this process use. */
#ifndef RORQUAL_BACKEND_CPU_HOST_H
#define RORQUAL_BACKEND_CPU_HOST_H

#include <stddef.h>
#include <stdint.h>

/* `root` goes before Linux's /proc and /sys paths: "" outside tests. */

/* Free memory and file cache, within the limits of the process's control groups. */
uint64_t host_memory_bytes(const char *root);

/* Physical cores, within the affinity mask and the control groups' quota. */
int host_core_count(const char *root);

void host_processor_name(char *name, size_t size_bytes);

#endif
