"""The GPU check must reach its end on a broken GPU, fail there, and pass on a device that works."""

import re

import pytest

from tests.support.server import run_server_command
from warmturn_server.gpu_check import sessions, steps
from warmturn_server.gpu_check.random_models import FAMILIES, SHAPES, compile_model
from warmturn_server.gpu_check.report import Report
from warmturn_server.gpu_check.run import WIDE_CASES
from warmturn_server.models.compiled_model import Device, FloatType, Precision, Target
from warmturn_server.models.compiler import manifest
from warmturn_server.runtime.cuda.card_limits import CardLimits
from warmturn_server.runtime.cuda.runner import TimedStep

pytestmark = pytest.mark.integration


def test_it_runs_to_its_end_on_a_gpu_that_computes_nothing(stand_in, tmp_path):
    result = run_server_command(
        "check-gpu", "--quick", "--report", tmp_path / "report.md", env=stand_in | {"FAKE_CUDA_GIB": "80"}
    )
    report = (tmp_path / "report.md").read_text()
    speed, comparisons = report.split("## Speed")[1].split("## Against the CPU")
    assert result.returncode == 1
    assert "Stand-in GPU, compute capability 9.0, 80.0 GiB free" in report
    assert "Traceback" not in report
    assert "- ok" not in comparisons
    wide = [f"tiny widths in fp16, {case}" for case in WIDE_CASES]
    for name in ("llama in fp16", "sampling", "warm equals cold, llama, dense", *wide):
        assert f"- FAILED: {name}" in comparisons
    assert "FAILED" not in speed
    for name in steps.STEPS:
        assert re.search(rf"{name}: [\d.]+ ms; the card's limit is [\d.]+", speed)
    assert len(re.findall(r": [1-9][\d,]* tokens a second", speed)) == 4
    assert re.search(r"Finished in \d+ s: \d+ ok, \d+ failed, 0 skipped", report)


def test_it_says_why_there_is_no_gpu(stand_in, tmp_path):
    result = run_server_command(
        "check-gpu", "--report", tmp_path / "report.md", env=stand_in | {"FAKE_CUDA_NO_DEVICE": "1"}
    )
    assert result.returncode == 1
    assert "check-gpu cannot be used: CUDA finds no usable GPU" in result.stderr


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(name, marks=pytest.mark.full) for name in ("lfm2", "qwen3_5", "gemma4"))]
)
def test_its_session_checks_pass_on_the_cpu(tmp_path, family):
    model = compile_model(FAMILIES[family], Target(Device.CPU, Precision.FP32), tmp_path / family)
    for layout, kv_type in (("paged", FloatType.FP16), ("dense", FloatType.FP32)):
        options = "--data-dir", tmp_path, "--kv-cache", layout
        assert "device 0.00" in sessions.warm_equals_cold(model, *options, load=sessions.FULL, kv_type=kv_type)
    assert "96 tokens, at most 0.0000 below" in sessions.sampling_matches_the_cpu(model, model, "--data-dir", tmp_path)


def test_a_steps_limit_is_its_bytes_or_its_arithmetic(tmp_path):
    model, _ = manifest.read(compile_model(SHAPES["tiny"], Target(Device.CUDA, Precision.FP16), tmp_path / "tiny"))
    attention, mlp, head = 256 * (512 + 256), 3 * 256 * 512, 1024 * 256
    decode, prompt = TimedStep((1,), 99), TimedStep((9,), 0)
    num_bytes = 2 * (2 * (attention + mlp) + head) + 2 * 100 * 2 * 128 * 2
    assert steps.least_seconds(steps.read_graph(model), FloatType.FP16, decode, CardLimits(1, 1e30)) == num_bytes
    # The last layer's MLP and the head see only the last token.
    flops = 2 * (9 * (2 * attention + mlp) + mlp + head) + 2 * 4 * 45 * 256
    assert steps.least_seconds(steps.read_graph(model), FloatType.FP16, prompt, CardLimits(1e30, 1)) == flops


def test_a_step_after_the_time_limit_is_skipped_and_is_no_pass(tmp_path):
    report = Report(tmp_path / "report.md", seconds=-1)
    report.step("late", pytest.fail)
    assert not report.has_passed
    assert "- skipped: late (0 s): out of time" in (tmp_path / "report.md").read_text()


def test_each_of_its_families_compiles(tmp_path):
    for family, settings in FAMILIES.items():
        folder = compile_model(settings, Target(Device.CUDA, Precision.BF16), tmp_path / family)
        assert (folder / "layers.onnx").stat().st_size, family


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_comparison_runs_to_its_verdict(stand_in, tmp_path, family):
    """The stand-in computes nothing, so that is a mismatch. It has no TMA, which experts use from 9.0 on."""
    for precision in (Precision.BF16, Precision.INT8):
        model = compile_model(FAMILIES[family], Target(Device.CUDA, precision), tmp_path / precision)
        result = run_server_command(
            "check", "--model", model, "--data-dir", tmp_path, env=stand_in | {"FAKE_CUDA_SM": "89"}
        )
        assert result.stdout.count("MISMATCH") == 4, result.stderr
