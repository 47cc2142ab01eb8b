/* Exposes how many tasks the planners give each phase. */
#include <stdlib.h>

#include "attention_plan.h"
#include "chain.h"

static void count(const Phases *phases, size_t *counts) {
    for (size_t i = 0; i < phases->count; i++) counts[i] = phases->starts[i + 1] - phases->starts[i];
}

void attention_tasks(size_t *counts, int threads, int heads, int kv_heads, int window, int sequences,
                     const int32_t *starts, const int32_t *past_lengths) {
    Attention batch = {.starts = starts, .past_lengths = past_lengths, .heads = heads, .kv_heads = kv_heads,
                       .head_size = 64, .sequences = sequences, .window = window};
    AttentionPlan plan = {.batch = &batch};
    if (!plan_attention(&plan, threads)) abort();
    count(&plan.phases, counts);
    free(plan.groups);
}

void matmul_tasks(size_t *counts, int threads, int width, int columns) {
    Chain chain = {.linears = {linear_of(width, columns, 8, 0, UNGATED)}};
    chain.linears->rows = 1;
    plan_chain(&chain, 1, threads);
    count(&chain.phases, counts);
}
