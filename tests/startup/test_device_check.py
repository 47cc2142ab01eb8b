import logging
import shutil
from dataclasses import replace

import numpy as np
import pytest

from tests.support.logits import compile_model
from tests.support.models import FAMILIES, write_tiny_model
from tests.support.server import run_server_command
from warmturn_server.errors import StartupError
from warmturn_server.models.compiled_model import FloatType, Layout
from warmturn_server.runtime.cuda import sampling_graphs
from warmturn_server.runtime.cuda.runner import GpuOptions, GpuRunner
from warmturn_server.runtime.devices import GpuInfo
from warmturn_server.startup.device_check import FULL_LENGTHS, SAMPLE_TEXT, DeviceCheck, Setup, compare_logits

GPU = GpuInfo("A GPU", (9, 0), 13000, "1.32.0")


def device_check(checkpoint, data_dir):
    return DeviceCheck(compile_model(checkpoint, data_dir, "int8"), list(SAMPLE_TEXT.encode()), threads=2)


@pytest.mark.parametrize("precision", [pytest.param("int8", marks=pytest.mark.full), "int4"])
def test_the_command_passes_a_sound_device(real_model, data_dir, precision):
    options = ["--device", "cpu", "--precision", precision, "--model", real_model, "--data-dir", data_dir]
    result = run_server_command("check", *options)
    assert result.returncode == 0, result.stderr
    assert "paged: ok" in result.stdout
    assert "dense: ok" in result.stdout


@pytest.mark.parametrize("family", FAMILIES)
def test_every_architecture_passes(families, data_dir, family):
    check = DeviceCheck(compile_model(families[family], data_dir), list(SAMPLE_TEXT.encode()), threads=2)
    assert (
        max(
            comparison.logit_error
            for comparison in check.compare([Setup(layout, FloatType.FP32) for layout in Layout], FULL_LENGTHS)
        )
        < 1e-4
    )


@pytest.mark.parametrize("exporter", ["genai", "optimum"])
def test_an_export_is_compared_with_itself_on_the_cpu(exports, data_dir, exporter):
    result = run_server_command("check", "--device", "cpu", "--model", exports(exporter), "--data-dir", data_dir)
    assert "against the same graph on cpu\ndense: ok" in result.stdout


def test_wrong_sampling_is_caught(tiny_model, data_dir, monkeypatch):
    check = device_check(tiny_model, data_dir)
    setups = [Setup(Layout.PAGED, FloatType.FP16, GpuOptions(261, flag)) for flag in (False, True)]
    assert [comparison.passed for comparison in check.compare(setups, [40, 20])] == [True, True]
    monkeypatch.setattr(sampling_graphs, "_keep_first", lambda graph, *_: graph.number(1))  # as if top-p kept all
    comparisons = check.compare(setups, [40, 20])
    assert [comparison.passed for comparison in comparisons] == [False, False]
    assert "the device samples wrong tokens" in str(comparisons[0])


def test_graphs_that_fail_are_turned_off_until_they_pass(tiny_model, tmp_path, monkeypatch, caplog):
    check, setup = device_check(tiny_model, tmp_path), Setup(Layout.PAGED, FloatType.FP16, GpuOptions(261, True))
    with monkeypatch.context() as patch:
        patch.setattr(GpuRunner, "_launch_graph", lambda *_: None)  # a replay that does nothing
        assert not check.passes_with_graphs(setup, GPU, tmp_path)
        check.require_once(setup._replace(gpu_options=GpuOptions(261)), GPU, tmp_path)
    assert "running without CUDA graphs, which failed their check: A GPU does not compute" in caplog.text
    assert not check.passes_with_graphs(setup, GPU, tmp_path)
    check.require_once(setup, GPU, tmp_path)  # as --cuda-graphs does
    assert check.passes_with_graphs(setup, GPU, tmp_path)


def test_the_short_form_runs_once_for_each_card_and_layout(tiny_model, tmp_path, caplog):
    check = device_check(tiny_model, tmp_path)

    def ran(layout, gpu):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            check.require_once(Setup(layout, check.model.default_kv_type(layout)), gpu, tmp_path)
        return "comparing its logits" in caplog.text

    assert ran(Layout.PAGED, GPU)
    assert not ran(Layout.PAGED, GPU)
    assert ran(Layout.DENSE, GPU)
    assert ran(Layout.PAGED, replace(GPU, driver_version=13010))


def test_wrong_positions_are_caught_every_time(tiny_model, tmp_path):
    check = device_check(write_tiny_model(tmp_path / "skewed", rope_theta=2500.0), tmp_path)
    check.require_once(Setup(Layout.DENSE, FloatType.FP32), GPU, tmp_path)
    # Now the graph reads its weights, rotary tables included, from a sound model's file instead.
    graph = check.model.graph(Layout.PAGED, FloatType.FP16)
    graph.write_bytes(graph.read_bytes().replace(b"weights.bin", b"another.bin"))
    shutil.copy(compile_model(tiny_model, tmp_path, "int8").folder / "weights.bin", graph.with_name("another.bin"))
    for _ in range(2):
        with pytest.raises(StartupError, match="A GPU does not compute this model correctly"):
            check.require_once(Setup(Layout.PAGED, FloatType.FP16), GPU, tmp_path)


@pytest.mark.parametrize("wrong", [0, np.nan, np.inf])
def test_constant_logits_fail_even_for_a_model_with_no_opinion(wrong):
    expected = np.random.default_rng(0).normal(0, 0.01, (5, 100)).astype(np.float32)
    assert compare_logits(Layout.PAGED, expected, expected + 3).passed
    assert not compare_logits(Layout.PAGED, expected, np.full_like(expected, wrong)).passed
