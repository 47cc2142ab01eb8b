"""Describes a model that the runtime can load: our own compiled folder, or another tool's ONNX export."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

import ml_dtypes
import numpy as np

from warmturn_server.models.embedding import EmbeddingConfig
from warmturn_server.models.image_format import ImageFormat

LAYERS_GRAPH = "layers.onnx"
# Computes in fp32 on the CPU from the folder's own weights, for a device to be compared with.
REFERENCE_GRAPH = "reference.onnx"
VISION_GRAPH = "vision.onnx"
WEIGHTS_FILE = "weights.bin"
KEPT_STATES = "past_key_values.hidden"  # the pool of hidden states, in a model that has a draft head
# The KV budget buys one state with every so many tokens, in a model whose states are only convolutions'.
TOKENS_PER_STATE = 32


class Device(StrEnum):
    """Where a model runs."""

    CPU = "cpu"
    CUDA = "cuda"


class Layout(StrEnum):
    """How KV caches are laid out: in blocks of a shared pool, or in tensors of their own."""

    PAGED = "paged"
    DENSE = "dense"


class Output(StrEnum):
    """The outputs that a graph may have. Some exports, and folders from the first compiler, have only logits."""

    LOGITS = "logits"
    HIDDEN_STATES = "hidden_states"
    DRAFT = "draft"  # of a draft head: its likeliest token, that token's probability, and its next hidden state
    LOGPROBS = "logprobs"  # of given tokens. No graph has it: a GPU's runner computes it from the logits


class FloatType(StrEnum):
    """A float type of activations or caches."""

    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    FP8 = "fp8"  # only for caches

    @property
    def dtype(self) -> np.dtype[np.generic]:
        """Its numpy type. An fp8 cache is plain bytes, since it holds scales too."""
        scalars: dict[str, type[np.generic]] = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
        return np.dtype(np.uint8 if self is FloatType.FP8 else scalars[self])


class Precision(StrEnum):
    """How a model's weights are stored."""

    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    FP8 = "fp8"
    INT8 = "int8"
    INT4 = "int4"

    @property
    def bits(self) -> int | None:
        """The bits of an integer weight, or None for floats."""
        return {"int8": 8, "int4": 4}.get(self)


PRECISIONS = {
    Device.CPU: (Precision.INT8, Precision.INT4, Precision.FP32),
    Device.CUDA: (Precision.BF16, Precision.FP16, Precision.FP8, Precision.INT8, Precision.INT4),
}


@dataclass(frozen=True)
class Target:
    """The device and precision that a checkpoint is compiled for."""

    device: Device
    precision: Precision

    @property
    def activations(self) -> FloatType:
        """The float type that the graph computes in."""
        if not self.precision.bits:
            return FloatType.BF16 if self.precision is Precision.FP8 else FloatType(self.precision)
        return FloatType.FP16 if self.device is Device.CUDA else FloatType.FP32

    @property
    def block_size(self) -> int:
        """The tokens in a KV block. With CUDA blocks under 256, prefill would gather a dense copy of the cache."""
        return 256 if self.device is Device.CUDA else 16

    def kv_types(self, layout: Layout) -> tuple[FloatType, ...]:
        """Returns the cache types that a layout can run with, the default first."""
        if self.converts_to_bf16(layout):
            return (FloatType.FP16, FloatType.BF16, FloatType.FP8)
        if layout is Layout.DENSE:
            return (self.activations,)
        if self.device is Device.CUDA:
            return (self.activations, FloatType.FP8)
        if self.precision is Precision.FP32:
            return (FloatType.FP32, FloatType.FP16, FloatType.BF16)
        return (FloatType.FP16, FloatType.FP32, FloatType.BF16)

    def compute_type(self, kv_type: FloatType) -> FloatType:
        """Returns the type of the activations with such a cache. On a GPU, a 16-bit cache decides it."""
        if self.device is Device.CPU:
            return self.activations
        if kv_type is FloatType.FP8:
            return FloatType.BF16 if self.precision.bits else self.activations
        return kv_type

    def converts_to_bf16(self, layout: Layout) -> bool:
        """Returns whether the layout's fp16 graph can be turned into a bf16 one as it loads."""
        return self.device is Device.CUDA and layout is Layout.PAGED and self.precision.bits is not None


@dataclass(frozen=True)
class ModelShape:
    """The sizes that the server needs to know before it loads a model. Manifests hold these field names."""

    vocab_size: int
    context_length: int
    kv_size: int  # numbers in one token's keys and values, over all layers
    state_size: int = 0  # numbers in one convolution state, over all layers
    matrix_state_size: int = 0  # the same, for delta nets or Mamba. A model with those keeps all its states in fp32
    window_kv_size: int = 0  # the part of `kv_size` in layers that free their old blocks
    window: int = 0  # of those layers, in tokens
    num_experts: int = 0
    num_scores: int = 0  # 1 in a reranker
    images: ImageFormat | None = None

    @property
    def is_encoder(self) -> bool:
        """Whether the model keeps no cache."""
        return not (self.kv_size or self.most_state_bytes)

    @property
    def most_state_bytes(self) -> int:
        """The size of one sequence's recurrent state, in fp32."""
        return 4 * (self.state_size + self.matrix_state_size)


@dataclass(frozen=True)
class CompiledModel:
    """A folder with our own graph of a model, and its weights."""

    folder: Path
    target: Target
    shape: ModelShape
    fingerprint: str
    embedding: EmbeddingConfig = field(default_factory=EmbeddingConfig)

    @property
    def has_whole_nodes(self) -> bool:
        """Whether a backend can choose its kernels. Formats 1 and 2 have plain operators instead."""
        return (self.folder / LAYERS_GRAPH).exists()

    def graph(self, layout: Layout, kv_type: FloatType) -> Path:
        """Returns the path of the graph for a layout and cache type."""
        if self.has_whole_nodes:
            return self.folder / LAYERS_GRAPH
        return self.folder / graph_name(layout, FloatType.FP16 if self.target.converts_to_bf16(layout) else kv_type)

    @property
    def reference_kv_type(self) -> FloatType:
        """The cache type of the CPU reference."""
        return FloatType.FP32

    def default_kv_type(self, layout: Layout) -> FloatType:
        """Returns the default of `--kv-dtype`."""
        return self.target.kv_types(layout)[0]

    def bytes_per_token(self, kv_type: FloatType) -> int:
        """Returns the most that one token takes of the KV budget, with its share of recurrent states."""
        kv_bytes = self.shape.kv_size * kv_type.dtype.itemsize
        if self.shape.matrix_state_size:  # they are large, and get half of the budget
            return 2 * kv_bytes
        return kv_bytes + math.ceil(self.shape.state_size * self.target.activations.dtype.itemsize / TOKENS_PER_STATE)


@dataclass(frozen=True)
class ExportedGraph:
    """A graph that another tool wrote, which takes one sequence and its `past_key_values`."""

    path: Path
    cache_shapes: Mapping[str, tuple[int, int]]  # the heads and head size of each cache input
    kv_type: FloatType
    output_types: Mapping[Output, FloatType]
    step_inputs: Mapping[str, tuple[np.dtype[np.generic], int]]  # the type and rank of each other input
    appends_in_place: bool  # or else it copies the past into a longer present
    is_stepwise: bool  # it was traced with one new token after a past, and is wrong or fails with more


@dataclass(frozen=True)
class ExportedModel:
    """Another tool's export, with the same methods as `CompiledModel`."""

    export: ExportedGraph
    target: Target
    shape: ModelShape
    fingerprint: str
    embedding: EmbeddingConfig = field(default_factory=EmbeddingConfig)

    def graph(self, layout: Layout, kv_type: FloatType) -> Path:
        return self.export.path

    @property
    def reference_kv_type(self) -> FloatType:
        return self.export.kv_type

    def default_kv_type(self, layout: Layout) -> FloatType:
        return self.export.kv_type

    def bytes_per_token(self, kv_type: FloatType) -> int:
        return self.shape.kv_size * kv_type.dtype.itemsize * (1 if self.export.appends_in_place else 2)


Model = CompiledModel | ExportedModel


def graph_name(layout: Layout, kv_type: FloatType) -> str:
    """Returns the file name of a graph in a folder of format 1 or 2."""
    return f"{layout}-{kv_type}.onnx"


def present_name(past_name: str) -> str:
    """Returns the name of the output that continues a cache input."""
    return past_name.replace("past_key_values", "present").replace("past_", "present_")
