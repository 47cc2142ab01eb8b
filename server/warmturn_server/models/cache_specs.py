"""What each layer of a model keeps of the past. The sizes of its caches, and their groups, follow from these."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from warmturn_server.errors import StartupError
from warmturn_server.models.compiled_model import ModelShape


@dataclass(frozen=True)
class Heads:
    """The numbers of query and KV heads, and their size."""

    count: int
    kv_count: int
    size: int

    def __post_init__(self) -> None:
        if self.size % 16 or not 0 < self.size <= 512:
            raise StartupError(f"a head size of {self.size} is not supported: it must be a multiple of 16, up to 512")
        if self.count % self.kv_count:
            raise StartupError("config.json: num_attention_heads must be a multiple of num_key_value_heads")

    @property
    def q_width(self) -> int:
        """The width of all query heads together."""
        return self.count * self.size

    @property
    def kv_width(self) -> int:
        """The width of all key heads together, and also of all value heads."""
        return self.kv_count * self.size


@dataclass(frozen=True)
class AttentionSpec:
    """Keys and values, of all tokens or of a sliding window."""

    heads: Heads
    window: int | None = None  # how many of the latest tokens a token sees, itself included


@dataclass(frozen=True)
class SharedSpec:
    """No cache of its own: the layer attends over that of an earlier one."""

    source: int


@dataclass(frozen=True)
class RecurrentSpec:
    """A state of a fixed size, which cannot be cut back: a convolution's last inputs, and perhaps matrices."""

    conv_length: int
    conv_width: int
    matrices: tuple[int, int, int] | None = None  # value heads, value size and key size, in a delta net or Mamba

    def __post_init__(self) -> None:
        if self.matrices and (self.matrices[1] % 16 or self.matrices[2] % 16 or self.matrices[2] > 256):
            raise StartupError(
                "config.json: recurrent heads must have sizes that are multiples of 16, and keys or states up to 256"
            )

    @property
    def key_heads(self) -> int:
        """The heads of the queries and keys that the convolution gives, ahead of the values."""
        assert self.matrices
        heads, value_size, key_size = self.matrices
        return (self.conv_width - heads * value_size) // (2 * key_size)


CacheSpec = AttentionSpec | SharedSpec | RecurrentSpec


def window_group(specs: Sequence[CacheSpec], context_length: int) -> dict[int, AttentionSpec]:
    """Returns the layers that free their old blocks in the paged layout. The others form the main group."""
    attending = {layer: spec for layer, spec in enumerate(specs) if isinstance(spec, AttentionSpec)}
    group = {layer: spec for layer, spec in attending.items() if spec.window and 2 * spec.window < context_length}
    if len(group) == len(attending):  # the main group's blocks are what the engine counts a sequence in
        del group[min(group)]
    return group


def model_shape(specs: Sequence[CacheSpec], vocab_size: int, context_length: int) -> ModelShape:
    """Returns the sizes of a model whose layers have these caches."""
    kv_size = sum(2 * spec.heads.kv_width for spec in specs if isinstance(spec, AttentionSpec))
    if not kv_size:
        raise StartupError("config.json: the model needs at least one attention layer")
    states = [spec for spec in specs if isinstance(spec, RecurrentSpec)]
    windowed = window_group(specs, context_length).values()
    return ModelShape(
        vocab_size,
        context_length,
        kv_size,
        state_size=sum((spec.conv_length - 1) * spec.conv_width for spec in states),
        matrix_state_size=sum(prod(spec.matrices) for spec in states if spec.matrices),
        window_kv_size=sum(2 * spec.heads.kv_width for spec in windowed),
        window=max((spec.window or 0 for spec in windowed), default=0),
    )
