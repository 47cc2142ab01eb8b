"""Tiny quantized checkpoints, each beside a plain one with its dequantized weights."""

import json
import shutil

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.models import write_family, write_tiny_model

SIZES = {"hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 4096}


def write_pair(folder, quantize, settings, family=None):
    """`quantize` turns a matrix into its dequantized values and the arrays to store. Returns both folders."""
    plain = write_family(folder / "plain", family, **SIZES) if family else write_tiny_model(folder / "plain", **SIZES)
    weights, stored = load_file(plain / "model.safetensors"), {}
    for name, values in weights.items():
        parts = {"weight": values}
        if name.endswith("_proj.weight"):
            weights[name], parts = quantize(values)
        else:  # so that only the quantized matrices could lose anything
            weights[name] = parts["weight"] = values if values.ndim == 1 else on_the_int8_grid(values)
        stored |= {
            name.removesuffix("weight") + key if name.endswith("weight") else name: np.ascontiguousarray(part)
            for key, part in parts.items()
        }
    save_file(
        {k: np.ascontiguousarray(v, np.float32) for k, v in weights.items()},
        plain / "model.safetensors",
        {"format": "pt"},
    )
    return with_weights(shutil.copytree(plain, folder / "quantized"), stored, settings), plain


def with_weights(folder, arrays, settings):
    save_file(arrays, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def on_the_int8_grid(values):
    blocks = values.reshape(-1, 32)
    step = np.abs(blocks).max(axis=1, keepdims=True) / 127
    return (np.rint(blocks / step) * step).reshape(values.shape)


def asymmetric(values, bits, groups):
    """Returns the dequantized values, and codes, zero points and scales with inputs before outputs."""
    top, columns = 2**bits - 1, [values[:, groups == group] for group in range(groups.max() + 1)]
    scales = np.array([(np.ptp(part, axis=1) / top) for part in columns], np.float16)
    zeros = np.rint(np.array([-part.min(axis=1) for part in columns]) / scales).clip(0, top).astype(np.int64)
    codes = (np.rint(values.T / scales[groups]) + zeros[groups]).clip(0, top).astype(np.int64)
    return ((codes - zeros[groups]) * scales[groups].astype(np.float32)).T, codes, zeros, scales


def words(fields, bits):
    """Packs each row into int32, lowest bits first."""
    numbers = (sum(int(field) << bits * place for place, field in enumerate(row)) for row in fields)
    return np.array([np.frombuffer(n.to_bytes(fields.shape[1] * bits // 8, "little"), np.int32) for n in numbers])


def awq(group_size):
    def quantize(values):
        exact, codes, zeros, scales = asymmetric(values, 4, np.arange(values.shape[1]) // group_size)
        order = (np.arange(0, len(values), 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
        return exact, {"qweight": words(codes[:, order], 4), "qzeros": words(zeros[:, order], 4), "scales": scales}

    return quantize, {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM", "zero_point": True}


def gptq(bits, group_size, *, desc_act=False, version="gptq"):
    def quantize(values):
        groups = np.arange(width := values.shape[1]) // (group_size if group_size > 0 else width)
        groups = np.random.default_rng(len(values)).permutation(groups) if desc_act else groups
        exact, codes, zeros, scales = asymmetric(values, bits, groups)
        assert zeros.all() or version != "gptq"  # the makers differ in how they store a 0
        stored = {"qweight": words(codes.T, bits).T, "qzeros": words(zeros - (version == "gptq"), bits)}
        return exact, stored | {"scales": scales, "g_idx": groups.astype(np.int32)}

    settings = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "checkpoint_format": version}
    return quantize, {"quant_method": "gptq", **settings}


PACKINGS = {
    "awq": awq(128),
    "awq in groups of 16": awq(16),
    "gptq": gptq(4, 64),
    "gptq in activation order": gptq(4, 32, desc_act=True),
    "gptq v2 in 8 bits": gptq(8, -1, version="gptq_v2"),
    "gptq in 3 bits": gptq(3, 128),
    "gptq in 2 bits": gptq(2, 32),
}


def compressed_tensors(weights, form):
    """Packs with whichever version of that library is first on the path."""
    import torch
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments, format=form)

    def quantize(values):
        weight = torch.tensor(values)
        shape = {"tensor": (1, -1), "channel": (len(weight), 1, -1), "group": (len(weight), -1, arguments.group_size)}
        groups = weight.reshape(shape[weights["strategy"]])
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        stored = BaseCompressor.get_value_from_registry(form).compress(state, scheme)
        as_numpy = {
            k: v.float().numpy().astype(ml_dtypes.float8_e4m3fn) if v.dtype is torch.float8_e4m3fn else v.numpy()
            for k, v in stored.items()
        }
        return fake_quantize(weight, scale, zero, arguments).numpy(), as_numpy

    settings = {"quant_method": "compressed-tensors", "format": form}
    return quantize, settings | {"config_groups": {"all": scheme.model_dump(mode="json")}}
