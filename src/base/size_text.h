#ifndef RORQUAL_BASE_SIZE_TEXT_H
#define RORQUAL_BASE_SIZE_TEXT_H

#include <stdint.h>
#include <stdio.h>

typedef struct {
    char text[24];
} size_text;

/* Such as "80.8 GiB". */
static inline size_text size_show(uint64_t bytes)
{
    size_text out;
    int power = bytes >> 30 ? 3 : bytes >> 20 ? 2 : 1;
    snprintf(out.text, sizeof out.text, "%.1f %ciB", (double)bytes / (double)(1 << 10 * power),
             " KMG"[power]);
    return out;
}

#endif
