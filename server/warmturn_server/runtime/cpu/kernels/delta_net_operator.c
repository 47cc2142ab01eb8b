/* warmturn::DeltaNet: input checks. It updates the pool in place. */
#include <string.h>

#include "paths.h"

#define OPERATOR_NAME "DeltaNet"
#define NUM_OUTPUTS 1
#define FIRST_OPTIONAL 8
#include "operator.h"

enum { QKV, DECAY, POOL, STARTS, READ_SLOTS, WRITE_SLOTS, A_LOG, DT_BIAS, BETA, GATE, GAIN, EPSILON, NUM_INPUTS };
static const size_t INPUT_RANKS[] = {2, 2, 4, 1, 1, 1, 1, 1, 2, 2, 1, 0};

static OrtStatus *create(const OrtOperator *self, const OrtEntry *table, const OrtNode *node, void **out) {
    (void)self, (void)table, (void)node;
    VectorPath path = chosen_path();
    REQUIRE(path.name, "WARMTURN_CPU_VECTORS must be avx512, avx2 or portable, and suit this processor");
    if (!(*out = malloc(sizeof path))) return ort_status(ORT_FAIL, OPERATOR_NAME ": out of memory");
    memcpy(*out, &path, sizeof path);
    return NULL;
}

static int has_shape(const Tensor *matrix, int64_t rows, int64_t columns) {
    return matrix->dims[0] == rows && matrix->dims[1] == columns;
}

static OrtStatus *compute(void *state, OrtContext *context) {
    Tensor in[NUM_INPUTS];
    for (size_t i = 0; i < NUM_INPUTS; i++) TRY(read_input(context, i, INPUT_RANKS[i], &in[i]));
    int64_t slots = in[POOL].dims[0], heads = in[POOL].dims[1], key_size = in[POOL].dims[2];
    int64_t value_size = in[POOL].dims[3], tokens = in[QKV].dims[0], sequences = in[READ_SLOTS].dims[0];
    REQUIRE(heads > 0 && key_size > 0 && key_size <= MAX_DELTA_SIZE && key_size % HEAD_SIZE_STEP == 0 &&
                value_size > 0 && value_size % HEAD_SIZE_STEP == 0,
            "the pool must be [slots, heads, key size, value size], in multiples of 16, with keys of up to 256");
    int64_t key_heads = (in[QKV].dims[1] - heads * value_size) / (2 * key_size);
    REQUIRE(key_heads > 0 && heads % key_heads == 0 && in[QKV].dims[1] == 2 * key_heads * key_size + heads * value_size,
            "the input must hold the packed query, key and value heads");
    int is_mamba = !in[EPSILON].data;
    REQUIRE(has_shape(in + DECAY, tokens, heads) && in[A_LOG].dims[0] == heads && in[DT_BIAS].dims[0] == heads &&
                (is_mamba || (has_shape(in + BETA, tokens, heads) && has_shape(in + GATE, tokens, heads * value_size) &&
                              in[GAIN].dims[0] == value_size)),
            "an input does not fit the heads");
    REQUIRE(in[STARTS].dims[0] == sequences + 1 && in[WRITE_SLOTS].dims[0] == tokens,
            "the slots disagree with the numbers of sequences and of tokens");
    DeltaNet net = {
        .qkv = in[QKV].data,
        .decay = in[DECAY].data,
        .beta = is_mamba ? NULL : in[BETA].data,
        .gate = in[GATE].data,
        .pool = in[POOL].data,
        .starts = in[STARTS].data,
        .read_slots = in[READ_SLOTS].data,
        .write_slots = in[WRITE_SLOTS].data,
        .a_log = in[A_LOG].data,
        .dt_bias = in[DT_BIAS].data,
        .gain = in[GAIN].data,
        .epsilon = is_mamba ? 0 : *(float *)in[EPSILON].data,
        .heads = heads,
        .key_heads = key_heads,
        .key_size = key_size,
        .value_size = value_size,
    };
    REQUIRE(net.starts[0] == 0 && net.starts[sequences] == tokens, "starts must run from 0 to the number of tokens");
    for (int64_t i = 0; i < sequences; i++) {
        REQUIRE(net.starts[i] < net.starts[i + 1], "each sequence needs a token");
        REQUIRE((uint64_t)net.read_slots[i] < (uint64_t)slots, "a slot is outside the pool");
    }
    for (int64_t i = 0; i < tokens; i++)
        REQUIRE((uint64_t)net.write_slots[i] < (uint64_t)slots, "a slot is outside the pool");
    TRY(make_output(context, 0, tokens, heads * value_size, &net.output));
    return ort_parallel_for(context, ((VectorPath *)state)->delta_head, sequences * heads, 0, &net);
}

static size_t input_count(const OrtOperator *self) { return (void)self, NUM_INPUTS; }
static int input_type(const OrtOperator *self, size_t index) {
    (void)self;
    return index == STARTS ? TENSOR_INT32 : index == READ_SLOTS || index == WRITE_SLOTS ? TENSOR_INT64 : TENSOR_FP32;
}

const OrtOperator DELTA_NET = OPERATOR(input_count, input_type, create, compute);
