"""The external-data file that all of a model's graphs share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import NDArray

from warmturn_server.errors import StartupError
from warmturn_server.models.compiled_model import WEIGHTS_FILE, Device, FloatType
from warmturn_server.models.compiler import quantize
from warmturn_server.models.formats.tensors import Codes, Packing, Tensor
from warmturn_server.util.progress import Advance

_ALIGNMENT = 4096  # lets the runtime map each tensor instead of copying it


class QuantizedWeight(NamedTuple):
    """The initializers of a quantized matrix."""

    packing: Packing
    qweight: onnx.TensorProto  # [rows, groups, bytes of a group]
    scales: onnx.TensorProto  # [rows, groups]
    offsets: onnx.TensorProto | None


def packing_for(tensor: Tensor, bits: int, device: Device) -> Packing:
    """Returns a tensor's own packing, unless it has none or `bits` asks for a narrower one.

    On the CPU, int4 has offsets. On CUDA they would cost each matmul two more kernels.
    """
    if tensor.packing and tensor.packing.bits <= bits and not tensor.packing.fp8_group:
        return tensor.packing
    return Packing(bits, has_offsets=bits == 4 and device is Device.CPU and not tensor.shape[-1] % quantize.BLOCK_SIZE)


class WeightFile:
    """Writes each named weight once, piece by piece, however many graphs ask for it."""

    def __init__(self, file: BinaryIO, on_read: Advance) -> None:
        """`on_read` is given counts of weights."""
        self._file = file
        self._on_read = on_read
        self._written: dict[str, onnx.TensorProto] = {}

    def computed(self, name: str, compute: Callable[[], NDArray[Any]], float_type: FloatType) -> onnx.TensorProto:
        """Writes the array that `compute` returns, unless it is written already."""
        if name not in self._written:
            array = compute()
            self._write(name, array.shape, float_type.dtype, [_narrow(name, array, float_type)])
        return self._written[name]

    def floats(self, parts: Sequence[Tensor], float_type: FloatType) -> onnx.TensorProto:
        """Writes `parts` as floats, stacked along their first axis."""
        name, num_rows = _stacked(parts)
        if name not in self._written:
            pieces = (_narrow(name, piece, float_type) for piece in self._read(parts))
            self._write(name, (num_rows, *parts[0].shape[1:]), float_type.dtype, pieces)
        return self._written[name]

    def quantized(self, parts: Sequence[Tensor], packing: Packing, scale_type: FloatType) -> QuantizedWeight:
        """Writes `parts`, stacked. Those that have this packing keep their codes, and the others are quantized."""
        name, num_rows = _stacked(parts)
        scales: list[NDArray[Any]] = []
        offsets: list[NDArray[Any]] = []

        def qweight(part: Tensor) -> Iterator[NDArray[np.uint8]]:
            if part.packing == packing or packing.has_offsets:
                for codes in part.code_pieces() if part.packing == packing else _with_offsets(part):
                    scales.append(_narrow(name, codes.scales, scale_type))
                    offsets.extend([_narrow(name, codes.offsets, scale_type)] if packing.has_offsets else [])
                    yield quantize.pack(codes.codes, packing.stored_bits)
                    self._on_read(codes.codes.size)
                return
            for piece in self._read([part]):
                _check_range(name, piece, scale_type)
                piece_qweight, piece_scales = quantize.quantize(piece, packing.bits, scale_type)
                scales.append(piece_scales)
                yield piece_qweight

        if f"{name}.levels" not in self._written:
            shape = num_rows, -(-parts[0].shape[1] // packing.group_size)
            pieces = (piece for part in parts for piece in qweight(part))
            group_bytes = packing.group_size * packing.stored_bits // 8
            self._write(f"{name}.levels", (*shape, group_bytes), np.dtype(np.uint8), pieces)
            self._write(f"{name}.scales", shape, scale_type.dtype, scales)
            if packing.has_offsets:
                self._write(f"{name}.offsets", shape, scale_type.dtype, offsets)
        written = self._written
        return QuantizedWeight(
            packing, written[f"{name}.levels"], written[f"{name}.scales"], written.get(f"{name}.offsets")
        )

    def fp8(self, parts: Sequence[Tensor], packing: Packing) -> tuple[onnx.TensorProto, onnx.TensorProto]:
        """Writes `parts`, stacked, as codes and scales. Those that have this packing keep their values."""
        (name, num_rows), width = _stacked(parts), parts[0].shape[1]
        scales: list[NDArray[Any]] = []

        def pieces() -> Iterator[NDArray[Any]]:
            for part in parts:
                for piece in part.code_pieces() if part.packing == packing else map(quantize.to_fp8, part.pieces()):
                    scales.append(piece.scales)
                    yield piece.codes
                    self._on_read(piece.codes.size)

        if f"{name}.codes" not in self._written:
            self._write(f"{name}.codes", (num_rows, width), np.dtype(ml_dtypes.float8_e4m3fn), pieces())
            self._write(f"{name}.scales", (num_rows, width // packing.fp8_group), np.dtype(np.float32), scales)
        return self._written[f"{name}.codes"], self._written[f"{name}.scales"]

    def _read(self, parts: Sequence[Tensor]) -> Iterator[NDArray[np.float32]]:
        for part in parts:
            for piece in part.pieces():
                yield piece
                self._on_read(piece.size)

    def _write(self, name: str, shape: Sequence[int], dtype: np.dtype[Any], pieces: Iterable[NDArray[Any]]) -> None:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset = self._file.tell()
        for piece in pieces:
            self._file.write(piece.tobytes())
        tensor = onnx.TensorProto(name=name, dims=shape, data_type=onnx.helper.np_dtype_to_tensor_dtype(dtype))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": WEIGHTS_FILE, "offset": offset, "length": self._file.tell() - offset}.items():
            tensor.external_data.add(key=key, value=str(value))
        self._written[name] = tensor


def _with_offsets(matrix: Tensor) -> Iterator[Codes]:
    importance = quantize.column_importance(matrix)
    return (quantize.quantize_with_offsets(piece, importance) for piece in matrix.pieces())


def _stacked(parts: Sequence[Tensor]) -> tuple[str, int]:
    return "+".join(part.label for part in parts), sum(part.shape[0] for part in parts)


def _check_range(name: str, piece: NDArray[np.float32], float_type: FloatType) -> None:
    if float_type is FloatType.FP16 and np.abs(piece).max() > np.finfo(np.float16).max:
        raise StartupError(f"{name} has values beyond the range of fp16: use --precision bf16")


def _narrow(name: str, piece: NDArray[np.float32], float_type: FloatType) -> NDArray[Any]:
    _check_range(name, piece, float_type)
    return piece.astype(float_type.dtype, copy=False)
