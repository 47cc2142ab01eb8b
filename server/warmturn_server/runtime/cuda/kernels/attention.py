"""Paged attention. A pool is [blocks, BLOCK, KV_HEADS, SIZE], and attention_plan.py describes `Places` and `Work`.

An fp8 cache has a pool of `Scales` too: the largest magnitude of each head's key, and of its value. With those, three
bits of exponent are enough, so its codes are E3M4, which has half the error of E4M3. No GPU converts that type, but a
code's bits, shifted into an fp16, are its value divided by 4,096.
"""

import triton
import triton.language as tl

LARGEST_CODE = tl.constexpr(15.5 / 4096)  # as it is read
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # finite, so that a row with nothing to attend to yields no NaN


@triton.jit
def _to_codes(x: tl.tensor) -> tl.tensor:
    """Rounds values of up to 15.5 to E3M4."""
    size = tl.abs(x)
    normal = ((size.to(tl.int32, bitcast=True) + (1 << 18)) >> 19) - ((127 - 3) << 4)
    return (tl.where(size < 0.25, (size * 64 + 0.5).to(tl.int32), normal) | tl.where(x < 0, 0x80, 0)).to(tl.int8)


@triton.jit
def _load_cached(pointers: tl.tensor, exists: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    x = tl.load(pointers, exists, 0)
    if x.dtype == tl.int8:
        x = ((x.to(tl.int16) << 6) & ~0x6000).to(tl.float16, bitcast=True)
    return x.to(dtype)


@triton.jit
def append(
    Qkv: tl.tensor,
    Queries: tl.tensor,
    Keys: tl.tensor,
    Values: tl.tensor,
    Scales: tl.tensor,
    Places: tl.tensor,
    Tables: tl.tensor,
    Cos: tl.tensor,
    Sin: tl.tensor,
    AngleRows: tl.tensor,
    QueryGain: tl.tensor,
    KeyGain: tl.tensor,
    num_tokens: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    NUM_TABLES: tl.constexpr,
    TABLE: tl.constexpr,
    HALF_ROTARY: tl.constexpr,
    EPSILON: tl.constexpr,
    WRITES_CACHE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Normalizes and rotates queries and keys, and writes keys and values to their blocks. A row is one head."""
    all_heads = HEADS + 2 * KV_HEADS
    rows = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, PADDED_SIZE)[None, :]
    token, head = rows // all_heads, rows % all_heads
    exists = token < num_tokens
    is_query, is_value, is_inside = head < HEADS, head >= HEADS + KV_HEADS, exists & (columns < SIZE)
    table_row = tl.load(Places + 4 * token, exists, -1)
    position = tl.maximum(tl.load(Places + 4 * token + 1, exists, 0), 0)

    is_first_half, rotates = columns < HALF_ROTARY, is_inside & (columns < 2 * HALF_ROTARY) & ~is_value
    partners = tl.where(is_first_half, columns + HALF_ROTARY, columns - HALF_ROTARY)
    x = tl.load(Qkv + rows * SIZE + columns, is_inside, 0.0).to(tl.float32)
    partner = tl.load(Qkv + rows * SIZE + partners, rotates, 0.0).to(tl.float32)
    if QueryGain is not None:
        inverse = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + EPSILON)
        gains = tl.where(is_query, QueryGain, KeyGain)
        x = tl.where(is_value, x, x * inverse * tl.load(gains + columns, is_inside, 0.0).to(tl.float32))
        partner *= inverse * tl.load(gains + partners, rotates, 0.0).to(tl.float32)
    frequency = tl.where(is_first_half, columns, partners)
    if AngleRows is None:
        angles = position.to(tl.int64) * HALF_ROTARY + frequency
    else:
        angles = tl.load(AngleRows + token * HALF_ROTARY + frequency, rotates, 0) * HALF_ROTARY + frequency
    cos, sin = tl.load(Cos + angles, rotates, 1.0).to(tl.float32), tl.load(Sin + angles, rotates, 0.0).to(tl.float32)
    x = x * cos + tl.where(is_first_half, -partner, partner) * sin
    tl.store(Queries + (token * HEADS + head) * SIZE + columns, x, is_inside & is_query)

    if WRITES_CACHE:
        is_cached = (table_row >= 0) & ~is_query
        block = tl.load(Tables + (table_row + position // BLOCK) * NUM_TABLES + TABLE, is_cached, 0).to(tl.int64)
        slot = (block * BLOCK + position % BLOCK) * KV_HEADS + (head - HEADS) % KV_HEADS
        if Scales is not None:
            scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-20).to(tl.bfloat16)
            tl.store(Scales + 2 * slot + is_value.to(tl.int32), scale, is_cached)
            x = _to_codes(x * (15.5 / scale.to(tl.float32)))
        tl.store(tl.where(is_value, Values, Keys) + slot * SIZE + columns, x, is_cached & is_inside)


@triton.jit
def attend(
    Queries: tl.tensor,
    Keys: tl.tensor,
    Values: tl.tensor,
    Scales: tl.tensor,
    Places: tl.tensor,
    Tables: tl.tensor,
    Work: tl.tensor,
    Sinks: tl.tensor,
    LastVisible: tl.tensor,
    Partials: tl.tensor,
    LogSums: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    NUM_TABLES: tl.constexpr,
    TABLE: tl.constexpr,
    WINDOW: tl.constexpr,
    SCORE_SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Attends over one split of one KV head's cache, for a tile of rows that packs all the query heads of that head.

    An unsplit result replaces its queries. A split one goes to `Partials` and `LogSums`, for `merge`.
    """
    group: tl.constexpr = HEADS // KV_HEADS
    item, kv_head, first_row = Work + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2) * ROWS
    count = tl.load(item + 1)
    if first_row >= count * group:
        return
    first_token, split = tl.load(item), tl.load(item + 2)
    place = Places + 4 * first_token
    table_row, position, first_partial, num_splits = (
        tl.load(place),
        tl.load(place + 1),
        tl.load(place + 2),
        tl.load(place + 3),
    )

    rows, columns = first_row + tl.arange(0, ROWS), tl.arange(0, PADDED_SIZE)[None, :]
    token, head = rows // group, kv_head * group + rows % group
    is_live = (token < count)[:, None] & (columns < SIZE)
    own = Queries + ((first_token + token) * HEADS + head)[:, None] * SIZE + columns
    queries, latest = tl.load(own, is_live, 0.0), (position + token)[:, None]
    too_old = latest - WINDOW

    begin, end = 0, position + tl.minimum(count, (first_row + ROWS + group - 1) // group)
    if LastVisible is not None:
        visible = tl.load(LastVisible + first_token + token, token < count, 0)
        latest, end = visible[:, None], tl.max(visible, 0) + 1
    if WINDOW:
        begin = tl.maximum(0, position + first_row // group + 1 - WINDOW) // SPAN * SPAN
    share = (end - begin + num_splits * SPAN - 1) // (num_splits * SPAN) * SPAN
    best, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    if Sinks is not None:
        best = tl.where(split == 0, tl.load(Sinks + head).to(tl.float32) * LOG2_E, best)
        total = tl.where(split == 0, total + 1, total)
    result = tl.zeros([ROWS, PADDED_SIZE], tl.float32)
    for start in range(begin + split * share, tl.minimum(end, begin + (split + 1) * share), SPAN):
        block = tl.load(Tables + (table_row + start // BLOCK) * NUM_TABLES + TABLE).to(tl.int64)
        steps = tl.arange(0, SPAN)
        slots, positions = (block * BLOCK + start % BLOCK + steps) * KV_HEADS + kv_head, start + steps
        # What lies past the end is another sequence's, and may be NaN.
        offsets, exists = slots[:, None] * SIZE + columns, (positions < end)[:, None] & (columns < SIZE)
        scores = tl.dot(queries, tl.trans(_load_cached(Keys + offsets, exists, queries.dtype)))
        if Scales is not None:
            scores *= tl.load(Scales + 2 * slots, positions < end, 0.0).to(tl.float32)[None, :] / LARGEST_CODE
        is_seen = positions[None, :] <= latest
        if WINDOW:
            is_seen &= positions[None, :] > too_old
        scores = tl.where(is_seen, scores * (SCORE_SCALE * LOG2_E), float("-inf"))
        higher = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(best - higher)
        best, total = higher, total * fade + tl.sum(weights, 1)
        if Scales is not None:
            weights *= tl.load(Scales + 2 * slots + 1, positions < end, 0.0).to(tl.float32)[None, :]
        values = _load_cached(Values + offsets, exists, queries.dtype)
        result = tl.dot(weights.to(queries.dtype), values, result * fade[:, None])

    total = tl.maximum(total, 1e-30)
    result /= (total if Scales is None else total * LARGEST_CODE)[:, None]
    if num_splits == 1:
        tl.store(own, result, is_live)
    else:
        partials = (first_partial + token * num_splits + split) * HEADS + head
        tl.store(Partials + partials[:, None] * SIZE + columns, result, is_live)
        tl.store(LogSums + partials, best + tl.log2(total), token < count)


@triton.jit
def merge(
    Results: tl.tensor,
    Places: tl.tensor,
    Partials: tl.tensor,
    LogSums: tl.tensor,
    num_tokens: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Weighs the partial results of one head by their softmax sums, for each token whose cache was split."""
    head = tl.program_id(1)
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        num_splits = tl.load(Places + 4 * token + 3)
        if num_splits > 1:
            splits, columns = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_SIZE)
            partials, exists = (tl.load(Places + 4 * token + 2) + splits) * HEADS + head, splits < num_splits
            sums = tl.load(LogSums + partials, exists, float("-inf"))
            weights = tl.exp2(sums - tl.max(sums, 0))
            parts = tl.load(Partials + partials[:, None] * SIZE + columns, exists[:, None] & (columns < SIZE), 0.0)
            merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
            tl.store(Results + (token * HEADS + head) * SIZE + columns, merged, columns < SIZE)
