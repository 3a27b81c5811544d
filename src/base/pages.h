/* Memory straight from the system. munmap() frees it, unless noted. */
#ifndef RORQUAL_BASE_PAGES_H
#define RORQUAL_BASE_PAGES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { HUGE_PAGE_BYTES = 2 << 20 };

/* Addresses without memory, or NULL. */
void *pages_reserve(size_t size_bytes);
/* Makes reserved pages usable. They are zeroed, and huge if possible. */
bool pages_commit(void *pages, size_t size_bytes);
/* Both at once, or NULL. */
void *pages_allocate(size_t size_bytes);

/* The same, but in small pages, and the system is not asked to have room for them all. */
void *pages_allocate_lazily(size_t size_bytes);

/* For free(). Megabytes that are filled at once cost far fewer page faults in huge pages, for which
 * this takes up to 3% more. */
void *pages_malloc(size_t size_bytes);

/* For a part of any mapping, before it is first read. A cold file then loads sooner. */
void pages_prefer_huge(const void *memory, size_t size_bytes);

/* Moves those pages of any mapping that are present, and this process's alone, to a NUMA node: of
 * the set bits of `nodes`, taken in turn, number `turn`. Returns how many pages are then there.
 * Does nothing if the user has chosen a policy, as with numactl, or the system refuses. */
size_t pages_move(const void *memory, size_t size_bytes, uint64_t nodes, size_t turn);

#endif
