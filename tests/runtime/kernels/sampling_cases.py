"""The C sampler beside numpy's. Also run under the sanitizers."""

import itertools

import numpy as np

from warmturn_server.engine.sampling import candidates

SHAPES = {
    "peaked": lambda random, count: random.normal(0, 4, count),
    "flat": lambda random, count: random.normal(0, 0.1, count),
    "tied": lambda random, count: random.integers(0, 3, count),
    "masked": lambda random, count: np.where(
        np.arange(count) % 301 == count // 2 % 301, random.normal(0, 1, count), -np.inf
    ),
}
# The shape, the count, and then top-p and min-p.
CASES = list(
    itertools.product(SHAPES, [1, 15, 257, 5003], [(1, 0), (0.93, 0), (1, 0.2), (0.61, 0.05), (1e-9, 0), (1, 1)])
)


def check(native, shape, count, filters):
    """A token is drawn by the random numbers in its own stretch of the cumulative distribution, and by no others."""
    logits = SHAPES[shape](random := np.random.default_rng(count), count).astype(np.float32)
    ids, weights = candidates(logits, 1.25, *filters)
    ids, weights = ids[weights > 0], weights[weights > 0].astype(np.float64)
    ends = np.cumsum(shares := weights / weights.sum())
    places = [0, len(ids) - 1, *random.choice(len(ids), 20, p=shares)]
    wanted = {0.0: None, 1 - 2**-53: None} | {ends[i] - shares[i] / 2: ids[i] for i in places if shares[i] > 1e-5}
    for number, token in wanted.items():
        drawn = native(logits.ctypes.data, count, 1.25, *filters, number)
        assert drawn in ids if token is None else drawn == token, (shape, count, filters, number)
