/* Runs several dependent phases of tasks in one parallel loop, so that the threads are woken only once.

   Tasks are taken in order, so one only ever waits for those that other threads are already running. That holds with
   any number of threads, and in whatever order the pool calls them. */
#pragma once

#include <sched.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

enum { LINE = 64, INTO_L2 = 2, MAX_PHASES = 8, SPINS_PER_YIELD = 256 };

typedef struct {
    size_t starts[MAX_PHASES + 1], count;
    _Alignas(LINE) atomic_size_t num_taken;
    _Alignas(LINE) atomic_size_t num_done;
} Phases;

typedef struct {
    size_t phase, index;
} PhaseTask;

static inline void add_phase(Phases *phases, size_t num_tasks) {
    phases->starts[phases->count + 1] = phases->starts[phases->count] + num_tasks;
    phases->count++;
}

static inline size_t total_tasks(const Phases *phases) { return phases->starts[phases->count]; }

static inline PhaseTask take_task(Phases *phases) {
    size_t task = atomic_fetch_add_explicit(&phases->num_taken, 1, memory_order_relaxed), phase = 0;
    while (task >= phases->starts[phase + 1]) phase++;
    return (PhaseTask){phase, task - phases->starts[phase]};
}

/* Waits for the phases before the task's own, and prefetches up to `num_bytes` of its `input` meanwhile. */
static inline void wait_to_start(Phases *phases, PhaseTask task, const uint8_t *input, size_t num_bytes) {
    size_t fetched = 0, awaited = phases->starts[task.phase];
    for (size_t spins = 1; atomic_load_explicit(&phases->num_done, memory_order_acquire) < awaited; spins++) {
        for (int i = 0; i < 8 && fetched < num_bytes; i++, fetched += LINE)
            __builtin_prefetch(input + fetched, 0, INTO_L2);
#if defined(__x86_64__)
        __builtin_ia32_pause(); /* for the core's other hardware thread */
#endif
        if (spins % SPINS_PER_YIELD == 0) sched_yield(); /* the awaited thread may need this very core */
    }
}

static inline void finish_task(Phases *phases) {
    atomic_fetch_add_explicit(&phases->num_done, 1, memory_order_release);
}
