/* Temperature, top-p, min-p and the draw. engine/draw.py has the same in numpy, as reference and fallback. */
#pragma once

#include <stddef.h>

enum { NO_MEMORY = -1, NOT_FINITE = -2 };

/* Returns an index or one of the above. A logit of -infinity is never drawn.
   `sharpness` is 1 / temperature, and `random` is in [0, 1). */
typedef ptrdiff_t Draw(const float *logits, size_t count, float sharpness, double top_p, float min_p, double random);

Draw draw_avx512, draw_avx2, draw_portable;
