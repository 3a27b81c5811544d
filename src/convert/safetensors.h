/* The tensors of a checkpoint's folder: model.safetensors, or the shards that its index lists. */
#ifndef RORQUAL_CONVERT_SAFETENSORS_H
#define RORQUAL_CONVERT_SAFETENSORS_H

#include "chat/json.h"
#include "gguf/tensor.h"

enum {
    MAX_SHARDS = 1024,
    MAX_STORED_TENSORS = 1 << 20,
    MAX_STORED_SIZE = 1 << 24 /* of an axis */
};

typedef enum {
    DTYPE_F32,
    DTYPE_F16,
    DTYPE_BF16,
    DTYPE_I32,
    DTYPE_I64,
    DTYPE_E4M3,
    DTYPE_E8M0,
    DTYPE_BYTES, /* I8 or U8 */
} dtype;

/* `data` has the name, the shape in elements and the bytes. Its type means nothing. */
typedef struct {
    dtype dtype;
    tensor data;
} stored_tensor;

/* Starts zeroed, and safetensors_close() is due even after a failure. */
typedef struct {
    stored_tensor *tensors; /* sorted by name */
    size_t n_tensors, capacity;
    int fds[MAX_SHARDS];
    int n_shards;
} safetensors;

bool safetensors_open(const char *folder, safetensors *out, error *err);
/* Adds the tensors of one file: `file` has its name, size and bytes. */
bool safetensors_add(safetensors *s, const tensor *file, error *err);
void safetensors_close(safetensors *s);

/* NULL if absent. */
const stored_tensor *safetensors_find(const safetensors *s, const char *name);

/* The JSON object in one of the folder's files. */
bool checkpoint_json(const char *folder, const char *name, json_object **out, error *err);

#endif
