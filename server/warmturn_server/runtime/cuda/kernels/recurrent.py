"""Recurrent layers that read and write their states in the pool. A write slot of -1 belongs to padding.

A convolution's *source* is the index of a token of this step, or -1 less the index of a row in the pool of states.
"""

import triton
import triton.language as tl


@triton.jit
def convolve(
    X: tl.tensor,
    Results: tl.tensor,
    Pool: tl.tensor,
    Taps: tl.tensor,
    Sources: tl.tensor,
    num_tokens: tl.tensor,
    WIDTH: tl.constexpr,
    HISTORY: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Computes a causal depthwise convolution. `Sources` has each token's HISTORY earlier inputs, latest first."""
    tokens = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_live = (tokens < num_tokens) & (columns < WIDTH)
    total = tl.load(X + tokens * WIDTH + columns, is_live, 0.0).to(tl.float32)
    total *= tl.load(Taps + columns, columns < WIDTH, 0.0).to(tl.float32)
    for lag in tl.static_range(HISTORY):
        source = tl.load(Sources + tokens * HISTORY + lag, tokens < num_tokens, 0)
        earlier = tl.load(X + source * WIDTH + columns, is_live & (source >= 0), 0.0).to(tl.float32)
        earlier += tl.load(Pool + (-1 - source) * WIDTH + columns, is_live & (source < 0), 0.0).to(tl.float32)
        total += earlier * tl.load(Taps + (lag + 1) * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(Results + tokens * WIDTH + columns, total, is_live)


@triton.jit
def save_inputs(
    X: tl.tensor,
    Pool: tl.tensor,
    Sources: tl.tensor,
    WriteSlots: tl.tensor,
    WIDTH: tl.constexpr,
    HISTORY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes a convolution's state, which is its last HISTORY inputs, to a slot that this step does not read."""
    slot = tl.load(WriteSlots + tl.program_id(0))
    if slot < 0:
        return
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    for row in tl.static_range(HISTORY):
        source = tl.load(Sources + tl.program_id(0) * HISTORY + row)
        if source >= 0:
            saved = tl.load(X + source * WIDTH + columns, columns < WIDTH).to(tl.float32)
        else:
            saved = tl.load(Pool + (-1 - source) * WIDTH + columns, columns < WIDTH).to(tl.float32)
        tl.store(Pool + (slot * HISTORY + row) * WIDTH + columns, saved, columns < WIDTH)


@triton.jit
def delta_net(
    Qkv: tl.tensor,
    Decay: tl.tensor,
    Beta: tl.tensor,
    Results: tl.tensor,
    Pool: tl.tensor,
    Starts: tl.tensor,
    ReadSlots: tl.tensor,
    WriteSlots: tl.tensor,
    ALog: tl.tensor,
    DtBias: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    PADDED_KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Runs the gated delta rule over a sequence's tokens, with ROWS rows of one head's state held in registers.

    Without `Beta`, the rule is Mamba-2's. The state is written after the last of the tokens that share a write slot.
    """
    sequence, head = tl.program_id(0), tl.program_id(1)
    first, end = tl.load(Starts + sequence), tl.load(Starts + sequence + 1)
    if first >= end:
        return
    rows, columns = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED_KEY_SIZE)
    key_width: tl.constexpr = KEY_HEADS * KEY_SIZE
    slot_size: tl.constexpr = HEADS * VALUE_SIZE * KEY_SIZE
    own, is_inside = Pool + (head * VALUE_SIZE + rows)[:, None] * KEY_SIZE + columns[None, :], columns < KEY_SIZE
    state = tl.load(own + tl.load(ReadSlots + sequence) * slot_size, is_inside[None, :], 0.0)
    rate, bias = tl.exp(tl.load(ALog + head)), tl.load(DtBias + head)
    key_columns = head // (HEADS // KEY_HEADS) * KEY_SIZE + columns
    for token in range(first, end):
        qkv = Qkv + token * (2 * key_width + HEADS * VALUE_SIZE)
        query = tl.load(qkv + key_columns, is_inside, 0.0).to(tl.float32)
        key = tl.load(qkv + key_width + key_columns, is_inside, 0.0).to(tl.float32)
        value = tl.load(qkv + 2 * key_width + head * VALUE_SIZE + rows).to(tl.float32)
        time = tl.load(Decay + token * HEADS + head).to(tl.float32) + bias
        step = tl.maximum(time, 0) + tl.log(1 + tl.exp(-tl.abs(time)))
        state *= tl.exp(-rate * step)
        if Beta is None:
            change = step * value
        else:
            beta = 1 / (1 + tl.exp(-tl.load(Beta + token * HEADS + head).to(tl.float32)))
            query *= tl.rsqrt((tl.sum(query * query, 0) + 1e-6) * KEY_SIZE)
            key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
            change = beta * (value - tl.sum(state * key[None, :], 1))
        state += change[:, None] * key[None, :]
        tl.store(Results + (token * HEADS + head) * VALUE_SIZE + rows, tl.sum(state * query[None, :], 1))
        slot = tl.load(WriteSlots + token)
        if slot != tl.load(WriteSlots + token + 1, token + 1 < end, -1):
            tl.store(own + slot * slot_size, state, is_inside[None, :])
