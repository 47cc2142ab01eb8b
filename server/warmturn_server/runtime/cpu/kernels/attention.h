/* Causal grouped-query attention with rotary embedding, over a paged cache.

   Keys are kept transposed inside a block, so that one vector holds one channel of many tokens.
   Scores then need no horizontal sums, and decode and prefill share one matrix kernel.

   The cache is cut into spans at fixed positions. Each gives a row a partial result of its own, and those are merged in
   order. So a row's result is the same in any batch or chunk, whether one thread or many have computed its spans. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    BLOCK_SIZE = 16,
    HEAD_SIZE_STEP = 16,
    MAX_HEAD_SIZE = 512,
    TASK_ROWS = 48, /* query rows that share one pass over the cache */
    SPAN = 128,
    PARTIAL_TAIL = 32, /* the floats of a partial result after its weighted values */
};

typedef enum { CACHE_FP32, CACHE_FP16, CACHE_BF16 } CacheType;

/* A query row is one head of one new token. A KV head's rows are numbered token by token. */
typedef struct {
    int sequence, kv_head, first_row, num_rows, first_span, num_spans;
    float *partials; /* [num_spans, num_rows, head_size + PARTIAL_TAIL], or NULL if one task does all the rows' spans */
} Task;

typedef struct {
    const float *qkv;            /* [tokens, given_heads * head_size] */
    char *keys;                  /* [blocks, kv_heads, head_size, BLOCK_SIZE] */
    char *values;                /* [blocks, kv_heads, BLOCK_SIZE, head_size] */
    const int32_t *starts;       /* [sequences + 1]: where each sequence's tokens begin in qkv */
    const int32_t *past_lengths; /* [sequences] */
    const int32_t *block_table;  /* [sequences, table_width] */
    const float *cos, *sin;      /* [positions, rotary_size / 2] */
    const float *sinks;          /* [heads] or NULL: a score that joins the softmax and has no value */
    const int32_t *last_visible; /* [tokens], or NULL if each token sees up to its own position */
    const int64_t *angle_rows;   /* [tokens, rotary_size / 2]: rows of cos and sin. NULL for each token's position */
    float *output;               /* [tokens, heads * head_size] */
    CacheType cache_type;
    int heads, kv_heads, head_size, sequences;
    int given_heads; /* heads + 2 * kv_heads, or only heads if the cache has the tokens already */
    int rotary_size; /* how many of a head's first channels are rotated */
    int window; /* how many of the latest tokens a token sees, itself included */
    size_t table_width;
} Attention;

/* The last position that a sequence's new token sees. */
static inline int last_visible(const Attention *batch, int sequence, int offset) {
    if (batch->last_visible) return batch->last_visible[batch->starts[sequence] + offset];
    return batch->past_lengths[sequence] + offset;
}

typedef void AttentionStep(const Attention *batch, const Task *task);

#define DECLARE_VECTOR_PATH(name) AttentionStep store_tokens_##name, attend_##name, merge_spans_##name;

DECLARE_VECTOR_PATH(avx512)
DECLARE_VECTOR_PATH(avx2)
DECLARE_VECTOR_PATH(portable)
