"""What `--precision fp8` compiles, and which checkpoints get it by default."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

from tests.support.logits import compile_model, logits_after_chunks, runner_for
from tests.support.models import write_tiny_model
from tests.support.quantized import with_weights
from warmturn_server.errors import StartupError
from warmturn_server.kv_cache.allocation import open_runner
from warmturn_server.models.compiled_model import LAYERS_GRAPH, Device, FloatType, Layout, Precision
from warmturn_server.models.compiler import nodes
from warmturn_server.models.sources import ModelChoice, open_source
from warmturn_server.runtime.devices import GpuInfo
from warmturn_server.startup import placement

A100, L4 = GpuInfo("A100", (8, 0), 13_000, ""), GpuInfo("L4", (8, 9), 13_000, "")


def fp8_checkpoint(folder, block):
    """Its output projections are left unrounded, and all such weights are exact in bf16."""
    source, random, stored = (
        write_tiny_model(folder, hidden_size=256, intermediate_size=384),
        np.random.default_rng(0),
        {},
    )
    for name, values in load_file(source / "model.safetensors").items():
        stored[name] = values.astype(ml_dtypes.bfloat16)
        if "_proj" in name and "o_proj" not in name:
            rows, columns = (np.arange(size) // (own or size) for size, own in zip(values.shape, block, strict=True))
            scales = random.uniform(0.001, 0.002, (rows[-1] + 1, columns[-1] + 1)).astype(np.float32)
            stored[name] = (values / scales[rows][:, columns]).astype(ml_dtypes.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = scales
    return with_weights(source, stored, {"quant_method": "fp8", "weight_block_size": block if all(block) else None})


def fp8_groups(model):
    stored = onnx.load(model.folder / LAYERS_GRAPH, load_external_data=False).graph.node
    return [node.matrix.fp8_group for node in map(nodes.read, stored) if isinstance(node, nodes.Linear)]


def reference_logits_of(model):
    runner = open_runner(model, Layout.DENSE, FloatType.FP32, 1 << 24, 1, is_reference=True)
    return logits_after_chunks(runner, [7], [1])  # at position 0, where the rotary tables are exact in bf16


@pytest.mark.parametrize(("block", "groups"), [((128, 128), (128, 128)), ((1, 0), (256, 384)), ((0, 0), (256, 384))])
def test_an_fp8_checkpoint_keeps_its_values(tmp_path, block, groups):
    checkpoint = fp8_checkpoint(tmp_path / "model", block)
    model = compile_model(checkpoint, tmp_path, "fp8", "cuda")
    assert fp8_groups(model) == [groups[0], 0, *groups] * 2 + [0]
    expected = logits_after_chunks(runner_for(compile_model(checkpoint, tmp_path)), [7], [1])
    np.testing.assert_allclose(reference_logits_of(model), expected, atol=1e-4)


def test_other_checkpoints_are_rounded_but_for_their_queries_keys_values_and_head(tiny_model, tmp_path):
    model = compile_model(tiny_model, tmp_path, "fp8", "cuda")
    assert fp8_groups(model) == [0, 64, 64, 80] * 2 + [0]
    expected = logits_after_chunks(runner_for(compile_model(tiny_model, tmp_path)), [7], [1])
    assert 0.005 < (reference_logits_of(model) - expected).std() / expected.std() < 0.08


def test_only_an_fp8_checkpoint_gets_fp8_by_default(tiny_model, tmp_path):
    def chosen(folder, gpu, precision=None):
        source = open_source(ModelChoice(str(folder)), tmp_path)
        target = placement.choose_target(source, Device.CUDA if gpu else Device.CPU, precision, gpu)
        return target.precision, placement.choose_kv_type(source, target, Layout.PAGED, None, gpu)

    checkpoint = fp8_checkpoint(tmp_path / "model", (128, 128))
    assert [chosen(checkpoint, gpu) for gpu in (L4, A100, None)] == [
        ("fp8", "bf16"),
        ("int8", "bf16"),
        ("int8", "fp16"),
    ]
    assert chosen(tiny_model, L4) == ("fp16", "fp16")
    with pytest.raises(StartupError, match="A100 has no fp8"):
        chosen(tiny_model, A100, Precision.FP8)
    with pytest.raises(StartupError, match="--precision fp8 does not run on cpu"):
        chosen(tiny_model, None, Precision.FP8)
