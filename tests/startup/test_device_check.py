import logging
from dataclasses import replace

import numpy as np
import pytest

from tests.support.logits import compile_model
from tests.support.models import FAMILIES
from tests.support.server import run_server_command
from warmturn_server.errors import StartupError
from warmturn_server.models.compiled_model import FloatType, Layout
from warmturn_server.runtime.cpu.backend import CpuBackend
from warmturn_server.runtime.cuda import sampling_graphs
from warmturn_server.runtime.cuda.kernels import Kernel
from warmturn_server.runtime.cuda.runner import GpuOptions
from warmturn_server.runtime.devices import GpuInfo
from warmturn_server.runtime.ort_model import OrtModel
from warmturn_server.startup import gpu_trial, kernel_choice
from warmturn_server.startup.device_check import FULL_LENGTHS, SAMPLE_TEXT, DeviceCheck, Setup, compare_logits
from warmturn_server.startup.gpu_trial import Trial, Verdict
from warmturn_server.startup.kernel_choice import KernelWish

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


@pytest.fixture
def in_this_process(monkeypatch):
    """Trials then see a test's patches, and time one small step."""
    monkeypatch.setattr(Trial, "in_child", Trial.run)
    monkeypatch.setattr(gpu_trial, "_TIMED_STEPS", {gpu_trial.TimedStep((1,), 9): 1})


def choose(check, data_dir, gpu=GPU, layout=Layout.PAGED, cuda_graphs=None):
    setup = Setup(layout, check.model.default_kv_type(layout), GpuOptions(261) if layout is Layout.PAGED else None)
    return kernel_choice.choose(check, setup, gpu, data_dir, KernelWish.RUNTIME, cuda_graphs)


def test_graphs_that_fail_stay_off_until_they_are_asked_for(tiny_model, tmp_path, in_this_process, monkeypatch, caplog):
    check, launch = device_check(tiny_model, tmp_path), OrtModel.launch
    with monkeypatch.context() as patch:  # a replay that does nothing
        patch.setattr(
            OrtModel, "launch", lambda self, binding, graph_id: graph_id > 0 or launch(self, binding, graph_id)
        )
        assert not choose(check, tmp_path).cuda_graphs
    caplog.clear()
    assert not choose(check, tmp_path).cuda_graphs
    assert "not using CUDA graphs, which failed their check: the output of" in caplog.text
    assert choose(check, tmp_path, cuda_graphs=True).cuda_graphs


def test_the_first_start_check_runs_once_for_each_card_and_layout(tiny_model, tmp_path, in_this_process, caplog):
    check = device_check(tiny_model, tmp_path)

    def ran(layout, gpu):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            choose(check, tmp_path, gpu, layout)
        return "first start of this model" in caplog.text

    assert ran(Layout.PAGED, GPU)
    assert not ran(Layout.PAGED, GPU)
    assert ran(Layout.DENSE, GPU)
    assert ran(Layout.PAGED, replace(GPU, driver_version=13010))


def test_an_exclusive_gpu_is_checked_without_a_child_process(tiny_model, tmp_path, in_this_process, monkeypatch):
    monkeypatch.setattr(Trial, "in_child", pytest.fail)
    assert choose(device_check(tiny_model, tmp_path), tmp_path, replace(GPU, is_exclusive=True)).cuda_graphs


def test_wrong_positions_are_caught_every_time(tiny_model, tmp_path, in_this_process, monkeypatch):
    check, attention = device_check(tiny_model, tmp_path), CpuBackend.attention
    monkeypatch.setattr(
        CpuBackend, "attention", lambda self, node: attention(self, replace(node, cos=node.sin, sin=node.cos))
    )
    choose(check, tmp_path, layout=Layout.DENSE)
    for _ in range(2):
        with pytest.raises(StartupError, match="A GPU does not compute this model correctly: the output of Attention"):
            choose(check, tmp_path)


OURS, CUDNN, STATES = Kernel.ATTENTION, Kernel.CUDNN_ATTENTION, Kernel.RECURRENT


@pytest.mark.parametrize(
    ("costs", "expected"),
    [
        ({OURS: -2, CUDNN: -1, STATES: -1}, {OURS, STATES}),
        ({OURS: -1, CUDNN: -2, STATES: 1}, {CUDNN}),
        ({OURS: None, CUDNN: 1, STATES: -1}, {STATES}),
    ],
)
def test_the_fastest_kernels_that_are_right_are_chosen(costs, expected):
    def verdict_of(graphs, kernels):
        own = [costs[kernel] for kernel in kernels]
        return Verdict("it is wrong") if None in own else Verdict(seconds=10 + sum(own))

    choice = kernel_choice.fastest_right(verdict_of, [True, False], frozenset(), [CUDNN, OURS, STATES], "A GPU")
    assert (choice.cuda_graphs, choice.kernels, len(choice.faults)) == (True, expected, None in costs.values())


def test_our_kernel_serves_where_the_runtimes_is_wrong():
    def verdict_of(graphs, kernels):
        return Verdict(seconds=9) if kernels else Verdict("it is wrong")

    assert kernel_choice.fastest_right(verdict_of, [True, False], frozenset(), [OURS], "A GPU").kernels == {OURS}


@pytest.mark.parametrize("wrong", [0, np.nan, np.inf])
def test_constant_logits_fail_even_for_a_model_with_no_opinion(wrong):
    expected = np.random.default_rng(0).normal(0, 0.01, (5, 100)).astype(np.float32)
    assert compare_logits(Layout.PAGED, expected, expected + 3).passed
    assert not compare_logits(Layout.PAGED, expected, np.full_like(expected, wrong)).passed
