"""Quantized checkpoints give the logits that transformers gives for their dequantized weights.

compressed-tensors writes its own files. AWQ's and GPTQ's tools need a GPU, so those follow their documented packing.
"""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.logits import compile_model, error_of_kept_weights
from tests.support.models import write_family, write_tiny_model
from warmturn_server.errors import StartupError

pytestmark = pytest.mark.integration

SIZES = {"hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 4096}
KEPT = 1e-4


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


def assert_loses_only_what_int8_does(quantized, plain, data_dir):
    assert error_of_kept_weights(quantized, data_dir, plain) == pytest.approx(
        error_of_kept_weights(plain, data_dir), abs=KEPT
    )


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
        stored = {"qweight": words(codes.T, bits).T, "qzeros": words((zeros - (version == "gptq")) % 2**bits, bits)}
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


@pytest.mark.parametrize("name", PACKINGS)
def test_awq_and_gptq_keep_their_values(tmp_path, name):
    quantized, plain = write_pair(tmp_path, *PACKINGS[name])
    assert error_of_kept_weights(quantized, tmp_path, plain) < KEPT


def test_awq_experts_keep_their_values(tmp_path):
    import transformers

    source = write_family(tmp_path / "source", "qwen3_moe", **SIZES)
    transformers.AutoModelForCausalLM.from_pretrained(source).save_pretrained(source)
    weights = load_file(source / "model.safetensors")
    for name in [name for name in weights if name.endswith("experts.down_proj")]:
        module = name.removesuffix("down_proj")
        for index, (both, down) in enumerate(zip(weights.pop(f"{module}gate_up_proj"), weights.pop(name), strict=True)):
            parts = zip(("gate", "up", "down"), (*np.split(both, 2), down), strict=True)
            weights |= {f"{module}{index}.{own}_proj.weight": part for own, part in parts}
    quantize, settings = awq(32)
    stored = {name: on_the_int8_grid(v) if v.ndim > 1 else v for name, v in weights.items() if "_proj" not in name}
    for name in weights.keys() - stored.keys():
        stored |= {name.removesuffix("weight") + key: part for key, part in quantize(weights[name])[1].items()}
    assert any(".experts.7.up_proj.qweight" in name for name in stored)
    assert error_of_kept_weights(with_weights(source, stored, settings), tmp_path) < KEPT


@pytest.mark.parametrize("block", [(128, 96), None], ids=["blocks", "one scale"])
def test_fp8_loads(tmp_path, block):
    def quantize(values):
        rows, columns = (
            np.arange(size) // (own or size) for size, own in zip(values.shape, block or (0, 0), strict=True)
        )
        scales = np.random.default_rng(0).uniform(0.002, 0.004, (rows[-1] + 1, columns[-1] + 1)).astype(np.float32)
        codes = (values / scales[rows][:, columns]).astype(ml_dtypes.float8_e4m3fn)
        exact = codes.astype(np.float32) * scales[rows][:, columns]
        return exact, {"weight": codes, "weight_scale_inv": scales if block else scales.reshape(())}

    quantized, plain = write_pair(tmp_path, quantize, {"quant_method": "fp8", "weight_block_size": block})
    assert_loses_only_what_int8_does(quantized, plain, tmp_path)


@pytest.mark.parametrize(
    ("weights", "form"),
    [
        ({"num_bits": 4, "strategy": "group", "group_size": 128}, "pack-quantized"),
        ({"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}, "pack-quantized"),
        ({"num_bits": 5, "strategy": "group", "group_size": 64, "symmetric": False}, "pack-quantized"),
        ({"num_bits": 8, "strategy": "channel"}, "int-quantized"),
        ({"num_bits": 8, "strategy": "tensor", "symmetric": False}, "int-quantized"),
        ({"num_bits": 8, "strategy": "channel", "type": "float"}, "float-quantized"),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_compressed_tensors(tmp_path, weights, form):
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
    quantized, plain = write_pair(
        tmp_path, quantize, settings | {"config_groups": {"all": scheme.model_dump(mode="json")}}
    )
    if form == "float-quantized":
        assert_loses_only_what_int8_does(quantized, plain, tmp_path)
    else:
        assert error_of_kept_weights(quantized, tmp_path, plain) < KEPT


def test_mxfp4_experts_keep_their_values(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain, random = write_family(tmp_path / "plain", "gpt_oss", max_position_embeddings=4096), np.random.default_rng(0)
    weights, stored = load_file(plain / "model.safetensors"), {}
    for name, values in weights.items():
        if values.ndim == 3:
            count, width, height = values.shape
            blocks = random.integers(0, 256, (count, height, width // 32, 16), np.uint8)
            scales = random.integers(120, 123, blocks.shape[:3], np.uint8)
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            exact = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32)
            weights[name] = exact.contiguous().numpy()
        else:
            weights[name] = stored[name] = on_the_int8_grid(values) if values.ndim == 2 else values
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    quantized = with_weights(shutil.copytree(plain, tmp_path / "quantized"), stored, {"quant_method": "mxfp4"})
    assert error_of_kept_weights(quantized, tmp_path, plain) < KEPT


@pytest.mark.parametrize(
    ("part", "value", "cause"),
    [
        ("scales", None, "there is no .*q_proj.scales"),
        ("scales", np.ones((2, 5), np.float16), r"q_proj.scales has shape \(2, 5\)"),
        ("g_idx", np.full(128, 9, np.int32), "do not fit its 2 groups"),
        ("qzeros", np.ones((2, 16), np.float32), "stored as F32, and not I32"),
        ("scales", np.full((2, 128), np.inf, np.float16), "NaN or infinite"),
    ],
    ids=range(5),
)
def test_a_damaged_part_is_named(tmp_path, part, value, cause):
    quantized, _ = write_pair(tmp_path, *PACKINGS["gptq"])
    arrays = load_file(path := quantized / "model.safetensors") | {f"model.layers.0.self_attn.q_proj.{part}": value}
    save_file({name: array for name, array in arrays.items() if array is not None}, path)
    with pytest.raises(StartupError, match=f"model.safetensors: .*{cause}"):
        compile_model(quantized, tmp_path, "int8")
