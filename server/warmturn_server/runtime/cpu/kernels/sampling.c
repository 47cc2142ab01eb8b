/* Samples a token without sorting: top-p is a binary search for the smallest weight that it keeps.
   A weight is a probability relative to that of the likeliest token. */
#include "sampling.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "vectors.h"

enum { RUN = 256 }; /* weights that are summed in fp32; the runs are summed in fp64 */

/* Weights are not stored: nearly all are needed only in their run's sum. */
typedef struct {
    const float *logits;
    size_t count, num_runs;
    float peak, scale;
    float *run_sums;
} Row;

INLINE size_t run_length(size_t start, size_t count) { return count - start < RUN ? count - start : RUN; }

static float largest_of(const float *logits, size_t count) {
    Floats even = splat(-INFINITY), odd = even;
    size_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES)
        even = larger(even, load(logits + i)), odd = larger(odd, load(logits + i + LANES));
    for (; i < count; i += LANES) even = larger(even, load_first(logits + i, count - i, -INFINITY));
    return largest_lane(larger(even, odd));
}

/* The likeliest token weighs exactly 1. */
INLINE Floats weights_at(const Row *row, size_t i) {
    return power_of_two((load_first(row->logits + i, row->count - i, -INFINITY) - row->peak) * row->scale);
}

/* Returns the sum of them all, which is NaN if a logit is, or if the largest is infinite. */
static double sum_runs(Row row) {
    double total = 0;
    for (size_t run = 0, start = 0; run < row.num_runs; run++, start += RUN) {
        Floats sums = {0};
        for (size_t i = start; i < start + run_length(start, row.count); i += LANES) {
            /* The batch's next row most likely follows, and another core wrote much of it. */
            __builtin_prefetch((const void *)((uintptr_t)(row.logits + i) + row.count * sizeof(float)), 0, 2);
            sums += weights_at(&row, i);
        }
        total += row.run_sums[run] = sum_lanes(sums);
    }
    return total;
}

/* Lists the weights, in these runs, that are at least `lightest`. */
static size_t gather(Row row, size_t first_run, size_t end_run, float lightest, float *weights, uint32_t *ids) {
    size_t count = 0;
    lightest = fmaxf(lightest, FLT_MIN); /* which leaves out masked tokens, and lanes past the end */
    for (size_t run = first_run, start = run * RUN; run < end_run; run++, start += RUN)
        for (size_t i = start; row.run_sums[run] >= lightest && i < start + run_length(start, row.count); i += LANES) {
            Floats some = weights_at(&row, i);
            for (unsigned lanes = true_lanes((Words)(some >= lightest)); lanes; lanes &= lanes - 1) {
                ids[count] = i + __builtin_ctz(lanes);
                weights[count++] = some[__builtin_ctz(lanes)];
            }
        }
    return count;
}

/* The sum of the weights that are at least `lightest`. */
static double mass(const float *weights, size_t count, float lightest) {
    double total = 0;
    for (size_t start = 0; start < count; start += RUN) {
        Floats sums = {0};
        for (size_t i = start; i < start + run_length(start, count); i += LANES) {
            Floats some = load_first(weights + i, count - i, 0);
            sums += (Floats)((Words)some & (Words)(some >= lightest));
        }
        total += sum_lanes(sums);
    }
    return total;
}

/* Of the weights that are at least `lightest`, the one at which their running sum passes that `share` of the whole.
   `share` then says how far into that weight it was. */
static size_t pick(const float *weights, size_t count, float lightest, double *share) {
    double left = *share * mass(weights, count, lightest);
    size_t picked = 0;
    for (size_t i = 0; i < count && left >= 0; i++)
        if (weights[i] >= lightest && weights[i] > 0) left -= weights[i], picked = i;
    *share = fmax(0, 1 + left / weights[picked]);
    return picked;
}

/* Returns the lightest weight of the fewest that sum to `wanted`. Of those that tie for it, the last may be zeroed. */
static float trim_to_nucleus(float *weights, size_t count, double wanted) {
    /* Positive floats are ordered as their bits are. */
    union {
        float weight;
        uint32_t bits;
    } low = {0}, high = {1}, middle;
    for (high.bits++; high.bits - low.bits > 1;) {
        middle.bits = low.bits + (high.bits - low.bits) / 2;
        if (mass(weights, count, middle.weight) >= wanted) low = middle;
        else high = middle;
    }
    double held = mass(weights, count, high.weight);
    for (size_t i = 0; i < count; i++)
        if (weights[i] == low.weight) {
            if (held < wanted) held += weights[i];
            else weights[i] = 0;
        }
    return low.weight;
}

static ptrdiff_t sample_from(Row row, double top_p, float min_p, double random, float *weights, uint32_t *ids) {
    double total = sum_runs(row), wanted = top_p * total;
    if (isnan(total)) return NOT_FINITE;
    size_t count;
    float lightest = min_p;
    if (top_p < 1) {
        /* Tokens below the second floor hold less than 1 - top_p together. The first nearly always does too. */
        count = gather(row, 0, row.num_runs, fmin(1, (total - wanted) / 256), weights, ids);
        if (mass(weights, count, 0) < wanted)
            count = gather(row, 0, row.num_runs, fmin(1, (total - wanted) / row.count), weights, ids);
        lightest = fmaxf(min_p, trim_to_nucleus(weights, count, wanted));
    } else if (min_p > 0) {
        count = gather(row, 0, row.num_runs, min_p, weights, ids);
    } else {
        size_t run = pick(row.run_sums, row.num_runs, 0, &random);
        count = gather(row, run, run + 1, 0, weights, ids);
    }
    return ids[pick(weights, count, lightest, &random)];
}

ptrdiff_t FOR_PATH(sample, VECTOR_PATH)(const float *logits, size_t count, float inv_temperature, double top_p,
                                        float min_p, double random) {
    size_t num_runs = (count + RUN - 1) / RUN;
    float *run_sums = malloc((num_runs + 2 * count) * sizeof(float)), *weights = run_sums + num_runs;
    if (!run_sums) return NO_MEMORY;
    Row row = {logits, count, num_runs, largest_of(logits, count), inv_temperature * (float)M_LOG2E, run_sums};
    ptrdiff_t token = sample_from(row, top_p, min_p, random, weights, (uint32_t *)(weights + count));
    free(run_sums);
    return token;
}
