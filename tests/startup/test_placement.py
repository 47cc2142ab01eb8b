"""The precision and cache type that a model gets on each kind of GPU."""

import pytest

from tests.support.server import run_server_command
from warmturn_server.errors import StartupError
from warmturn_server.models.compiled_model import Device, FloatType, Layout, Precision
from warmturn_server.models.sources import ModelChoice, open_source
from warmturn_server.runtime.devices import GpuInfo
from warmturn_server.startup import placement

OLD, NEW = GpuInfo("T4", (7, 5), 13_000, 13_000), GpuInfo("L4", (8, 9), 13_000, 13_000)


def served_type(folder, data_dir, gpu, precision=None, layout="paged", kv_type=None):
    source = open_source(ModelChoice(str(folder)), data_dir)
    target = placement.choose_target(source, Device.CUDA if gpu else Device.CPU, precision, gpu)
    chosen = placement.choose_kv_type(source, target, Layout(layout), kv_type, gpu)
    placement.refuse_overflow(source, target.compute_type(chosen), gpu)
    return chosen


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_gemma_gets_bf16_or_is_refused(families, data_dir, family):
    for precision in (None, Precision.INT4):  # the checkpoint is in fp32
        assert served_type(families[family], data_dir, NEW, precision) is FloatType.BF16
    for precision in (None, Precision.FP16, Precision.INT8):
        with pytest.raises(StartupError, match=f"{family} is a Gemma model.*T4 has no bf16, so use --device cpu"):
            served_type(families[family], data_dir, OLD, precision)
    for options in (
        (Precision.FP16,),
        (Precision.INT8, "dense"),
        (Precision.INT8, "paged", FloatType.FP16),
        (Precision.FP16, "paged", FloatType.FP8),
    ):
        with pytest.raises(StartupError, match="overflow fp16: use --precision bf16"):
            served_type(families[family], data_dir, NEW, *options)


def test_other_models_and_the_cpus_cache_keep_fp16(families, data_dir):
    assert served_type(families["llama"], data_dir, OLD) is FloatType.FP16
    assert served_type(families["gemma3"], data_dir, None) is FloatType.FP16


def test_a_server_refuses_a_compiled_gemma_on_an_old_gpu(stand_in, families, tmp_path):
    options = "--device", "cuda", "--data-dir", tmp_path
    arguments = "--model", families["gemma3"], "--precision", "int8", "--output", tmp_path / "out"
    assert run_server_command("compile", *options, *arguments).returncode == 0
    arguments = "--listen", "127.0.0.1:0", "--model", tmp_path / "out"
    result = run_server_command("serve", *options, *arguments, env=stand_in | {"FAKE_CUDA_SM": "75"})
    assert "gemma3 is a Gemma model, whose activations can overflow fp16" in result.stderr
