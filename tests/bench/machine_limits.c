/* Loops that do nothing but read memory or multiply. Each returns how many bytes or multiply-adds it did. */
#include <immintrin.h>
#include <stddef.h>

enum { ROUNDS = 10000000, SUMS = 10 };

#if defined(__AVX512F__)
typedef __m512i Ints;
typedef __m512 Floats;
#else
typedef __m256i Ints;
typedef __m256 Floats;
#endif

/* The compiler must not see that the operands never change. */
#define OPAQUE(x) __asm__ volatile("" : "+v"(x))
#define REPEAT(Type, step, count) \
    Type sums[SUMS] = {0}, a = {0}, b = {0}, c = {0}; \
    for (int round = 0; round < ROUNDS; round++) \
        _Pragma("GCC unroll 10") for (int i = 0; i < SUMS; i++) { \
            OPAQUE(a); OPAQUE(b); OPAQUE(c); \
            sums[i] = step; \
            OPAQUE(sums[i]); \
        } \
    return (double)ROUNDS * SUMS * (count)

double read_memory(const char *bytes, size_t size) {
    Ints sum = {0};
    for (size_t at = 0; at < size; at += sizeof sum) {
        __builtin_prefetch(bytes + at + 4096, 0, 2);
        Ints next;
        __builtin_memcpy(&next, bytes + at, sizeof next);
        sum |= next;
    }
    OPAQUE(sum);
    return size;
}

double multiply_fp32(void) { REPEAT(Floats, a * b + sums[i], sizeof a / 4); }

/* Without VNNI there are two ways to exact products of bytes: in int16, and there by Winograd's inner product. */
#if defined(__AVX512VNNI__)
double multiply_int8(void) { REPEAT(Ints, _mm512_dpbusd_epi32(sums[i], a, b), 64); }
double multiply_int8_otherwise(void) { return 0; }
#else
#define ADD_PAIRS(left, right) _mm256_add_epi32(sums[i], _mm256_madd_epi16(left, right))
double multiply_int8(void) { REPEAT(__m256i, ADD_PAIRS(a, b), 16); }
double multiply_int8_otherwise(void) { REPEAT(__m256i, ADD_PAIRS(_mm256_add_epi16(a, b), _mm256_add_epi16(a, c)), 32); }
#endif
