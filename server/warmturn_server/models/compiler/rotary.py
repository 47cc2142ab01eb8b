"""Rotary position embedding: its frequencies, however config.json spells them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.compiler.graph import Graph
from warmturn_server.models.config import Config

Frequencies = NDArray[np.float32]

_LONGEST_CONTEXT = 1 << 24  # positions are fp32, and each has a row in the tables
_TRAINED_LENGTH = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rotary:
    """The frequencies of a rotary embedding, and the context length that it allows."""

    frequencies: Frequencies
    context_length: int
    amplitude: float = 1
    first_position: int = 0

    def __post_init__(self) -> None:
        if self.context_length > _LONGEST_CONTEXT:
            raise StartupError(f"config.json: max_position_embeddings may be at most {_LONGEST_CONTEXT}")

    def with_attention_scale(self, scale: float) -> "Rotary":
        """Returns a rotation of whole heads that has scores multiplied by `scale`, not divided by the head size's root.

        It multiplies both queries and keys, so no kernel and no node has to.
        """
        return replace(self, amplitude=self.amplitude * (scale * (2 * len(self.frequencies)) ** 0.5) ** 0.5)

    def axes(self, sections: Sequence[int]) -> tuple[int, ...]:
        """Returns the axis that each frequency turns with. Time, rows and columns alternate until a section is full."""
        return tuple(at % 3 if at // 3 < sections[at % 3] else 0 for at in range(len(self.frequencies)))

    def table(self, wave: np.ufunc) -> NDArray[np.float32]:
        """Returns `wave`, which is cos or sin, of each position's angles."""
        angles = np.outer(self.first_position + np.arange(self.context_length, dtype=np.float32), self.frequencies)
        return np.asarray(wave(angles) * np.float32(self.amplitude))


def rotate(graph: Graph, x: str, waves: Sequence[str], num_heads: int, size: int, half: int, num_parts: int = 1) -> str:
    """Adds a rotation by each row's own cosines and sines, of the first `2 * half` channels of each part of a head."""
    x = graph.node("Reshape", [x, graph.integers(-1, num_heads, num_parts, size // num_parts)])
    cos, sin = (graph.node("Reshape", [wave, graph.integers(-1, 1, num_parts, half)]) for wave in waves)
    first, second, *rest = graph.split(x, *filter(None, (half, half, size // num_parts - 2 * half)))
    turned = [
        graph.node(sign, [graph.node("Mul", [own, cos]), graph.node("Mul", [other, sin])])
        for sign, own, other in (("Sub", first, second), ("Add", second, first))
    ]
    return graph.reshape(graph.node("Concat", [*turned, *rest], axis=-1), num_heads * size)


def identity_rope(head_size: int, context_length: int) -> Rotary:
    """Returns a rotation by zero, so that a model with learned positions can use the same attention kernels."""
    return Rotary(np.zeros(head_size // 2, np.float32), context_length)


def settings(config: Config) -> Config:
    """Returns config.json with its rope settings at the top level, wherever it has them.

    Raises where those places disagree, since loaders differ in which one they follow.
    """
    places = [config, config.section("rope_parameters"), config.section("rope_scaling")]
    if nested := [key for place in places[1:] for key, value in place.values.items() if isinstance(value, dict)]:
        raise StartupError(f"config.json: rope settings for {quoted(nested[0])} alone are not supported in this model")
    rope = Config({key: value for place in places for key, value in place.values.items()})
    if "type" in places[2] and "rope_type" not in places[2] and rope.get("rope_type") not in (None, rope.get("type")):
        kinds = f"{quoted(rope.get('type'))}, but there is also the rope_type {quoted(rope.get('rope_type'))}"
        raise StartupError(f"config.json: rope_scaling has the type {kinds}: keep one")
    if (length := config.get(_TRAINED_LENGTH)) not in (None, rope.get(_TRAINED_LENGTH)):
        lengths = f"{quoted(length)} for the model, and {quoted(rope.get(_TRAINED_LENGTH))} in its rope settings"
        raise StartupError(f"config.json: {_TRAINED_LENGTH} is {lengths}: set both to the same")
    return rope


def read(config: Config, head_size: int, *, may_be_partial: bool = False) -> Rotary:
    """Reads the rotary embedding from config.json, with its scaling."""
    rope = settings(config)
    kind, share = rope.get("rope_type", rope.get("type", "default")), rope.number("partial_rotary_factor", 1)
    size = head_size if kind == "proportional" else int(head_size * share)
    if share > 1 or size % 16 or not size or (size != head_size and not may_be_partial):
        raise StartupError(f"config.json: a partial_rotary_factor of {share} is not supported in this model")
    context_length, theta = config.count("max_position_embeddings"), rope.number("rope_theta")
    # Rounded to fp32 where transformers rounds, since far positions magnify the last bit.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    base: Frequencies = 1 / (theta ** exponents.astype(float)).astype(np.float32)
    match kind:
        case "default":
            return Rotary(base, context_length)
        case "proportional":
            base[int(share * size // 2) :] = 0
            return Rotary(base / np.float32(rope.number("factor", 1)), context_length)
        case "longrope" | "su":
            return _longrope(base, context_length, rope)
        case "linear":
            return Rotary(base / np.float32(rope.number("factor")), context_length)
        case "llama3":
            turns = base * rope.count(_TRAINED_LENGTH, context_length) / (2 * np.pi)
            kept = np.interp(turns, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [0, 1])
            return Rotary(_slow_down(base, rope.number("factor"), kept), context_length)
        case "yarn" if "short_factor" in rope:  # an early Phi-3's name for it
            raise StartupError("config.json: rope type 'yarn' with a short_factor is LongRoPE: write longrope instead")
        case "yarn":
            return _yarn(base, theta, context_length, rope)
        case other:
            supported = "default, linear, llama3, longrope, proportional and yarn"
            raise StartupError(f"config.json: rope type {quoted(other)} is not supported ({supported} are)")


def _longrope(base: Frequencies, context_length: int, rope: Config) -> Rotary:
    """Takes the short factors, and so the original context: past it the long ones would outdate every cached key."""
    trained = rope.count(_TRAINED_LENGTH)
    short, long = (rope.numbers(key, len(base)) for key in ("short_factor", "long_factor"))
    if not all(short) or trained == 1:
        raise StartupError("config.json: longrope needs positive factors, and an original length over 1")
    factor = max(1, rope.number("factor", context_length / trained))
    amplitude = rope.number("attention_factor", math.sqrt(1 + math.log(factor, trained)))
    length = context_length if short == long else min(context_length, trained)
    return Rotary(np.asarray(base / np.array(short, np.float32), np.float32), length, amplitude)


def _slow_down(base: Frequencies, factor: float, kept: NDArray[np.float64]) -> Frequencies:
    """Blends each frequency between itself, where `kept` is 1, and itself divided by `factor`, where it is 0."""
    return np.asarray(base * (kept + (1 - kept) / factor), np.float32)


def _yarn(base: Frequencies, theta: float, context_length: int, rope: Config) -> Rotary:
    trained = rope.count(_TRAINED_LENGTH, context_length)
    factor = rope.number("factor", context_length / trained)
    if theta == 1:
        raise StartupError("config.json: yarn needs a rope_theta other than 1")

    def channel_turning(turns: float) -> float:
        return len(base) * math.log(trained / (2 * math.pi * turns), theta)

    def gain(strength: float) -> float:
        return 1 + strength * math.log(max(factor, 1)) / 10

    first, last = channel_turning(rope.number("beta_fast", 32)), channel_turning(rope.number("beta_slow", 1))
    if rope.flag("truncate") is not False:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(base) - 1)
    kept = 1 - ((np.arange(len(base)) - first) / (last - first or 0.001)).clip(0, 1)
    amplitude = gain(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        amplitude = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    # People add YaRN to a config for the longer context, and leave max_position_embeddings as it was.
    stretched = max(context_length, int(trained * factor))
    return Rotary(_slow_down(base, factor, kept), stretched, rope.number("attention_factor", amplitude))
