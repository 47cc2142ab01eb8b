#include "chain.h"

/* Memory is read fastest in long runs, but with shorter ones a thread can take over when another loses its core.
   Only a few rows are bound by memory. */
enum { TASK_BYTES = 256 << 10, READING_TASK_BYTES = 1 << 20, MOST_READING_ROWS = 4 };

void plan_chain(Chain *chain, size_t num_linears, size_t num_threads) {
    for (QuantizedLinear *p = chain->linears; p < chain->linears + num_linears; p++) {
        size_t task_bytes = p->rows <= MOST_READING_ROWS ? READING_TASK_BYTES : TASK_BYTES;
        size_t wanted = num_threads * (p->num_strips * strip_bytes(p) / (num_threads * task_bytes) + 1);
        p->num_tasks = wanted < p->num_strips ? wanted : p->num_strips;
        add_phase(&chain->phases, (p->rows + p->rows_per_task - 1) / p->rows_per_task);
        add_phase(&chain->phases, p->num_tasks);
    }
}

void run_chain_task(void *shared, size_t ignored) {
    Chain *chain = ((void)ignored, shared);
    PhaseTask task = take_task(&chain->phases);
    QuantizedLinear *p = chain->linears + task.phase / 2;
    if (task.phase % 2) {
        size_t first = first_strip(p, task.index), count = first_strip(p, task.index + 1) - first;
        wait_to_start(&chain->phases, task, p->strips + first * strip_bytes(p), count * strip_bytes(p));
        chain->path->multiply_strips(p, task.index);
    } else {
        wait_to_start(&chain->phases, task, NULL, 0);
        chain->path->quantize_rows(p, task.index);
    }
    finish_task(&chain->phases);
}
