"""Matmuls in fp8 (E4M3). Activations are scaled as they arrive, in groups of DEPTH, so nothing is calibrated."""

import triton
import triton.language as tl

FP8_MAX = tl.constexpr(448.0)


@triton.jit
def quantize(
    X: tl.tensor,
    Codes: tl.tensor,
    Scales: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Rounds GROUPS groups to fp8, after scaling the largest magnitude of each to the largest code."""
    groups_in_a_row: tl.constexpr = (WIDTH + DEPTH - 1) // DEPTH
    groups = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * GROUPS + tl.arange(0, GROUPS)[:, None]
    rows, columns = groups // groups_in_a_row, groups % groups_in_a_row * DEPTH + tl.arange(0, DEPTH)[None, :]
    is_live = (rows < num_rows) & (columns < WIDTH)
    x = tl.load(X + rows * WIDTH + columns, is_live, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-20) / FP8_MAX
    tl.store(Codes + rows * WIDTH + columns, tl.clamp(x / scale, -FP8_MAX, FP8_MAX, tl.PropagateNan.ALL), is_live)
    tl.store(Scales + groups, scale, rows < num_rows)


@triton.jit
def multiply(
    Codes: tl.tensor,
    Scales: tl.tensor,
    Weight: tl.tensor,
    WeightScales: tl.tensor,
    Bias: tl.tensor,
    Results: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Computes one tile of the product with a weight of [NUM_COLUMNS, WIDTH], which has a scale for each GROUP.

    Each DEPTH of products is summed apart and then scaled, which also keeps Hopper's 14-bit sums short.
    """
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    # A tile that overhangs reads the last row again, which is cheaper than a mask in the loop.
    read_rows, read_columns = tl.minimum(rows, num_rows - 1), tl.minimum(columns, NUM_COLUMNS - 1)
    steps = tl.arange(0, DEPTH)
    codes = Codes + read_rows[:, None] * WIDTH + steps[None, :]
    weight = Weight + read_columns[None, :] * WIDTH + steps[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        if WIDTH % DEPTH:
            is_inside = start + steps < WIDTH
            left = tl.load(codes + start, is_inside[None, :], 0.0)
            right = tl.load(weight + start, is_inside[:, None], 0.0)
        else:
            left, right = tl.load(codes + start), tl.load(weight + start)
        scales = tl.load(Scales + read_rows * ((WIDTH + DEPTH - 1) // DEPTH) + start // DEPTH)[:, None]
        if GROUP < WIDTH:
            scales *= tl.load(WeightScales + read_columns * (WIDTH // GROUP) + start // GROUP)[None, :]
        total += tl.dot(left, right) * scales
    if GROUP == WIDTH:
        total *= tl.load(WeightScales + read_columns)[None, :]
    if Bias is not None:
        total += tl.load(Bias + read_columns).to(tl.float32)[None, :]
    is_live = (rows < num_rows)[:, None] & (columns < NUM_COLUMNS)[None, :]
    tl.store(Results + rows[:, None] * NUM_COLUMNS + columns[None, :], total, is_live)
