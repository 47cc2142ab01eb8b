/* The kernels, compiled once for each VECTOR_PATH. attention_operator.c has validated every index. */
#include <float.h>
#include <math.h>

#include "vectors.h"

/* Softmax advances by spans of fixed positions, so a row's result is the same in any batch or chunk. */
enum { SPAN = 64, SPAN_BLOCKS = SPAN / BLOCK_SIZE };

typedef struct {
    float query[TASK_ROWS][MAX_HEAD_SIZE];
    float mixed[TASK_ROWS][MAX_HEAD_SIZE]; /* values weighted by 2^(score - peak) */
    Floats weight_sum[TASK_ROWS];
    float peak[TASK_ROWS];
    int position[TASK_ROWS];
} Rows;

INLINE int smaller(int a, int b) { return a < b ? a : b; }

INLINE const float *qkv_head(const Attention *batch, size_t token, int head) {
    return batch->qkv + (token * (batch->heads + 2 * batch->kv_heads) + head) * batch->head_size;
}

/* The byte offset, in either pool, of the block that holds `position` for one KV head. */
INLINE size_t block_offset(const Attention *batch, int sequence, int kv_head, int position) {
    size_t block = batch->block_table[sequence * batch->table_width + position / BLOCK_SIZE];
    return (block * batch->kv_heads + kv_head) * BLOCK_SIZE * batch->head_size * element_size(batch->cache_type);
}

static void rotate(const Attention *batch, const float *head, size_t position, float scale, float *restrict out) {
    int half = batch->rotary_size / 2;
    const float *cos = batch->cos + position * half, *sin = batch->sin + position * half;
    for (int i = 0; i < half; i++) {
        out[i] = (head[i] * cos[i] - head[half + i] * sin[i]) * scale;
        out[half + i] = (head[half + i] * cos[i] + head[i] * sin[i]) * scale;
    }
    for (int i = 2 * half; i < batch->head_size; i++) out[i] = head[i] * scale;
}

INLINE void store_token(const Attention *batch, int sequence, int token, int kv_head, CacheType type) {
    int position = batch->past_lengths[sequence] + (token - batch->starts[sequence]), slot = position % BLOCK_SIZE;
    size_t size = element_size(type), block = block_offset(batch, sequence, kv_head, position);
    float key[MAX_HEAD_SIZE];
    rotate(batch, qkv_head(batch, token, batch->heads + kv_head), position, 1, key);
    const float *value = qkv_head(batch, token, batch->heads + batch->kv_heads + kv_head);
    for (int channel = 0; channel < batch->head_size; channel += LANES) {
        char converted[sizeof(Floats)];
        store_cached(converted, load(key + channel), type);
        for (int i = 0; i < LANES; i++)
            memcpy(batch->keys + block + ((channel + i) * BLOCK_SIZE + slot) * size, converted + i * size, size);
        store_cached(batch->values + block + (slot * batch->head_size + channel) * size, load(value + channel), type);
    }
}

void FOR_PATH(store_new_tokens, VECTOR_PATH)(const Attention *batch) {
    for (int sequence = 0; sequence < batch->sequences; sequence++)
        for (int token = batch->starts[sequence]; token < batch->starts[sequence + 1]; token++)
            for (int kv_head = 0; kv_head < batch->kv_heads; kv_head++) switch (batch->cache_type) {
                case CACHE_FP32: store_token(batch, sequence, token, kv_head, CACHE_FP32); break;
                case CACHE_FP16: store_token(batch, sequence, token, kv_head, CACHE_FP16); break;
                case CACHE_BF16: store_token(batch, sequence, token, kv_head, CACHE_BF16); break;
                }
}

/* out[row][vector] += sum over k of left[row][k] * (the cached vector at columns[vector] + k * step).
   `rows`, `vectors` and `type` are constants at every call, so the sums stay in registers.
   It also fetches what lies `ahead[vector]` bytes further on, since no hardware prefetcher can guess the next block. */
INLINE void multiply_add(int rows, int vectors, CacheType type, const float *left, size_t left_stride,
                         const char *const *columns, const ptrdiff_t *ahead, size_t step, int depth, float *out,
                         size_t out_stride) {
    Floats sums[TILE_ROWS][TILE_VECTORS];
    for (int row = 0; row < rows; row++)
        for (int v = 0; v < vectors; v++) sums[row][v] = load(out + row * out_stride + v * LANES);
    for (int k = 0; k < depth; k++) {
        Floats right[TILE_VECTORS];
        for (int v = 0; v < vectors; v++) right[v] = load_cached(columns[v] + k * step, type);
        if (rows < TILE_ROWS) /* a full tile is nearly always one of many over the same span */
            for (int v = 0; v < vectors; v++) __builtin_prefetch(columns[v] + ahead[v] + k * step, 0, 2);
        for (int row = 0; row < rows; row++)
            for (int v = 0; v < vectors; v++) sums[row][v] += left[row * left_stride + k] * right[v];
    }
    for (int row = 0; row < rows; row++)
        for (int v = 0; v < vectors; v++) store(out + row * out_stride + v * LANES, sums[row][v]);
}

/* Turns one row's scores into weights, and rescales its running sums if the peak has risen. */
static void weigh(Rows *rows, int row, float *scores, int span_start, int head_size, int window) {
    int visible = rows->position[row] + 1 - span_start;
    for (int i = 0; i < smaller(SPAN, visible - window); i++) scores[i] = -INFINITY;
    for (int i = visible < 0 ? 0 : visible; i < SPAN; i++) scores[i] = -INFINITY;
    Floats peaks = load(scores);
    for (int i = LANES; i < SPAN; i += LANES) peaks = larger(peaks, load(scores + i));
    float peak = largest_lane(peaks);
    if (peak > rows->peak[row]) {
        Floats decay = power_of_two(splat(rows->peak[row] - peak));
        for (int i = 0; i < head_size; i += LANES) store(rows->mixed[row] + i, load(rows->mixed[row] + i) * decay);
        rows->weight_sum[row] *= decay;
        rows->peak[row] = peak;
    }
    for (int i = 0; i < SPAN; i += LANES) {
        Floats weights = power_of_two(load(scores + i) - rows->peak[row]);
        rows->weight_sum[row] += weights;
        store(scores + i, weights);
    }
}

/* Adds one span of the cache to `count` rows from `first` on. `blocks` goes on through the next span. */
INLINE void attend_tile(const Attention *batch, const size_t *blocks, int span_start, Rows *rows, int first,
                        int count, CacheType type) {
    int head_size = batch->head_size, visible = smaller(SPAN, rows->position[first + count - 1] + 1 - span_start);
    size_t size = element_size(type);
    const char *columns[TILE_VECTORS];
    ptrdiff_t ahead[TILE_VECTORS];
    float scores[TILE_ROWS][SPAN];
    if (visible <= 0) return;
    memset(scores, 0, count * sizeof scores[0]);

    for (int token = 0; token < visible; token += TILE_VECTORS * LANES) {
        for (int v = 0, at = token; v < TILE_VECTORS; v++, at += LANES) {
            columns[v] = batch->keys + blocks[at / BLOCK_SIZE] + at % BLOCK_SIZE * size;
            ahead[v] = blocks[SPAN_BLOCKS + at / BLOCK_SIZE] - blocks[at / BLOCK_SIZE];
        }
        multiply_add(count, TILE_VECTORS, type, rows->query[first], MAX_HEAD_SIZE, columns, ahead, BLOCK_SIZE * size,
                     head_size, scores[0] + token, SPAN);
    }
    for (int row = 0; row < count; row++) weigh(rows, first + row, scores[row], span_start, head_size, batch->window);

    for (int token = 0; token < visible; token += BLOCK_SIZE) {
        const char *values = batch->values + blocks[token / BLOCK_SIZE];
        int depth = smaller(BLOCK_SIZE, visible - token), channel = 0;
        for (int v = 0; v < TILE_VECTORS; v++)
            ahead[v] = blocks[SPAN_BLOCKS + token / BLOCK_SIZE] - blocks[token / BLOCK_SIZE];
        for (; channel + TILE_VECTORS * LANES <= head_size; channel += TILE_VECTORS * LANES) {
            for (int v = 0; v < TILE_VECTORS; v++) columns[v] = values + (channel + v * LANES) * size;
            multiply_add(count, TILE_VECTORS, type, scores[0] + token, SPAN, columns, ahead, head_size * size, depth,
                         rows->mixed[first] + channel, MAX_HEAD_SIZE);
        }
        for (; channel < head_size; channel += LANES) {
            columns[0] = values + channel * size;
            multiply_add(count, 1, type, scores[0] + token, SPAN, columns, ahead, head_size * size, depth,
                         rows->mixed[first] + channel, MAX_HEAD_SIZE);
        }
    }
}

INLINE void attend_rows(const Attention *batch, const Task *task, Rows *rows, CacheType type) {
    int last = rows->position[task->num_rows - 1];
    int oldest = rows->position[0] < batch->window ? 0 : rows->position[0] + 1 - batch->window;
    for (int start = oldest - oldest % SPAN; start <= last; start += SPAN) {
        /* Past the sequence's end the last block stands in; its scores are masked. */
        size_t blocks[2 * SPAN_BLOCKS];
        for (int i = 0; i < 2 * SPAN_BLOCKS; i++)
            blocks[i] = block_offset(batch, task->sequence, task->kv_head, smaller(start + i * BLOCK_SIZE, last));
        for (int first = 0; first < task->num_rows; first += TILE_ROWS) switch (task->num_rows - first) {
            case 1: attend_tile(batch, blocks, start, rows, first, 1, type); break;
            case 2: attend_tile(batch, blocks, start, rows, first, 2, type); break;
            case 3: attend_tile(batch, blocks, start, rows, first, 3, type); break;
            case 4: attend_tile(batch, blocks, start, rows, first, 4, type); break;
            case 5: attend_tile(batch, blocks, start, rows, first, 5, type); break;
            default: attend_tile(batch, blocks, start, rows, first, TILE_ROWS, type);
            }
    }
}

void FOR_PATH(attend, VECTOR_PATH)(void *shared, size_t task_index) {
    const Attention *batch = shared;
    const Task *task = &batch->tasks[task_index];
    int group = batch->heads / batch->kv_heads, head_size = batch->head_size;
    float scale = (float)(M_LOG2E / sqrt(head_size)), *outputs[TASK_ROWS];
    Rows rows;
    for (int row = 0; row < task->num_rows; row++) {
        int offset = (task->first_row + row) / group, head = task->kv_head * group + (task->first_row + row) % group;
        size_t token = batch->starts[task->sequence] + offset;
        rows.position[row] = batch->past_lengths[task->sequence] + offset;
        rows.peak[row] = -FLT_MAX; /* finite, since a first span may lie wholly before the window */
        rows.weight_sum[row] = splat(0);
        if (batch->sinks) rows.peak[row] = batch->sinks[head] * (float)M_LOG2E, rows.weight_sum[row][0] = 1;
        memset(rows.mixed[row], 0, head_size * sizeof(float));
        rotate(batch, qkv_head(batch, token, head), rows.position[row], scale, rows.query[row]);
        outputs[row] = batch->output + (token * batch->heads + head) * head_size;
    }
    switch (batch->cache_type) {
    case CACHE_FP32: attend_rows(batch, task, &rows, CACHE_FP32); break;
    case CACHE_FP16: attend_rows(batch, task, &rows, CACHE_FP16); break;
    case CACHE_BF16: attend_rows(batch, task, &rows, CACHE_BF16); break;
    }
    for (int row = 0; row < task->num_rows; row++) {
        float normalizer = 1 / sum_lanes(rows.weight_sum[row]);
        for (int i = 0; i < head_size; i += LANES) store(outputs[row] + i, load(rows.mixed[row] + i) * normalizer);
    }
}
