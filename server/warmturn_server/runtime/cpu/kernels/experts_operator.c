/* warmturn::Experts: a mixture of quantized experts, with its routing.

   Inputs: the rows, the router's logits for them, and all of a model's packed weights. There, each expert's gated
   matmul is followed by its output matmul. Rows are grouped by expert, so a chosen expert's weights are read once and
   the others not at all. A row's arithmetic is the same in any batch. */
#include <math.h>
#include <string.h>

#include "paths.h"

#define OPERATOR_NAME "Experts"
#define NUM_OUTPUTS 1
#include "operator.h"

enum { ROWS, LOGITS, WEIGHTS, NUM_INPUTS };
enum {
    OFFSET, WIDTH, INNER_WIDTH, COUNT, TOP_K, GATE, NORMALIZES,
    UP_BITS, UP_HAS_OFFSETS, DOWN_BITS, DOWN_HAS_OFFSETS, NUM_ATTRIBUTES
};
static const char *const ATTRIBUTES[] = {
    "offset", "width", "inner_width", "count", "top_k", "gate", "normalizes",
    "up_bits", "up_has_offsets", "down_bits", "down_has_offsets",
};
enum { MAX_WIDTH = 1 << 16, MAX_COUNT = 1 << 12, TASK_BYTES = 256 << 10 };

typedef struct {
    int64_t values[NUM_ATTRIBUTES];
    VectorPath path;
} Kernel;

/* One row's choice of one expert. Its `place` is among all choices, in the order of their experts. */
typedef struct {
    size_t expert, place;
    float weight;
} Choice;

typedef struct {
    const VectorPath *path;
    QuantizedLinear *linears; /* of the matmul that is running, one for each chosen expert */
    size_t top_k, width;
    const Choice *choices; /* [rows, top_k] */
    const float *results;  /* [places, width] */
    float *output;
} Mixture;

static OrtStatus *create(const OrtOperator *self, const OrtEntry *table, const OrtNode *node, void **out) {
    (void)self, (void)table;
    Kernel kernel = {.path = chosen_path()};
    const int64_t *own = kernel.values;
    REQUIRE(kernel.path.multiply_strips, "it needs AVX2");
    for (int i = 0; i < NUM_ATTRIBUTES; i++) TRY(ort_int_attribute(node, ATTRIBUTES[i], kernel.values + i));
    REQUIRE(own[OFFSET] >= 0 && own[OFFSET] % LINE == 0 && own[WIDTH] > 0 && own[WIDTH] <= MAX_WIDTH &&
                own[INNER_WIDTH] > 0 && own[INNER_WIDTH] <= MAX_WIDTH && own[TOP_K] > 0 && own[TOP_K] <= own[COUNT] &&
                own[COUNT] <= MAX_COUNT && is_supported(own[UP_BITS]) && is_supported(own[DOWN_BITS]) &&
                own[GATE] > 0 && own[GATE] <= SQUARED_RELU,
            "an attribute is out of range");
    if (!(*out = malloc(sizeof kernel))) return ort_status(ORT_FAIL, OPERATOR_NAME ": out of memory");
    memcpy(*out, &kernel, sizeof kernel);
    return NULL;
}

/* Takes the `top_k` largest logits, and weighs them by a softmax: over themselves if it `normalizes`, or all. */
static void route(const float *logits, size_t count, size_t top_k, int normalizes, Choice *chosen) {
    for (size_t expert = 0; expert < count; expert++) {
        size_t rank = expert < top_k ? expert : top_k;
        for (; rank && logits[expert] > chosen[rank - 1].weight; rank--)
            if (rank < top_k) chosen[rank] = chosen[rank - 1];
        if (rank < top_k) chosen[rank] = (Choice){.expert = expert, .weight = logits[expert]};
    }
    float peak = chosen[0].weight, total = 0;
    for (size_t i = 0; i < (normalizes ? top_k : count); i++)
        total += expf((normalizes ? chosen[i].weight : logits[i]) - peak);
    for (size_t i = 0; i < top_k; i++) chosen[i].weight = expf(chosen[i].weight - peak) / total;
}

static void quantize_expert(void *shared, size_t index) {
    const Mixture *mixture = shared;
    const QuantizedLinear *p = mixture->linears + index;
    for (size_t task = 0; task * QUANTIZE_ROWS < p->rows; task++) mixture->path->quantize_rows(p, task);
}

static void multiply_part(void *shared, size_t task) {
    const Mixture *mixture = shared;
    size_t per_linear = mixture->linears->num_tasks;
    mixture->path->multiply_strips(mixture->linears + task / per_linear, task % per_linear);
}

static void combine_row(void *shared, size_t row) {
    const Mixture *mixture = shared;
    float *restrict out = memset(mixture->output + row * mixture->width, 0, mixture->width * sizeof(float));
    for (size_t i = 0; i < mixture->top_k; i++) {
        Choice choice = mixture->choices[row * mixture->top_k + i];
        const float *result = mixture->results + choice.place * mixture->width;
        for (size_t column = 0; column < mixture->width; column++) out[column] += choice.weight * result[column];
    }
}

/* Runs one matmul of every chosen expert on its own rows. `first` describes it for expert 0 and all the rows. */
static OrtStatus *multiply(OrtContext *context, Mixture *mixture, QuantizedLinear first, size_t expert_bytes,
                           const size_t *starts, size_t count) {
    size_t num_linears = 0;
    first.num_tasks = first.num_strips * strip_bytes(&first) / TASK_BYTES + 1;
    for (size_t expert = 0; expert < count; expert++) {
        QuantizedLinear p = first;
        p.rows = starts[expert + 1] - starts[expert];
        p.strips += expert * expert_bytes;
        p.input += starts[expert] * p.width;
        p.blocks += starts[expert] * p.num_blocks;
        p.output += starts[expert] * p.columns;
        if (p.rows) mixture->linears[num_linears++] = p;
    }
    TRY(ort_parallel_for(context, quantize_expert, num_linears, 0, mixture));
    return ort_parallel_for(context, multiply_part, num_linears * first.num_tasks, 0, mixture);
}

static OrtStatus *compute(void *state, OrtContext *context) {
    const Kernel *kernel = state;
    const int64_t *own = kernel->values;
    Tensor in[NUM_INPUTS];
    for (size_t i = 0; i < NUM_INPUTS; i++) TRY(read_input(context, i, i == WEIGHTS ? 1 : 2, &in[i]));
    size_t rows = in[ROWS].dims[0], width = own[WIDTH], inner_width = own[INNER_WIDTH], count = own[COUNT];
    REQUIRE(in[ROWS].dims[1] == own[WIDTH], "the input has the wrong width");
    REQUIRE(in[LOGITS].dims[0] == in[ROWS].dims[0] && in[LOGITS].dims[1] == own[COUNT], "logits must be [rows, count]");
    Gate gate = own[GATE] == SQUARED_RELU ? UNGATED : own[GATE];
    QuantizedLinear up = linear_of(width, inner_width, own[UP_BITS], own[UP_HAS_OFFSETS], gate);
    QuantizedLinear down = linear_of(inner_width, width, own[DOWN_BITS], own[DOWN_HAS_OFFSETS], UNGATED);
    size_t up_bytes = up.num_strips * strip_bytes(&up), expert_bytes = up_bytes + down.num_strips * strip_bytes(&down);
    REQUIRE(own[OFFSET] + count * expert_bytes <= (size_t)in[WEIGHTS].dims[0], "the weights are too short");
    Mixture mixture = {.path = &kernel->path, .top_k = own[TOP_K], .width = width};
    TRY(make_output(context, 0, rows, width, &mixture.output));
    if (rows == 0) return NULL;

    size_t places = rows * mixture.top_k;
    size_t most_blocks = up.num_blocks > down.num_blocks ? up.num_blocks : down.num_blocks;
    size_t place_bytes = sizeof(Choice) + most_blocks * sizeof(InputSlot) + (width + inner_width) * sizeof(float);
    mixture.linears = malloc(count * sizeof(QuantizedLinear) + (count + 1) * sizeof(size_t) + places * place_bytes);
    if (!mixture.linears) return ort_status(ORT_FAIL, OPERATOR_NAME ": out of memory");
    size_t *starts = memset(mixture.linears + count, 0, (count + 1) * sizeof(size_t));
    Choice *choices = (Choice *)(starts + count + 1);
    InputSlot *blocks = (InputSlot *)(choices + places);
    float *outer = (float *)(blocks + places * most_blocks), *inner = outer + places * width;

    for (size_t row = 0; row < rows; row++)
        route((float *)in[LOGITS].data + row * count, count, own[TOP_K], own[NORMALIZES], choices + row * own[TOP_K]);
    for (size_t i = 0; i < places; i++) choices[i].place = starts[choices[i].expert + 1]++;
    for (size_t expert = 0; expert < count; expert++) starts[expert + 1] += starts[expert];
    for (size_t i = 0; i < places; i++) {
        choices[i].place += starts[choices[i].expert];
        const float *row = (float *)in[ROWS].data + i / own[TOP_K] * width;
        memcpy(outer + choices[i].place * width, row, width * sizeof(float));
    }

    up.strips = (const uint8_t *)in[WEIGHTS].data + own[OFFSET], down.strips = up.strips + up_bytes;
    up.blocks = down.blocks = blocks;
    up.input = mixture.results = down.output = outer;
    down.input = up.output = inner;
    mixture.choices = choices;
    OrtStatus *status = multiply(context, &mixture, up, expert_bytes, starts, count);
    for (size_t i = 0; !status && !gate && i < places * inner_width; i++) inner[i] *= inner[i] > 0 ? inner[i] : 0;
    if (!status) status = multiply(context, &mixture, down, expert_bytes, starts, count);
    if (!status) status = ort_parallel_for(context, combine_row, rows, 0, &mixture);
    free(mixture.linears);
    return status;
}

static size_t input_count(const OrtOperator *self) { return (void)self, NUM_INPUTS; }
static int input_type(const OrtOperator *self, size_t index) {
    return (void)self, index == WEIGHTS ? TENSOR_UINT8 : TENSOR_FP32;
}

const OrtOperator EXPERTS = OPERATOR(input_count, input_type, create, compute);
