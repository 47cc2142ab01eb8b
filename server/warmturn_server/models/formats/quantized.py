"""Turns a checkpoint's arrays into tensors: plain floats, AWQ, GPTQ, compressed-tensors, FP8 and MXFP4."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from warmturn_server.errors import StartupError
from warmturn_server.models.config import Config
from warmturn_server.models.formats import quantization_config
from warmturn_server.models.formats.checkpoint import Tensors
from warmturn_server.models.formats.tensors import FP8_MAX, Codes, FileArray, Floats, Indices, Packing, Piece, Tensor

Rows = Callable[[Indices], NDArray[Any]]

_FLOATS, _FP8 = ("F32", "F16", "BF16"), ("F8_E4M3", "F8_E5M2")
_SCALES = (*_FLOATS, "F8_E8M0")
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # of eight columns, among the nibbles of their word
_DOUBLED_FP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)
# What GPTQModel before 6.1 took from each three words of 3-bit zero points, in the belief that it was 1 from each.
_EARLY_3_BIT_ONES = np.array([0x24924924, 0x92492492, 0x49249249], np.uint32)


def open_tensors(arrays: Mapping[str, FileArray], quantization: Config) -> Tensors:
    """Returns a function that opens each tensor. A quantized one is under the name that its floats would have."""
    tensors: dict[str, Callable[[], Tensor]] = {}
    method = quantization.get("quant_method")
    for name, array in arrays.items():
        parts, module = _Parts(arrays, array, quantization), name.rpartition(".")[0]
        is_scaled = f"{name}_scale" in arrays or f"{name}_scale_inv" in arrays
        if name.endswith(".qweight") and method in ("awq", "gptq"):
            tensors[f"{module}.weight"] = partial(parts.awq if method == "awq" else parts.gptq, module)
        elif method == "compressed-tensors" and name.endswith(".weight_packed"):
            tensors[f"{module}.weight"] = partial(parts.compressed, module)
        elif method == "compressed-tensors" and name.endswith(".weight") and is_scaled:
            tensors[name] = partial(parts.compressed, module)
        elif name.endswith((".qweight", ".weight_packed")):
            raise StartupError(
                f"{array.file}: {array.name} is packed, but config.json's quantization_config does not say how"
            )
        elif name.endswith("_blocks"):
            tensors[name.removesuffix("_blocks")] = partial(parts.mxfp4, name.removesuffix("_blocks"))
        elif array.stored_as in _FP8 or (is_scaled and method in ("fp8", "fbgemm_fp8")):
            tensors[name] = partial(parts.fp8, name)
        else:
            tensors[name] = partial(plain_tensor, array)
    return tensors


def plain_tensor(array: FileArray) -> Tensor:
    """Returns an array of floats as a tensor."""
    holds_token_ids = array.name.endswith(("d2t", "token_ordering"))  # in draft heads. fp32 has them exactly
    matrix = _checked(array, ("I64", "I32") if holds_token_ids else _FLOATS).as_matrix()
    return Tensor(array.file, array.name, array.shape, lambda rows: matrix[rows].astype(np.float32, copy=False))


def unpack(words: NDArray[Any], bits: int, *, is_padded: bool = False) -> NDArray[np.uint8]:
    """Splits each row of a matrix into fields of `bits`, lowest first. If it `is_padded`, none spans two words."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        fields = [data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return np.stack(fields, axis=-1).reshape(len(data), -1)
    runs = data.reshape(-1, 4) if is_padded else data
    stream = np.unpackbits(runs, axis=1, count=runs.shape[1] * 8 // bits * bits, bitorder="little")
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

        groups = self._groups(width, scales.shape[0], self.settings)
        parts = partial(columns, self.main), lambda rows: scales[:, rows].T, partial(columns, zeros)
        return self._integers((8 * num_words, width), 4, groups, *parts)

    def gptq(self, module: str) -> Tensor:
        num_words, height = _checked(self.main, ["I32"], None, None).shape
        scales = self._part(f"{module}.scales", _FLOATS, None, height)
        zeros = self._part(f"{module}.qzeros", ["I32"], scales.shape[0], None)
        # From the shapes, since modules may differ. GPTQModel packs 5 to 7 bits in another layout.
        if (bits := zeros.shape[1] * 32 // height) not in (2, 3, 4, 8):
            raise StartupError(f"{self.main.file}: {self.main.name} has {bits} bits, and GPTQ needs 2, 3, 4 or 8 here")
        width, middle = num_words * 32 // bits, 1 << (bits - 1)
        unpack_zeros = self._gptq_unpacker(zeros[:], bits)

        def zero_points(rows: Indices) -> NDArray[Any]:
            words = zeros[:, rows.min() // 32 * bits : (rows.max() // 32 + 1) * bits]
            own = unpack_zeros(words.view(np.uint32))
            return own[:, rows - rows.min() // 32 * 32].T.astype(np.int16) - middle

        def codes(rows: Indices) -> NDArray[Any]:
            return unpack(self.main[:, rows].T, bits).astype(np.int16) - middle

        groups = self._groups(width, scales.shape[0], self.settings, f"{module}.g_idx")
        return self._integers((height, width), bits, groups, codes, lambda rows: scales[:, rows].T, zero_points)

    def compressed(self, module: str) -> Tensor:
        """Reads compressed-tensors' codes, which are packed, in int8, or floats that its loader would still round."""
        scheme = quantization_config.weight_scheme(self.settings, self.main.name.rpartition(".")[0], module)
        if scheme.get("type") == "float":
            return self.fp8(f"{module}.weight", scheme)
        bits, is_packed = scheme.count("num_bits", 8), self.main.name.endswith("_packed")
        height, width = _checked(self.main, ["I32"] if is_packed else ["I8", *_FLOATS], None, None).shape
        if is_packed:
            width = int(self._part(f"{module}.weight_shape", ["I64", "I32"], 2)[1])
        is_padded, middle = is_packed and self._is_padded(width, bits), 1 << (bits - 1)
        scales = self._part(f"{module}.weight_scale", _FLOATS).as_matrix()
        if scales.shape != (1, 1):
            _checked(scales, _FLOATS, height, None)
        groups = self._groups(width, scales.shape[1], scheme, f"{module}.weight_g_idx")

        def signed(words: NDArray[Any]) -> NDArray[Any]:
            return unpack(words, bits, is_padded=is_padded).astype(np.int16) - middle

        def codes(rows: Indices) -> NDArray[Any]:
            if self.main.stored_as not in _FLOATS:
                return signed(self.main[rows])[:, :width] if is_packed else self.main[rows]
            steps = self.main[rows] / scales[rows % scales.shape[0]][:, groups]
            steps += zero_points(rows)[:, groups].astype(steps.dtype)
            return np.asarray(np.rint(steps.astype(np.float32)).clip(-middle, middle - 1))

        def zero_points(rows: Indices) -> NDArray[Any]:
            if scheme.flag("symmetric") is not False and f"{module}.weight_zero_point" not in self.arrays:
                return np.zeros((len(rows), scales.shape[1]), np.int8)
            if (zeros := self._part(f"{module}.weight_zero_point", ["I8", "I32"]).as_matrix()).stored_as == "I8":
                return _checked(zeros, ["I8"], *scales.shape)[rows % scales.shape[0]]
            _checked(zeros, ["I32"], _num_words(height, bits, is_padded), scales.shape[1])
            run, run_words = (32 // bits, 1) if is_padded else (32, bits)  # fields that fill whole words
            words = zeros[rows.min() // run * run_words : (rows.max() // run + 1) * run_words]
            return signed(words.T)[:, rows - rows.min() // run * run].T

        parts = codes, lambda rows: scales[rows % scales.shape[0]], zero_points
        return self._integers((height, width), bits, groups, *parts)

    def fp8(self, name: str, scheme: Config | None = None) -> Tensor:
        """Reads FP8 with a scale for the whole tensor, for each row, or for each block of rows and columns."""
        suffix = "_scale_inv" if f"{name}_scale_inv" in self.arrays else "_scale"
        # Either name is a multiplier, except in GPTQModel's files.
        apply = np.divide if self.settings.get("weight_scale_semantics") == "inverse" else np.multiply
        *leading, height, width = (1, 1, *_checked(self.main, (*_FP8, *_FLOATS)).shape)
        stored, count = self._part(name + suffix, _SCALES), prod(leading)
        total = prod(stored.shape)
        across = stored.shape[-1] if len(stored.shape) == len(self.main.shape) > 1 else 1
        down = total // max(1, count * across)
        stated = scheme.numbers("block_structure") if scheme else self.settings.numbers("weight_block_size")
        if scheme and scheme.get("strategy") == "group":
            stated = [1, scheme.count("group_size")]
        block = _block(height, down, (stated or [128])[0]), _block(width, across, (stated or [128])[-1])
        if total != count * down * across or (down, across) != (-(-height // block[0]), -(-width // block[1])):
            raise StartupError(f"{stored.file}: {stored.name} has shape {stored.shape}, which does not fit its weight")
        values, scales = self.main.as_matrix(), replace(stored, shape=(count * down, across))
        group = min(block[1], width)
        has_tiles = group == width or (group >= 32 and group.bit_count() == 1 and width % group == 0)
        packing = Packing(8, fp8_group=group) if values.stored_as == "F8_E4M3" and has_tiles else None

        def fetch(rows: Indices) -> Piece:
            by_group, codes = scales[rows // height * down + rows % height // block[0]], values[rows]
            if packing:
                factors = apply(np.float32(1), by_group.astype(np.float32))
                return Codes(codes, factors, np.zeros_like(factors))
            own = by_group[:, np.arange(width) // block[1]]
            if scheme and values.stored_as in _FLOATS:  # saved before it was rounded
                codes = (codes / own).astype(np.float32).clip(-FP8_MAX, FP8_MAX).astype(ml_dtypes.float8_e4m3fn)
            return np.asarray(apply(codes.astype(np.float32), own.astype(np.float32)))

        return Tensor(self.main.file, self.main.name, self.main.shape, fetch, packing)

    def mxfp4(self, name: str) -> Tensor:
        """Reads gpt-oss's MXFP4 experts, transposed to (experts, inputs, outputs) as its float checkpoints are."""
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

    def _groups(self, width: int, count: int, settings: Config, listed_in: str = "") -> Indices:
        if listed_in in self.arrays:
            groups = self._part(listed_in, ["I32", "I64"], width)[:].astype(np.int64)
        else:
            size = settings.get("group_size")
            is_usable = isinstance(size, int) and size > 0 and -(-width // size) == count
            groups = np.arange(width) // (settings.count("group_size") if is_usable else max(1, width // count))
        if groups.min() < 0 or groups.max() >= count:
            raise StartupError(f"{self.main.file}: the columns of {self.main.name} do not fit its {count} groups")
        return groups

    def _is_padded(self, width: int, bits: int) -> bool:
        """Returns whether each word holds `32 // bits` codes, as compressed-tensors had them up to its 0.17.1."""
        fits = [is_padded for is_padded in (False, True) if _num_words(width, bits, is_padded) == self.main.shape[1]]
        if not fits or (len(fits) == 2 and 32 % bits):
            problem = "is too narrow to tell how it packs" if fits else "does not hold"
            raise StartupError(f"{self.main.file}: {self.main.name} {problem} rows of {width} weights in {bits} bits")
        return fits[0]

    def _gptq_unpacker(self, zeros: NDArray[Any], bits: int) -> Callable[[NDArray[Any]], NDArray[Any]]:
        """Returns what unpacks runs of these zero points. GPTQ's first version stores them less one, in three ways."""
        stored, top = unpack(zeros, bits), (1 << bits) - 1
        # A symmetric zero point is the middle, so this finds the second version where it is labelled as the first.
        is_middle = self.settings.get("sym") and (stored == 1 << (bits - 1)).all()
        if is_middle or "gptq_v2" in (self.settings.get("checkpoint_format"), self.settings.get("format")):
            return partial(unpack, bits=bits)
        version = quantization_config.gptqmodel_version(self.settings)
        if bits == 3 and version and version < (6, 1):
            return lambda words: unpack(words + np.resize(_EARLY_3_BIT_ONES, words.shape[1]), bits)
        # AutoGPTQ takes 1 from each field, and a -1 then fills the rest of its word with ones.
        if bits == 3 or (not version and (np.diff((stored == top).reshape(-1, 32 // bits).astype(np.int8)) >= 0).all()):
            return lambda words: unpack(words, bits) + 1 & top
        # GPTQModel subtracts from the whole word, so a zero point of 0 has borrowed from the next.
        return lambda words: unpack(words + np.uint32(0xFFFFFFFF // top), bits)

    def _part(self, name: str, types: Any, *shape: int | None) -> FileArray:
        if name not in self.arrays:
            raise StartupError(f"{self.main.file}: {self.main.name} is quantized, but there is no {name}")
        return _checked(self.arrays[name], types, *shape)


def mxfp4_codes(nibbles: NDArray[np.uint8], exponents: NDArray[np.uint8]) -> Codes:
    """Returns rows of MXFP4, whose values are whole numbers once doubled."""
    scales: Floats = np.ldexp(np.float32(1), exponents.astype(np.int32) - 128)
    return Codes(_DOUBLED_FP4[nibbles], scales, np.zeros_like(scales))


def _block(size: int, count: int, stated: float) -> int:
    """Returns how many of `size` rows or columns share each of `count` scales."""
    return size // count if count in (1, size) else max(1, int(stated))


def _num_words(num_fields: int, bits: int, is_padded: bool) -> int:
    return -(-num_fields // (32 // bits)) if is_padded else -(-num_fields * bits // 32)


def _checked(array: FileArray, types: Any, *shape: int | None) -> FileArray:
    """Returns an array after checking its type, and its shape if one is given. None stands for any size."""
    if array.stored_as not in types:
        raise StartupError(f"{array.file}: {array.name} is stored as {array.stored_as}, and not {' or '.join(types)}")
    fits = len(shape) == len(array.shape) and all(a in (None, b) for a, b in zip(shape, array.shape, strict=True))
    if (shape and not fits) or 0 in array.shape:
        raise StartupError(f"{array.file}: {array.name} has shape {array.shape}, which does not fit its weight")
    return array
