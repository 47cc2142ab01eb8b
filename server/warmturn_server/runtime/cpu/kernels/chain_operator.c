/* warmturn::MatMulChain: attributes and input checks.

   Inputs: the rows, the residual stream, all of a model's packed weights, and perhaps the address of each row's
   adapter. Outputs: the last matmul, and the residual stream. A chain in which no matmul normalizes ignores that input,
   and gives an empty stream. */
#include <stdio.h>
#include <string.h>

#include "chain.h"

#define OPERATOR_NAME "MatMulChain"
#define NUM_OUTPUTS 2
#define FIRST_OPTIONAL 3
#include "operator.h"

enum { ROWS, RESIDUAL, WEIGHTS, ADAPTERS, NUM_INPUTS };
enum { OFFSET, WIDTH, COLUMNS, BITS, HAS_OFFSETS, GATE, NORMALIZES, SITE, NUM_ATTRIBUTES };
static const char *const ATTRIBUTES[] = {"offset", "width", "columns", "bits", "has_offsets", "gate", "normalizes",
                                         "site"};
enum { MAX_WIDTH = 1 << 24 };

typedef struct {
    int64_t count, threads, linears[MAX_LINEARS][NUM_ATTRIBUTES];
    VectorPath path;
} Kernel;

static OrtStatus *create(const OrtOperator *self, const OrtEntry *table, const OrtNode *node, void **out) {
    (void)self, (void)table;
    Kernel kernel = {.path = chosen_path()};
    REQUIRE(kernel.path.multiply_strips, "it needs AVX2");
    TRY(ort_int_attribute(node, "count", &kernel.count));
    TRY(read_threads(node, &kernel.threads));
    REQUIRE(kernel.count > 0 && kernel.count <= MAX_LINEARS, "count is out of range");
    for (int index = 0; index < kernel.count; index++) {
        int64_t *own = kernel.linears[index];
        for (int i = 0; i < NUM_ATTRIBUTES; i++) {
            char attribute[32];
            snprintf(attribute, sizeof attribute, "%s_%d", ATTRIBUTES[i], index);
            TRY(ort_int_attribute(node, attribute, own + i));
        }
        REQUIRE(own[OFFSET] >= 0 && own[OFFSET] % LINE == 0 && own[WIDTH] > 0 && own[WIDTH] <= MAX_WIDTH &&
                    own[COLUMNS] > 0 && own[COLUMNS] <= MAX_WIDTH && is_supported(own[BITS]) &&
                    own[GATE] >= 0 && own[GATE] < NUM_GATES,
                "an attribute is out of range");
        REQUIRE(!index || own[WIDTH] == kernel.linears[index - 1][COLUMNS], "a matmul does not fit the one before");
    }
    if (!(*out = malloc(sizeof kernel))) return ort_status(ORT_FAIL, OPERATOR_NAME ": out of memory");
    memcpy(*out, &kernel, sizeof kernel);
    return NULL;
}

static OrtStatus *describe_linear(const int64_t *own, const Tensor *in, QuantizedLinear *p) {
    *p = linear_of(own[WIDTH], own[COLUMNS], own[BITS], own[HAS_OFFSETS], own[GATE]);
    p->rows = in[ROWS].dims[0];
    size_t strips_at = own[OFFSET] + (own[NORMALIZES] ? norm_bytes(p) : 0);
    REQUIRE(strips_at + p->num_strips * strip_bytes(p) <= (size_t)in[WEIGHTS].dims[0], "the weights are too short");
    p->strips = (const uint8_t *)in[WEIGHTS].data + strips_at;
    if (own[NORMALIZES]) {
        REQUIRE(in[RESIDUAL].dims[0] == in[ROWS].dims[0] && in[RESIDUAL].dims[1] == own[WIDTH],
                "the residual stream has the wrong shape");
        p->norm = (const float *)((const uint8_t *)in[WEIGHTS].data + own[OFFSET]);
    }
    if (!in[ADAPTERS].data || own[SITE] < 0) return NULL;
    REQUIRE(in[ADAPTERS].dims[0] == in[ROWS].dims[0], "there must be an adapter for each row");
    p->adapters = in[ADAPTERS].data, p->site = own[SITE];
    for (size_t row = 0; row < p->rows; row++) {
        const Delta *delta = delta_of(p, row);
        if (delta && (size_t)delta->num_ranks > p->most_ranks) p->most_ranks = delta->num_ranks;
    }
    /* A row's delta is far more work than its quantizing, so the threads share even a few rows. */
    if (p->most_ranks) p->rows_per_task = p->rows > QUANTIZE_ROWS ? 4 : 1;
    else p->adapters = NULL;
    return NULL;
}

static OrtStatus *compute(void *state, OrtContext *context) {
    const Kernel *kernel = state;
    Tensor in[NUM_INPUTS];
    for (size_t i = 0; i < NUM_INPUTS; i++) TRY(read_input(context, i, i >= WEIGHTS ? 1 : 2, &in[i]));
    REQUIRE(in[ROWS].dims[1] == kernel->linears[0][WIDTH], "the input has the wrong width");
    Chain chain = {.path = &kernel->path};
    QuantizedLinear *first = chain.linears, *last = first + kernel->count - 1;
    size_t rows = in[ROWS].dims[0], most_blocks = 0, most_ranks = 0, stream_width = 0;
    for (QuantizedLinear *p = first; p <= last; p++) {
        TRY(describe_linear(kernel->linears[p - first], in, p));
        most_blocks = p->num_blocks > most_blocks ? p->num_blocks : most_blocks;
        most_ranks = p->most_ranks > most_ranks ? p->most_ranks : most_ranks;
        stream_width = p->norm ? p->width : stream_width;
    }
    float *output, *stream;
    TRY(make_output(context, 0, rows, last->columns, &output));
    TRY(make_output(context, 1, rows, stream_width, &stream));
    if (rows == 0) return NULL;

    /* A matmul's input is wholly quantized before its output is written, so one buffer serves between them all. */
    size_t num_between = rows * most_blocks * (first < last) * BLOCK;
    size_t num_floats = num_between + rows * most_ranks;
    InputSlot *blocks = malloc(rows * most_blocks * sizeof(InputSlot) + num_floats * sizeof(float));
    if (!blocks) return ort_status(ORT_FAIL, OPERATOR_NAME ": out of memory");
    float *between = (float *)(blocks + rows * most_blocks);
    const float *residual = in[RESIDUAL].data;
    for (QuantizedLinear *p = first; p <= last; p++) {
        p->input = p == first ? in[ROWS].data : between;
        p->blocks = blocks, p->reduced = between + num_between;
        p->output = p == last ? output : between;
        if (p->norm) p->residual = residual, residual = p->sum = stream;
    }
    plan_chain(&chain, kernel->count, kernel->threads);
    OrtStatus *status = ort_parallel_for(context, run_chain_task, total_tasks(&chain.phases), 0, &chain);
    free(blocks);
    return status;
}

static size_t input_count(const OrtOperator *self) { return (void)self, NUM_INPUTS; }
static int input_type(const OrtOperator *self, size_t index) {
    return (void)self, index == WEIGHTS ? TENSOR_UINT8 : index == ADAPTERS ? TENSOR_INT64 : TENSOR_FP32;
}

const OrtOperator MATMUL_CHAIN = OPERATOR(input_count, input_type, create, compute);
