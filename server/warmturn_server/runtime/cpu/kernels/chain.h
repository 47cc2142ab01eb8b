/* Runs a chain of quantized matmuls one after another in a single parallel loop.

   One decoding row takes some 20 microseconds a matmul, so the pauses around a graph's nodes would leave the memory
   idle for a quarter of a step. Here a thread that must wait for a matmul's input fetches its weights meanwhile. */
#pragma once

#include "paths.h"
#include "phases.h"

enum { MAX_LINEARS = MAX_PHASES / 2 };

/* Each matmul has two phases: quantize its input, then multiply. */
typedef struct {
    QuantizedLinear linears[MAX_LINEARS];
    const VectorPath *path;
    Phases phases;
} Chain;

void plan_chain(Chain *chain, size_t num_linears, size_t num_threads);
/* Must be called once for each task of the chain's phases, on any threads. */
void run_chain_task(void *chain, size_t ignored);
