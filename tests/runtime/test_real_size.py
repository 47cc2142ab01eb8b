"""Real models' shapes on stand-in GPUs of real sizes. This proves what is launched and copied, not numbers."""

import functools
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.marks import some_in_full
from warmturn_server.gpu_check.random_models import SHAPES, compile_model
from warmturn_server.models.compiled_model import Device, Precision, Target

pytestmark = pytest.mark.integration

MIB, GIB = 1 << 20, 1 << 30
USUAL = [("75", "fp16", "runtime"), ("90", "int4", "runtime"), ("90", "fp16", "own")]
SETUPS_OF_8B = [(sm, precision, "runtime") for sm in ("75", "89", "90") for precision in ("fp16", "int8", "int4")]
SETUPS_OF_8B += [
    ("80", "bf16", "own"),
    ("90", "fp16", "own"),
    ("90", "int4", "own"),
    ("89", "fp8", "own"),
    ("89", "fp8", "runtime"),
]
# For each size of GPU, the widest precision that fits.
FITTING = {
    "llama-8b": ("bf16", "bf16", "bf16"),
    "qwen3.5-9b": ("bf16", "bf16", "bf16"),
    "qwen3.5-27b": ("int4", "fp8", "bf16"),
    "gemma4-12b": ("fp8", "bf16", "bf16"),
    "qwen3-30b-a3b": ("int4", "fp8", "bf16"),
}
CARDS = [
    (shape, precision, gib, whose)
    for shape, precisions in FITTING.items()
    for precision, gib in zip(precisions, (24, 48, 80), strict=True)
    for whose in ("own", "runtime")
]


def name_of(case):
    return "-".join(map(str, case))


@pytest.fixture(scope="module")
def run_steps(stand_in, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")

    @functools.cache
    def compiled(shape, precision):
        return compile_model(SHAPES[shape], Target(Device.CUDA, Precision(precision)), folder / f"{shape}-{precision}")

    def run(shape, precision, sm, gib, whose, *trace):
        env = os.environ | stand_in | {"FAKE_CUDA_SM": sm, "FAKE_CUDA_GIB": str(gib)}
        command = [sys.executable, "-m", "tests.fake_cuda.real_size", compiled(shape, precision), folder, whose, *trace]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert "onnxruntime" not in result.stderr
        return json.loads(result.stdout) | {"sm": sm, "precision": precision, "whose": whose}

    yield run
    shutil.rmtree(folder)  # gigabytes, which pytest would keep


@pytest.mark.full
@pytest.mark.parametrize("card", CARDS, ids=name_of)
def test_every_shape_starts_on_default_options_and_runs_its_largest_batch(run_steps, card):
    shape, precision, gib, whose = card
    report = run_steps(shape, precision, "89", gib, whose)
    assert report["used"] + report["growth"] < (gib - 0.5) * GIB
    assert report["growth"] < 256 * MIB
    assert report["captured_later"] == 0


@pytest.fixture(scope="module", params=some_in_full(SETUPS_OF_8B, USUAL), ids=name_of)
def report(request, run_steps, tmp_path_factory):
    (sm, precision, whose), trace = request.param, tmp_path_factory.mktemp("trace") / "trace"
    report = run_steps("llama-8b", precision, sm, 80, whose, trace)
    trace.unlink()
    return report


def kernels(step, word):
    return {name: grid for name, grid in step["kernels"].items() if word in name.lower()}


def test_the_kv_cache_takes_what_is_free_less_a_margin(report):
    assert report["kv_bytes"] > 50 * GIB
    assert GIB < 80 * GIB - report["used"] < 3 * GIB
    assert report["max_batch"] == 256


def test_no_order_of_steps_allocates_much_after_the_warm_up(report):
    assert report["growth"] < 256 * MIB


def test_quantized_weights_are_held_once_and_never_expanded(report):
    # With its head and embedding, which are kept wider.
    bits = {"fp16": 16, "bf16": 16, "fp8": 9.9, "int8": 8.5, "int4": 5}[report["precision"]]
    dense_copy = 2 * 131_072 * 4096 * 2 if report["sm"] == "75" else 0  # of a prompt's cache, without flash attention
    assert report["used"] - report["kv_bytes"] < 8.03e9 * bits / 8 + dense_copy + 4 * GIB
    if report["whose"] == "runtime" and report["precision"] != "fp8":  # its steps are not graphs, so kernels show
        assert not kernels(report["greedy"], "dequantize")
        assert bool(kernels(report["greedy"], "fpaintb")) == (bits < 16)
    assert report["kv_type"] == ("fp16" if report["precision"] == "fp16" or report["sm"] == "75" else "bf16")


def test_steps_are_graphs_that_were_captured_at_the_start_or_else_split_a_long_decode(report):
    if report["whose"] == "own":
        assert (report["captured"] > 0, report["captured_later"]) == (True, 0)
        assert [report[step]["graphs"] for step in ("long", "greedy", "prompt", "drafts")] == [1] * 4
        assert not kernels(report["prompt"], "own")
    else:
        assert kernels(report["long"], "reduce" if report["sm"] == "75" else "combine")
        assert max(kernels(report["long"], "split").values()) >= 128  # thread blocks, for 132 multiprocessors


def test_no_setting_copies_logits_to_the_host(report):
    with_logprobs = 4 + 4 * 41
    for settings, each in {"greedy": 4, "top-p": 4, "penalties": 4, "grammar": 4, "logprobs": with_logprobs}.items():
        assert (report[settings]["to_host"], report[settings]["waits"]) == (64 * each, 1), settings
    assert report["score"]["to_host"] == 32 * 4 * 41
    assert report["num_draft_tokens"] > 0
    assert with_logprobs < report["drafts"]["to_host"] <= 8 * with_logprobs
