/* warmturn::PackedMatMul: input checks and the split into tasks. Its second input holds all of a model's strips. */
#include <stdlib.h>
#include <string.h>

#include "matmul.h"

#define OPERATOR_NAME "PackedMatMul"
#include "operator.h"

/* Small tasks let one thread take over when the other loses its core. */
enum { TASK_BYTES = 96 << 10, MAX_WIDTH = 1 << 24 };

typedef struct {
    int64_t offset, width, columns, bits, is_gated;
} Kernel;

EXPORT int warmturn_has_matmul(void) {
#if defined(HAS_MATMUL)
    const char *wanted = getenv("WARMTURN_CPU_VECTORS");
    return __builtin_cpu_supports("avx512vnni") && (!wanted || !*wanted || !strcmp(wanted, "avx512"));
#else
    return 0;
#endif
}

static OrtStatus *create(const OrtOperator *self, const OrtEntry *table, const OrtNode *node, void **out) {
    (void)self, (void)table;
    Kernel kernel;
    REQUIRE(warmturn_has_matmul(), "it needs AVX-512 VNNI");
    TRY(ort_int_attribute(node, "offset", &kernel.offset));
    TRY(ort_int_attribute(node, "width", &kernel.width));
    TRY(ort_int_attribute(node, "columns", &kernel.columns));
    TRY(ort_int_attribute(node, "bits", &kernel.bits));
    TRY(ort_int_attribute(node, "is_gated", &kernel.is_gated));
    REQUIRE(kernel.offset >= 0 && kernel.width > 0 && kernel.width <= MAX_WIDTH && kernel.columns > 0 &&
                kernel.columns <= MAX_WIDTH && (kernel.bits == 4 || kernel.bits == 8),
            "an attribute is out of range");
    if (!(*out = malloc(sizeof kernel))) return ort_status(ORT_FAIL, "PackedMatMul: out of memory");
    memcpy(*out, &kernel, sizeof kernel);
    return NULL;
}

static OrtStatus *multiply(const OrtContext *context, Product *p) {
#if defined(HAS_MATMUL)
    size_t num_tasks = (p->rows + QUANTIZE_ROWS - 1) / QUANTIZE_ROWS;
    if (num_tasks == 1) quantize_rows(p, 0);
    else TRY(ort_parallel_for(context, quantize_rows, num_tasks, 0, p));
    p->strips_per_task = TASK_BYTES / strip_bytes(p) + 1;
    num_tasks = (p->num_strips + p->strips_per_task - 1) / p->strips_per_task;
    return ort_parallel_for(context, multiply_strips, num_tasks, 0, p);
#else
    return (void)context, (void)p, NULL; /* `create` has refused */
#endif
}

static OrtStatus *compute(void *state, OrtContext *context) {
    const Kernel *kernel = state;
    Tensor input, packed;
    TRY(read_input(context, 0, 2, &input));
    TRY(read_input(context, 1, 1, &packed));
    size_t per_strip = kernel->is_gated ? STRIP / 2 : STRIP;
    Product p = {
        .input = input.data,
        .rows = input.dims[0],
        .width = kernel->width,
        .num_blocks = (kernel->width + BLOCK - 1) / BLOCK,
        .columns = kernel->columns,
        .num_strips = (kernel->columns + per_strip - 1) / per_strip,
        .bits = kernel->bits,
        .is_gated = kernel->is_gated != 0,
    };
    REQUIRE(input.dims[1] == kernel->width, "the input has the wrong width");
    REQUIRE(kernel->offset + p.num_strips * strip_bytes(&p) <= (size_t)packed.dims[0], "the weights are too short");
    p.strips = (const uint8_t *)packed.data + kernel->offset;

    int64_t output_dims[] = {input.dims[0], kernel->columns};
    OrtValue *output;
    void *output_data;
    TRY(ort_output(context, 0, output_dims, 2, &output));
    if (p.rows == 0) return NULL;
    TRY(ort_data(output, &output_data));
    p.output = output_data;
    if (!(p.blocks = malloc(p.rows * p.num_blocks * sizeof(InputBlock))))
        return ort_status(ORT_FAIL, "PackedMatMul: out of memory");
    OrtStatus *status = multiply(context, &p);
    free(p.blocks);
    return status;
}

static size_t input_count(const OrtOperator *self) { return (void)self, 2; }
static int input_type(const OrtOperator *self, size_t index) { return (void)self, index ? TENSOR_UINT8 : TENSOR_FP32; }

const OrtOperator PACKED_MATMUL = OPERATOR(input_count, input_type, create, compute);
