#ifndef RORQUAL_MODEL_ARCHITECTURES_H
#define RORQUAL_MODEL_ARCHITECTURES_H

#include "model/model.h"

/* Each fills in the sizes and the plan of a model whose file and architecture are set. */
bool deepseek4_describe(model *m, error *err);

#endif
