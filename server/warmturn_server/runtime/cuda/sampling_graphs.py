"""ONNX graphs that sample a token for each row of logits, with the same result as engine/sampling.py.

A sampling graph gives NaN for a row that it cannot sample: one whose logits are not finite, or, very rarely, one whose
sums round badly. The host then samples that row.
"""

from enum import IntEnum, auto

import numpy as np
import onnx

from warmturn_server.models.compiler.graph import Graph
from warmturn_server.runtime.batch import MAX_TOP_LOGPROBS
from warmturn_server.runtime.row_sampling import MAX_SMALL_TOP_K, Method

_BLOCK = 128  # running sums go over blocks of this many values, and then within one block
_BINS = 4096  # a rank key has two digits in this base, which fp32 holds exactly
_LAST_KEY = _BINS * _BINS - 1


class Setting(IntEnum):
    """The columns of the `settings` input, which has a row of floats for each row to sample."""

    ROW = 0  # of the model's logits
    SLOT = auto()  # of the adjustment table
    RANDOM = auto()  # in [0, 1)
    REPEAT_PENALTY = auto()
    INV_TEMPERATURE = auto()
    TOP_K = auto()
    TOP_P = auto()
    MIN_P = auto()


class Adjustment(IntEnum):
    """The rows of one slot in the adjustment table. Each has a number for every token."""

    BIAS = 0
    IS_REPEATED = auto()  # 1 if the repetition penalty applies
    REPLY_PENALTY = auto()


def gather_graph(vocab_size: int, num_token_ids: int, *, adjusts: bool) -> bytes:
    """Returns the graph from the model's `logits` to the `rows` to sample.

    If it `adjusts`, it applies the biases and penalties of each row's slot in `table`.
    """
    g = _SamplingGraph()
    x = g.node("Gather", [g.input("logits", np.float32, ["all_rows", vocab_size]), g.row_indices(Setting.ROW)])
    if num_token_ids < vocab_size:
        x = g.columns(x, 0, num_token_ids)
    if adjusts:
        table = g.input("table", np.float32, ["table_rows", num_token_ids])
        first = g.mul(g.setting(Setting.SLOT), g.number(len(Adjustment)))
        bias, is_repeated, reply_penalty = (
            g.node("Gather", [table, g.flat_indices(g.add(first, g.number(int(row))))]) for row in Adjustment
        )
        x, penalty = g.add(x, bias), g.setting(Setting.REPEAT_PENALTY)
        penalized = g.node("Where", [g.node("Less", [x, g.number(0)]), g.mul(x, penalty), g.node("Div", [x, penalty])])
        x = g.node(
            "Sub", [g.node("Where", [g.node("Greater", [is_repeated, g.number(0)]), penalized, x]), reply_penalty]
        )
    g.node("Identity", [x], [g.output("rows", np.float32, ["rows", num_token_ids])])
    return g.serialize()


def update_graph() -> bytes:
    """Returns the graph that writes `values` at `indices` of the flattened table. Bind its output to its input."""
    g = Graph()
    table = g.input("table", np.float32, ["size"])
    changes = [g.input("indices", np.int64, ["count"]), g.input("values", np.float32, ["count"])]
    g.node("ScatterElements", [table, *changes], [g.output("updated", np.float32, ["size"])])
    return g.serialize()


def mask_graph(num_token_ids: int) -> bytes:
    """Returns the graph that lowers `rows` to -inf where `bits` are set. Bind its output to that input."""
    g, num_bytes = _SamplingGraph(), -(-num_token_ids // 8)
    by_byte = np.where(np.unpackbits(np.arange(256, dtype=np.uint8)[:, np.newaxis], axis=1), -np.inf, 0)
    bits = g.indices(g.input("bits", np.uint8, ["rows", num_bytes]))
    lowered = g.columns(
        g.reshape(g.node("Gather", [g.constant("by byte", by_byte), bits]), 8 * num_bytes), 0, num_token_ids
    )
    x = g.input("rows", np.float32, ["rows", num_token_ids])
    g.node("Add", [x, lowered], [g.output("masked", np.float32, ["rows", num_token_ids])])
    return g.serialize()


def feed_graph() -> bytes:
    """Returns the graph that replaces each negative input id by the token that was sampled at place `-1 - id`."""
    g = _SamplingGraph()
    given = g.node("Cast", [g.input("input_ids", np.int64, ["tokens"])], to=onnx.TensorProto.FLOAT)
    g.node("Cast", [_or_sampled(g, given)], [g.output("fed", np.int64, ["tokens"])], to=onnx.TensorProto.INT64)
    return g.serialize()


def logprobs_width(num_token_ids: int) -> int:
    """Returns the length of a row of `logprobs_graph`."""
    return 1 + 2 * min(MAX_TOP_LOGPROBS, num_token_ids)


def logprobs_graph(vocab_size: int, num_token_ids: int) -> bytes:
    """Returns the graph from `wanted`, which pairs rows of the logits with tokens, to `logprobs`.

    A row of those has the token's log-probability, then the likeliest tokens', and then their ids. As in `feed_graph`,
    a negative token is one that was just sampled.
    """
    g, width = _SamplingGraph(), logprobs_width(num_token_ids)
    wanted, logits = g.input("wanted", np.float32, ["rows", 2]), g.input("logits", np.float32, ["all_rows", vocab_size])
    x = g.node("Gather", [logits, g.flat_indices(g.columns(wanted, 0, 1))])
    x = g.node("Sub", [x, g.top_k(x, 1)[0]])
    top, ids = g.top_k(g.columns(x, 0, num_token_ids), width // 2)
    own = g.node("Concat", [g.pick(x, _or_sampled(g, g.columns(wanted, 1, 2))), top], axis=1)
    parts = (
        g.node("Sub", [own, g.node("Log", [g.sum(g.node("Exp", [x]))])]),
        g.node("Cast", [ids], to=onnx.TensorProto.FLOAT),
    )
    g.node("Concat", parts, [g.output("logprobs", np.float32, ["rows", width])], axis=1)
    return g.serialize()


def _or_sampled(g: "_SamplingGraph", given: str) -> str:
    places = g.node("Max", [g.node("Sub", [g.number(-1), given]), g.number(0)])
    sampled = g.node("Gather", [g.input("sampled", np.float32, ["places"]), g.indices(places)])
    sampled = g.node("Where", [g.node("Greater", [sampled, g.number(0)]), sampled, g.number(0)])  # NaN is no index
    return g.node("Where", [g.node("Less", [given, g.number(0)]), sampled, given])


def sampling_graph(method: Method, num_token_ids: int) -> bytes:
    """Returns the graph from `rows` of logits to their `token_ids`, as floats."""
    g = _SamplingGraph()
    x = g.input("rows", np.float32, ["rows", num_token_ids])
    if method is Method.GREEDY:
        token_ids, weight = _sample_greedily(g, x)
    elif method is Method.SMALL_TOP_K:
        token_ids, weight = _sample_small_top_k(g, x, min(MAX_SMALL_TOP_K, num_token_ids))
    else:
        token_ids, weight = _sample_whole_row(g, x, num_token_ids, method)
    one_or_nan = g.node("Div", [weight, weight])
    g.node("Mul", [token_ids, one_or_nan], [g.output("token_ids", np.float32, ["rows", 1])])
    return g.serialize()


def _sample_greedily(g: "_SamplingGraph", x: str) -> tuple[str, str]:
    """Returns the highest logit's token, and a weight that is NaN if that logit is not finite."""
    logit, token_id = g.top_k(x, 1)
    return g.node("Cast", [token_id], to=onnx.TensorProto.FLOAT), g.weights(g.node("Sub", [logit, logit]))


def _sample_small_top_k(g: "_SamplingGraph", x: str, count: int) -> tuple[str, str]:
    """Works on the highest logits alone, in order of rank. Returns the token and its weight."""
    logits, ids = g.top_k(x, count)
    weights = g.weights(g.node("Sub", [logits, g.columns(logits, 0, 1)]))
    weights = g.mul(weights, g.test("Less", g.range(count), g.setting(Setting.TOP_K)))
    before = g.node("CumSum", [weights, g.integers(1)], exclusive=1)
    weights = g.mul(weights, g.test("Less", before, g.mul(g.sum(weights), g.setting(Setting.TOP_P))))
    # The draw goes in order of id, as it does on the host.
    ids, order = g.top_k(g.node("Cast", [ids], to=onnx.TensorProto.FLOAT), count, largest=0)
    index, weight = _draw(g, g.node("GatherElements", [weights, order], axis=1), count)
    return g.pick(ids, index), weight


def _sample_whole_row(g: "_SamplingGraph", x: str, width: int, method: Method) -> tuple[str, str]:
    """Finds the top-k and top-p cuts without sorting the vocabulary. Returns the token and its weight."""
    below_top = g.node("Sub", [x, g.top_k(x, 1)[0]])
    weights = g.weights(below_top)
    if method is not Method.UNRANKED:
        keys = _rank_keys(g, below_top)
        if method is Method.LARGE_TOP_K:
            ones = g.test("GreaterOrEqual", keys, g.number(0))
            weights = g.mul(weights, _keep_first(g, keys, ones, g.setting(Setting.TOP_K), width))
        wanted = g.mul(g.sum(weights), g.setting(Setting.TOP_P))
        weights = g.mul(weights, _keep_first(g, keys, weights, wanted, width))
    return _draw(g, weights, width)


def _rank_keys(g: "_SamplingGraph", below_top: str) -> str:
    """Maps logits to whole numbers that grow as the logits fall. Logits that share one differ only by rounding."""
    scale = 16  # half of the keys go to the logits within this distance of the highest
    fraction = g.node("Div", [g.number(scale * _LAST_KEY), g.add(g.node("Abs", [below_top]), g.number(scale))])
    keys = g.node("Floor", [g.node("Sub", [g.number(_LAST_KEY), fraction])])
    # NaN must not become an index.
    return g.node("Where", [g.node("Less", [keys, g.number(_LAST_KEY)]), keys, g.number(_LAST_KEY)])


def _keep_first(g: "_SamplingGraph", keys: str, amounts: str, wanted: str, width: int) -> str:
    """Returns 1 for the fewest tokens, in order of key and then of id, whose `amounts` add up to `wanted`.

    It is a radix select: a histogram of each of the key's two digits, and then a search among equal keys.
    """
    high = g.node("Floor", [g.mul(keys, g.number(1 / _BINS))])
    low = g.node("Sub", [keys, g.mul(high, g.number(_BINS))])
    empty = g.mul(g.setting(Setting.ROW), g.constant("zeros", np.zeros((1, _BINS))))
    cut = g.number(0)
    for digits in (high, low):
        histogram = g.node("ScatterElements", [empty, g.indices(digits), amounts], axis=1, reduction="add")
        digit, wanted = _search(g, histogram, wanted, _BINS, "Less")
        amounts = g.mul(amounts, g.test("Equal", digits, digit))
        cut = g.add(g.mul(cut, g.number(_BINS)), digit)
    last_id, _ = _search(g, amounts, wanted, width, "Less")
    return g.test("Less", keys, g.add(cut, g.test("LessOrEqual", g.range(width), last_id)))


def _draw(g: "_SamplingGraph", weights: str, width: int) -> tuple[str, str]:
    """Applies min-p, and returns the index at which the running sum passes the row's random share, with its weight."""
    weights = g.mul(weights, g.test("GreaterOrEqual", weights, g.setting(Setting.MIN_P)))
    total = g.sum(weights)
    index, _ = _search(g, weights, g.mul(total, g.setting(Setting.RANDOM)), width, "LessOrEqual")
    return index, g.mul(g.pick(weights, index), total)  # the total is NaN if any weight is


def _search(g: "_SamplingGraph", values: str, target: str, width: int, is_short: str) -> tuple[str, str]:
    """Returns the first index whose running sum is no longer `is_short` of `target`, and what was left for it.

    With no such index it returns the last. No running sum is long, since CUDA's CumSum can take quadratic time.
    """
    if width <= _BLOCK:
        return _search_directly(g, values, target, width, is_short)
    num_blocks = -(-width // _BLOCK)
    if padding := num_blocks * _BLOCK - width:
        values = g.node("Pad", [values, g.integers(0, 0, 0, padding)])
    sums = g.reshape(g.sum(g.reshape(values, _BLOCK)), num_blocks)
    block, target = _search_directly(g, sums, target, num_blocks, is_short)
    start = g.mul(block, g.number(_BLOCK))
    offset, target = _search_directly(g, g.pick(values, g.add(start, g.range(_BLOCK))), target, _BLOCK, is_short)
    return g.node("Min", [g.add(start, offset), g.number(width - 1)]), target


def _search_directly(g: "_SamplingGraph", values: str, target: str, width: int, is_short: str) -> tuple[str, str]:
    passed = g.test(is_short, g.node("CumSum", [values, g.integers(1)]), target)
    index = g.node("Min", [g.sum(passed), g.number(width - 1)])
    return index, g.node("Sub", [target, g.sum(g.mul(values, g.test("Less", g.range(width), index)))])


class _SamplingGraph(Graph):
    """Shorthands for a graph whose values are all fp32 matrices with a row for each sequence."""

    def constant(self, name: str, values: np.typing.ArrayLike) -> str:
        return self.weight(onnx.numpy_helper.from_array(np.array(values, np.float32), name))

    def number(self, value: float) -> str:
        return self.constant(f"number {value}", value)

    def range(self, count: int) -> str:
        return self.constant(f"range {count}", [np.arange(count)])

    def setting(self, column: Setting) -> str:
        return self.columns(self.input("settings", np.float32, ["rows", len(Setting)]), column, column + 1)

    def weights(self, below_top: str) -> str:
        """Returns probabilities relative to that of the likeliest token."""
        return self.node("Exp", [self.mul(below_top, self.setting(Setting.INV_TEMPERATURE))])

    def columns(self, x: str, start: int, end: int) -> str:
        return self.node("Slice", [x, self.integers(int(start)), self.integers(int(end)), self.integers(1)])

    def add(self, x: str, y: str) -> str:
        return self.node("Add", [x, y])

    def mul(self, x: str, y: str) -> str:
        return self.node("Mul", [x, y])

    def sum(self, x: str) -> str:
        return self.node("ReduceSum", [x, self.integers(1)])

    def test(self, comparison: str, x: str, y: str) -> str:
        """Returns 1 where the comparison holds, and 0 elsewhere."""
        return self.node("Cast", [self.node(comparison, [x, y])], to=onnx.TensorProto.FLOAT)

    def top_k(self, x: str, count: int, largest: int = 1) -> list[str]:
        outputs = [self.fresh_name("top"), self.fresh_name("top_indices")]
        self.node("TopK", [x, self.integers(count)], outputs, axis=1, largest=largest)
        return outputs

    def pick(self, x: str, columns: str) -> str:
        return self.node("GatherElements", [x, self.indices(columns)], axis=1)

    def indices(self, x: str) -> str:
        return self.node("Cast", [x], to=onnx.TensorProto.INT32)

    def flat_indices(self, column: str) -> str:
        return self.node("Reshape", [self.indices(column), self.integers(-1)])

    def row_indices(self, column: Setting) -> str:
        return self.flat_indices(self.setting(column))
