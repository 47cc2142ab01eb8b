"""Quantized checkpoints give the logits that transformers gives for their dequantized weights."""

import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support import quantizers
from tests.support.logits import compile_model, error_of_kept_weights, reference_model
from tests.support.models import write_family, write_tiny_model
from tests.support.quantized import PACKINGS, SIZES, awq, compressed_tensors, on_the_int8_grid, with_weights, write_pair
from warmturn_server.errors import StartupError
from warmturn_server.models.formats.safetensors_files import read_checkpoint

pytestmark = pytest.mark.integration

KEPT = 1e-4


def assert_loses_only_what_int8_does(quantized, plain, data_dir):
    assert error_of_kept_weights(quantized, data_dir, plain) == pytest.approx(
        error_of_kept_weights(plain, data_dir), abs=KEPT
    )


@pytest.mark.parametrize("name", PACKINGS)
def test_awq_and_gptq_keep_their_values(tmp_path, name):
    quantized, plain = write_pair(tmp_path, *PACKINGS[name])
    assert error_of_kept_weights(quantized, tmp_path, plain) < KEPT


@pytest.fixture(scope="module")
def from_makers(tmp_path_factory):
    return quantizers.write_all(tmp_path_factory.mktemp("quantized"))


@pytest.mark.parametrize("name", quantizers.CASES)
def test_what_the_makers_packed_keeps_its_values(from_makers, tmp_path, name):
    assert error_of_kept_weights(from_makers / name / "quantized", tmp_path, from_makers / name / "plain") < KEPT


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
    quantized, plain = write_pair(tmp_path, *compressed_tensors(weights, form))
    if form == "float-quantized":
        assert_loses_only_what_int8_does(quantized, plain, tmp_path)
    else:
        assert error_of_kept_weights(quantized, tmp_path, plain) < KEPT


@pytest.mark.parametrize(
    ("scheme", "is_compressed"),
    [("mixed", True), ("mixed", False), ("FP8_BLOCK", True), ("FP8_DYNAMIC", False)],
)
def test_a_whole_model_that_compressed_tensors_saved(tmp_path, scheme, is_compressed):
    """Its own loader is the reference. It rounds the weights that were saved as floats, as it runs."""
    import torch
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    def integers(bits, *targets):
        return {"targets": targets, "weights": {"num_bits": bits, "strategy": "group", "group_size": 32}}

    mixed = {"a": integers(4, "Linear"), "b": integers(8, "re:.*mlp.*"), "c": integers(3, "model.layers.1.mlp.up_proj")}
    config = QuantizationConfig(config_groups=mixed if scheme == "mixed" else {scheme: ["Linear"]}, ignore=["lm_head"])
    model, expected = reference_model(folder := write_tiny_model(tmp_path / "model", **SIZES)), {}
    apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if own := getattr(module, "quantization_scheme", None):
            down, across = module.weight_scale.shape
            blocks = module.weight.reshape(down, len(module.weight) // down, across, -1)
            scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), own.weights)
            module.weight_scale.data.copy_(scale)
            expected[f"{name}.weight"] = fake_quantize(module.weight, scale, zero, own.weights).numpy()
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=None if is_compressed else "dense")
    with torch.no_grad():
        if is_compressed:
            compressor.compress_model(model)
        model.save_pretrained(folder)
    compressor.update_config(str(folder))
    tensors = read_checkpoint(folder).tensors
    assert len(expected) == 14
    for name, values in expected.items():
        np.testing.assert_allclose(tensors[name]().read(), values, atol=1e-7, err_msg=name)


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
