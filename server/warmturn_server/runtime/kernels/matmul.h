/* Matmuls with block-quantized weights, in int8 arithmetic. runtime/packed_weights.py writes this layout.

   The weights are cut into strips of STRIP output columns. A strip starts with each column's largest scale and its
   bias, in fp32. Then, for each BLOCK of inputs, come the quantized weights, and the block's scales in fp16 as
   fractions of the largest. Quantized weights are unsigned, in groups of four inputs for 16 columns. In int8 the groups
   of the strip's two halves alternate; in int4 they are a byte's two nibbles.

   A linear layer with an RMS norm before it starts with the norm's gains, padded to whole blocks, and one cache line
   that ends in epsilon. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { BLOCK = 32, STRIP = 32, STRIP_HEADER_BYTES = 2 * STRIP * sizeof(float), QUANTIZE_ROWS = 16 };
enum { LINE = 64, INTO_L2 = 2 };

/* What a gated strip makes of its 16 gates and their 16 values. models/compiler/activations.py has the formulas. */
typedef enum { UNGATED, GATE_SILU, GATE_TANH_GELU, GATE_CLAMPED_SILU, NUM_GATES } Gate;

/* One block of one row of the input. */
typedef struct {
    int8_t values[BLOCK];
    float scale;
    int32_t start; /* takes the weights' zero point out of the sums */
} InputBlock;

typedef struct {
    const float *input; /* [rows, width] */
    /* With a `norm`, the input and the residual are added into `sum`, and that is RMS-normalized and multiplied. */
    const float *norm, *residual;
    float *sum;
    InputBlock *blocks; /* [rows, num_blocks] */
    const uint8_t *strips;
    float *output; /* [rows, columns] */
    size_t rows, width, num_blocks, columns, num_strips, strips_per_task;
    int bits;
    Gate gate;
} QuantizedLinear;

static inline size_t norm_bytes(const QuantizedLinear *p) { return p->num_blocks * BLOCK * sizeof(float) + LINE; }
static inline size_t block_bytes(int bits) { return BLOCK * STRIP * bits / 8 + STRIP * 2; }
static inline size_t strip_bytes(const QuantizedLinear *p) {
    return STRIP_HEADER_BYTES + p->num_blocks * block_bytes(p->bits);
}

static inline QuantizedLinear linear_of(size_t width, size_t columns, int bits, Gate gate) {
    size_t per_strip = gate ? STRIP / 2 : STRIP;
    return (QuantizedLinear){
        .width = width,
        .num_blocks = (width + BLOCK - 1) / BLOCK,
        .columns = columns,
        .num_strips = (columns + per_strip - 1) / per_strip,
        .bits = bits,
        .gate = gate,
    };
}

typedef void MatMulTask(const QuantizedLinear *linear, size_t task_index);
MatMulTask quantize_rows_avx512, multiply_strips_avx512, quantize_rows_avx2, multiply_strips_avx2;
