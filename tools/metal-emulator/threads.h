/* Runs a kernel that mslc.py compiled, one dispatch at a time. x86-64 only. A breach of Metal's
 * rules prints a message and aborts. */
#ifndef RORQUAL_METAL_EMULATOR_THREADS_H
#define RORQUAL_METAL_EMULATOR_THREADS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { EMU_ARGUMENTS = 31, EMU_CONSTANTS = 8 };

typedef struct {
    int type; /* an MTLDataType; 0 if it is not set */
    uint64_t bits;
} emu_constant_value;

typedef struct {
    void *data;
    size_t size_bytes;
    bool is_read_only;
} emu_binding;

typedef struct {
    char name[64];
    void (*entry)(void);
    emu_constant_value constants[EMU_CONSTANTS];
} emu_kernel;

typedef struct {
    emu_kernel kernel;
    emu_binding buffers[EMU_ARGUMENTS];
    size_t threadgroup_bytes[EMU_ARGUMENTS];
    uint32_t groups[3], threads[3];
    bool reverse; /* run threadgroups, SIMD groups and lanes last to first */
} emu_dispatch;

/* Returns how many loads from read-only buffers past index 0 it saw, which is 0 unless the kernel
 * was compiled to count them. */
long emu_run(const emu_dispatch *d);

#endif
