"""The GPU check must reach its end on a broken GPU, fail there, and pass on a device that works."""

import os
import re
import subprocess
import sys

import pytest

from tests.gpu_check import ROOT, models, sessions
from tests.gpu_check.report import Report
from tests.gpu_check.workloads import WORKLOADS
from tests.support.server import run_server_command

pytestmark = pytest.mark.integration


def gpu_check(env, report, *options):
    command = [sys.executable, "-m", "tests.gpu_check", "--quick", "--report", report, *options]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)
    return result.returncode, report.read_text()


def test_it_runs_to_its_end_on_a_gpu_that_computes_nothing(stand_in, tmp_path):
    status, report = gpu_check(stand_in | {"FAKE_CUDA_GIB": "80"}, tmp_path / "report.md")
    comparisons, speed = report.split("## Against the CPU")[1].split("## Speed")
    assert status == 1
    assert "Stand-in GPU, compute capability 9.0, 80.0 GiB free" in report
    assert "Traceback" not in report
    assert sorted(re.findall(r"- ok: (\w+)", comparisons)) == ["compile", "write"]  # no comparison passes
    for name in ("tiny widths", "llama in fp16", "sampling", "warm equals cold"):
        assert f"- FAILED: {name}" in comparisons
    assert "FAILED" not in speed
    for workload in WORKLOADS:
        assert re.search(rf"\| {workload.name} \|.*\| [1-9]", speed)
    assert re.search(r"Finished in \d+ s: \d+ ok, \d+ failed, 0 skipped", report)


def test_it_says_why_there_is_no_gpu(stand_in, tmp_path):
    status, report = gpu_check(stand_in | {"FAKE_CUDA_NO_DEVICE": "1"}, tmp_path / "report.md")
    assert status == 1
    assert "FAILED: no GPU can be used: CUDA finds no usable GPU" in report


@pytest.mark.parametrize("layout", ["paged", pytest.param("dense", marks=pytest.mark.full)])
def test_its_session_checks_pass_on_the_cpu(tmp_path, data_dir, layout):
    model = models.write_small_model(tmp_path / "llama", "llama")
    options = "--device", "cpu", "--precision", "fp32", "--kv-cache", layout
    assert "device 0.0000, shared 0.0000, host 0.0000, disk 0.0000" in sessions.warm_equals_cold(
        model, data_dir, *options
    )
    assert "96 tokens, at most 0.0000 below" in sessions.sampling_matches_the_cpu(model, data_dir, *options)


def test_no_step_starts_after_the_time_limit(tmp_path):
    report = Report(tmp_path / "report.md", seconds=-1)
    assert not report.step("late", pytest.fail)
    assert "- skipped: late (0 s): out of time" in (tmp_path / "report.md").read_text()


@pytest.mark.full
@pytest.mark.parametrize("family", ["lfm2", "qwen3_5", "gemma4"])
def test_states_and_windows_come_back_from_every_tier_on_the_cpu(tmp_path, data_dir, family):
    model = models.write_small_model(tmp_path / family, family)
    sessions.warm_equals_cold(model, data_dir, "--device", "cpu", "--precision", "fp32", "--kv-dtype", "fp16")


@pytest.mark.full
@pytest.mark.parametrize("family", models.SMALL_FAMILIES)
def test_each_familys_comparison_runs_to_its_verdict(stand_in, tmp_path, family):
    """The stand-in computes nothing, so that is a mismatch. It has no TMA, which experts use from 9.0 on."""
    options = "--model", models.write_small_model(tmp_path / family, family), "--data-dir", tmp_path
    for precision in ("bf16", "int8"):
        result = run_server_command("check", "--precision", precision, *options, env=stand_in | {"FAKE_CUDA_SM": "89"})
        assert result.stdout.count("MISMATCH") == 3, result.stderr
