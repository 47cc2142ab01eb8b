#include "chain.h"

#include <sched.h>

/* Memory is read fastest in long runs, but with shorter ones a thread can take over when another loses its core. */
enum { TASK_BYTES = 256 << 10, SPINS_PER_YIELD = 256 };

size_t plan_chain(Chain *chain, size_t num_linears, size_t num_threads) {
    size_t *starts = chain->phase_starts;
    for (QuantizedLinear *p = chain->linears; p < chain->linears + num_linears; p++, starts += 2) {
        size_t most_tasks = num_threads * (p->num_strips * strip_bytes(p) / (num_threads * TASK_BYTES) + 1);
        p->strips_per_task = (p->num_strips + most_tasks - 1) / most_tasks;
        starts[1] = starts[0] + (p->rows + QUANTIZE_ROWS - 1) / QUANTIZE_ROWS;
        starts[2] = starts[1] + (p->num_strips + p->strips_per_task - 1) / p->strips_per_task;
    }
    return *starts;
}

static void wait_for(Chain *chain, size_t num_tasks, const uint8_t *weights, size_t num_bytes) {
    size_t fetched = 0;
    for (size_t spins = 1; atomic_load_explicit(&chain->num_done, memory_order_acquire) < num_tasks; spins++) {
        for (int i = 0; i < 8 && fetched < num_bytes; i++, fetched += LINE)
            __builtin_prefetch(weights + fetched, 0, INTO_L2);
#if defined(__x86_64__)
        __builtin_ia32_pause(); /* for the core's other hardware thread */
#endif
        if (spins % SPINS_PER_YIELD == 0) sched_yield(); /* the awaited thread may need this very core */
    }
}

/* Tasks are taken in order, so one only ever waits for those that other threads are already running. */
void run_next_task(void *shared, size_t ignored) {
    Chain *chain = ((void)ignored, shared);
    size_t task = atomic_fetch_add_explicit(&chain->num_taken, 1, memory_order_relaxed), phase = 0;
    while (task >= chain->phase_starts[phase + 1]) phase++;
    QuantizedLinear *p = chain->linears + phase / 2;
    size_t start = chain->phase_starts[phase], task_bytes = p->strips_per_task * strip_bytes(p);
    if (phase % 2) {
        wait_for(chain, start, p->strips + (task - start) * task_bytes, task_bytes);
        chain->path->multiply_strips(p, task - start);
    } else {
        wait_for(chain, start, NULL, 0);
        chain->path->quantize_rows(p, task - start);
    }
    atomic_fetch_add_explicit(&chain->num_done, 1, memory_order_release);
}
