/* Vector arithmetic and cache conversions, at the width that the compiler's flags allow. */
#pragma once

#include <string.h>

#include "attention.h"

/* A tile of TILE_ROWS by TILE_VECTORS accumulators, and its operands, fit in the registers. */
#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, TILE_VECTORS = 4 };
#elif defined(__AVX2__)
#include <immintrin.h>
enum { LANES = 8, TILE_VECTORS = 2 };
#else
enum { LANES = 4, TILE_VECTORS = 2 };
#endif
enum { TILE_ROWS = 6 };

#define INLINE static inline __attribute__((always_inline))
#define JOIN(name, path) name##_##path
#define FOR_PATH(name, path) JOIN(name, path)

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

INLINE Floats load(const void *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, Floats x) { memcpy(to, &x, sizeof x); }

INLINE Floats splat(float x) { return x - (Floats){0}; }

/* a * b + c. A compiler may fuse that in one loop and not in another, and a row's result must not depend on which ran. */
INLINE Floats fused(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#else
    return a * b + c;
#endif
}

/* For the end of an array, where `count` may be fewer than the lanes. */
INLINE Floats load_first(const float *from, ptrdiff_t count, float filler) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    float some[LANES];
    for (int i = 0; i < LANES; i++) some[i] = i < count ? from[i] : filler;
    return load(some);
}

INLINE void store_first(float *to, ptrdiff_t count, Floats x) {
    if (__builtin_expect(count >= LANES, 1)) store(to, x);
    else for (int i = 0; i < count; i++) to[i] = x[i];
}

/* A bit for each lane of a comparison. */
INLINE unsigned true_lanes(Words mask) {
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
    return _mm256_movemask_ps((__m256)mask);
#else
    return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
#endif
}

INLINE Words choose(Words mask, Words yes, Words no) { return (mask & yes) | (~mask & no); }

INLINE Floats larger(Floats a, Floats b) {
#if defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
    return _mm256_max_ps(a, b);
#else
    return (Floats)choose((Words)(a > b), (Words)a, (Words)b);
#endif
}

INLINE float largest_lane(Floats x) {
#if defined(__AVX512F__)
    return _mm512_reduce_max_ps(x);
#else
    float largest = x[0];
    for (int i = 1; i < LANES; i++) largest = x[i] > largest ? x[i] : largest;
    return largest;
#endif
}

INLINE float sum_lanes(Floats x) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += x[i];
    return sum;
}

/* 2^x for x <= 0. Below 2^-64 it gives exactly 0, which masks scores and avoids slow subnormals. */
INLINE Floats power_of_two(Floats x) {
    const float rounder = 0x1.8p23f; /* adding it leaves round(x) in the low bits */
    Floats shifted = x + rounder, f = x - (shifted - rounder);
    /* The Taylor series of 2^f, whose terms are ln(2)^n / n!; |f| <= 1/2. */
    Floats y = f * 1.5403530e-4f + 1.3333558e-3f;
    y = ((((y * f + 9.6181291e-3f) * f + 5.5504109e-2f) * f + 2.4022651e-1f) * f + 6.9314718e-1f) * f + 1.0f;
#if defined(__AVX512F__)
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-64), _CMP_NLT_UQ), y, shifted - rounder);
#else
    y *= (Floats)(((Words)shifted + 127) << 23);
    return (Floats)((Words)y & ~(Words)(x < -64.0f));
#endif
}

/* x * sigmoid(slope * x), for a positive slope. */
INLINE Floats swish(Floats x, Floats slope) {
    Floats decay = power_of_two((Floats)((Words)x & 0x7fffffff) * (slope * -1.44269504f)); /* it cannot overflow */
    return x * (Floats)choose((Words)(x < 0), (Words)decay, (Words)splat(1)) / (1 + decay);
}

INLINE size_t element_size(CacheType type) { return type == CACHE_FP32 ? 4 : 2; }

INLINE Floats load_cached(const char *from, CacheType type) {
    if (type == CACHE_FP32) return load(from);
    Halves halves;
    memcpy(&halves, from, sizeof halves);
    Words words = __builtin_convertvector(halves, Words);
    if (type == CACHE_BF16) return (Floats)(words << 16);
#if defined(__AVX512F__)
    return _mm512_cvtph_ps((__m256i)halves);
#elif defined(__AVX2__)
    return _mm256_cvtph_ps((__m128i)halves);
#else
    Floats magnitude = (Floats)((words & 0x7fff) << 13) * 0x1p112f;
    return (Floats)((Words)magnitude | (words & 0x8000) << 16);
#endif
}

/* Rounds to nearest even, and saturates: an infinite key or value would poison the whole sequence. */
INLINE Words to_fp16(Floats x) {
    Words magnitude = (Words)x & 0x7fffffff;
    Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    Words subnormal = (Words)((Floats)magnitude + 0.5f) - 0x3f000000;
    Words half = choose((Words)((Floats)magnitude < 0x1p-14f), subnormal, normal);
    return choose((Words)(half > 0x7bff), (Words){0} + 0x7bff, half) | ((Words)x >> 16 & 0x8000);
}

INLINE void store_cached(char *to, Floats x, CacheType type) {
    if (type == CACHE_FP32) {
        store(to, x);
        return;
    }
    Words words = type == CACHE_FP16 ? to_fp16(x) : ((Words)x + 0x7fff + ((Words)x >> 16 & 1)) >> 16;
    Halves halves = __builtin_convertvector(words, Halves);
    memcpy(to, &halves, sizeof halves);
}
