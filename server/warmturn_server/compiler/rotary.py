"""Rotary position embedding: its frequencies, however config.json spells them."""

import numpy as np
from numpy.typing import NDArray

from warmturn_server.compiler.config import Config
from warmturn_server.errors import StartupError, quoted


def frequencies(config: Config, head_size: int) -> NDArray[np.float32]:
    rope = Config(
        {**config.values, **config.section("rope_parameters").values, **config.section("rope_scaling").values}
    )
    if rope.number("partial_rotary_factor", 1) != 1:
        raise StartupError("config.json: a partial_rotary_factor other than 1 is not supported")
    # Rounded to fp32 where transformers rounds, since far positions magnify the last bit.
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    base: NDArray[np.float32] = 1 / (rope.number("rope_theta", 10_000) ** exponents.astype(float)).astype(np.float32)
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return base
        case "linear":
            return base / np.float32(rope.number("factor"))
        case "llama3":
            return _stretch_slow_channels(base, rope)
        case other:
            raise StartupError(f"config.json: rope type {quoted(other)} is not supported (default, linear, llama3 are)")


def _stretch_slow_channels(base: NDArray[np.float32], rope: Config) -> NDArray[np.float32]:
    """Channels that turn few times over the original context are slowed; fast ones are kept; between, a blend."""
    turns = base * rope.count("original_max_position_embeddings") / (2 * np.pi)
    kept = np.interp(turns, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [0, 1])
    return np.asarray(base * (kept + (1 - kept) / rope.number("factor")), np.float32)
