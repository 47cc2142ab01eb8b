/* The kernel, compiled once for each VECTOR_PATH. delta_net_operator.c has validated every index. */
#include "delta_net.h"

#include <math.h>

#include "vectors.h"

enum { WIDE = 4 };

typedef struct {
    const float *query, *key, *value;
    float decay, beta;
} Token;

static float sum_of_squares(const float *x, size_t size) {
    Floats sums = splat(0);
    for (size_t i = 0; i < size; i += LANES) sums += load(x + i) * load(x + i);
    return sum_lanes(sums);
}

static const float *to_length(const float *x, size_t size, float length, float *out) {
    float scale = length / sqrtf(sum_of_squares(x, size) + 1e-6f);
    for (size_t i = 0; i < size; i += LANES) store(out + i, load(x + i) * scale);
    return out;
}

/* Updates `vectors` columns of the state from `first` on, and reads them with the query. */
INLINE void update(const DeltaNet *net, const Token *token, const float *before, float *after, size_t first,
                   int vectors, float *out) {
    size_t key_size = net->key_size, step = net->value_size;
    Floats change[WIDE] = {0}, read[WIDE] = {0};
    for (size_t k = 0, at = first; net->beta && k < key_size; k++, at += step)
        for (int v = 0; v < vectors; v++) change[v] += token->key[k] * load(before + at + v * LANES);
    for (int v = 0; v < vectors; v++)
        change[v] = token->beta * (load(token->value + first + v * LANES) - token->decay * change[v]);
    for (size_t k = 0, at = first; k < key_size; k++, at += step)
        for (int v = 0; v < vectors; v++) {
            Floats state = token->decay * load(before + at + v * LANES) + token->key[k] * change[v];
            store(after + at + v * LANES, state);
            read[v] += token->query[k] * state;
        }
    for (int v = 0; v < vectors; v++) store(out + first + v * LANES, read[v]);
}

void FOR_PATH(delta_head, VECTOR_PATH)(void *shared, size_t task_index) {
    const DeltaNet *net = shared;
    size_t heads = net->heads, key_size = net->key_size, value_size = net->value_size;
    size_t sequence = task_index / heads, head = task_index % heads, key_width = net->key_heads * key_size;
    const float *before = net->pool + (net->read_slots[sequence] * heads + head) * key_size * value_size;
    float rate = expf(net->a_log[head]), *after;
    for (size_t index = net->starts[sequence]; index < (size_t)net->starts[sequence + 1]; index++, before = after) {
        after = net->pool + (net->write_slots[index] * heads + head) * key_size * value_size;
        const float *qkv = net->qkv + index * (2 * key_width + heads * value_size);
        const float *query = qkv + head / (heads / net->key_heads) * key_size;
        size_t own = index * heads + head, column = 0;
        float time = net->decay[own] + net->dt_bias[head], *out = net->output + own * value_size;
        float time_step = time > 20 ? time : log1pf(expf(time)), unit_query[MAX_DELTA_SIZE], unit_key[MAX_DELTA_SIZE];
        Token token = {query, query + key_width, qkv + 2 * key_width + head * value_size, 0, time_step};
        token.decay = expf(-rate * time_step);
        token.decay = token.decay < 0x1p-64f ? 0 : token.decay; /* subnormal products are slow */
        if (net->beta) {
            token.beta = 1 / (1 + expf(-net->beta[own]));
            token.query = to_length(token.query, key_size, 1 / sqrtf(key_size), unit_query);
            token.key = to_length(token.key, key_size, 1, unit_key);
        }
        for (; column + WIDE * LANES <= value_size; column += WIDE * LANES)
            update(net, &token, before, after, column, WIDE, out);
        for (; column < value_size; column += LANES) update(net, &token, before, after, column, 1, out);
        if (!net->beta) continue;

        float scale = 1 / sqrtf(sum_of_squares(out, value_size) / value_size + net->epsilon);
        for (size_t i = 0; i < value_size; i += LANES) {
            Floats gate = swish(load(net->gate + own * value_size + i), splat(1));
            store(out + i, load(out + i) * scale * load(net->gain + i) * gate);
        }
    }
}
