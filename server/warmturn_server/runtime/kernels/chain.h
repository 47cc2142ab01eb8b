/* Runs a chain of quantized matmuls one after another in a single parallel loop.

   One decoding row takes some 20 microseconds a matmul, so the pauses around a graph's nodes would leave the memory
   idle for a quarter of a step. Here a thread that must wait for a matmul's input fetches its weights meanwhile. */
#pragma once

#include <stdatomic.h>

#include "paths.h"

enum { MAX_LINEARS = 4 };

/* Each matmul has two phases: quantize its input, then multiply. A task waits for all those of earlier phases. */
typedef struct {
    QuantizedLinear linears[MAX_LINEARS];
    size_t phase_starts[2 * MAX_LINEARS + 1];
    const VectorPath *path;
    _Alignas(64) atomic_size_t num_taken;
    _Alignas(64) atomic_size_t num_done;
} Chain;

/* Returns how many times `run_next_task` must be called, on any threads. */
size_t plan_chain(Chain *chain, size_t num_linears, size_t num_threads);
void run_next_task(void *chain, size_t ignored);
