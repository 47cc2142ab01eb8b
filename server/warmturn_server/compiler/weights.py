"""The external-data file that all of a model's graphs share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import NDArray

from warmturn_server.compiled_model import FloatType
from warmturn_server.compiler import quantize
from warmturn_server.compiler.checkpoint import Tensor
from warmturn_server.errors import StartupError
from warmturn_server.progress import Advance

FILE_NAME = "weights.bin"
_ALIGNMENT = 4096  # lets the runtime map each tensor instead of copying it


class WeightFile:
    """Writes each named weight once, piece by piece, however many graphs ask for it."""

    def __init__(self, file: BinaryIO, on_read: Advance) -> None:
        self._file = file
        self._on_read = on_read
        self._written: dict[str, onnx.TensorProto] = {}

    def computed(self, name: str, compute: Callable[[], NDArray[Any]]) -> onnx.TensorProto:
        if name not in self._written:
            array = compute()
            self._write(name, array.shape, array.dtype, [array])
        return self._written[name]

    def floats(self, name: str, parts: Sequence[Tensor], float_type: FloatType) -> onnx.TensorProto:
        """`parts`, stacked along their first axis."""
        if name not in self._written:
            shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
            pieces = (_narrow(name, piece, float_type) for piece in self._read(parts))
            self._write(name, shape, float_type.dtype, pieces)
        return self._written[name]

    def int8(self, name: str, parts: Sequence[Tensor]) -> tuple[onnx.TensorProto, onnx.TensorProto]:
        """The levels and scales of `parts`, stacked along their first axis."""
        scales: list[NDArray[np.float32]] = []

        def levels() -> Iterator[NDArray[np.uint8]]:
            for piece in self._read(parts):
                piece_levels, piece_scales = quantize.quantize_int8(piece)
                scales.append(piece_scales)
                yield piece_levels

        if f"{name}.levels" not in self._written:
            shape = (sum(part.shape[0] for part in parts), quantize.num_blocks(parts[0].shape[1]), quantize.BLOCK_SIZE)
            self._write(f"{name}.levels", shape, np.dtype(np.uint8), levels())
        return self._written[f"{name}.levels"], self.computed(f"{name}.scales", lambda: np.concatenate(scales))

    def _read(self, parts: Sequence[Tensor]) -> Iterator[NDArray[np.float32]]:
        for part in parts:
            for piece in part.pieces():
                yield piece
                self._on_read(piece.size * part.float_type.dtype.itemsize)

    def _write(self, name: str, shape: Sequence[int], dtype: np.dtype[Any], pieces: Iterable[NDArray[Any]]) -> None:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset = self._file.tell()
        for piece in pieces:
            self._file.write(piece.tobytes())
        tensor = onnx.TensorProto(name=name, dims=shape, data_type=onnx.helper.np_dtype_to_tensor_dtype(dtype))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": FILE_NAME, "offset": offset, "length": self._file.tell() - offset}.items():
            tensor.external_data.add(key=key, value=str(value))
        self._written[name] = tensor


def _narrow(name: str, piece: NDArray[np.float32], float_type: FloatType) -> NDArray[Any]:
    if float_type is FloatType.FP16 and np.abs(piece).max() > np.finfo(np.float16).max:
        raise StartupError(f"{name} has values beyond the range of fp16: use --precision bf16")
    return piece.astype(float_type.dtype, copy=False)
