#include "gguf/tensor.h"

const uint8_t iq2_xxs_grid[256][8] = {
#include "gguf/iq2_xxs_grid.inc"
};
