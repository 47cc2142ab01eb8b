/* The kernels for one set of vector instructions. Each kernel file is compiled once for each VECTOR_PATH. */
#pragma once

#include "attention.h"
#include "delta_net.h"
#include "matmul.h"
#include "sampling.h"

typedef struct {
    const char *name;
    AttentionStep *store_tokens, *attend, *merge_spans;
    Sampler *sample;
    DeltaTask *delta_head;
    MatMulTask *quantize_rows, *multiply_strips; /* NULL where the runtime's own matmul is used */
} VectorPath;

/* The fastest, or the one in WARMTURN_CPU_VECTORS. It has no name if this processor cannot run that. */
VectorPath chosen_path(void);
