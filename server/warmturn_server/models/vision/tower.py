"""What all vision encoders share. One takes a tile's patches, and gives its tokens' embeddings for the decoder.

The patches of each token come together, so merging them is a reshape. runtime/vision.py computes the inputs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from warmturn_server.errors import StartupError
from warmturn_server.models.compiled_model import Device, Precision, Target
from warmturn_server.models.compiler import activations
from warmturn_server.models.compiler.graph import element_type
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.config import Config
from warmturn_server.models.formats.checkpoint import Checkpoint
from warmturn_server.models.image_format import ImageFamily, ImageFormat

BILINEAR, BICUBIC, LANCZOS = 2, 3, 1
_NUM_FILTERS = 6


def target_for(decoder: Target) -> Target:
    """Returns an encoder's target. It is small beside its decoder, so it is quantized only where that is faster."""
    if decoder.device is Device.CPU:
        return Target(Device.CPU, Precision.INT8) if decoder.precision.bits else decoder
    return Target(Device.CUDA, Precision(decoder.activations))


class Tower(ABC):
    """A family of vision encoders. Its checkpoint has their tensors under `vision.`."""

    # What transformers assumes where vision_config, and where the processor's file, is silent.
    defaults: ClassVar[Mapping[str, object]]
    processor_defaults: ClassVar[Mapping[str, object]]

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.whole, self.text = checkpoint, checkpoint.config, checkpoint.config.text_model()
        self.config = self.whole.section("vision_config").with_defaults(self.defaults)
        processor = Config(self.whole.section("image_processor").values, "preprocessor_config.json")
        self.processor = processor.with_defaults(self.processor_defaults)
        self.width, self.patch_size = self.config.count("hidden_size"), self.config.count("patch_size")
        self.config.require("num_channels", 3)

    @cached_property
    def format(self) -> ImageFormat:
        """The model's settings for images."""
        return self.read_format()

    @abstractmethod
    def read_format(self) -> ImageFormat:
        """Reads and checks the settings."""

    @abstractmethod
    def encode(self, layers: Layers, patches: str, text_width: int) -> str:
        """Adds all layers. A patch's values are by row, column and channel."""

    def build(self, layers: Layers, text_width: int) -> None:
        """Adds the whole encoder to a graph."""
        graph = layers.graph
        patches = graph.input("patches", np.float32, ["patches", 3 * self.format.patch_size**2])
        x = self.encode(layers, graph.cast(patches, np.float32, layers.floats.dtype), text_width)
        output = graph.output("embeddings", np.float32, ["tokens", text_width])
        graph.node("Cast", [x], [output], to=element_type(np.float32))

    def new_format(self, family: ImageFamily, merge_size: int, **more: Any) -> ImageFormat:
        """Returns a format with the settings that all processors have."""
        processor, means, spreads = self.processor, [0.0] * 3, [1.0] * 3
        if processor.flag("do_normalize") is not False:
            means, spreads = processor.numbers("image_mean", 3), processor.numbers("image_std", 3)
        factor = 1 if processor.flag("do_rescale") is False else processor.number("rescale_factor", 1 / 255)
        if (resample := processor.count_or_zero("resample")) >= _NUM_FILTERS or not all(spreads):
            raise StartupError(f"{processor.file}: resample must be one of Pillow's filters, and image_std not 0")
        scales = tuple(factor / spread for spread in spreads)
        offsets = tuple(-mean / spread for mean, spread in zip(means, spreads, strict=True))
        return ImageFormat(family, self.patch_size, merge_size, resample, scales, offsets, **more)

    def embed_patches(self, layers: Layers, patches: str, module: str, *frames: int) -> str:
        """Adds a convolution whose stride is its size. With `frames`, it takes that many copies of a still image."""
        kernel = self.checkpoint.tensor(f"{module}.weight", self.width, 3, *frames, self.patch_size, self.patch_size)

        def as_matrix() -> NDArray[Any]:
            summed = kernel.read().reshape(self.width, 3, -1, self.patch_size**2).sum(axis=2)
            return np.asarray(summed.swapaxes(1, 2).reshape(self.width, -1))

        bias = layers.vector(f"{module}.bias", self.width)
        return layers.graph.node("Gemm", [patches, layers.computed(kernel.label, as_matrix), bias], transB=1)

    def block(
        self,
        layers: Layers,
        x: str,
        modules: Sequence[str],
        project: Callable[[str], Sequence[str]],
        num_heads: int,
        epsilon: float,
    ) -> str:
        """Adds a pre-norm block. `modules` are its two norms, its attention's output, and its MLP's two linears."""
        first_norm, second_norm, output, up, down = modules
        graph, width, inner = layers.graph, self.width, self.config.count("intermediate_size")
        mixed = attend(layers, project(layers.layer_norm(x, first_norm, width, epsilon)), num_heads)
        normalized, x = layers.add_layer_norm(
            layers.linear(mixed, width, {output: width}), x, second_norm, width, epsilon
        )
        activate = activations.named_in(self.config, "hidden_act")
        hidden = activate(graph, layers.linear(normalized, width, {up: inner}))
        return graph.node("Add", [x, layers.linear(hidden, inner, {down: width})])

    def pool(self, layers: Layers, x: str) -> str:
        """Averages the patches of each token, in fp32. On CUDA, ReduceMean would need cuDNN."""
        graph, count = layers.graph, self.format.merge_size**2
        shape, shares = (-1, count, self.width), graph.array(np.full((1, count), 1 / count, np.float32))
        by_token = graph.node("Reshape", [graph.cast(x, layers.floats.dtype, np.float32), graph.integers(*shape)])
        return graph.reshape(graph.node("MatMul", [shares, by_token]), self.width)

    def axial_waves(self, layers: Layers, head_size: int, theta: float, *axes: str) -> tuple[str, str]:
        """Returns each patch's cosines and sines. Half of them turn with the first of two inputs, half the second."""
        self.config.section("rope_parameters").require("rope_type", "axial", "default")
        graph, theta = layers.graph, self.config.section("rope_parameters").number("rope_theta", theta)
        exponents = np.arange(0, head_size // 2, 2, dtype=np.float32) / np.float32(head_size // 2)
        frequencies = graph.array((1 / theta**exponents).astype(np.float32))
        places = (graph.cast(graph.input(axis, np.int64, ["patches"]), np.int64, np.float32) for axis in axes)
        angles = graph.node("Concat", [graph.node("Mul", [graph.reshape(at, 1), frequencies]) for at in places], axis=1)
        cos, sin = (graph.cast(graph.node(wave, [angles]), np.float32, layers.floats.dtype) for wave in ("Cos", "Sin"))
        return cos, sin


def attend(layers: Layers, qkv: Sequence[str], num_heads: int, **scale: float) -> str:
    """Adds attention in which every patch sees every other."""
    graph, first_axis = layers.graph, layers.graph.integers(0)
    inputs = [graph.node("Unsqueeze", [part, first_axis]) for part in qkv]
    mixed = graph.node("com.microsoft::MultiHeadAttention", inputs, (), num_heads=num_heads, **scale)
    return graph.node("Squeeze", [mixed, first_axis])
