/* A gated delta net with the norm of each head, over states that live in a pool.
   Without `beta` it is Mamba-2's scan, which has no norms and no gate.

   A head's state is kept as [key_size, value_size], so that no sum runs across a vector's lanes. A sequence's state is
   read from one slot, and each token writes it to its own write slot. Most tokens of a sequence have the same. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { MAX_DELTA_SIZE = 256 };

typedef struct {
    const float *qkv;                        /* [tokens, 2 * key_heads * key_size + heads * value_size] */
    const float *decay, *beta;               /* [tokens, heads], before their activations */
    const float *gate;                       /* [tokens, heads * value_size] */
    float *pool;                             /* [slots, heads, key_size, value_size] */
    const int32_t *starts;                   /* [sequences + 1] */
    const int64_t *read_slots, *write_slots; /* [sequences], [tokens] */
    const float *a_log, *dt_bias;            /* [heads] */
    const float *gain;                       /* [value_size] */
    float epsilon;
    float *output; /* [tokens, heads * value_size] */
    size_t heads, key_heads, key_size, value_size;
} DeltaNet;

/* A task is one head of one sequence. */
typedef void DeltaTask(void *net, size_t task_index);
DeltaTask delta_head_avx512, delta_head_avx2, delta_head_portable;
