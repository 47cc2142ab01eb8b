"""Our GPU kernels, in Triton, and the operator that launches them from an ONNX Runtime graph."""

from enum import StrEnum


class Kernel(StrEnum):
    """What a GPU may use in place of ONNX Runtime's default operator."""

    ATTENTION = "our attention"
    RECURRENT = "our recurrent layers"
    FP8_MATMUL = "our fp8 matmul"
    CUDNN_ATTENTION = "cuDNN's attention"


Kernels = frozenset[Kernel]
