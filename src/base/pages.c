#include "base/pages.h"

#include "base/util.h"

#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __linux__
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#endif

void *pages_reserve(size_t size_bytes)
{
    void *pages = mmap(NULL, size_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

bool pages_commit(void *pages, size_t size_bytes)
{
    pages_prefer_huge(pages, size_bytes);
    return mprotect(pages, size_bytes, PROT_READ | PROT_WRITE) == 0;
}

void *pages_allocate(size_t size_bytes)
{
    void *pages = pages_reserve(size_bytes);
    if (!pages || pages_commit(pages, size_bytes))
        return pages;
    munmap(pages, size_bytes);
    return NULL;
}

void *pages_allocate_lazily(size_t size_bytes)
{
    void *pages = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

void *pages_malloc(size_t size_bytes)
{
    size_t huge_bytes = (size_bytes + size_bytes / 32) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
    void *memory;
    if (huge_bytes == 0)
        return malloc(size_bytes);
    if (posix_memalign(&memory, HUGE_PAGE_BYTES, MAX_OF(size_bytes, huge_bytes)) != 0)
        return NULL;
    pages_prefer_huge(memory, huge_bytes);
    return memory;
}

void pages_prefer_huge(const void *memory, size_t size_bytes)
{
#ifdef MADV_HUGEPAGE
    size_t skip = (uintptr_t)memory % (size_t)sysconf(_SC_PAGESIZE);
    madvise((char *)memory - skip, skip + size_bytes, MADV_HUGEPAGE);
#else
    (void)memory, (void)size_bytes;
#endif
}

/* A mapping's own policy does not apply to the page cache, and none moves what is cached already.
 */
size_t pages_move(const void *memory, size_t size_bytes, uint64_t nodes, size_t turn)
{
#ifdef __linux__
    enum { BATCH = 512 };
    int policy = MPOL_DEFAULT;
    if (!nodes || syscall(SYS_get_mempolicy, &policy, NULL, 0UL, NULL, 0UL) != 0 ||
        policy != MPOL_DEFAULT)
        return 0;
    for (turn %= (size_t)__builtin_popcountll(nodes); turn > 0; turn--)
        nodes &= nodes - 1;
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE), n_there = 0;
    const char *end = (const char *)memory + size_bytes;
    for (const char *at = (const char *)memory - (uintptr_t)memory % page_bytes; at < end;) {
        const void *pages[BATCH];
        int targets[BATCH], places[BATCH];
        size_t n = 0;
        for (; n < BATCH && at < end; n++, at += page_bytes) {
            pages[n] = at;
            targets[n] = __builtin_ctzll(nodes);
            places[n] = -1;
        }
        syscall(SYS_move_pages, 0L, n, pages, targets, places, (long)MPOL_MF_MOVE);
        for (size_t i = 0; i < n; i++)
            n_there += places[i] == targets[i];
    }
    return n_there;
#else
    (void)memory, (void)size_bytes, (void)nodes, (void)turn;
    return 0;
#endif
}
