/* The kernels, compiled once for each VECTOR_PATH. attention_operator.c has validated every index. */
#include <float.h>
#include <math.h>

#include "vectors.h"

enum { SPAN_BLOCKS = SPAN / BLOCK_SIZE, MAX_PARTIAL = MAX_HEAD_SIZE + PARTIAL_TAIL, TILE_WIDTH = TILE_VECTORS * LANES };
/* Beyond this many rows, it pays to convert the cache to fp32 once for all tiles. A tile of AVX-512 is too wide for
   that to stay in the L1 cache. */
enum { MOST_UNCONVERTED_ROWS = LANES < 16 ? 2 * TILE_ROWS : TASK_ROWS };

/* A row's partial result is its values weighted by 2^(score - peak), then a vector that sums to those weights' total,
   and last the peak. */
INLINE size_t partial_size(const Attention *batch) { return batch->head_size + PARTIAL_TAIL; }
INLINE size_t peak_index(const Attention *batch) { return batch->head_size + LANES; }

/* A tile's width of keys or of values. Vector `v` of its row `k` is at pieces[k / piece_depth] + columns[v] +
   k % piece_depth * step. */
typedef struct {
    const char *pieces[SPAN_BLOCKS];
    size_t columns[TILE_VECTORS];
} Place;

typedef struct {
    Place here, next; /* the same in the next span is prefetched, since no hardware prefetcher can guess its blocks */
    size_t step;
    int piece_depth, depth;
} Panel;

/* out = left times a panel, for each row up to its own depth. A tile of rows goes to the depth of its last. */
typedef struct {
    const float *left;
    float *out;
    size_t left_stride, out_stride;
    const int *depths; /* NULL for the panel's */
    int first_row, num_rows;
} Product;

INLINE int smaller(int a, int b) { return a < b ? a : b; }

INLINE const float *qkv_head(const Attention *batch, size_t token, int head) {
    return batch->qkv + (token * batch->given_heads + head) * batch->head_size;
}

/* The byte offset, in either pool, of the block that holds `position` for one KV head. */
INLINE size_t block_offset(const Attention *batch, int sequence, int kv_head, int position) {
    size_t block = batch->block_table[sequence * batch->table_width + position / BLOCK_SIZE];
    return (block * batch->kv_heads + kv_head) * BLOCK_SIZE * batch->head_size * element_size(batch->cache_type);
}

static void rotate(const Attention *batch, size_t token, int index, size_t position, float scale, float *restrict out) {
    int half = batch->rotary_size / 2;
    const float *head = qkv_head(batch, token, index), *cos = batch->cos + position * half;
    const float *sin = batch->sin + position * half;
    float own_cos[MAX_HEAD_SIZE / 2], own_sin[MAX_HEAD_SIZE / 2];
    if (batch->angle_rows) {
        for (int i = 0; i < half; i++) {
            size_t at = batch->angle_rows[token * half + i] * half + i;
            own_cos[i] = batch->cos[at], own_sin[i] = batch->sin[at];
        }
        cos = own_cos, sin = own_sin;
    }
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
    rotate(batch, token, batch->heads + kv_head, position, 1, key);
    const float *value = qkv_head(batch, token, batch->heads + batch->kv_heads + kv_head);
    for (int channel = 0; channel < batch->head_size; channel += LANES) {
        char converted[sizeof(Floats)];
        store_cached(converted, load(key + channel), type);
        for (int i = 0; i < LANES; i++)
            memcpy(batch->keys + block + ((channel + i) * BLOCK_SIZE + slot) * size, converted + i * size, size);
        store_cached(batch->values + block + (slot * batch->head_size + channel) * size, load(value + channel), type);
    }
}

/* Writes the keys and values of the tokens whose first row is in the task. */
void FOR_PATH(store_tokens, VECTOR_PATH)(const Attention *batch, const Task *task) {
    int group = batch->heads / batch->kv_heads, start = batch->starts[task->sequence];
    for (int at = (task->first_row + group - 1) / group; at * group < task->first_row + task->num_rows; at++)
        switch (batch->cache_type) {
        case CACHE_FP32: store_token(batch, task->sequence, start + at, task->kv_head, CACHE_FP32); break;
        case CACHE_FP16: store_token(batch, task->sequence, start + at, task->kv_head, CACHE_FP16); break;
        case CACHE_BF16: store_token(batch, task->sequence, start + at, task->kv_head, CACHE_BF16); break;
        }
}

INLINE Floats read_panel(const Panel *panel, int piece, int k, int v, CacheType type, int prefetches) {
    if (prefetches) __builtin_prefetch(panel->next.pieces[piece] + panel->next.columns[v] + k * panel->step, 0, 2);
    return load_cached(panel->here.pieces[piece] + panel->here.columns[v] + k * panel->step, type);
}

/* `rows`, `vectors` and `type` are constants at every call, so the sums stay in registers. */
INLINE void multiply_tile(const Product *product, const Panel *panel, int first, int rows, int vectors, CacheType type) {
    Floats sums[TILE_ROWS][TILE_VECTORS];
    for (int row = 0; row < rows; row++)
        for (int v = 0; v < vectors; v++) sums[row][v] = splat(0);
    const float *left = product->left + first * product->left_stride;
    int depth = product->depths ? product->depths[first + rows - 1] : panel->depth;
    for (int piece = 0; depth > 0; piece++, depth -= panel->piece_depth)
#pragma GCC unroll 2
        for (int k = 0, end = smaller(depth, panel->piece_depth); k < end; k++, left++) {
            Floats right[TILE_VECTORS];
            /* A full tile is nearly always one of many over the same span. */
            for (int v = 0; v < vectors; v++) right[v] = read_panel(panel, piece, k, v, type, rows < TILE_ROWS);
            for (int row = 0; row < rows; row++)
                for (int v = 0; v < vectors; v++)
                    sums[row][v] = fused(splat(left[row * product->left_stride]), right[v], sums[row][v]);
        }
    float *out = product->out + first * product->out_stride;
    for (int row = 0; row < rows; row++)
        for (int v = 0; v < vectors; v++) store(out + row * product->out_stride + v * LANES, sums[row][v]);
}

INLINE void multiply_tiles(const Product *product, const Panel *panel, int vectors, CacheType type) {
    for (int first = product->first_row; first < product->num_rows; first += TILE_ROWS)
        switch (product->num_rows - first) {
        case 1: multiply_tile(product, panel, first, 1, vectors, type); break;
        case 2: multiply_tile(product, panel, first, 2, vectors, type); break;
        case 3: multiply_tile(product, panel, first, 3, vectors, type); break;
        case 4: multiply_tile(product, panel, first, 4, vectors, type); break;
        case 5: multiply_tile(product, panel, first, 5, vectors, type); break;
        default: multiply_tile(product, panel, first, TILE_ROWS, vectors, type);
        }
}

static __attribute__((noinline)) void multiply_fp32(const Product *product, const Panel *panel) {
    multiply_tiles(product, panel, TILE_VECTORS, CACHE_FP32);
}

INLINE void multiply_panel(const Product *product, const Panel *panel, int vectors, CacheType type) {
    if (vectors < TILE_VECTORS || product->num_rows <= MOST_UNCONVERTED_ROWS) {
        multiply_tiles(product, panel, vectors, type);
        return;
    }
    Floats floats[MAX_HEAD_SIZE][TILE_VECTORS];
    for (int piece = 0, at = 0; at < panel->depth; piece++)
        for (int k = 0; k < panel->piece_depth && at < panel->depth; k++, at++)
            for (int v = 0; v < vectors; v++) floats[at][v] = read_panel(panel, piece, k, v, type, 1);
    Place place = {.pieces = {(const char *)floats}};
    for (int v = 0; v < vectors; v++) place.columns[v] = v * sizeof(Floats);
    multiply_fp32(product, &(Panel){place, place, sizeof floats[0], panel->depth, panel->depth});
}

/* `vectors` is a tile's, or 1 for the channels that are left over. */
static __attribute__((noinline)) void multiply(const Product *product, const Panel *panel, int vectors, CacheType type) {
#define FOR_TYPE(type) \
    vectors == 1 ? multiply_panel(product, panel, 1, type) : multiply_panel(product, panel, TILE_VECTORS, type)
    switch (type) {
    case CACHE_FP32: FOR_TYPE(CACHE_FP32); break;
    case CACHE_FP16: FOR_TYPE(CACHE_FP16); break;
    case CACHE_BF16: FOR_TYPE(CACHE_BF16); break;
    }
}

/* Turns `length` scores into weights, of which only those from `begin` to `end` count, and fills a partial's tail. */
static void weigh(const Attention *batch, float *scores, int begin, int end, int length, float *partial) {
    for (int i = 0; i < smaller(begin, length); i++) scores[i] = -INFINITY;
    for (int i = end; i < length; i++) scores[i] = -INFINITY;
    Floats peaks = splat(-FLT_MAX), sums = splat(0); /* finite, since a row may see nothing of a span */
    for (int i = 0; i < length; i += LANES) peaks = larger(peaks, load(scores + i));
    float peak = partial[peak_index(batch)] = largest_lane(peaks);
    for (int i = 0; i < length; i += LANES) {
        Floats weights = power_of_two(load(scores + i) - peak);
        sums += weights;
        store(scores + i, weights);
    }
    store(partial + batch->head_size, sums);
}

/* Writes each row's partial result for the span from position `start` on. */
static void attend_span(const Attention *batch, const Task *task, const float *queries, const int *positions,
                        const int *lasts, int start, float *partials) {
    int head_size = batch->head_size, num_rows = task->num_rows, last = lasts[num_rows - 1], visible[TASK_ROWS];
    for (int row = 0; row < num_rows; row++) visible[row] = lasts[row] < start ? 0 : smaller(SPAN, lasts[row] + 1 - start);
    int length = visible[num_rows - 1];
    /* Past the sequence's end the last block stands in; its scores are masked. */
    size_t size = element_size(batch->cache_type), blocks[2 * SPAN_BLOCKS];
    for (int i = 0; i < 2 * SPAN_BLOCKS; i++)
        blocks[i] = block_offset(batch, task->sequence, task->kv_head, smaller(start + i * BLOCK_SIZE, last));

    _Alignas(Floats) float scores[TASK_ROWS][SPAN];
    Product product = {.left = queries, .left_stride = head_size, .out_stride = SPAN, .num_rows = num_rows};
    Panel panel = {.step = BLOCK_SIZE * size, .piece_depth = head_size, .depth = head_size};
    panel.here.pieces[0] = panel.next.pieces[0] = batch->keys;
    for (int token = 0; token < length; token += TILE_WIDTH) {
        for (int v = 0, at = token; v < TILE_VECTORS; v++, at += LANES) {
            panel.here.columns[v] = blocks[at / BLOCK_SIZE] + at % BLOCK_SIZE * size;
            panel.next.columns[v] = blocks[SPAN_BLOCKS + at / BLOCK_SIZE] + at % BLOCK_SIZE * size;
        }
        while (visible[product.first_row] <= token) product.first_row++;
        product.out = scores[0] + token;
        multiply(&product, &panel, TILE_VECTORS, batch->cache_type);
    }
    for (int row = 0; row < num_rows; row++) {
        int begin = positions[row] < batch->window ? 0 : positions[row] + 1 - batch->window - start;
        int padded = (length + LANES - 1) / LANES * LANES;
        weigh(batch, scores[row], begin, visible[row], padded, partials + row * partial_size(batch));
    }

    product = (Product){scores[0], NULL, SPAN, partial_size(batch), visible, 0, num_rows};
    panel.step = head_size * size, panel.piece_depth = BLOCK_SIZE, panel.depth = length;
    for (int i = 0; i < SPAN_BLOCKS; i++) {
        panel.here.pieces[i] = batch->values + blocks[i];
        panel.next.pieces[i] = batch->values + blocks[SPAN_BLOCKS + i];
    }
    for (int channel = 0, vectors; channel < head_size; channel += vectors * LANES) {
        vectors = channel + TILE_WIDTH <= head_size ? TILE_VECTORS : 1;
        for (int v = 0; v < vectors; v++) panel.here.columns[v] = panel.next.columns[v] = (channel + v * LANES) * size;
        product.out = partials + channel;
        multiply(&product, &panel, vectors, batch->cache_type);
    }
}

INLINE int head_of(const Attention *batch, const Task *task, int row) {
    int group = batch->heads / batch->kv_heads;
    return task->kv_head * group + (task->first_row + row) % group;
}

/* The place of a row's token among its sequence's new ones. */
INLINE int offset_of(const Attention *batch, const Task *task, int row) {
    return (task->first_row + row) / (batch->heads / batch->kv_heads);
}

static void begin_totals(const Attention *batch, const Task *task, float *totals) {
    memset(totals, 0, task->num_rows * partial_size(batch) * sizeof(float));
    for (int row = 0; row < task->num_rows; row++, totals += partial_size(batch)) {
        totals[peak_index(batch)] = batch->sinks ? batch->sinks[head_of(batch, task, row)] * (float)M_LOG2E : -FLT_MAX;
        totals[batch->head_size] = batch->sinks != NULL;
    }
}

/* Adds a span's partial result to each row's total. One with no weights leaves it exactly as it is. */
static __attribute__((noinline)) void add_span(const Attention *batch, const Task *task, const float *partial,
                                               float *total) {
    size_t at = peak_index(batch), size = partial_size(batch);
    for (int row = 0; row < task->num_rows; row++, partial += size, total += size) {
        int has_risen = partial[at] > total[at];
        const float *higher = has_risen ? partial : total, *lower = has_risen ? total : partial;
        Floats decay = power_of_two(splat(lower[at] - higher[at]));
        for (size_t i = 0; i < at; i += LANES) store(total + i, fused(load(lower + i), decay, load(higher + i)));
        total[at] = higher[at];
    }
}

static __attribute__((noinline)) void write_output(const Attention *batch, const Task *task, const float *totals) {
    for (int row = 0; row < task->num_rows; row++, totals += partial_size(batch)) {
        size_t token = batch->starts[task->sequence] + offset_of(batch, task, row);
        float *out = batch->output + (token * batch->heads + head_of(batch, task, row)) * batch->head_size;
        float normalizer = 1 / sum_lanes(load(totals + batch->head_size));
        for (int i = 0; i < batch->head_size; i += LANES) store(out + i, load(totals + i) * normalizer);
    }
}

/* Computes the task's spans. Unless it has a place for their partial results, it also merges them into the output. */
void FOR_PATH(attend, VECTOR_PATH)(const Attention *batch, const Task *task) {
    _Alignas(Floats) float queries[TASK_ROWS * MAX_HEAD_SIZE], own[TASK_ROWS * MAX_PARTIAL], totals[TASK_ROWS * MAX_PARTIAL];
    float scale = (float)(M_LOG2E / sqrt(batch->head_size));
    int positions[TASK_ROWS], lasts[TASK_ROWS];
    for (int row = 0; row < task->num_rows; row++) {
        int offset = offset_of(batch, task, row);
        positions[row] = batch->past_lengths[task->sequence] + offset;
        lasts[row] = last_visible(batch, task->sequence, offset);
        rotate(batch, batch->starts[task->sequence] + offset, head_of(batch, task, row), positions[row], scale,
               queries + row * batch->head_size);
    }
    if (!task->partials) begin_totals(batch, task, totals);
    for (int span = 0; span < task->num_spans; span++) {
        float *partials = task->partials ? task->partials + span * task->num_rows * partial_size(batch) : own;
        attend_span(batch, task, queries, positions, lasts, (task->first_span + span) * SPAN, partials);
        if (!task->partials) add_span(batch, task, own, totals);
    }
    if (!task->partials) write_output(batch, task, totals);
}

/* Writes the output of rows whose spans several tasks have computed. */
void FOR_PATH(merge_spans, VECTOR_PATH)(const Attention *batch, const Task *task) {
    _Alignas(Floats) float totals[TASK_ROWS * MAX_PARTIAL];
    begin_totals(batch, task, totals);
    for (int span = 0; span < task->num_spans; span++)
        add_span(batch, task, task->partials + span * task->num_rows * partial_size(batch), totals);
    write_output(batch, task, totals);
}
