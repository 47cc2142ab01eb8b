/* Causal grouped-query attention with rotary embedding, over a paged cache.

   Keys are kept transposed inside a block, so that one vector holds one channel of many tokens.
   Scores then need no horizontal sums, and decode and prefill share one matrix kernel. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    BLOCK_SIZE = 16,
    HEAD_SIZE_STEP = 16,
    MAX_HEAD_SIZE = 512,
    TASK_ROWS = 48, /* query rows that share one pass over the cache */
};

typedef enum { CACHE_FP32, CACHE_FP16, CACHE_BF16 } CacheType;

/* A query row is one head of one new token. A KV head's rows are numbered token by token. */
typedef struct {
    int sequence, kv_head, first_row, num_rows;
} Task;

typedef struct {
    const float *qkv;            /* [tokens, (heads + 2 * kv_heads) * head_size] */
    char *keys;                  /* [blocks, kv_heads, head_size, BLOCK_SIZE] */
    char *values;                /* [blocks, kv_heads, BLOCK_SIZE, head_size] */
    const int32_t *starts;       /* [sequences + 1]: where each sequence's tokens begin in qkv */
    const int32_t *past_lengths; /* [sequences] */
    const int32_t *block_table;  /* [sequences, table_width] */
    const float *cos, *sin;      /* [positions, rotary_size / 2] */
    const float *sinks;          /* [heads] or NULL: a score that joins the softmax and has no value */
    float *output;               /* [tokens, heads * head_size] */
    const Task *tasks;
    CacheType cache_type;
    int heads, kv_heads, head_size, sequences;
    int rotary_size; /* how many of a head's first channels are rotated */
    int window; /* how many of the latest tokens a token sees, itself included */
    size_t table_width;
} Attention;

#define DECLARE_VECTOR_PATH(name)                         \
    void store_new_tokens_##name(const Attention *batch); \
    void attend_##name(void *batch, size_t task_index);

DECLARE_VECTOR_PATH(avx512)
DECLARE_VECTOR_PATH(avx2)
DECLARE_VECTOR_PATH(portable)
