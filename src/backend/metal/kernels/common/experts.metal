// What an expert's id stands for.
#pragma once
#include "base.metal"

// In place of a matrix. The first is also the id that plan.h gives it.
enum { EXPERT_LATER = -1, EXPERT_ABSENT = -2, EXPERT_SHARED = -3 };

INLINE int matrix_of(constant held_experts &held, int id)
{
    if (id == EXPERT_LATER && held.makes_parts)
        return EXPERT_LATER;
    const uint matrix = uint(id) - held.first;
    return matrix < held.n_matrices ? int(matrix) : int(EXPERT_ABSENT);
}
