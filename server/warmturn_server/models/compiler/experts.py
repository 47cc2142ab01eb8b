"""The sizes of a mixture of experts, and its weights in a checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from warmturn_server.errors import StartupError
from warmturn_server.models.compiler import quantize
from warmturn_server.models.compiler.activations import Gate
from warmturn_server.models.formats.checkpoint import Checkpoint
from warmturn_server.models.formats.tensors import Tensor, concatenate


@dataclass(frozen=True)
class Experts:
    """The sizes and the rules of one layer's experts. A row's experts are weighed by a softmax of its router logits."""

    count: int
    top_k: int
    width: int
    inner_width: int
    gate: Gate = Gate.SILU
    normalizes: bool = True  # the softmax is over the chosen experts alone

    def __post_init__(self) -> None:
        if self.top_k > self.count:
            raise StartupError(f"config.json: a token cannot choose {self.top_k} of {self.count} experts")
        if self.width % quantize.BLOCK_SIZE or self.inner_width % quantize.BLOCK_SIZE:
            raise StartupError(f"config.json: the widths of experts must be multiples of {quantize.BLOCK_SIZE}")


@dataclass(frozen=True)
class ExpertWeights:
    """The matrices of all experts, one above the other. In a gated `up`, gate rows and value rows alternate."""

    up: Tensor
    down: Tensor
    biases: tuple[Tensor, ...] = ()  # for both, or neither


def read(
    checkpoint: Checkpoint,
    module: str,
    experts: Experts,
    names: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
    output_scale: Callable[[int], float] = lambda _: 1,
    stacked_names: tuple[str, str] = ("gate_up_proj", "down_proj"),
) -> ExpertWeights:
    """Finds experts that are stored in two stacked tensors, or each in its own with these `names`."""
    count, width, inner, num_parts = experts.count, experts.width, experts.inner_width, experts.gate.num_parts
    if f"{module}.{stacked_names[0]}" in checkpoint:
        ups = [checkpoint.tensor(f"{module}.{stacked_names[0]}", count, num_parts * inner, width)]
        downs = [checkpoint.tensor(f"{module}.{stacked_names[1]}", count, width, inner)]
    else:
        ups = [
            checkpoint.tensor(f"{module}.{i}.{name}.weight", inner, width) for i in range(count) for name in names[:-1]
        ]
        downs = [checkpoint.tensor(f"{module}.{i}.{names[-1]}.weight", width, inner) for i in range(count)]
    alternating = np.arange(count * num_parts * inner).reshape(count, num_parts, inner).swapaxes(1, 2).ravel()
    scales = np.array([output_scale(index) for index in range(count)], np.float32).repeat(width)
    up, down = (concatenate(parts, f"{parts[0].label}.stacked") for parts in (ups, downs))
    return ExpertWeights(up.take(alternating), down.scaled(scales))


def read_transposed(checkpoint: Checkpoint, module: str, experts: Experts) -> ExpertWeights:
    """Finds experts as gpt-oss stores them: stacked, with inputs before outputs, interleaved, and with biases."""
    count, width, inner = experts.count, experts.width, experts.inner_width
    shapes = {f"{module}.gate_up_proj": (width, 2 * inner), f"{module}.down_proj": (inner, width)}
    up, down = (
        concatenate([checkpoint.tensor(name, count, *shape).transposed()], name) for name, shape in shapes.items()
    )
    biases = tuple(checkpoint.tensor(f"{name}_bias", count, shape[1]) for name, shape in shapes.items())
    return ExpertWeights(up, down, biases)


def by_expert(tensor: onnx.TensorProto, count: int) -> onnx.TensorProto:
    """Returns a stacked initializer as [experts, columns, the rest]."""
    shaped = onnx.TensorProto()
    shaped.CopyFrom(tensor)
    shaped.dims[:] = count, tensor.dims[0] // count, int(np.prod(tensor.dims[1:]))
    return shaped
