/* Cuts a batch's attention into tasks for the threads: store the new tokens, attend, and merge split rows. */
#pragma once

#include "paths.h"
#include "phases.h"

enum { STORE, ATTEND, MERGE };

typedef struct {
    const Attention *batch;
    const VectorPath *path;
    Task *groups; /* rows with all their spans; it is the one allocation, which the caller frees */
    Task *parts;  /* the same rows, with some of their spans */
    Phases phases;
} AttentionPlan;

/* Returns 0 if there is no memory. */
int plan_attention(AttentionPlan *plan, size_t num_threads);
/* Must be called once for each task of the plan's phases, on any threads. */
void run_attention_task(void *plan, size_t ignored);
