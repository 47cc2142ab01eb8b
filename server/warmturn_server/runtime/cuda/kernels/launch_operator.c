/* The operator that runs our GPU kernels. A node's plan, which launch.py writes, lists its outputs and launches.

   It needs no CUDA header or library, and never takes the GIL. A plan depends on nothing but its tensors' shapes, so a
   CUDA graph that was captured with those shapes can be replayed on any contents. */
#include <stdio.h>
#include <stdlib.h>

#include "../../cpu/kernels/ort_api.h"

enum { MAX_TENSORS = 24, MAX_RANK = 4, SCRATCH_ARGUMENTS = 2 /* that Triton adds, and our kernels do not use */ };

/* With no tensor, the constant `divisor`. With no axis, the tensor's address. Else ceil(its size there / divisor). */
typedef struct { int64_t tensor, axis, divisor; } Value;

typedef struct {
    void *function;
    int64_t threads, shared_bytes;
    int64_t fewest_rows, most_rows; /* of the first input, for which this launch is made */
    Value grid[3];
    int64_t num_arguments;
    Value arguments[MAX_TENSORS];
} Launch;

typedef struct {
    int (*launch_kernel)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **,
                         void **);
    void *stream;
    int64_t num_inputs, num_outputs, num_launches;
    const Value (*output_shapes)[2];
    const Launch *launches;
} Plan;

typedef struct { void *data; int64_t dims[MAX_RANK]; } Tensor;

static int64_t evaluate(Value value, const Tensor *tensors) {
    if (value.tensor < 0) return value.divisor;
    const Tensor *tensor = tensors + value.tensor;
    return value.axis < 0 ? (int64_t)tensor->data : (tensor->dims[value.axis] + value.divisor - 1) / value.divisor;
}

static OrtStatus *describe(OrtValue *value, Tensor *tensor) {
    OrtShape *shape;
    TRY(ort_data(value, &tensor->data));
    TRY(ort_shape(value, &shape));
    OrtStatus *status = ort_dims(shape, tensor->dims, MAX_RANK);
    ort_free_shape(shape);
    return status;
}

static OrtStatus *launch(const Plan *plan, const Launch *own, const Tensor *tensors) {
    int64_t rows = tensors[0].dims[0], grid[3], values[MAX_TENSORS + SCRATCH_ARGUMENTS] = {0};
    void *arguments[MAX_TENSORS + SCRATCH_ARGUMENTS];
    for (int axis = 0; axis < 3; axis++) grid[axis] = evaluate(own->grid[axis], tensors);
    if (rows < own->fewest_rows || rows > own->most_rows || !grid[0]) return NULL;
    for (int i = 0; i < own->num_arguments; i++) values[i] = evaluate(own->arguments[i], tensors);
    for (int i = 0; i < own->num_arguments + SCRATCH_ARGUMENTS; i++) arguments[i] = values + i;
    int error = plan->launch_kernel(own->function, grid[0], grid[1], grid[2], own->threads, 1, 1, own->shared_bytes,
                                    plan->stream, arguments, NULL);
    if (!error) return NULL;
    char message[64];
    snprintf(message, sizeof message, "CUDA error %d while launching a kernel", error);
    return ort_status(ORT_FAIL, message);
}

static OrtStatus *compute(void *kernel, OrtContext *context) {
    const Plan *plan = kernel;
    Tensor tensors[MAX_TENSORS];
    OrtValue *value;
    for (int i = 0; i < plan->num_inputs; i++) {
        TRY(ort_input(context, i, &value));
        TRY(describe(value, tensors + i));
    }
    for (int i = 0; i < plan->num_outputs; i++) {
        const Value *shape = plan->output_shapes[i];
        TRY(ort_output(context, i, (int64_t[]){evaluate(shape[0], tensors), evaluate(shape[1], tensors)}, 2, &value));
        TRY(describe(value, tensors + plan->num_inputs + i));
    }
    for (int i = 0; i < plan->num_launches; i++) TRY(launch(plan, plan->launches + i, tensors));
    return NULL;
}

/* The attribute is the plan's address. Python keeps it for the life of the process. */
static OrtStatus *create(const OrtOperator *self, const OrtEntry *table, const OrtNode *node, void **kernel) {
    return (void)self, (void)table, ort_int_attribute(node, "plan", (int64_t *)kernel);
}

/* The tests' interpreter points it at the CPU's. */
EXPORT const char *warmturn_launch_provider = "CUDAExecutionProvider";

static void keep(void *kernel) { (void)kernel; }
static const char *name(const OrtOperator *self) { return (void)self, "Launch"; }
static const char *provider(const OrtOperator *self) { return (void)self, warmturn_launch_provider; }
static size_t one(const OrtOperator *self) { return (void)self, 1; }
static int at_least_one(const OrtOperator *self) { return (void)self, 1; }
static int of_any_types(const OrtOperator *self) { return (void)self, 0; }
static int variadic(const OrtOperator *self, size_t index) { return (void)self, (void)index, 2; }
/* Zero means "any type" and "the device's memory". */
static int zero(const OrtOperator *self, size_t index) { return (void)self, (void)index, 0; }

const OrtOperator LAUNCH = {
    .version = ORT_ABI_VERSION, .name = name, .provider = provider,
    .input_type = zero, .input_count = one, .input_optionality = variadic, .input_memory = zero,
    .output_type = zero, .output_count = one, .output_optionality = variadic,
    .variadic_queries = {at_least_one, of_any_types, at_least_one, of_any_types},
    .create = create, .compute = compute, .destroy = keep,
};
