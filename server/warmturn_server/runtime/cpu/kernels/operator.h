/* What the operators have in common. Define OPERATOR_NAME and NUM_OUTPUTS first, and perhaps FIRST_OPTIONAL. */
#pragma once

#include <stdlib.h>

#include "ort_api.h"

#ifndef FIRST_OPTIONAL
#define FIRST_OPTIONAL SIZE_MAX
#endif

#define REQUIRE(condition, message) \
    do { \
        if (!(condition)) return ort_status(ORT_INVALID_ARGUMENT, OPERATOR_NAME ": " message); \
    } while (0)

typedef struct {
    void *data;
    int type;
    int64_t dims[4];
} Tensor;

static OrtStatus *describe(const OrtShape *shape, size_t expected_rank, Tensor *tensor) {
    size_t rank;
    TRY(ort_rank(shape, &rank));
    REQUIRE(rank == expected_rank, "an input has the wrong number of dimensions");
    TRY(ort_dims(shape, tensor->dims, rank));
    return ort_element_type(shape, &tensor->type);
}

static OrtStatus *read_input(const OrtContext *context, size_t index, size_t rank, Tensor *tensor) {
    OrtValue *value;
    OrtShape *shape;
    TRY(ort_input(context, index, &value));
    if (!value) return *tensor = (Tensor){0}, NULL; /* an optional one */
    TRY(ort_data(value, &tensor->data));
    TRY(ort_shape(value, &shape));
    OrtStatus *status = describe(shape, rank, tensor);
    ort_free_shape(shape);
    return status;
}

static OrtStatus *make_output(OrtContext *context, size_t index, int64_t rows, int64_t columns, float **data) {
    OrtValue *value;
    TRY(ort_output(context, index, (int64_t[]){rows, columns}, 2, &value));
    return ort_data(value, (void **)data);
}

/* The runtime does not tell an operator how many threads its pool has, so the graph does. */
static inline OrtStatus *read_threads(const OrtNode *node, int64_t *threads) {
    TRY(ort_int_attribute(node, "threads", threads));
    REQUIRE(*threads > 0 && *threads <= 1 << 16, "threads is out of range");
    return NULL;
}

static const char *name(const OrtOperator *self) { return (void)self, OPERATOR_NAME; }
static const char *provider(const OrtOperator *self) { return (void)self, "CPUExecutionProvider"; }
static size_t output_count(const OrtOperator *self) { return (void)self, NUM_OUTPUTS; }
static int output_type(const OrtOperator *self, size_t index) { return (void)self, (void)index, TENSOR_FP32; }
static int is_optional(const OrtOperator *self, size_t index) { return (void)self, index >= FIRST_OPTIONAL; }
/* Zero means "required" and "default memory". The runtime calls these without checking for NULL. */
static int zero(const OrtOperator *self, size_t index) { return (void)self, (void)index, 0; }

/* With fp32 outputs, and a kernel that `free` destroys. */
#define OPERATOR(count_inputs, type_input, create_kernel, run_kernel) \
    { \
        .version = ORT_ABI_VERSION, .name = name, .provider = provider, .input_type = type_input, \
        .input_count = count_inputs, .output_type = output_type, .output_count = output_count, \
        .input_optionality = is_optional, .output_optionality = zero, .input_memory = zero, \
        .create = create_kernel, .compute = run_kernel, .destroy = free, \
    }
