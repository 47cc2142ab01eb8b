"""Every architecture against logits that were recorded from transformers."""

import numpy as np
import pytest

from tests.support.logits import compile_model, logits_after_chunks, runner_for
from tests.support.models import FAMILIES, recorded_families
from tests.support.record_families import NUM_LOGITS, PROMPT, record

pytestmark = pytest.mark.parametrize("family", FAMILIES)


@pytest.mark.parametrize("layout", ["paged", "dense"])
def test_fp32_gives_the_recorded_logits(families, data_dir, family, layout):
    runner = runner_for(compile_model(families[family], data_dir), layout)
    actual = logits_after_chunks(runner, PROMPT, [len(PROMPT) - 2, 1, 1])[-1, :NUM_LOGITS]
    np.testing.assert_allclose(actual, recorded_families()[family]["logits"], atol=1e-4)


@pytest.mark.integration
def test_the_record_is_what_transformers_gives(tmp_path, family):
    fresh, recorded = record(tmp_path / "model", family), recorded_families()[family]
    assert fresh["tensors"] == recorded["tensors"]
    np.testing.assert_allclose(fresh["logits"], recorded["logits"], atol=5e-5)
