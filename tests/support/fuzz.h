/* What a fuzz target in tests/fuzz defines. CTest runs each seed and a fixed series of mutations
 * (fuzz_main.c); the same target also links with libFuzzer. A target reports a fault by abort(). */
#ifndef RORQUAL_TESTS_FUZZ_H
#define RORQUAL_TESTS_FUZZ_H

#include <stddef.h>
#include <stdint.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Calls `add`, which copies, with at least one input worth mutating. */
void fuzz_seeds(void (*add)(const void *data, size_t size));

#endif
