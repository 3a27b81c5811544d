/* Measures an importance matrix from the inputs of a plan's products, on any back end. The inputs
 * of the experts' last matrices never leave a device's kernels, so the CPU computes them again. */
#ifndef RORQUAL_CONVERT_ACTIVATIONS_H
#define RORQUAL_CONVERT_ACTIVATIONS_H

#include "convert/importance.h"
#include "engine/engine.h"

typedef struct activations activations;

/* Before the engine is opened: marks the values that it will read as kept. */
bool activations_open(model *m, int n_threads, activations **out, error *err);
void activations_close(activations *a); /* takes NULL */

/* Adds the engine's last step. */
bool activations_add(activations *a, engine *e, int n_rows, error *err);

/* The sums so far. They stay the collector's. */
importance activations_importance(const activations *a);

/* Counts the routed experts of all layers, and those that no token has reached. */
void activations_coverage(const activations *a, size_t *n_experts, size_t *n_unused);

#endif
