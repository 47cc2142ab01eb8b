#include "attention_plan.h"

#include <stdlib.h>

/* With more tasks than threads, they finish together even if the tasks differ in size. */
enum { TASKS_PER_THREAD = 2, MOST_PARTIAL_BYTES = 32 << 20 };
/* Reading a span takes about as long as multiplying it by this many rows. */
enum { ROWS_PER_READ = 4 };

static size_t cost(const Task *task) { return (size_t)task->num_spans * (task->num_rows + ROWS_PER_READ); }

static size_t floats_per_span(const Attention *batch, const Task *task) {
    return (size_t)task->num_rows * (batch->head_size + PARTIAL_TAIL);
}

/* Later rows see more of the cache, so they go first and the threads finish together. */
static size_t group_rows(const Attention *batch, Task *groups) {
    size_t count = 0;
    int group = batch->heads / batch->kv_heads;
    for (int sequence = batch->sequences - 1; sequence >= 0; sequence--) {
        int rows = (batch->starts[sequence + 1] - batch->starts[sequence]) * group, past = batch->past_lengths[sequence];
        for (int end = rows; end > 0; end -= TASK_ROWS) {
            int first = end > TASK_ROWS ? end - TASK_ROWS : 0, position = past + first / group;
            int first_span = (position < batch->window ? 0 : position + 1 - batch->window) / SPAN;
            int num_spans = last_visible(batch, sequence, (end - 1) / group) / SPAN + 1 - first_span;
            for (int kv_head = 0; kv_head < batch->kv_heads; kv_head++)
                groups[count++] = (Task){sequence, kv_head, first, end - first, first_span, num_spans, NULL};
        }
    }
    return count;
}

/* Returns how many tasks share a group's spans. If several, it adds their partial results to `num_floats`. */
static size_t count_parts(const Attention *batch, const Task *group, size_t task_cost, size_t *num_floats) {
    size_t wanted = (cost(group) + task_cost - 1) / task_cost, spans = group->num_spans;
    size_t needed = *num_floats + spans * floats_per_span(batch, group);
    if (wanted == 1 || spans == 1 || needed * sizeof(float) > MOST_PARTIAL_BYTES) return 1;
    *num_floats = needed;
    return wanted < spans ? wanted : spans;
}

int plan_attention(AttentionPlan *plan, size_t num_threads) {
    const Attention *batch = plan->batch;
    size_t rows = (size_t)batch->starts[batch->sequences] * batch->heads;
    Task *groups = malloc((rows / TASK_ROWS + (size_t)batch->sequences * batch->kv_heads) * sizeof(Task));
    if (!groups) return 0;
    size_t num_groups = group_rows(batch, groups), total_cost = 0, num_parts = 0, num_floats = 0;
    for (size_t i = 0; i < num_groups; i++) total_cost += cost(groups + i);
    size_t task_cost = total_cost / (num_threads > 1 ? TASKS_PER_THREAD * num_threads : 1) + 1;
    for (size_t i = 0; i < num_groups; i++) num_parts += count_parts(batch, groups + i, task_cost, &num_floats);

    plan->groups = realloc(groups, (num_groups + num_parts) * sizeof(Task) + num_floats * sizeof(float));
    if (!plan->groups) return free(groups), 0;
    Task *part = plan->parts = plan->groups + num_groups;
    float *partials = (float *)(plan->parts + num_parts);
    num_floats = 0;
    for (Task *group = plan->groups; group < plan->parts; group++) {
        float *own = partials + num_floats;
        size_t count = count_parts(batch, group, task_cost, &num_floats);
        group->partials = count > 1 ? own : NULL;
        for (size_t i = 0; i < count; i++, part++) {
            int first = i * group->num_spans / count, end = (i + 1) * group->num_spans / count;
            *part = *group;
            part->first_span += first, part->num_spans = end - first;
            if (count > 1) part->partials += first * floats_per_span(batch, group);
        }
    }
    add_phase(&plan->phases, batch->given_heads > batch->heads ? num_groups : 0);
    add_phase(&plan->phases, num_parts);
    add_phase(&plan->phases, num_floats ? num_groups : 0);
    return 1;
}

void run_attention_task(void *shared, size_t ignored) {
    AttentionPlan *plan = ((void)ignored, shared);
    PhaseTask task = take_task(&plan->phases);
    wait_to_start(&plan->phases, task, NULL, 0);
    if (task.phase == STORE) plan->path->store_tokens(plan->batch, plan->groups + task.index);
    else if (task.phase == ATTEND) plan->path->attend(plan->batch, plan->parts + task.index);
    else if (plan->groups[task.index].partials) plan->path->merge_spans(plan->batch, plan->groups + task.index);
    finish_task(&plan->phases);
}
