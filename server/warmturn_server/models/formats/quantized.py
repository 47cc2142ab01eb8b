"""Turns a checkpoint's arrays into tensors: plain floats, AWQ, GPTQ, compressed-tensors, FP8 and MXFP4."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.config import Config
from warmturn_server.models.formats.checkpoint import Tensors
from warmturn_server.models.formats.tensors import Codes, FileArray, Floats, Indices, Packing, Piece, Tensor

Rows = Callable[[Indices], NDArray[Any]]

_METHODS = ("awq", "gptq", "compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4")
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_FLOATS, _FP8 = ("F32", "F16", "BF16"), ("F8_E4M3", "F8_E5M2")
_SCALES = (*_FLOATS, "F8_E8M0")
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # of eight columns, among the nibbles of their word
_DOUBLED_FP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)


def settings(config: Config) -> Config:
    """Returns config.json's quantization_config, or raises if it is of a kind that is not supported."""
    own = config.text_model().section("quantization_config")
    if not own.values:
        return own
    if (method := own.get("quant_method")) not in _METHODS:
        raise StartupError(
            f"config.json: the quantization method {quoted(method)} is not supported, only {', '.join(_METHODS)}"
        )
    if method in ("awq", "gptq"):
        own = Config({key: value.lower() if isinstance(value, str) else value for key, value in own.values.items()})
        for key in ("version", "checkpoint_format", "format") if method == "awq" else ("checkpoint_format", "format"):
            own.require(key, *(["gemm"] if method == "awq" else ["gptq", "gptq_v2"]))
        own.require("bits", *([4] if method == "awq" else [4, 2, 3, 8]))
    if method == "compressed-tensors":
        own.require("format", *_COMPRESSED_FORMATS, "dense")
        own.section("sparsity_config").require("format", "dense")
        for name in (groups := own.section("config_groups")).values:
            groups.section(name).require("format", *_COMPRESSED_FORMATS, "dense")
        if own.get("transform_config"):
            raise StartupError("config.json: a transform_config, which rotates activations, is not supported")
    return own


def open_tensors(arrays: Mapping[str, FileArray], quantization: Config) -> Tensors:
    """Returns a function that opens each tensor. A quantized one is under the name that its floats would have."""
    tensors: dict[str, Callable[[], Tensor]] = {}
    for name, array in arrays.items():
        parts, module = _Parts(arrays, array, quantization), name.rpartition(".")[0]
        if name.endswith(".qweight"):
            reader = parts.awq if quantization.get("quant_method") == "awq" else parts.gptq
            tensors[f"{module}.weight"] = partial(reader, module)
        elif name.endswith(".weight_packed") or (array.stored_as == "I8" and f"{name}_scale" in arrays):
            tensors[f"{module}.weight"] = partial(parts.compressed, module)
        elif name.endswith("_blocks"):
            tensors[name.removesuffix("_blocks")] = partial(parts.mxfp4, name.removesuffix("_blocks"))
        else:
            tensors[name] = partial(parts.fp8, name) if array.stored_as in _FP8 else partial(plain_tensor, array)
    return tensors


def plain_tensor(array: FileArray) -> Tensor:
    """Returns an array of floats as a tensor."""
    matrix = _checked(array, _FLOATS).as_matrix()
    return Tensor(array.file, array.name, array.shape, lambda rows: matrix[rows].astype(np.float32, copy=False))


def unpack(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Splits each row of a matrix into fields of `bits`, lowest first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        fields = [data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return np.stack(fields, axis=-1).reshape(len(data), -1)
    stream = np.unpackbits(data, axis=1, count=data.shape[1] * 8 // bits * bits, bitorder="little")
    return np.packbits(stream.reshape(len(data), -1, bits), axis=2, bitorder="little")[..., 0]


@dataclass(frozen=True)
class _Parts:
    """Reads one quantized tensor from its main array and those beside it. Codes and zero points become signed."""

    arrays: Mapping[str, FileArray]
    main: FileArray
    settings: Config

    def awq(self, module: str) -> Tensor:
        width, num_words = _checked(self.main, ["I32"], None, None).shape
        scales = self._part(f"{module}.scales", _FLOATS, None, 8 * num_words)
        zeros = self._part(f"{module}.qzeros", ["I32"], scales.shape[0], num_words)

        def columns(array: FileArray, rows: Indices) -> NDArray[Any]:
            return np.asarray((array[:, rows // 8] >> (4 * _AWQ_PLACES[rows % 8]).astype(np.int32) & 15).T - 8)

        groups = self._groups(width, scales.shape[0])
        parts = partial(columns, self.main), lambda rows: scales[:, rows].T, partial(columns, zeros)
        return self._integers((8 * num_words, width), 4, groups, *parts)

    def gptq(self, module: str) -> Tensor:
        num_words, height = _checked(self.main, ["I32"], None, None).shape
        scales = self._part(f"{module}.scales", _FLOATS, None, height)
        zeros = self._part(f"{module}.qzeros", ["I32"], scales.shape[0], None)
        # From the shapes, since modules may differ.
        bits = self._bits(zeros.shape[1], height)
        width, middle = num_words * 32 // bits, 1 << (bits - 1)
        is_less_one = "gptq_v2" not in (self.settings.get("checkpoint_format"), self.settings.get("format"))

        def zero_points(rows: Indices) -> NDArray[Any]:
            words = zeros[:, rows.min() // 32 * bits : (rows.max() // 32 + 1) * bits]
            stored = unpack(words, bits)[:, rows - rows.min() // 32 * 32].T.astype(np.int16)
            return (stored + is_less_one) % (1 << bits) - middle

        def codes(rows: Indices) -> NDArray[Any]:
            return unpack(self.main[:, rows].T, bits).astype(np.int16) - middle

        groups = self._groups(width, scales.shape[0], f"{module}.g_idx")
        return self._integers((height, width), bits, groups, codes, lambda rows: scales[:, rows].T, zero_points)

    def compressed(self, module: str) -> Tensor:
        is_packed, zeros_name = self.main.stored_as != "I8", f"{module}.weight_zero_point"
        height, width = _checked(self.main, ["I32", "I8"], None, None).shape
        if is_packed:
            width = int(self._part(f"{module}.weight_shape", ["I64", "I32"], 2)[1])
        bits = self._bits(self.main.shape[1], width) if is_packed else 8
        scales = self._part(f"{module}.weight_scale", _FLOATS).as_matrix()
        if scales.shape != (1, 1):
            _checked(scales, _FLOATS, height, None)

        def signed(words: NDArray[Any]) -> NDArray[Any]:
            return unpack(words, bits).astype(np.int16) - (1 << (bits - 1))

        def codes(rows: Indices) -> NDArray[Any]:
            return signed(self.main[rows])[:, :width] if is_packed else self.main[rows]

        def zero_points(rows: Indices) -> NDArray[Any]:
            if zeros_name not in self.arrays:
                return np.zeros((len(rows), scales.shape[1]), np.int8)
            if (zeros := self._part(zeros_name, ["I8", "I32"]).as_matrix()).stored_as == "I8":
                return _checked(zeros, ["I8"], *scales.shape)[rows % scales.shape[0]]
            _checked(zeros, ["I32"], -(-height * bits // 32), scales.shape[1])
            words = zeros[rows.min() // 32 * bits : (rows.max() // 32 + 1) * bits]
            return signed(words.T)[:, rows - rows.min() // 32 * 32].T

        groups = self._groups(width, scales.shape[1], f"{module}.weight_g_idx")
        parts = codes, lambda rows: scales[rows % scales.shape[0]], zero_points
        return self._integers((height, width), bits, groups, *parts)

    def fp8(self, name: str) -> Tensor:
        """Has a scale for the whole tensor, for each row, or for each block of rows and columns."""
        suffix = "_scale_inv" if f"{name}_scale_inv" in self.arrays else "_scale"  # both multiply
        *leading, height, width = (1, 1, *self.main.shape)
        stored, count = self._part(name + suffix, _SCALES), prod(leading)
        total = prod(stored.shape)
        across = stored.shape[-1] if len(stored.shape) == len(self.main.shape) > 1 else 1
        down = total // max(1, count * across)
        block = self._block(height, down, 0), self._block(width, across, 1)
        if total != count * down * across or (down, across) != (-(-height // block[0]), -(-width // block[1])):
            raise StartupError(f"{stored.file}: {stored.name} has shape {stored.shape}, which does not fit its weight")
        values, scales = self.main.as_matrix(), replace(stored, shape=(count * down, across))

        def fetch(rows: Indices) -> Piece:
            own = scales[rows // height * down + rows % height // block[0]].astype(np.float32)
            return np.asarray(values[rows].astype(np.float32) * own[:, np.arange(width) // block[1]])

        return Tensor(self.main.file, self.main.name, self.main.shape, fetch)

    def mxfp4(self, name: str) -> Tensor:
        """gpt-oss's experts. Their floats have inputs before outputs, and their blocks the other way round."""
        count, height, num_blocks, _ = _checked(self.main, ["U8"], None, None, None, 16).shape
        exponents = self._part(f"{name}_scales", ["U8"], count, height, num_blocks).as_matrix()
        nibbles = replace(self.main, shape=(count * height, num_blocks * 16))

        def fetch(rows: Indices) -> Piece:
            return mxfp4_codes(unpack(nibbles[rows], 4), exponents[rows]).in_groups_of(16)

        return Tensor(self.main.file, name, (count, height, num_blocks * 32), fetch, Packing(6)).transposed()

    def _integers(
        self, shape: tuple[int, int], bits: int, groups: Indices, codes: Rows, scales: Rows, zero_points: Rows
    ) -> Tensor:
        """`groups` has the group of each column. With activation order those are shuffled, so columns get sorted."""
        order = np.argsort(groups, kind="stable")
        run = int(np.gcd.reduce(np.bincount(groups)))
        packing = Packing.holding(bits, run, has_offsets=bool(zero_points(np.arange(shape[0])).any()))
        packing = packing if shape[1] % 32 == 0 else None
        is_shuffled = bool(packing and (np.diff(groups) < 0).any())
        if packing and is_shuffled:
            packing = replace(packing, input_order=order.astype(np.int32).tobytes())
        wanted = groups[order][:: packing.group_size] if packing else groups

        def fetch(rows: Indices) -> Piece:
            own_codes, own_scales = codes(rows).astype(np.int8, order="C"), scales(rows).astype(np.float32)
            offsets = -own_scales * zero_points(rows).astype(np.float32)
            piece = Codes(own_codes[:, order] if is_shuffled else own_codes, own_scales[:, wanted], offsets[:, wanted])
            return piece if packing else piece.floats()

        return Tensor(self.main.file, self.main.name, shape, fetch, packing)

    def _groups(self, width: int, count: int, listed_in: str = "") -> Indices:
        if listed_in in self.arrays:
            groups = self._part(listed_in, ["I32", "I64"], width)[:].astype(np.int64)
        else:
            size = self.settings.get("group_size")
            is_usable = isinstance(size, int) and size > 0 and -(-width // size) == count
            groups = np.arange(width) // (self.settings.count("group_size") if is_usable else max(1, width // count))
        if groups.min() < 0 or groups.max() >= count:
            raise StartupError(f"{self.main.file}: the columns of {self.main.name} do not fit its {count} groups")
        return groups

    def _block(self, size: int, count: int, axis: int) -> int:
        """Returns how many of `size` rows or columns share each of `count` scales."""
        if count in (1, size):
            return size // count
        groups = self.settings.section("config_groups")
        stated = [groups.section(name).section("weights").numbers("block_structure") for name in groups.values]
        sizes = next(filter(None, [self.settings.numbers("weight_block_size"), *stated]), [128, 128])
        return max(1, int(sizes[-1 if axis else 0]))

    def _bits(self, num_words: int, num_fields: int) -> int:
        if not 2 <= (bits := num_words * 32 // max(1, num_fields)) <= 8:
            raise StartupError(f"{self.main.file}: {self.main.name} has {bits} bits, and only 2 to 8 are supported")
        return bits

    def _part(self, name: str, types: Any, *shape: int | None) -> FileArray:
        if name not in self.arrays:
            raise StartupError(f"{self.main.file}: {self.main.name} is quantized, but there is no {name}")
        return _checked(self.arrays[name], types, *shape)


def mxfp4_codes(nibbles: NDArray[np.uint8], exponents: NDArray[np.uint8]) -> Codes:
    """Returns rows of MXFP4, whose values are whole numbers once doubled."""
    scales: Floats = np.ldexp(np.float32(1), exponents.astype(np.int32) - 128)
    return Codes(_DOUBLED_FP4[nibbles], scales, np.zeros_like(scales))


def _checked(array: FileArray, types: Any, *shape: int | None) -> FileArray:
    """Returns an array after checking its type, and its shape if one is given. None stands for any size."""
    if array.stored_as not in types:
        raise StartupError(f"{array.file}: {array.name} is stored as {array.stored_as}, and not {' or '.join(types)}")
    fits = len(shape) == len(array.shape) and all(a in (None, b) for a, b in zip(shape, array.shape, strict=True))
    if (shape and not fits) or 0 in array.shape:
        raise StartupError(f"{array.file}: {array.name} has shape {array.shape}, which does not fit its weight")
    return array
