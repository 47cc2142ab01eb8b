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
from warmturn_server.runtime import gpu_options, ort_model
from warmturn_server.runtime.devices import GpuInfo
from warmturn_server.runtime.gpu_options import GpuOptions
from warmturn_server.startup.device_check import FULL_LENGTHS, SAMPLE_TEXT, DeviceCheck, compare_logits

GPU = GpuInfo("A card", (9, 0), 13000, "1.32.0")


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
            for comparison in check.compare([(layout, GpuOptions()) for layout in Layout], FULL_LENGTHS)
        )
        < 1e-4
    )


@pytest.mark.parametrize("exporter", ["genai", "optimum"])
def test_an_export_is_compared_with_itself_on_the_cpu(exports, data_dir, exporter):
    result = run_server_command("check", "--device", "cpu", "--model", exports(exporter), "--data-dir", data_dir)
    assert "against the same graph on cpu\ndense: ok" in result.stdout


def test_wrong_candidates_are_caught(tiny_model, data_dir, monkeypatch):
    check, setups = (
        device_check(tiny_model, data_dir),
        [(Layout.PAGED, GpuOptions(261, flag)) for flag in (False, True)],
    )
    assert [comparison.passed for comparison in check.compare(setups, [40, 20])] == [True, True]
    monkeypatch.setattr(ort_model, "add_candidates", lambda graph, _: gpu_options.add_candidates(graph, 100))
    assert [comparison.passed for comparison in check.compare(setups, [40, 20])] == [False, False]


def test_the_short_form_runs_once_for_each_card_and_layout(tiny_model, tmp_path, caplog):
    check = device_check(tiny_model, tmp_path)

    def ran(layout, gpu):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            check.require_once(layout, GpuOptions(), gpu, tmp_path)
        return "comparing its logits" in caplog.text

    assert ran(Layout.PAGED, GPU)
    assert not ran(Layout.PAGED, GPU)
    assert ran(Layout.DENSE, GPU)
    assert ran(Layout.PAGED, replace(GPU, driver_version=13010))


def test_wrong_positions_are_caught_every_time(tiny_model, tmp_path):
    check = device_check(write_tiny_model(tmp_path / "skewed", rope_theta=2500.0), tmp_path)
    # The paged graph reads its weights, rotary tables included, from a sound model's file instead.
    graph = check.model.graph(Layout.PAGED, FloatType.FP16)
    graph.write_bytes(graph.read_bytes().replace(b"weights.bin", b"another.bin"))
    shutil.copy(compile_model(tiny_model, tmp_path, "int8").folder / "weights.bin", graph.with_name("another.bin"))
    check.require_once(Layout.DENSE, GpuOptions(), GPU, tmp_path)
    for _ in range(2):
        with pytest.raises(StartupError, match="A card does not compute this model correctly"):
            check.require_once(Layout.PAGED, GpuOptions(), GPU, tmp_path)


@pytest.mark.parametrize("wrong", [0, np.nan, np.inf])
def test_constant_logits_fail_even_for_a_model_with_no_opinion(wrong):
    expected = np.random.default_rng(0).normal(0, 0.01, (5, 100)).astype(np.float32)
    assert compare_logits(Layout.PAGED, expected, expected + 3).passed
    assert not compare_logits(Layout.PAGED, expected, np.full_like(expected, wrong)).passed
