"""The CUDA backend's own launches and graph replays, in Triton's interpreter. This is arithmetic, not a GPU."""

import json
import os
import pickle
import subprocess
import sys
import zlib
from collections import Counter

import numpy as np
import pytest

from tests.fake_cuda.logits import SEQUENCES, STEP_ENDS
from tests.support.logits import reference_logits
from tests.support.marks import some_in_full
from tests.support.models import FAMILIES, letters_only
from tests.support.server import Server
from warmturn_server.gpu_check import random_models, sessions
from warmturn_server.models.compiled_model import Device, FloatType, Precision, Target
from warmturn_server.startup.device_check import compare_logits

# Between them: windows, sinks, partial rotary, head norms, shared caches, both kinds of state, and experts.
USUAL = "gemma4", "gpt_oss", "lfm2", "nemotron_h", "qwen3_5"
OUR_KERNELS = "--skip-device-check", "--kernels", "own", "--max-batch", 4
IN_GRAPHS = *OUR_KERNELS, "--cuda-graphs", "--prefill-chunk", 320


def run(env, module, *arguments):
    command = [sys.executable, "-m", f"tests.fake_cuda.{module}", *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def logit_error(env, tmp_path, setup, model):
    """Returns the worst step's error against transformers, and how the steps were launched."""
    run(env | {"FAKE_CUDA_GRAPH_LOG": str(tmp_path / "runs")}, "logits", tmp_path, tmp_path / "logits", setup, model)
    (actual,) = pickle.loads((tmp_path / "logits").read_bytes())
    rows = [reference_logits(model, own)[np.subtract(ends, 1)] for own, ends in zip(SEQUENCES, STEP_ENDS, strict=True)]
    return compare_logits(None, np.concatenate(rows), actual).logit_error, Counter(
        (tmp_path / "runs").read_text().split()
    )


@pytest.mark.parametrize("family", some_in_full(FAMILIES, USUAL))
def test_our_kernels_match_transformers_in_graph_replays(interpreter, families, tmp_path, family):
    error, runs = logit_error(interpreter, tmp_path, "fp16,fp16,own,graphs", families[family])
    assert error < 0.01
    assert (runs["replay"], runs["eager"]) == (len(STEP_ENDS[0]), 0)


@pytest.mark.parametrize("family", some_in_full(FAMILIES, ["gemma4", "qwen3_5"]))
def test_the_runtimes_operators_are_fed_rightly_in_graph_replays(interpreter, families, tmp_path, family):
    error, runs = logit_error(interpreter, tmp_path, "fp16,fp16,runtime,graphs", families[family])
    assert error < 0.01
    assert (runs["replay"], runs["eager"]) == (3, 4)  # only steps that decode have graphs


@pytest.mark.parametrize(
    ("family", "setup", "limit"),
    [
        ("lfm2", "int8,bf16,own,eager", 0.1),
        pytest.param("qwen3_5", "bf16,bf16,own,eager", 0.06, marks=pytest.mark.full),
        pytest.param("gemma4", "bf16,fp8,own,graphs", 0.08, marks=pytest.mark.full),
        pytest.param("qwen2", "fp8,bf16,own,graphs", 0.2, marks=pytest.mark.full),
        pytest.param("qwen2", "fp8,bf16,runtime,graphs", 0.2, marks=pytest.mark.full),
    ],
)
def test_other_precisions_match_transformers(interpreter, families, tmp_path, family, setup, limit):
    assert logit_error(interpreter, tmp_path, setup, families[family])[0] < limit


def test_fp8_kernels_round_and_multiply_as_numpy_does(interpreter):
    errors = json.loads(run(interpreter, "fp8_cases"))
    assert len(errors) == 9
    assert max(errors.values()) < 0.005, errors  # the rounding of their results to bf16


@pytest.mark.full
@pytest.mark.parametrize("family", [*random_models.FAMILIES, "llama in fp8", "gemma4 in fp8"])
def test_warm_equals_cold(interpreter, tmp_path, monkeypatch, family):
    for name, value in (interpreter | {"FAKE_CUDA_GRAPH_LOG": str(tmp_path / "runs")}).items():
        monkeypatch.setenv(name, value)
    family, _, kv_type = family.partition(" in ")
    target = Target(Device.CUDA, Precision.BF16 if family.startswith("gemma") else Precision.FP16)
    model = random_models.compile_model(random_models.FAMILIES[family], target, tmp_path / "model")
    sessions.warm_equals_cold(
        model,
        "--data-dir",
        tmp_path,
        *IN_GRAPHS,
        load=sessions.BRIEF,
        kv_type=FloatType(kv_type) if kv_type else None,
    )
    runs = (tmp_path / "runs").read_text().split()
    assert set(runs[runs.index("replay") :]) == {"replay"}


@pytest.mark.full
def test_the_sampling_check_passes_against_a_cpu_server(interpreter, tmp_path, monkeypatch):
    for name, value in interpreter.items():
        monkeypatch.setenv(name, value)
    model, reference = (
        random_models.compile_model(random_models.FAMILIES["llama"], target, tmp_path / target.device)
        for target in (Target(Device.CUDA, Precision.FP16), Target(Device.CPU, Precision.FP32))
    )
    assert "96 tokens" in sessions.sampling_matches_the_cpu(model, reference, "--data-dir", tmp_path, *IN_GRAPHS)


def test_an_imported_fp8_cache_with_a_scale_that_is_no_number_is_left_out(interpreter, tiny_model, data_dir):
    options = *OUR_KERNELS, "--no-cuda-graphs", "--prefill-chunk", 32, "--kv-dtype", "fp8", "--kv-memory", "1MiB"
    with Server(tiny_model, data_dir, *options, env=interpreter) as server:
        session = server.client.create_session(system_prompt="Hi")
        lines, data = session.export(), session.export(include_cache=True)
        session.delete()
        damaged = data[len(lines) : -6] + b"\xc0\x7f"  # a block ends in its scales
        for file, miss in ((data, None), (lines + damaged + zlib.crc32(damaged).to_bytes(4), "corrupt")):
            copy = server.client.import_session(file)
            assert copy.imported.cache_miss == miss
            copy.delete()


def test_a_server_answers_as_the_cpu_does_with_every_setting(interpreter, tiny_model, data_dir, client):
    def converse(server):
        few = {"token_bias": {97: 50, 98: 49}, "temperature": 1, "seed": 3}
        session = server.create_session(max_tokens=8, frequency_penalty=0.2, top_logprobs=2, **few)
        replies = [session.generate("ab" * 9, **more).result() for more in ({}, {"regex": "(aab){2}"})]
        logprobs = [token.chosen.logprob for reply in replies for token in reply.logprobs]
        return [reply.ids for reply in replies], [*logprobs, *server.score("abab", context="ba").logprobs]

    with Server(tiny_model, data_dir, *IN_GRAPHS, "--kv-memory", "1MiB", "--speculate", 3, env=interpreter) as server:
        (actual, actual_logprobs), (expected, expected_logprobs) = converse(server.client), converse(client)
    assert actual == expected
    np.testing.assert_allclose(actual_logprobs, expected_logprobs, atol=0.02)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, "kernels: our attention, and otherwise"),
        (
            {"FAKE_CUDA_FAULT": "attention.merge:wrong"},
            "not using our attention, which failed its check: the output of",
        ),
        ({"FAKE_CUDA_FAULT": "attention.attend:crash"}, "not using our attention, which failed its check: it crashed"),
        pytest.param({"FAKE_CUDA_SLOW": "own"}, "not using our attention: a layer took", marks=pytest.mark.full),
    ],
)
def test_the_first_start_uses_only_kernels_that_are_right_and_faster(
    interpreter, tiny_model, tmp_path, client, env, expected
):
    options, settings = ("--kv-memory", "1MiB", "--max-batch", 4, "--prefill-chunk", 32), letters_only(4, temperature=0)
    for is_first in (True, False):
        with Server(tiny_model, tmp_path, *options, env=interpreter | env) as server:
            assert (
                server.client.complete("Hi", **settings).result().ids == client.complete("Hi", **settings).result().ids
            )
        assert expected in server.log
        assert ("kernels: ONNX Runtime's" in server.log, "first start" in server.log) == (bool(env), is_first)


@pytest.mark.full
@pytest.mark.parametrize("fault", ["", "recurrent.delta_net", "recurrent.convolve", "fp8.multiply", "attention.append"])
def test_a_fault_in_one_kernel_leaves_the_others_in_use(interpreter, families, tmp_path, fault):
    options = "--precision", "fp8", "--kv-memory", "4MiB", "--max-batch", 4, "--prefill-chunk", 32
    with Server(
        families["qwen3_5_moe"], tmp_path, *options, env=interpreter | {"FAKE_CUDA_FAULT": f"{fault}:wrong"}
    ) as server:
        in_use = server.log.partition("kernels: ")[2].splitlines()[0]
    for name in ("attention", "recurrent", "fp8"):
        assert (f"our {name}" in in_use) != fault.startswith(name), server.log


@pytest.mark.parametrize("capability", [80, 89, 90, 120])
@pytest.mark.parametrize("which", some_in_full(["few", "all"], ["few"]))
def test_every_kernel_compiles_with_no_c_compiler(stand_in, capability, which):
    lines = run(stand_in | {"PATH": "", "CC": "/nonexistent"}, "compile_kernels", capability, which).splitlines()
    compiled = list(map(json.loads, lines))
    assert {own["kernel"].partition(".")[2] for own in compiled} == {
        *("append", "attend", "merge", "convolve", "save_inputs", "delta_net"),
        *(("quantize", "multiply") if capability >= 89 else ()),
    }
    assert all(own["is_named"] and own["num_extra_parameters"] == 2 for own in compiled)  # as launch_operator.c has it
