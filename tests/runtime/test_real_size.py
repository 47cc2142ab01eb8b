"""An 8B model's widths and depth on a stand-in GPU of 80 GiB. This proves what is launched and copied, not numbers."""

import functools
import json
import os
import subprocess
import sys

import pytest

from tests.gpu_check import models

pytestmark = pytest.mark.integration

CONFIG = models.SHAPES["8B"]
ROW_BYTES = CONFIG["vocab_size"] * 4
MIB, GIB = 1 << 20, 1 << 30
USUAL = [("75", "fp16"), ("90", "int4")]
SETUPS = [
    pytest.param((sm, precision), id=f"sm{sm}-{precision}", marks=[] if (sm, precision) in USUAL else pytest.mark.full)
    for sm in ("75", "89", "90")
    for precision in ("fp16", "int8", "int4")
]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8B")
    one_layer = models.write_llama(folder / "one-layer", CONFIG | {"num_hidden_layers": 1})

    @functools.cache
    def in_precision(precision):
        models.compile_at_full_depth(one_layer, CONFIG, precision, folder / precision)
        return folder / precision

    yield in_precision
    for path in [*folder.glob("*/*.safetensors"), *folder.glob("*/*.bin")]:  # gigabytes, which pytest would keep
        path.unlink()


@pytest.fixture(scope="module", params=SETUPS)
def report(request, stand_in, compiled, tmp_path_factory):
    sm, precision = request.param
    trace = tmp_path_factory.mktemp("trace") / "trace"
    env = os.environ | stand_in | {"FAKE_CUDA_SM": sm, "FAKE_CUDA_GIB": "80", "FAKE_CUDA_TRACE": str(trace)}
    command = [sys.executable, "-m", "tests.fake_cuda.real_size", compiled(precision), "eager"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    trace.unlink()
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout) | {"sm": sm, "precision": precision}


def kernels(step, word):
    return {name: grid for name, grid in step["kernels"].items() if word in name.lower()}


def test_the_kv_cache_takes_what_is_free_less_a_margin(report):
    assert report["kv_bytes"] > 50 * GIB
    assert GIB < 80 * GIB - report["used"] < 3 * GIB
    assert report["max_batch"] == 256


def test_no_order_of_steps_allocates_much_after_the_warm_up(report):
    assert report["growth"] < 256 * MIB


def test_quantized_weights_are_held_once_and_never_expanded(report):
    bits = {"fp16": 16, "int8": 8.5, "int4": 4.5}[report["precision"]]
    assert report["used"] - report["kv_bytes"] < 7.5e9 * bits / 8 + 4 * GIB
    assert not kernels(report["greedy"], "dequantize")
    assert bool(kernels(report["greedy"], "fpaintb")) == (bits < 16)
    assert report["kv_type"] == ("bf16" if bits < 16 and report["sm"] != "75" else "fp16")


def test_a_long_decode_is_split(report):
    assert kernels(report["long"], "reduce" if report["sm"] == "75" else "combine")
    assert max(kernels(report["long"], "split").values()) >= 128  # thread blocks, for 132 multiprocessors


def test_only_rows_that_need_logits_copy_any(report):
    for settings in ("greedy", "top-p", "all"):
        assert (report[settings]["to_host"], report[settings]["waits"]) == (64 * 4, 1)
    for settings in ("logprobs", "grammar"):
        assert report[settings]["to_host"] == 63 * 4 + ROW_BYTES
