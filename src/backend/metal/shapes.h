#ifndef RORQUAL_BACKEND_METAL_SHAPES_H
#define RORQUAL_BACKEND_METAL_SHAPES_H

#include "backend/backend.h"

/* Refuses whatever the kernels take for granted and the plan does not keep to. */
bool shapes_check(const plan *p, const backend_limits *limits, error *err);

#endif
