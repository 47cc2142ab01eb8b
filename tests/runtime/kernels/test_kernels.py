import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.runtime.kernels import delta_net_cases, sampling_cases
from tests.runtime.kernels.operator_cases import BAD_INPUTS, SHAPES, WINDOWS, Case, refusal
from tests.support.logits import compile_model, runner_for
from warmturn_server.runtime.batch import ScheduledTokens, SequenceCache
from warmturn_server.runtime.cpu import kernels
from warmturn_server.runtime.cpu.kernels.build import SOURCES, BuildError, build


@pytest.fixture(params=kernels.vector_paths())
def _each_vector_path(request, monkeypatch):
    monkeypatch.setenv("WARMTURN_CPU_VECTORS", request.param)


@pytest.mark.usefixtures("_each_vector_path")
class TestOnEachVectorPath:
    @pytest.mark.parametrize("kv_type", ["fp32", "fp16", "bf16"])
    def test_matches_numpy(self, kv_type):
        for head_size, group in SHAPES:
            Case(head_size, group, kv_type).check()

    def test_sliding_windows_match_numpy(self):
        for window in WINDOWS:
            Case(window=window, group=1).check()
            Case(window=window, group=4, kv_type="fp16").check()

    def test_sinks_and_partial_rotary_match_numpy(self):
        for window in (-1, 17):
            Case(window=window, sinks=True).check()
        Case(256, rotary=0.25).check()
        Case(128, rotary=0.75, kv_type="bf16", sinks=True).check()

    def test_the_delta_net_matches_numpy(self):
        for shape in delta_net_cases.SHAPES:
            delta_net_cases.Case(*shape).check()

    def test_long_sequences_match_numpy(self):
        Case(kv_type="fp16", lengths=[(3000, 1), (700, 300)], kv_heads=3).check()

    @pytest.mark.parametrize("window", [-1, 66])
    def test_a_row_is_the_same_in_any_chunk(self, window):
        whole = Case(lengths=[(0, 150)], window=window)
        expected = whole.run()
        whole.inputs |= {
            "qkv": whole.inputs["qkv"][131:132].copy(),
            "starts": np.array([0, 1], np.int32),
            "past": np.array([131], np.int32),
        }
        np.testing.assert_array_equal(whole.run()[0], expected[131])

    def test_large_scores_do_not_overflow(self):
        case = Case(lengths=[(0, 100)])
        case.inputs["qkv"][:, : -2 * 64] *= 100
        assert np.isfinite(case.run()).all()

    def test_fp16_saturates_and_keeps_subnormals(self):
        case = Case(kv_type="fp16", lengths=[(0, 1)])
        case.inputs["qkv"][0, -5:] = [1e9, -1e9, 65519, 3e-6, -1e-9]
        np.testing.assert_array_equal(case.run()[0, -5:], np.array([65504, -65504, 65504, 3e-6, 0], np.float16))


@pytest.mark.parametrize("path", kernels.vector_paths())
def test_the_sampler_draws_what_numpy_does(path, monkeypatch):
    monkeypatch.setenv("WARMTURN_CPU_VECTORS", path)
    native = kernels.sampler()
    for case in sampling_cases.CASES:
        sampling_cases.check(native, *case)
    for place, bad in itertools.product([0, 40, 69], [np.nan, np.inf]):
        logits = np.where(np.arange(70) == place, bad, 0).astype(np.float32)
        assert native(logits.ctypes.data, 70, 1, 0.9, 0, 0.5) == -2


def test_a_library_from_older_sources_is_named(tmp_path, monkeypatch):
    subprocess.run(["cc", "-shared", "-x", "c", "/dev/null", "-o", tmp_path / "old.so"], check=True)
    monkeypatch.setattr(kernels, "LIBRARY", tmp_path / "old.so")
    assert "older sources" in kernels.why_unavailable()
    assert kernels.sampler() is None


@pytest.mark.parametrize("edited", ["cpu/kernels/matmul.h", "cuda/kernels/launch_operator.c"])
def test_any_edit_of_the_sources_makes_the_library_stale(tmp_path, monkeypatch, edited):
    shutil.copytree(SOURCES.parents[1], tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr("warmturn_server.runtime.cpu.kernels.build.SOURCES", tmp_path / "cpu/kernels")
    assert kernels.why_unavailable() is None
    (tmp_path / edited).write_text((tmp_path / edited).read_text() + "\n")
    assert "older sources" in kernels.why_unavailable()


def test_rows_stay_as_they_are_while_anything_holds_them(tiny_model, data_dir):
    runner = runner_for(compile_model(tiny_model, data_dir, "fp32"))

    def row_after(token):
        return runner.run([ScheduledTokens(SequenceCache(blocks=[0]), [token], 1)])[0][0, :9]

    expected = [row_after(token).tolist() for token in range(3)]
    assert [row.tolist() for row in [row_after(token) for token in range(3)]] == expected
    assert expected[0] != expected[1]


def test_the_paths_are_those_that_the_processor_has():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    wanted = [path for path, flag in (("avx512", "avx512f"), ("avx2", "avx2")) if flag in flags]
    assert kernels.vector_paths() == [*wanted, "portable"]


def test_an_unknown_vector_path_is_refused(monkeypatch):
    monkeypatch.setenv("WARMTURN_CPU_VECTORS", "avx9000")
    with pytest.raises(Exception, match="WARMTURN_CPU_VECTORS must be"):
        Case().run()


@pytest.mark.parametrize("name", BAD_INPUTS)
def test_bad_input_is_refused_before_any_write(name):
    assert BAD_INPUTS[name][1] in refusal(name)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("conv_read_slots", [0, -1, 0], "outside the pool"),
        ("state_write_slots", [1] * 40 + [7], "outside the pool"),
        ("state_write_slots", [1], "disagree"),
        ("state_starts", [0, 50, 38, 41], "needs a token"),
        ("state_starts", [0, 1, 38, 42], "number of tokens"),
        ("gain", [1], "does not fit"),
        ("qkv", np.ones((41, 40)), "packed query"),
    ],
)
def test_the_delta_net_refuses_bad_inputs(name, value, message):
    case = delta_net_cases.Case(*delta_net_cases.SHAPES[0])
    case.inputs[name] = np.array(value, case.inputs[name].dtype)
    with pytest.raises(Exception, match=message):
        case.run()


@pytest.mark.full
def test_clean_under_address_sanitizer(tmp_path):
    library = build(tmp_path, ["-O1", "-g1", "-Werror", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"])
    runtimes = [
        subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    ]
    env = {**os.environ, "LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-m", "tests.runtime.kernels.operator_cases", library]

    clean = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (clean.returncode, clean.stdout) == (0, "all cases ran\n"), clean.stderr
    planted = subprocess.run([*command, "overrun"], env=env, capture_output=True, text=True)
    assert "heap-buffer-overflow" in planted.stderr


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(BuildError, match="no-such-compiler"):
        build(tmp_path)
