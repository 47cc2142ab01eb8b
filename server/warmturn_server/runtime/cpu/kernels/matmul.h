/* Matmuls with block-quantized weights, in int8 arithmetic. runtime/cpu/packed_weights.py writes this layout.

   The weights are cut into strips of STRIP output columns. A strip starts with each column's largest scale and its
   bias, in fp32. Then, for each BLOCK of inputs, come the quantized weights, and the block's scales in fp16 as
   fractions of the largest. Quantized weights are unsigned, in groups of four inputs for 16 columns. In 8 bits the
   groups of the strip's two halves alternate; in 4 they are a byte's two nibbles. In 6, those nibbles are followed by
   the top two bits, four to a byte, and each half of the block has its own scales.

   Weights may have offsets, which follow the scales in the same form, divided by minus the zero point.

   A linear layer with an RMS norm before it starts with the norm's gains, padded to whole blocks, and one cache line
   that ends in epsilon.

   A LoRA adapter, as runtime/adapters.py writes it, starts with the offset of each site's delta in int64, or 0. A delta
   has its ranks (a multiple of 16) and its span in int32; for each half of a strip, the first of the `span` ranks that
   change it; a factor for each rank; the first matrix in int8, as [ranks / 16, width, 16]; and the second, as
   [halves, span, 16]. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "phases.h"

enum { BLOCK = 32, STRIP = 32, STRIP_HEADER_BYTES = 2 * STRIP * sizeof(float), QUANTIZE_ROWS = 16 };
enum { PREFETCH_BYTES = 4096 };

/* What a gated strip makes of its 16 gates and their 16 values. models/compiler/activations.py has the formulas. */
typedef enum { UNGATED, GATE_SILU, GATE_TANH_GELU, GATE_CLAMPED_SILU, NUM_GATES } Gate;
enum { SQUARED_RELU = NUM_GATES }; /* it follows an ungated matmul */

/* One block of one row of the input. */
typedef struct {
    int8_t values[BLOCK];
    float scale;
    int32_t starts[2]; /* for each span, the sum of its values times minus the weights' zero point */
} InputBlock;

/* The same for wide.h: its inputs at even and at odd places, as pairs of int16. */
typedef struct {
    int32_t even[BLOCK / 4], odd[BLOCK / 4];
    float scale, surplus; /* what a sum holds besides the products of inputs and signed weights */
} WideBlock;

/* Room for either. A kernel fills an array of these with one kind, without gaps. */
typedef union {
    InputBlock bytes;
    WideBlock wide;
} InputSlot;

typedef struct {
    const float *input; /* [rows, width] */
    /* With a `norm`, the input and the residual are added into `sum`, and that is RMS-normalized and multiplied. */
    const float *norm, *residual;
    float *sum;
    InputSlot *blocks; /* rows * num_blocks of them */
    const uint8_t *strips;
    float *output; /* [rows, columns] */
    size_t rows, width, num_blocks, columns, num_strips, num_tasks;
    int bits, has_offsets;
    Gate gate;
    size_t rows_per_task; /* of quantizing */
    const int64_t *adapters; /* if any row has a delta, the address of each row's adapter, or 0 */
    size_t site, most_ranks;
    float *reduced; /* [rows, most_ranks]: each row times its delta's first matrix */
} QuantizedLinear;

typedef struct {
    int32_t num_ranks, span, first_ranks[];
} Delta;

static inline const Delta *delta_of(const QuantizedLinear *p, size_t row) {
    const int64_t *offsets = (const int64_t *)(intptr_t)p->adapters[row];
    return offsets && offsets[p->site] ? (const Delta *)((const char *)offsets + offsets[p->site]) : NULL;
}

static inline size_t norm_bytes(const QuantizedLinear *p) { return p->num_blocks * BLOCK * sizeof(float) + LINE; }
/* A span is the part of a block that shares a scale. */
static inline int num_spans(int bits) { return bits == 6 ? 2 : 1; }
static inline int is_supported(int64_t bits) { return bits == 4 || bits == 6 || bits == 8; }
static inline size_t block_bytes(int bits, int has_offsets) {
    return BLOCK * STRIP * bits / 8 + num_spans(bits) * STRIP * 2 * (1 + has_offsets);
}
static inline size_t strip_bytes(const QuantizedLinear *p) {
    return STRIP_HEADER_BYTES + p->num_blocks * block_bytes(p->bits, p->has_offsets);
}

static inline size_t first_strip(const QuantizedLinear *p, size_t task) { return task * p->num_strips / p->num_tasks; }

static inline QuantizedLinear linear_of(size_t width, size_t columns, int bits, int has_offsets, Gate gate) {
    size_t per_strip = gate ? STRIP / 2 : STRIP;
    return (QuantizedLinear){
        .width = width,
        .num_blocks = (width + BLOCK - 1) / BLOCK,
        .columns = columns,
        .num_strips = (columns + per_strip - 1) / per_strip,
        .bits = bits,
        .has_offsets = has_offsets != 0,
        .gate = gate,
        .rows_per_task = QUANTIZE_ROWS,
    };
}

typedef void MatMulTask(const QuantizedLinear *linear, size_t task_index);
MatMulTask quantize_rows_avx512, multiply_strips_avx512, quantize_rows_avx2, multiply_strips_avx2;
