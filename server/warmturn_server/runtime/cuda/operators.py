"""Expands whole nodes into launches of our kernels: their arguments, tiles and grids."""

import sys

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from warmturn_server.models.compiled_model import FloatType
from warmturn_server.models.compiler import nodes
from warmturn_server.models.compiler.graph import Graph
from warmturn_server.runtime.cuda.attention_plan import MAX_SPLITS, NUM_PARTIALS, TILE_TOKENS
from warmturn_server.runtime.cuda.kernels.launch import Launch, Pointer, Result, Size, add_node

_FP8 = ml_dtypes.float8_e4m3fn
_TILE_ELEMENTS = 4096  # that a thread block of four warps holds at once
_SMALLEST_TILE = 16  # rows that tensor cores take
FP8_DEPTH = 128  # activations that share a scale
# By the rows of a matmul: a tile's rows and columns, its warps, and its stages. A few rows only stream the weights.
_FP8_TILES = {
    range(17): (16, 32, 4, 6),
    range(17, 65): (64, 32, 4, 6),
    range(65, 513): (64, 128, 4, 4),
    range(513, sys.maxsize): (128, 128, 8, 3),
}


def attention(
    graph: Graph,
    node: nodes.Attention,
    floats: FloatType,
    kv_type: FloatType,
    block_size: int,
    half_rotary: int,
    last_visible: str = "",
    angle_rows: str = "",
) -> str:
    """Adds paged attention. `half_rotary` is the width of the node's cos and sin tables. See `Backend` for the rest."""
    heads, norms, is_fp8 = node.heads, node.norms, kv_type is FloatType.FP8
    prefix = f"{'past_window' if node.is_in_window_group else 'past_key_values'}.{node.cache_layer}"
    blocks = ["window_blocks" if node.is_in_window_group else "blocks", block_size, heads.kv_count]

    def pool(name: str) -> Pointer:
        stored = graph.input(f"{prefix}.{name}", kv_type.dtype, [*blocks, heads.size])
        return Pointer(stored, np.int8 if is_fp8 else kv_type.dtype)

    def numbers(name: str) -> Pointer:
        return Pointer(graph.input(name, np.int32, [f"{name}_rows", 4]), np.int32)

    def given(name: str, dtype: DTypeLike = floats.dtype) -> Pointer | None:
        return Pointer(name, dtype) if name else None

    results, num_tokens = Pointer(graph.fresh_name("attention"), floats.dtype), Size(node.qkv)
    partials = {name: Pointer(graph.fresh_name(name), np.float32) for name in ("Partials", "LogSums")}
    cache = {"Keys": pool("key"), "Values": pool("value"), "Scales": None, "Places": numbers("attention_places")}
    if is_fp8:  # two of bf16, in a pool of bytes like the others
        cache["Scales"] = Pointer(graph.input(f"{prefix}.scales", np.uint8, [*blocks, 4]), ml_dtypes.bfloat16)
    cache["Tables"] = Pointer(graph.input("block_tables", np.int32, ["sequences", "table_width", 2]), np.int32)
    padded = _power_of_two(heads.size)
    sizes = {"HEADS": heads.count, "SIZE": heads.size, "PADDED_SIZE": padded}
    layout = sizes | {
        "KV_HEADS": heads.kv_count,
        "BLOCK": block_size,
        "NUM_TABLES": 2,
        "TABLE": int(node.is_in_window_group),
    }

    rows = _TILE_ELEMENTS // padded
    gains = {"QueryGain": given(norms.query if norms else ""), "KeyGain": given(norms.key if norms else "")}
    append = Launch(
        "attention.append",
        _flat_grid(node.qkv, heads.count + 2 * heads.kv_count, rows),
        {"Qkv": given(node.qkv), "Queries": results, **cache, "Cos": given(node.cos), "Sin": given(node.sin)}
        | {"AngleRows": given(angle_rows, np.int64), **gains, "num_tokens": num_tokens},
        layout
        | {"HALF_ROTARY": half_rotary, "EPSILON": norms.epsilon if norms else 0, "ROWS": rows}
        | {"WRITES_CACHE": node.layer == node.cache_layer},
    )

    def attend(work: str, tile_tokens: int, most_rows: int) -> Launch:
        all_rows = tile_tokens * heads.count // heads.kv_count
        rows = min(most_rows, max(_SMALLEST_TILE, _power_of_two(all_rows)))
        tile = {"ROWS": rows, "SPAN": min(64, 2 * _TILE_ELEMENTS // padded)}
        return Launch(
            "attention.attend",
            (Size(work), heads.kv_count, -(-all_rows // rows)),
            {"Queries": results, **cache, "Work": numbers(work), "Sinks": given(node.sinks)}
            | {"LastVisible": given(last_visible, np.int32), **partials},
            layout | tile | {"WINDOW": node.window or 0, "SCORE_SCALE": heads.size**-0.5},
            warps=8 if rows * padded > 2 * _TILE_ELEMENTS else 4,
        )

    def merge(tokens_each: int, rows: range) -> Launch:
        arguments = {"Results": results, "Places": cache["Places"], **partials, "num_tokens": num_tokens}
        grid, warps = (Size(node.qkv, 0, tokens_each), heads.count, 1), 8 if padded > 128 else 4
        return Launch("attention.merge", grid, arguments, sizes | {"MAX_SPLITS": MAX_SPLITS}, warps, rows=rows)

    prompt_rows = min(128, 4 * _TILE_ELEMENTS // padded)
    launches = [append, attend("decode_work", 1, prompt_rows), attend("prompt_work", TILE_TOKENS, prompt_rows)]
    # Of many tokens few are split, so each thread block looks at several.
    launches += [merge(1, range(65)), merge(16, range(65, sys.maxsize))]
    scratch = [
        Result(partials["Partials"], NUM_PARTIALS, heads.q_width),
        Result(partials["LogSums"], NUM_PARTIALS, heads.count),
    ]
    return add_node(graph, [Result(results, num_tokens, heads.q_width), *scratch], launches)


def convolution(graph: Graph, node: nodes.Convolution, floats: FloatType) -> str:
    """Adds a convolution, and the saving of its state."""
    history, width, stored = len(node.taps) - 1, node.width, FloatType.FP32 if node.has_fp32_state else floats
    x, results = Pointer(node.x, floats.dtype), Pointer(graph.fresh_name("convolved"), floats.dtype)
    pool = Pointer(graph.input(f"past_conv.{node.layer}", stored.dtype, ["slots", history, width]), stored.dtype)
    taps = Pointer(graph.node("Concat", node.taps, axis=0), floats.dtype)
    sources = Pointer(graph.input("conv_sources", np.int64, ["tokens", history]), np.int64)
    saved = Pointer(graph.input("conv_saved_sources", np.int64, ["saves", history]), np.int64)
    sizes, columns = {"WIDTH": width, "HISTORY": history}, min(512, _power_of_two(width))
    rows, num_tiles = _TILE_ELEMENTS // columns, -(-width // columns)
    convolve = Launch(
        "recurrent.convolve",
        (Size(node.x, 0, rows), num_tiles, 1),
        {"X": x, "Results": results, "Pool": pool, "Taps": taps, "Sources": sources, "num_tokens": Size(node.x)},
        sizes | {"ROWS": rows, "COLUMNS": columns},
    )
    arguments = {"X": x, "Pool": pool, "Sources": saved, "WriteSlots": _write_slots(graph)}
    save = Launch("recurrent.save_inputs", (Size(saved.name), num_tiles, 1), arguments, sizes | {"COLUMNS": columns})
    return add_node(graph, [Result(results, Size(node.x), width)], [convolve, save])


def scan(graph: Graph, node: nodes.DeltaNet | nodes.Mamba, floats: FloatType) -> str:
    """Adds the recurrence of a gated delta net or of Mamba."""
    num_heads, value_size, key_size = node.state_shape
    results = Pointer(graph.fresh_name("mixed"), floats.dtype)
    read_slots = Pointer(graph.input("conv_read_slots", np.int64, ["sequences_with_states"]), np.int64)
    arguments = {
        "Qkv": Pointer(node.qkv, floats.dtype),
        "Decay": Pointer(node.decay, floats.dtype),
        "Beta": Pointer(node.beta, floats.dtype) if isinstance(node, nodes.DeltaNet) else None,
        "Results": results,
        "Pool": Pointer(
            graph.input(f"past_matrices.{node.layer}", np.float32, ["slots", *node.state_shape]), np.float32
        ),
        "Starts": Pointer(graph.input("state_starts", np.int32, ["states_and_one"]), np.int32),
        "ReadSlots": read_slots,
        "WriteSlots": Pointer(graph.input("state_write_slots", np.int64, ["tokens"]), np.int64),
        "ALog": Pointer(node.a_log, np.float32),
        "DtBias": Pointer(node.dt_bias, np.float32),
    }
    rows = 16 if value_size % 32 else 32
    sizes = {"HEADS": num_heads, "KEY_HEADS": node.key_heads, "KEY_SIZE": key_size, "VALUE_SIZE": value_size}
    constants = sizes | {"PADDED_KEY_SIZE": _power_of_two(key_size), "ROWS": rows}
    launch = Launch("recurrent.delta_net", (Size(read_slots.name), num_heads, value_size // rows), arguments, constants)
    return add_node(graph, [Result(results, Size(node.qkv), num_heads * value_size)], [launch])


def fp8_matmul(graph: Graph, x: str, matrix: nodes.Matrix, floats: FloatType) -> str:
    """Adds the rounding of `x` to fp8, and its product with an fp8 matrix."""
    width, group, num_rows = matrix.width, matrix.fp8_group, Size(x)
    results = Pointer(graph.fresh_name("product"), floats.dtype)
    rounded = {
        "Codes": Pointer(graph.fresh_name("codes"), _FP8),
        "Scales": Pointer(graph.fresh_name("scales"), np.float32),
    }
    depth = max(32, min(FP8_DEPTH, _power_of_two(group)))
    sizes, num_groups, groups_each = {"WIDTH": width, "DEPTH": depth}, -(-width // depth), _TILE_ELEMENTS // depth
    arguments: dict[str, Pointer | Size] = {"X": Pointer(x, floats.dtype), **rounded, "num_rows": num_rows}
    launches = [
        Launch("fp8.quantize", _flat_grid(x, num_groups, groups_each), arguments, sizes | {"GROUPS": groups_each})
    ]

    weights = {"Weight": Pointer(matrix.weight, _FP8), "WeightScales": Pointer(matrix.scales, np.float32)}
    bias = Pointer(matrix.bias, floats.dtype) if matrix.bias else None
    product = {**rounded, **weights, "Bias": bias, "Results": results, "num_rows": num_rows}
    for served, (rows, columns, warps, stages) in _FP8_TILES.items():
        constants = sizes | {"NUM_COLUMNS": matrix.columns, "GROUP": group, "ROWS": rows, "COLUMNS": columns}
        grid = Size(x, 0, rows), -(-matrix.columns // columns), 1
        launches.append(Launch("fp8.multiply", grid, product, constants, warps, stages, served))
    scratch = [Result(rounded["Codes"], num_rows, width), Result(rounded["Scales"], num_rows, num_groups)]
    return add_node(graph, [Result(results, num_rows, matrix.columns), *scratch], launches)


def _flat_grid(x: str, in_a_row: int, in_a_tile: int) -> tuple[Size, int, int]:
    """Returns a grid whose first two axes, read as one, have enough tiles for the parts of all rows of `x`."""
    rows_each = max(1, in_a_tile // in_a_row)
    return Size(x, 0, rows_each), -(-rows_each * in_a_row // in_a_tile), 1


def _write_slots(graph: Graph) -> Pointer:
    return Pointer(graph.input("conv_write_slots", np.int64, ["saves", 1]), np.int64)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
