/* Integer vector arithmetic for matmul.c, with AVX-512 VNNI or with AVX2.

   A span's sums go through begin_sums, add_products for each four inputs, and end_sums. `start` is from InputBlock.
   MATMUL_ROWS rows of two such sums, and their operands, fit in the registers. */
#pragma once

#include "vectors.h"

typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

#if defined(__AVX512VNNI__)
#define MATMUL_ROWS 6

INLINE Ints larger_ints(Ints a, Ints b) { return (Ints)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE int32_t largest_int(Ints x) { return _mm512_reduce_max_epi32((__m512i)x); }
INLINE uint32_t sum_ints(Ints x) { return _mm512_reduce_add_epi32((__m512i)x); }

/* Rounds to bytes, and returns what it stored. */
INLINE Ints store_int8(int8_t *to, Floats x) {
    __m128i bytes = _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x));
    memcpy(to, &bytes, LANES);
    return (Ints)_mm512_cvtepi8_epi32(bytes);
}

INLINE Ints begin_sums(int32_t start, int bits) { return (void)bits, (Ints){0} + start; }

INLINE Ints add_products(Ints sums, Words qweight, int32_t four, int bits) {
    return (void)bits, (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)qweight, _mm512_set1_epi32(four));
}

INLINE Floats end_sums(Ints sums, int32_t start, int bits) {
    return (void)start, (void)bits, __builtin_convertvector(sums, Floats);
}

#else
#define MATMUL_ROWS 4

INLINE Ints larger_ints(Ints a, Ints b) { return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }

INLINE int32_t largest_int(Ints x) {
    int32_t largest = x[0];
    for (int i = 1; i < LANES; i++) largest = x[i] > largest ? x[i] : largest;
    return largest;
}

INLINE uint32_t sum_ints(Ints x) {
    uint32_t sum = 0;
    for (int i = 0; i < LANES; i++) sum += x[i];
    return sum;
}

INLINE Ints store_int8(int8_t *to, Floats x) {
    __m256i rounded = _mm256_cvtps_epi32(x);
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1));
    __m128i bytes = _mm_packs_epi16(shorts, shorts);
    memcpy(to, &bytes, LANES);
    return (Ints)_mm256_cvtepi8_epi32(bytes);
}

INLINE Ints begin_sums(int32_t start, int bits) { return (void)start, (void)bits, (Ints){0}; }

/* AVX2 sums two products in 16 bits. A whole block of int4 fits there. In int8 even two would not, so the zero point
   is taken out first, and the weights' signs go to the inputs. */
INLINE Ints add_products(Ints sums, Words qweight, int32_t four, int bits) {
    __m256i inputs = _mm256_set1_epi32(four), weights = (__m256i)(qweight ^ 0x80808080);
    if (bits == 4) {
        sums = (Ints)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)qweight, inputs));
    } else if (bits == 6) {
        sums += (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)qweight, inputs), _mm256_set1_epi16(1));
    } else {
        __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights));
        sums += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    }
    __asm__("" : "+x"(sums)); /* or the compiler regroups the additions, and runs out of registers */
    return sums;
}

INLINE Floats end_sums(Ints sums, int32_t start, int bits) {
    if (bits == 4) sums = (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
    return __builtin_convertvector(bits == 8 ? sums : sums + start, Floats);
}
#endif
