"""What the compiler writes and the runtime loads: a folder of graphs over one weight file."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import ml_dtypes
import numpy as np


class Device(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


class Layout(StrEnum):
    PAGED = "paged"
    DENSE = "dense"


class FloatType(StrEnum):
    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"

    @property
    def dtype(self) -> np.dtype[np.generic]:
        scalars: dict[str, type[np.generic]] = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
        return np.dtype(scalars[self])


class Precision(StrEnum):
    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"


PRECISIONS = {Device.CPU: (Precision.INT8, Precision.FP32), Device.CUDA: (Precision.BF16, Precision.FP16)}


@dataclass(frozen=True)
class Target:
    """What a checkpoint is compiled for."""

    device: Device
    precision: Precision

    @property
    def activations(self) -> FloatType:
        return FloatType.FP32 if self.precision is Precision.INT8 else FloatType(self.precision)

    @property
    def block_size(self) -> int:
        """With CUDA blocks under 256 tokens, prefill would gather a dense copy of the cache."""
        return 256 if self.device is Device.CUDA else 16

    def kv_types(self, layout: Layout) -> tuple[FloatType, ...]:
        """The cache types that the layout's attention kernel takes, the default first."""
        if self.device is Device.CUDA or layout is Layout.DENSE:
            return (self.activations,)
        if self.precision is Precision.FP32:
            return (FloatType.FP32, FloatType.FP16, FloatType.BF16)
        return (FloatType.FP16, FloatType.FP32, FloatType.BF16)


@dataclass(frozen=True)
class ModelShape:
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    vocab_size: int
    context_length: int

    def kv_bytes_per_token(self, kv_type: FloatType) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_size * kv_type.dtype.itemsize


@dataclass(frozen=True)
class CompiledModel:
    folder: Path
    target: Target
    shape: ModelShape
    fingerprint: str

    def graph(self, layout: Layout, kv_type: FloatType) -> Path:
        return self.folder / graph_name(layout, kv_type)


def graph_name(layout: Layout, kv_type: FloatType) -> str:
    return f"{layout}-{kv_type}.onnx"
