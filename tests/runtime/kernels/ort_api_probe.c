/* An operator that calls every entry that ort_api.h declares, and outputs what each one told it. */
#include <stdatomic.h>

#define OPERATOR_NAME "Probe"
#define NUM_OUTPUTS 1
#include "operator.h"

const OrtEntry *ort_table;
enum { NUM_INPUTS = 2, NUM_FINDINGS = 7 };

static OrtStatus *create(const OrtOperator *self, const OrtEntry *table, const OrtNode *node, void **kernel) {
    (void)self;
    REQUIRE(table == ort_table, "create was given another table");
    return ort_int_attribute(node, "num_tasks", *kernel = malloc(sizeof(int64_t)));
}

static void add_index(void *sum, size_t index) { atomic_fetch_add((atomic_size_t *)sum, index + 1); }

static OrtStatus *compute(void *kernel, OrtContext *context) {
    int64_t num_tasks = *(int64_t *)kernel;
    if (num_tasks < 0) return ort_status(ORT_FAIL, "a plain failure");
    Tensor matrix, vector;
    TRY(read_input(context, 0, 2, &matrix));
    TRY(read_input(context, 1, 1, &vector));
    atomic_size_t sum = 0;
    TRY(ort_parallel_for(context, add_index, num_tasks, 0, &sum));
    float *out, findings[] = {matrix.type, matrix.dims[0], matrix.dims[1], vector.type, vector.dims[0],
                              ((int32_t *)vector.data)[1], sum};
    TRY(make_output(context, 0, 1, NUM_FINDINGS, &out));
    for (int i = 0; i < NUM_FINDINGS; i++) out[i] = findings[i];
    return NULL;
}

static size_t input_count(const OrtOperator *self) { return (void)self, NUM_INPUTS; }
static int input_type(const OrtOperator *self, size_t index) { return (void)self, index ? TENSOR_INT32 : TENSOR_ANY; }
static const OrtOperator PROBE = OPERATOR(input_count, input_type, create, compute);

EXPORT const int type_codes[] = {TENSOR_FP32, TENSOR_UINT8, TENSOR_INT32, TENSOR_FP16, TENSOR_BF16, TENSOR_INT64};

EXPORT OrtStatus *RegisterCustomOps(OrtOptions *options, const OrtApiBase *base) {
    OrtDomain *domain;
    ort_table = base->table(ORT_ABI_VERSION);
    TRY(ort_new_domain("warmturn", &domain));
    TRY(ort_add_operator(domain, &PROBE));
    return ort_add_domain(options, domain);
}
