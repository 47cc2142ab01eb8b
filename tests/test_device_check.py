import logging
import subprocess
import time
from dataclasses import replace

import numpy as np
import pytest

from tests.support.logits import compile_model
from tests.support.models import write_tiny_model
from tests.support.server import SERVER, run_server_command
from warmturn_server.compiled_model import Layout
from warmturn_server.compiler.checkpoint import Checkpoint
from warmturn_server.device_check import SAMPLE_TEXT, DeviceCheck, compare_logits
from warmturn_server.errors import StartupError
from warmturn_server.runtime.devices import Card

CARD = Card("A card", (9, 0), 13000, "1.32.0")


def device_check(checkpoint, compiled_from, data_dir):
    model = compile_model(compiled_from, data_dir, "int8")
    return DeviceCheck(Checkpoint(checkpoint), model, list(SAMPLE_TEXT.encode()), data_dir, threads=2)


def test_the_command_passes_a_sound_device(real_model, data_dir):
    result = run_server_command("check", "--device", "cpu", "--model", real_model, "--data-dir", data_dir)
    assert result.returncode == 0, result.stderr
    assert "paged: ok" in result.stdout
    assert "dense: ok" in result.stdout
    assert not (data_dir / "temporary").exists()


def test_sigterm_removes_the_reference(real_model, data_dir):
    process = subprocess.Popen([*SERVER, "check", "--device", "cpu", "--model", real_model, "--data-dir", data_dir])
    while not (data_dir / "temporary/weights.bin").exists():
        assert process.poll() is None
        time.sleep(0.005)
    process.terminate()
    assert process.wait() == 143
    assert not (data_dir / "temporary").exists()


def test_the_short_form_runs_once_for_each_card_and_layout(tiny_model, tmp_path, caplog):
    check = device_check(tiny_model, tiny_model, tmp_path)

    def ran(layout, card):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            check.require_once(layout, card)
        return "comparing its logits" in caplog.text

    assert ran(Layout.PAGED, CARD)
    assert not ran(Layout.PAGED, CARD)
    assert ran(Layout.DENSE, CARD)
    assert ran(Layout.PAGED, replace(CARD, driver_version=13010))


def test_wrong_positions_are_caught_every_time(tiny_model, tmp_path):
    check = device_check(tiny_model, write_tiny_model(tmp_path / "skewed", rope_theta=2500.0), tmp_path)
    for _ in range(2):
        with pytest.raises(StartupError, match="A card does not compute this model correctly"):
            check.require_once(Layout.PAGED, CARD)


@pytest.mark.parametrize("wrong", [0, np.nan, np.inf])
def test_constant_logits_fail_even_for_a_model_with_no_opinion(wrong):
    expected = np.random.default_rng(0).normal(0, 0.01, (5, 100)).astype(np.float32)
    assert compare_logits(Layout.PAGED, expected, expected + 3).passed
    assert not compare_logits(Layout.PAGED, expected, np.full_like(expected, wrong)).passed
