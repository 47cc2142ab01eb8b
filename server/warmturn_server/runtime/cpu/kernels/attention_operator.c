/* warmturn::PagedAttention: attributes and input checks.
   It takes the inputs of com.microsoft::PagedAttention with packed QKV, and updates the caches in place. */
#include <stdlib.h>
#include <string.h>

#include "attention_plan.h"

#define OPERATOR_NAME "PagedAttention"
#define NUM_OUTPUTS 1
#define FIRST_OPTIONAL 8
#include "operator.h"

enum { QKV, KEYS, VALUES, STARTS, PAST_LENGTHS, BLOCK_TABLE, COS, SIN, SINKS, LAST_VISIBLE, ANGLE_ROWS, NUM_INPUTS };
static const int INPUT_TYPES[] = {TENSOR_FP32, TENSOR_ANY,  TENSOR_ANY,  TENSOR_INT32, TENSOR_INT32, TENSOR_INT32,
                                  TENSOR_FP32, TENSOR_FP32, TENSOR_FP32, TENSOR_INT32, TENSOR_INT64};
static const size_t INPUT_RANKS[] = {2, 4, 4, 1, 1, 2, 2, 2, 1, 1, 2};
enum { MAX_COUNT = 1 << 30 }; /* keeps row and position arithmetic inside an int */

typedef struct {
    int64_t heads, kv_heads, window, threads;
    VectorPath path;
} Kernel;

static OrtStatus *create(const OrtOperator *self, const OrtEntry *table, const OrtNode *node, void **out) {
    (void)self, (void)table;
    Kernel kernel = {.path = chosen_path()};
    TRY(ort_int_attribute(node, "num_heads", &kernel.heads));
    TRY(ort_int_attribute(node, "kv_num_heads", &kernel.kv_heads));
    REQUIRE(kernel.kv_heads > 0 && kernel.heads > 0 && kernel.heads <= 4096 && kernel.heads % kernel.kv_heads == 0,
            "num_heads must be a multiple of kv_num_heads, from 1 to 4096");
    TRY(ort_int_attribute(node, "local_window_size", &kernel.window));
    REQUIRE(kernel.window == -1 || kernel.window > 0, "local_window_size must be positive, or -1 for no window");
    TRY(read_threads(node, &kernel.threads));
    REQUIRE(kernel.path.name, "WARMTURN_CPU_VECTORS must be avx512, avx2 or portable, and suit this processor");
    if (!(*out = malloc(sizeof kernel))) return ort_status(ORT_FAIL, "PagedAttention: out of memory");
    memcpy(*out, &kernel, sizeof kernel);
    return NULL;
}

static OrtStatus *check_shapes(const Kernel *kernel, const Tensor *in) {
    const int64_t *keys = in[KEYS].dims, *values = in[VALUES].dims;
    int64_t head_size = keys[2], sequences = in[PAST_LENGTHS].dims[0];
    int type = in[KEYS].type;
    REQUIRE((type == TENSOR_FP32 || type == TENSOR_FP16 || type == TENSOR_BF16) && in[VALUES].type == type,
            "the caches must both be fp32, fp16 or bf16");
    REQUIRE(head_size > 0 && head_size <= MAX_HEAD_SIZE && head_size % HEAD_SIZE_STEP == 0,
            "the head size must be a multiple of 16, up to 512");
    REQUIRE(keys[1] == kernel->kv_heads && keys[3] == BLOCK_SIZE,
            "key_cache must be [blocks, kv_num_heads, head_size, 16]");
    REQUIRE(values[0] == keys[0] && values[1] == keys[1] && values[2] == BLOCK_SIZE && values[3] == head_size,
            "value_cache must be [blocks, kv_num_heads, 16, head_size]");
    int64_t kv_width = in[QKV].dims[1] - kernel->heads * head_size;
    REQUIRE(kv_width == 2 * kernel->kv_heads * head_size || kv_width == 0,
            "query must hold the packed query, key and value heads, or only the first");
    REQUIRE(in[QKV].dims[0] <= MAX_COUNT / kernel->heads && sequences <= MAX_COUNT, "the batch is too large");
    REQUIRE(in[STARTS].dims[0] == sequences + 1 && in[BLOCK_TABLE].dims[0] == sequences,
            "cumulative_sequence_length, past_seqlens and block_table disagree on the number of sequences");
    REQUIRE(in[COS].dims[1] <= head_size / 2 && in[SIN].dims[1] == in[COS].dims[1] &&
                in[COS].dims[0] == in[SIN].dims[0],
            "cos_cache and sin_cache must both be [positions, up to head_size / 2]");
    REQUIRE(!in[SINKS].data || in[SINKS].dims[0] == kernel->heads, "head_sink must be [num_heads]");
    REQUIRE(!in[LAST_VISIBLE].data || in[LAST_VISIBLE].dims[0] == in[QKV].dims[0], "last_visible must be [tokens]");
    REQUIRE(!in[ANGLE_ROWS].data ||
                (in[ANGLE_ROWS].dims[0] == in[QKV].dims[0] && in[ANGLE_ROWS].dims[1] == in[COS].dims[1]),
            "angle_rows must have a row like cos_cache's for each token");
    return NULL;
}

static OrtStatus *check_indices(const Attention *batch, const Tensor *in) {
    REQUIRE(batch->starts[0] == 0 && batch->starts[batch->sequences] == in[QKV].dims[0],
            "cumulative_sequence_length must run from 0 to the number of tokens");
    for (int sequence = 0; sequence < batch->sequences; sequence++) {
        int64_t fresh = (int64_t)batch->starts[sequence + 1] - batch->starts[sequence];
        int64_t length = batch->past_lengths[sequence] + fresh;
        REQUIRE(fresh >= 0, "cumulative_sequence_length must not decrease");
        REQUIRE(batch->past_lengths[sequence] >= 0, "past_seqlens must not be negative");
        REQUIRE(length <= in[COS].dims[0] && length <= MAX_COUNT, "a sequence is longer than cos_cache");
        REQUIRE(length <= (int64_t)batch->table_width * BLOCK_SIZE, "block_table is too narrow for a sequence");
        const int32_t *blocks = batch->block_table + sequence * batch->table_width;
        for (int64_t i = 0; i * BLOCK_SIZE < length; i++)
            REQUIRE(blocks[i] >= 0 && blocks[i] < in[KEYS].dims[0], "block_table names a block outside the cache");
    }
    for (int sequence = 0; batch->last_visible && sequence < batch->sequences; sequence++) {
        int fresh = batch->starts[sequence + 1] - batch->starts[sequence], past = batch->past_lengths[sequence];
        for (int offset = fresh - 1, most = past + offset; offset >= 0; offset--) {
            int last = last_visible(batch, sequence, offset);
            REQUIRE(last >= past + offset && last <= most, "last_visible must rise, and stay within a sequence");
            most = last;
        }
    }
    for (int64_t i = 0; i < in[ANGLE_ROWS].dims[0] * in[ANGLE_ROWS].dims[1]; i++)
        REQUIRE((uint64_t)batch->angle_rows[i] < (uint64_t)in[COS].dims[0], "angle_rows names a row outside cos_cache");
    return NULL;
}

static OrtStatus *compute(void *state, OrtContext *context) {
    const Kernel *kernel = state;
    Tensor in[NUM_INPUTS];
    for (size_t i = 0; i < NUM_INPUTS; i++) TRY(read_input(context, i, INPUT_RANKS[i], &in[i]));
    TRY(check_shapes(kernel, in));
    int type = in[KEYS].type;
    Attention batch = {
        .qkv = in[QKV].data,
        .keys = in[KEYS].data,
        .values = in[VALUES].data,
        .starts = in[STARTS].data,
        .past_lengths = in[PAST_LENGTHS].data,
        .block_table = in[BLOCK_TABLE].data,
        .cos = in[COS].data,
        .sin = in[SIN].data,
        .sinks = in[SINKS].data,
        .last_visible = in[LAST_VISIBLE].data,
        .angle_rows = in[ANGLE_ROWS].data,
        .rotary_size = 2 * in[COS].dims[1],
        .cache_type = type == TENSOR_FP32 ? CACHE_FP32 : type == TENSOR_FP16 ? CACHE_FP16 : CACHE_BF16,
        .heads = kernel->heads,
        .kv_heads = kernel->kv_heads,
        .head_size = in[KEYS].dims[2],
        .given_heads = in[QKV].dims[1] / in[KEYS].dims[2],
        .sequences = in[PAST_LENGTHS].dims[0],
        .window = kernel->window < 0 || kernel->window > MAX_COUNT ? MAX_COUNT : kernel->window,
        .table_width = in[BLOCK_TABLE].dims[1],
    };
    TRY(check_indices(&batch, in));

    int64_t tokens = in[QKV].dims[0];
    TRY(make_output(context, 0, tokens, batch.heads * batch.head_size, &batch.output));
    if (tokens == 0) return NULL;

    AttentionPlan plan = {.batch = &batch, .path = &kernel->path};
    if (!plan_attention(&plan, kernel->threads)) return ort_status(ORT_FAIL, "PagedAttention: out of memory");
    OrtStatus *status = ort_parallel_for(context, run_attention_task, total_tasks(&plan.phases), 0, &plan);
    free(plan.groups);
    return status;
}

static size_t input_count(const OrtOperator *self) { return (void)self, NUM_INPUTS; }
static int input_type(const OrtOperator *self, size_t index) { return (void)self, INPUT_TYPES[index]; }

const OrtOperator PAGED_ATTENTION = OPERATOR(input_count, input_type, create, compute);
