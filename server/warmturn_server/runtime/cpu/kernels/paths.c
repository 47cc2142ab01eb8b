/* Chooses a vector path, and tells Python about it. */
#include "paths.h"

#include <stdlib.h>
#include <string.h>

#include "ort_api.h"

/* The `rank`th fastest path that this processor can run; past the last, one with no name. */
static VectorPath runnable_path(unsigned rank) {
    VectorPath paths[3];
    unsigned count = 0;
#define ADD_PATH(name, ...) \
    paths[count++] = (VectorPath){#name, store_tokens_##name, attend_##name, merge_spans_##name, sample_##name, \
                                  delta_head_##name, __VA_ARGS__}
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512vnni")) ADD_PATH(avx512, quantize_rows_avx512, multiply_strips_avx512);
    else if (__builtin_cpu_supports("avx512f")) ADD_PATH(avx512, quantize_rows_avx2, multiply_strips_avx2);
    /* Every processor with AVX2 and FMA has F16C, which not every compiler can ask about. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        ADD_PATH(avx2, quantize_rows_avx2, multiply_strips_avx2);
#endif
    ADD_PATH(portable, NULL, NULL);
    return rank < count ? paths[rank] : (VectorPath){0};
}

VectorPath chosen_path(void) {
    const char *wanted = getenv("WARMTURN_CPU_VECTORS");
    VectorPath path = runnable_path(0);
    for (unsigned rank = 1; wanted && *wanted && path.name && strcmp(path.name, wanted); rank++)
        path = runnable_path(rank);
    return path;
}

EXPORT const char *warmturn_vector_path(unsigned rank) { return runnable_path(rank).name; }
EXPORT int warmturn_has_matmul(void) { return chosen_path().multiply_strips != NULL; }
EXPORT Sampler *warmturn_sampler(void) { return chosen_path().sample; }
