/* Multiplies 8-bit weights by several rows with AVX2, in int16. The sums are exactly those of integers.h.

   AVX2 cannot multiply two full bytes without moving signs around first. Widening the weights once for all rows is
   cheaper. For many rows, Winograd's inner product then trades half of the multiplications for additions, of which
   processors can do more at once:

       w0 x0 + w1 x1 = (w0 + x1) (w1 + x0) - w0 w1 - x0 x1

   The last two terms depend on only the weights or only the inputs, so all rows or all columns share them. */
#pragma once

#include "integers.h"
#include "matmul.h"

enum { MOST_DIRECT_ROWS = 4, STRIP_VECTORS = STRIP / LANES, GROUPS = BLOCK / 4 };

/* A small integer that is added to this float's bits is added to its value, which saves converting the sums. */
static const float INTEGER_BASE = 0x1.8p23f;

typedef Floats StripTotals[STRIP_VECTORS];

/* Weights at the even and at the odd inputs of a group, as pairs of int16. */
typedef struct {
    __m256i even, odd;
} WidePair;

typedef struct {
    WidePair pairs[GROUPS][STRIP_VECTORS];
    Ints starts[STRIP_VECTORS];
    Floats scales[STRIP_VECTORS];
} WideWeights;

INLINE int is_wide(const QuantizedLinear *p) { return p->bits == 8 && !p->has_offsets && p->rows > 1; }

/* All rows of a block are together, since they are multiplied one after another. */
INLINE WideBlock *wide_block(const QuantizedLinear *p, size_t row, size_t index) {
    return (WideBlock *)p->blocks + index * p->rows + row;
}

INLINE void widen_inputs(const QuantizedLinear *p, const InputBlock *block, WideBlock *wide) {
    __m256i bytes = (__m256i)load(block->values);
    __m256i even = _mm256_srai_epi16(_mm256_slli_epi16(bytes, 8), 8), odd = _mm256_srai_epi16(bytes, 8);
    int32_t own_products = p->rows > MOST_DIRECT_ROWS ? sum_ints((Ints)_mm256_madd_epi16(even, odd)) : 0;
    store(wide->even, (Floats)even);
    store(wide->odd, (Floats)odd);
    wide->scale = block->scale;
    wide->surplus = INTEGER_BASE + (own_products - block->starts[0]);
}

/* It also prefetches, a line at a time, since a burst of prefetches would stall the arithmetic. */
INLINE WidePair load_pair(const uint8_t *weights, int group, int v) {
    const uint8_t *own = weights + (group * STRIP_VECTORS + v) * sizeof(__m256i);
    if (v % 2 == 0) __builtin_prefetch(own + PREFETCH_BYTES, 0, INTO_L2);
    __m256i bytes = (__m256i)load(own);
    return (WidePair){_mm256_and_si256(bytes, _mm256_set1_epi16(0xff)), _mm256_srli_epi16(bytes, 8)};
}

INLINE Floats load_scales(const uint8_t *weights, int v) {
    const char *own = (const char *)weights + BLOCK * STRIP + v * LANES * 2;
    if (v == 0) __builtin_prefetch(own + PREFETCH_BYTES, 0, INTO_L2);
    return load_cached(own, CACHE_FP16);
}

INLINE void add_pairs(Ints *sums, __m256i left, __m256i right) {
    Ints sum = *sums + (Ints)_mm256_madd_epi16(left, right);
    __asm__("" : "+x"(sum)); /* or the compiler regroups the additions, and runs out of registers */
    *sums = sum;
}

INLINE void add_to_total(Floats *total, Ints sums, const WideBlock *input, Floats scales) {
    *total = fused((Floats)sums - input->surplus, scales * input->scale, *total);
}

/* Adds a block to `count` rows of a strip. That is a constant at every call, so the sums stay in registers. */
INLINE void multiply_directly(const uint8_t *weights, const WideBlock *inputs, int count, StripTotals *totals) {
#pragma GCC unroll 1
    for (int half = 0; half < 2; half++) {
        Ints sums[MOST_DIRECT_ROWS][2];
        __asm__("" : "+r"(inputs)); /* or the compiler copies them all to the stack, ahead of this loop */
        for (int row = 0; row < count; row++) sums[row][0] = sums[row][1] = (Ints)splat(INTEGER_BASE);
#pragma GCC unroll 8
        for (int group = 0; group < GROUPS; group++) {
            WidePair pairs[] = {load_pair(weights, group, 2 * half), load_pair(weights, group, 2 * half + 1)};
#pragma GCC unroll 4
            for (int row = 0; row < count; row++) {
                __m256i even = _mm256_set1_epi32(inputs[row].even[group]);
                for (int v = 0; v < 2; v++) add_pairs(&sums[row][v], even, pairs[v].even);
                __m256i odd = _mm256_set1_epi32(inputs[row].odd[group]);
                for (int v = 0; v < 2; v++) add_pairs(&sums[row][v], odd, pairs[v].odd);
            }
        }
        for (int v = 0; v < 2; v++) {
            Floats scales = load_scales(weights, 2 * half + v);
#pragma GCC unroll 4
            for (int row = 0; row < count; row++)
                add_to_total(&totals[row][2 * half + v], sums[row][v], inputs + row, scales);
        }
    }
}

/* The same by Winograd's form, for one row or two. */
INLINE void multiply_widened(const WideWeights *weights, const WideBlock *inputs, int count, StripTotals *totals) {
    Ints sums[2][STRIP_VECTORS];
    __asm__("" : "+r"(weights)); /* as above */
    for (int row = 0; row < count; row++)
        for (int v = 0; v < STRIP_VECTORS; v++) sums[row][v] = weights->starts[v];
#pragma GCC unroll 8
    for (int group = 0; group < GROUPS; group++)
#pragma GCC unroll 2
        for (int row = 0; row < count; row++) {
            __m256i even = _mm256_set1_epi32(inputs[row].even[group]), odd = _mm256_set1_epi32(inputs[row].odd[group]);
            __asm__("" : "+r"(weights));
#pragma GCC unroll 4
            for (int v = 0; v < STRIP_VECTORS; v++) {
                const WidePair *pair = &weights->pairs[group][v];
                add_pairs(&sums[row][v], _mm256_add_epi16(odd, pair->even), _mm256_add_epi16(even, pair->odd));
            }
        }
#pragma GCC unroll 2
    for (int row = 0; row < count; row++)
#pragma GCC unroll 4
        for (int v = 0; v < STRIP_VECTORS; v++)
            add_to_total(&totals[row][v], sums[row][v], inputs + row, weights->scales[v]);
}

INLINE void multiply_by_winograd(const uint8_t *weights, const WideBlock *inputs, size_t count, StripTotals *totals) {
    WideWeights wide;
#pragma GCC unroll 4
    for (int v = 0; v < STRIP_VECTORS; v++) {
        Ints products = {0};
#pragma GCC unroll 8
        for (int group = 0; group < GROUPS; group++) {
            WidePair pair = load_pair(weights, group, v);
            wide.pairs[group][v].even = pair.even, wide.pairs[group][v].odd = pair.odd;
            add_pairs(&products, pair.even, pair.odd);
        }
        wide.starts[v] = (Ints)splat(INTEGER_BASE) - products;
        wide.scales[v] = load_scales(weights, v);
    }
    for (size_t row = 0; row + 1 < count; row += 2) multiply_widened(&wide, inputs + row, 2, totals + row);
    if (count % 2) multiply_widened(&wide, inputs + count - 1, 1, totals + count - 1);
}

/* Gives a strip's totals for `count` rows from `first` on. */
static void multiply_wide(const QuantizedLinear *p, size_t strip, size_t first, size_t count, StripTotals *totals) {
    const uint8_t *weights = p->strips + strip * strip_bytes(p) + STRIP_HEADER_BYTES;
    memset(totals, 0, count * sizeof *totals);
    for (size_t index = 0; index < p->num_blocks; index++, weights += block_bytes(8, 0)) {
        const WideBlock *inputs = wide_block(p, first, index);
        switch (p->rows) {
        case 2: multiply_directly(weights, inputs, 2, totals); break;
        case 3: multiply_directly(weights, inputs, 3, totals); break;
        case MOST_DIRECT_ROWS: multiply_directly(weights, inputs, MOST_DIRECT_ROWS, totals); break;
        default: multiply_by_winograd(weights, inputs, count, totals);
        }
    }
}
