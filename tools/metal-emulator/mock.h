/* A stand-in for libobjc and Metal, stricter than the real ones: a breach of their rules prints a
 * message and aborts. Work runs only when it is waited for, so a missing wait shows.
 *
 * Tests steer it through `mock_metal`. Other programs set the same fields by name in the
 * environment, as in METAL_EMULATOR=reverse,max_buffer_mib=32. */
#ifndef RORQUAL_METAL_EMULATOR_MOCK_H
#define RORQUAL_METAL_EMULATOR_MOCK_H

#include "threads.h"

/* Name, default, meaning. */
#define MOCK_SETTINGS(X)                                                                           \
    X(reverse, 0, "run threadgroups and threads last to first")                                    \
    X(max_buffer_mib, 8192, "the longest buffer")                                                  \
    X(working_set_mib, 16384, "the memory that the GPU may use")                                   \
    X(macos, 15, "before 15 there are no residency sets or math modes, before 13 no Metal 3")      \
    X(intel, 0, "the GPU is not Apple's")                                                          \
    X(max_threads, 384, "in a threadgroup, as for a pipeline that needs many registers")           \
    X(dry, 0, "count dispatches and do not run them")                                              \
    X(count_loads, 0, "use the kernels that count their loads, where the build has them")          \
    X(fail_compile, 0, "every library fails to compile")                                           \
    X(fail_commit, 0, "the command buffer with this number, counted from 1, is killed")            \
    X(report, 0, "print the counts at exit")

typedef struct {
#define MOCK_SETTING_FIELD(name, ...) long name;
    MOCK_SETTINGS(MOCK_SETTING_FIELD)
} mock_settings;

typedef struct {
    long dispatches, commits, waits;
    long buffers, views, pipelines; /* made */
    long live_objects;
    long resident_bytes;
    long view_loads; /* with count_loads */
} mock_counts;

typedef struct {
    mock_settings settings;
    mock_counts counts;
    /* Holds NAME.metal and NAME.so for each library. Only that very text compiles. */
    const char *kernel_folder;
    void (*observe)(void *context, const emu_dispatch *d); /* as each is encoded; may be NULL */
    void *context;
} mock_state;

extern mock_state mock_metal;

#endif
