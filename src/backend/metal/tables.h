#ifndef RORQUAL_BACKEND_METAL_TABLES_H
#define RORQUAL_BACKEND_METAL_TABLES_H

#include "backend/metal/arguments.h"
#include "gguf/tensor.h"

enum { TABLES_END = TABLE_GRIDS + GRID_BYTES(ALL_TYPES) };

/* Writes the decoding tables that arguments.h describes. */
void tables_fill(uint8_t tables[TABLES_END]);

/* The threadgroup memory that the tables of a set of types take; never none. */
static inline int table_bytes_for(uint32_t types)
{
    return GRID_BYTES(types) ? TABLE_GRIDS + (int)GRID_BYTES(types) : TABLE_SIGNS;
}

#endif
