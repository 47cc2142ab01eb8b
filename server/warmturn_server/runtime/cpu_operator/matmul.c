/* The kernels. A row's arithmetic is the same in any batch. */
#include "matmul.h"

#include "vectors.h"

enum { LINE = 64, PREFETCH_BYTES = 4096, INTO_L2 = 2 };

INLINE __mmask16 first_lanes(ptrdiff_t count) { return count >= LANES ? 0xffff : count > 0 ? (1u << count) - 1 : 0; }

void quantize_rows(void *shared, size_t task_index) {
    const Product *p = shared;
    for (size_t row = task_index * QUANTIZE_ROWS; row < p->rows && row < (task_index + 1) * QUANTIZE_ROWS; row++)
        for (size_t index = 0; index < p->num_blocks; index++) {
            InputBlock *block = p->blocks + row * p->num_blocks + index;
            const float *from = p->input + row * p->width + index * BLOCK;
            ptrdiff_t left = p->width - index * BLOCK;
            __m512 low = _mm512_maskz_loadu_ps(first_lanes(left), from);
            __m512 high = _mm512_maskz_loadu_ps(first_lanes(left - LANES), from + LANES);
            /* Compared as integers, so that a NaN is the largest and reaches the output. */
            int32_t bits = _mm512_reduce_max_epi32(
                _mm512_max_epi32((__m512i)_mm512_abs_ps(low), (__m512i)_mm512_abs_ps(high)));
            float largest;
            memcpy(&largest, &bits, sizeof largest);
            float to_levels = largest > 0x1p-100f ? 127 / largest : 0;
            __m512i first = _mm512_cvtps_epi32(low * to_levels), second = _mm512_cvtps_epi32(high * to_levels);
            _mm_storeu_si128((__m128i *)block->levels, _mm512_cvtsepi32_epi8(first));
            _mm_storeu_si128((__m128i *)block->levels + 1, _mm512_cvtsepi32_epi8(second));
            block->scale = largest / 127;
            block->start = -((uint32_t)_mm512_reduce_add_epi32(_mm512_add_epi32(first, second)) << (p->bits - 1));
        }
}

INLINE Floats silu(Floats x) {
    Floats decay = power_of_two(_mm512_abs_ps(x) * -1.44269504f); /* of -|x|, which cannot overflow */
    return x * (Floats)choose((Words)(x < 0), (Words)decay, (Words)splat(1)) / (1 + decay);
}

/* `count` and `bits` are constants at every call, so the sums stay in registers.
   Each block also fetches `num_lines` of what `ahead` points to. */
INLINE void multiply_tile(const Product *p, size_t strip, size_t first_row, int count, int bits, const uint8_t *ahead,
                          size_t num_lines) {
    const uint8_t *header = p->strips + strip * strip_bytes(p), *weights = header + STRIP_HEADER_BYTES;
    const InputBlock *blocks = p->blocks + first_row * p->num_blocks;
    size_t num_blocks = p->num_blocks;
    Floats totals[TILE_ROWS][2] = {0};
    for (size_t index = 0; index < num_blocks; index++, weights += block_bytes(bits)) {
        for (size_t line = 0; line < num_lines; line++, ahead += LINE) __builtin_prefetch(ahead, 0, INTO_L2);
        __m512i sums[TILE_ROWS][2];
#pragma GCC unroll 8
        for (int row = 0; row < count; row++)
            sums[row][0] = sums[row][1] = _mm512_set1_epi32(blocks[row * num_blocks + index].start);
#pragma GCC unroll 8
        for (int group = 0; group < BLOCK / 4; group++) {
            __m512i left = _mm512_loadu_si512(weights + group * bits * 16), right;
            if (bits == 8) {
                right = _mm512_loadu_si512(weights + group * 128 + 64);
            } else {
                right = _mm512_srli_epi32(left, 4) & _mm512_set1_epi8(15);
                left &= _mm512_set1_epi8(15);
            }
#pragma GCC unroll 8
            for (int row = 0; row < count; row++) {
                int32_t four;
                memcpy(&four, blocks[row * num_blocks + index].levels + 4 * group, sizeof four);
                sums[row][0] = _mm512_dpbusd_epi32(sums[row][0], left, _mm512_set1_epi32(four));
                sums[row][1] = _mm512_dpbusd_epi32(sums[row][1], right, _mm512_set1_epi32(four));
            }
        }
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
            Floats scales = load_cached((const char *)weights + bits * 128 + half * 32, CACHE_FP16);
#pragma GCC unroll 8
            for (int row = 0; row < count; row++)
                totals[row][half] = _mm512_fmadd_ps(_mm512_cvtepi32_ps(sums[row][half]),
                                                    scales * blocks[row * num_blocks + index].scale, totals[row][half]);
        }
    }
    size_t column = strip * (p->is_gated ? LANES : STRIP);
#pragma GCC unroll 8
    for (int row = 0; row < count; row++) {
        float *out = p->output + (first_row + row) * p->columns + column;
        Floats left = _mm512_fmadd_ps(totals[row][0], load(header), load(header + 128));
        Floats right = _mm512_fmadd_ps(totals[row][1], load(header + 64), load(header + 192));
        _mm512_mask_storeu_ps(out, first_lanes(p->columns - column), p->is_gated ? silu(left) * right : left);
        if (!p->is_gated) _mm512_mask_storeu_ps(out + LANES, first_lanes(p->columns - column - LANES), right);
    }
}

INLINE void multiply_strip(const Product *p, size_t strip, int bits) {
    size_t num_tiles = (p->rows + TILE_ROWS - 1) / TILE_ROWS;
    /* Only a strip's first tile would read memory, so the tiles share the fetching of what comes next. */
    size_t num_lines = (block_bytes(bits) / LINE + num_tiles - 1) / num_tiles;
    const uint8_t *ahead = p->strips + strip * strip_bytes(p) + (num_tiles == 1 ? PREFETCH_BYTES : strip_bytes(p));
    for (size_t tile = 0, row = 0; tile < num_tiles; tile++, ahead += num_lines * p->num_blocks * LINE) {
        size_t count = (p->rows - row) / (num_tiles - tile);
        size_t lines = tile * num_lines * LINE < block_bytes(bits) ? num_lines : 0;
        switch (count) {
        case 1: multiply_tile(p, strip, row, 1, bits, ahead, lines); break;
        case 2: multiply_tile(p, strip, row, 2, bits, ahead, lines); break;
        case 3: multiply_tile(p, strip, row, 3, bits, ahead, lines); break;
        case 4: multiply_tile(p, strip, row, 4, bits, ahead, lines); break;
        case 5: multiply_tile(p, strip, row, 5, bits, ahead, lines); break;
        default: multiply_tile(p, strip, row, TILE_ROWS, bits, ahead, lines);
        }
        row += count;
    }
}

void multiply_strips(void *shared, size_t task_index) {
    const Product *p = shared;
    size_t first = task_index * p->strips_per_task;
    for (size_t strip = first; strip < first + p->strips_per_task && strip < p->num_strips; strip++) {
        if (p->bits == 8) multiply_strip(p, strip, 8);
        else multiply_strip(p, strip, 4);
    }
}
