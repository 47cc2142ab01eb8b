/* The kernels, compiled for AVX-512 VNNI and for AVX2. A row's arithmetic is the same in any batch, and in both. */
#include "matmul.h"

#include <math.h>

#include "integers.h"
#if !defined(__AVX512VNNI__)
#include "wide.h"
#define HAS_WIDE
#endif

enum { HALF = STRIP / 2, PARTS = HALF / LANES, BLOCK_VECTORS = BLOCK / LANES };

/* Writes a row of the sum, and returns 1 over its root mean square. */
static float add_residual(const QuantizedLinear *p, size_t row) {
    Floats squares[BLOCK_VECTORS] = {0};
    for (size_t index = 0; index < p->num_blocks; index++)
        for (int v = 0; v < BLOCK_VECTORS; v++) {
            size_t column = index * BLOCK + v * LANES, at = row * p->width + column, left = p->width - column;
            Floats sum = load_first(p->input + at, left, 0) + load_first(p->residual + at, left, 0);
            store_first(p->sum + at, left, sum);
            squares[v] = fused(sum, sum, squares[v]);
        }
    float total = 0, epsilon = p->norm[norm_bytes(p) / sizeof(float) - 1];
    for (int i = 0; i < BLOCK; i++) total += squares[i / LANES][i % LANES];
    return 1 / sqrtf(total / p->width + epsilon);
}

INLINE void quantize_block(const Floats *inputs, int bits, InputBlock *block) {
    Ints peaks = {0}, sums[2] = {0};
    /* Compared as integers, so that a NaN is the largest and reaches the output. */
    for (int v = 0; v < BLOCK_VECTORS; v++) peaks = larger_ints(peaks, (Ints)inputs[v] & 0x7fffffff);
    int32_t peak = largest_int(peaks);
    float largest;
    memcpy(&largest, &peak, sizeof largest);
    float to_int8 = largest > 0x1p-100f ? 127 / largest : 0;
    for (int v = 0; v < BLOCK_VECTORS; v++)
        sums[2 * v / BLOCK_VECTORS] += store_int8(block->values + v * LANES, inputs[v] * to_int8);
    block->scale = largest / 127;
    if (num_spans(bits) == 1) sums[0] += sums[1];
    for (int span = 0; span < num_spans(bits); span++) block->starts[span] = -(sum_ints(sums[span]) << (bits - 1));
}

INLINE Floats load_int8(const char *from) {
#if defined(__AVX512F__)
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from)));
#else
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from)));
#endif
}

static const float *factors_of(const QuantizedLinear *p, const Delta *delta) {
    return (const float *)(delta->first_ranks + 2 * p->num_strips);
}

/* Multiplies a row by its delta's first matrix. `factor` and the norm's gains are still to be applied to `input`. */
static void reduce_row(const QuantizedLinear *p, const Delta *delta, const float *input, float factor, float *reduced) {
    enum { CHAINS = 4 }; /* of additions, which would otherwise each wait for the last */
    const float *factors = factors_of(p, delta);
    const char *down = (const char *)(factors + delta->num_ranks);
    for (int32_t first = 0; first < delta->num_ranks; first += HALF) {
        Floats sums[CHAINS][PARTS] = {0};
        for (size_t start = 0; start < p->width; start += CHAINS) {
            __builtin_prefetch(down + PREFETCH_BYTES, 0, INTO_L2);
#pragma GCC unroll 4
            for (size_t chain = 0; chain < CHAINS; chain++) {
                if (start + chain >= p->width) break;
                Floats x = splat(p->norm ? input[start + chain] * p->norm[start + chain] : input[start + chain]);
                for (int part = 0; part < PARTS; part++, down += LANES)
                    sums[chain][part] = fused(x, load_int8(down), sums[chain][part]);
            }
        }
        for (int part = 0; part < PARTS; part++) {
            Floats sum = (sums[0][part] + sums[1][part]) + (sums[2][part] + sums[3][part]);
            store(reduced + first + part * LANES, sum * factor * load(factors + first + part * LANES));
        }
    }
}

/* Adds a row's delta to one vector of columns in each half of a strip. */
static void add_delta(const QuantizedLinear *p, size_t strip, int part, size_t row, Floats halves[2]) {
    const Delta *delta = delta_of(p, row);
    if (!delta) return;
    size_t half_bytes = (size_t)delta->span * HALF;
    const char *up = (const char *)(factors_of(p, delta) + delta->num_ranks) + delta->num_ranks * p->width;
    up += 2 * strip * half_bytes + part * LANES;
    const float *reduced = p->reduced + row * p->most_ranks;
    const float *left = reduced + delta->first_ranks[2 * strip], *right = reduced + delta->first_ranks[2 * strip + 1];
    Floats sums[2] = {0};
    for (int32_t rank = 0; rank < delta->span; rank++, up += HALF) {
        __builtin_prefetch(up + 2 * half_bytes + rank * HALF, 0, INTO_L2); /* the next strip's */
        sums[0] = fused(splat(left[rank]), load_int8(up), sums[0]);
        sums[1] = fused(splat(right[rank]), load_int8(up + half_bytes), sums[1]);
    }
    halves[0] += sums[0], halves[1] += sums[1];
}

void FOR_PATH(quantize_rows, VECTOR_PATH)(const QuantizedLinear *p, size_t task_index) {
    size_t first_row = task_index * p->rows_per_task;
    for (size_t row = first_row; row < p->rows && row < first_row + p->rows_per_task; row++) {
        float factor = p->norm ? add_residual(p, row) : 1;
        const float *input = (p->norm ? p->sum : p->input) + row * p->width;
        const Delta *delta = p->adapters ? delta_of(p, row) : NULL;
        if (delta) reduce_row(p, delta, input, factor, p->reduced + row * p->most_ranks);
        for (size_t index = 0; index < p->num_blocks; index++) {
            Floats inputs[BLOCK_VECTORS];
            for (size_t v = 0, column = index * BLOCK; v < BLOCK_VECTORS; v++, column += LANES) {
                inputs[v] = load_first(input + column, p->width - column, 0);
                if (p->norm) inputs[v] *= factor * load(p->norm + column);
            }
#if defined(HAS_WIDE)
            if (is_wide(p)) {
                InputBlock block;
                quantize_block(inputs, 8, &block);
                widen_inputs(p, &block, wide_block(p, row, index));
                continue;
            }
#endif
            quantize_block(inputs, p->bits, (InputBlock *)p->blocks + row * p->num_blocks + index);
        }
    }
}

/* Compared in this order, a NaN stays. */
INLINE Floats at_most(Floats x, float most) { return (Floats)choose((Words)(x > most), (Words)splat(most), (Words)x); }

INLINE Floats apply_gate(Gate kind, Floats gate, Floats value) {
    switch (kind) {
    case GATE_TANH_GELU: return swish(gate, fused(gate * gate, splat(0.0713548163f), splat(1.59576912f))) * value;
    case GATE_CLAMPED_SILU: return swish(at_most(gate, 7), splat(1.702f)) * (1 - at_most(-at_most(value, 7), 7));
    default: return swish(gate, splat(1)) * value;
    }
}

/* Gives one vector of weights for each half of the strip. */
INLINE void load_group(const uint8_t *weights, int group, int bits, Words *left, Words *right) {
    const uint8_t *own = weights + group * (bits == 8 ? 8 : 4) * HALF;
    *left = (Words)load(own);
    *right = bits == 8 ? (Words)load(own + 4 * HALF) : *left >> 4 & 0x0f0f0f0f;
    if (bits != 8) *left &= 0x0f0f0f0f;
    if (bits == 6) {
        Words tops = (Words)load(weights + BLOCK * HALF + group / 2 * 4 * HALF);
        *left |= (group % 2 ? tops : tops << 4) & 0x30303030;
        *right |= (group % 2 ? tops >> 2 : tops << 2) & 0x30303030;
    }
}

/* Adds one span of a block to a vector of columns in each half of the strip. */
INLINE void multiply_span(const uint8_t *weights, int part, int span, const InputBlock *inputs, size_t row_step,
                          int count, int bits, int has_offsets, Floats totals[][2]) {
    Ints sums[MATMUL_ROWS][2];
    const int num_groups = BLOCK / 4 / num_spans(bits);
#pragma GCC unroll 8
    for (int row = 0; row < count; row++)
        sums[row][0] = sums[row][1] = begin_sums(inputs[row * row_step].starts[span], bits);
#pragma GCC unroll 8
    for (int group = span * num_groups; group < (span + 1) * num_groups; group++) {
        Words left, right;
        load_group(weights + part * sizeof(Words), group, bits, &left, &right);
#pragma GCC unroll 8
        for (int row = 0; row < count; row++) {
            int32_t four;
            memcpy(&four, inputs[row * row_step].values + 4 * group, sizeof four);
            sums[row][0] = add_products(sums[row][0], left, four, bits);
            sums[row][1] = add_products(sums[row][1], right, four, bits);
        }
    }
    const char *scales = (const char *)weights + bits * BLOCK * STRIP / 8 + (span * STRIP + part * LANES) * 2;
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++) {
        Floats own = load_cached(scales + half * HALF * 2, CACHE_FP16);
#pragma GCC unroll 8
        for (int row = 0; row < count; row++) {
            const InputBlock *input = inputs + row * row_step;
            Floats products = end_sums(sums[row][half], input->starts[span], bits);
            totals[row][half] = fused(products, own * input->scale, totals[row][half]);
        }
    }
    if (!has_offsets) return;
    const char *offsets = scales + num_spans(bits) * STRIP * 2;
    Floats left = load_cached(offsets, CACHE_FP16), right = load_cached(offsets + HALF * 2, CACHE_FP16);
#pragma GCC unroll 8
    for (int row = 0; row < count; row++) {
        Floats sum = splat(inputs[row * row_step].starts[span] * inputs[row * row_step].scale);
        totals[row][0] = fused(left, sum, totals[row][0]);
        totals[row][1] = fused(right, sum, totals[row][1]);
    }
}

/* Scales a row's totals for one vector of columns in each half of a strip, and writes them with their bias or gate. */
INLINE void write_outputs(const QuantizedLinear *p, size_t strip, int part, size_t row, Floats left, Floats right) {
    const float *header = (const float *)(p->strips + strip * strip_bytes(p)) + part * LANES;
    size_t column = strip * (p->gate ? HALF : STRIP) + part * LANES;
    float *out = p->output + row * p->columns + column;
    left = fused(left, load(header), load(header + STRIP));
    right = fused(right, load(header + HALF), load(header + STRIP + HALF));
    if (__builtin_expect(p->adapters != NULL, 0)) {
        Floats halves[2] = {left, right};
        add_delta(p, strip, part, row, halves);
        left = halves[0], right = halves[1];
    }
    store_first(out, p->columns - column, p->gate ? apply_gate(p->gate, left, right) : left);
    if (!p->gate) store_first(out + HALF, p->columns - column - HALF, right);
}

/* `count` and `bits` are constants at every call, so the sums stay in registers.
   Each block also fetches `num_lines` of what `ahead` points to. */
INLINE void multiply_tile(const QuantizedLinear *p, size_t strip, size_t first_row, int count, int bits,
                          const uint8_t *ahead, size_t num_lines) {
    const uint8_t *weights = p->strips + strip * strip_bytes(p) + STRIP_HEADER_BYTES;
    const InputBlock *blocks = (InputBlock *)p->blocks + first_row * p->num_blocks;
    size_t num_blocks = p->num_blocks;
    int has_offsets = p->has_offsets;
    Floats totals[PARTS][MATMUL_ROWS][2] = {0};
    for (size_t index = 0; index < num_blocks; index++, weights += block_bytes(bits, has_offsets)) {
        for (size_t line = 0; line < num_lines; line++, ahead += LINE) __builtin_prefetch(ahead, 0, INTO_L2);
#pragma GCC unroll 1
        for (int part = 0; part < PARTS; part++)
#pragma GCC unroll 2
            for (int span = 0; span < num_spans(bits); span++)
                multiply_span(weights, part, span, blocks + index, num_blocks, count, bits, has_offsets, totals[part]);
    }
    for (int part = 0; part < PARTS; part++)
#pragma GCC unroll 8
        for (int row = 0; row < count; row++)
            write_outputs(p, strip, part, first_row + row, totals[part][row][0], totals[part][row][1]);
}

INLINE void multiply_strip(const QuantizedLinear *p, size_t strip, int bits) {
    size_t num_tiles = (p->rows + MATMUL_ROWS - 1) / MATMUL_ROWS, size = block_bytes(bits, p->has_offsets);
    /* Only a strip's first tile would read memory, so the tiles share the fetching of what comes next. */
    size_t num_lines = (size / LINE + num_tiles - 1) / num_tiles;
    const uint8_t *ahead = p->strips + strip * strip_bytes(p) + (num_tiles == 1 ? PREFETCH_BYTES : strip_bytes(p));
    for (size_t tile = 0, row = 0; tile < num_tiles; tile++, ahead += num_lines * p->num_blocks * LINE) {
        size_t count = (p->rows - row) / (num_tiles - tile);
        size_t lines = tile * num_lines * LINE < size ? num_lines : 0;
        switch (count) {
        case 1: multiply_tile(p, strip, row, 1, bits, ahead, lines); break;
        case 2: multiply_tile(p, strip, row, 2, bits, ahead, lines); break;
        case 3: multiply_tile(p, strip, row, 3, bits, ahead, lines); break;
#if MATMUL_ROWS > 4
        case 4: multiply_tile(p, strip, row, 4, bits, ahead, lines); break;
        case 5: multiply_tile(p, strip, row, 5, bits, ahead, lines); break;
#endif
        default: multiply_tile(p, strip, row, MATMUL_ROWS, bits, ahead, lines);
        }
        row += count;
    }
}

#if defined(HAS_WIDE)
static void multiply_wide_strip(const QuantizedLinear *p, size_t strip) {
    enum { PASS_ROWS = 128 }; /* whose totals fit in the L1 cache */
    StripTotals totals[PASS_ROWS];
    for (size_t first = 0, passes = (p->rows + PASS_ROWS - 1) / PASS_ROWS, count; passes; passes--, first += count) {
        multiply_wide(p, strip, first, count = (p->rows - first) / passes, totals);
        for (size_t row = 0; row < count; row++)
            for (int part = 0; part < PARTS; part++)
                write_outputs(p, strip, part, first + row, totals[row][part], totals[row][PARTS + part]);
    }
}
#endif

void FOR_PATH(multiply_strips, VECTOR_PATH)(const QuantizedLinear *p, size_t task_index) {
    for (size_t strip = first_strip(p, task_index), end = first_strip(p, task_index + 1); strip < end; strip++) {
#if defined(HAS_WIDE)
        if (is_wide(p)) {
            multiply_wide_strip(p, strip);
            continue;
        }
#endif
        if (p->bits == 8) multiply_strip(p, strip, 8);
        else if (p->bits == 6) multiply_strip(p, strip, 6);
        else multiply_strip(p, strip, 4);
    }
}
