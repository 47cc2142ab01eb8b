/* Samples with temperature, top-p and min-p. engine/sampling.py has the same in numpy, as reference and fallback. */
#pragma once

#include <stddef.h>

enum { NO_MEMORY = -1, NOT_FINITE = -2 };

/* Returns an index or one of the above. A logit of -infinity is never sampled.
   `random` is in [0, 1). */
typedef ptrdiff_t Sampler(const float *logits, size_t count, float inv_temperature, double top_p, float min_p,
                          double random);

Sampler sample_avx512, sample_avx2, sample_portable;
