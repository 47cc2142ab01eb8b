"""Several LoRA adapters and their base in one batch."""

import numpy as np
import pytest

from tests.runtime.test_cuda_interpreter import run, some_in_full
from tests.support.adapters import (
    TOKENS,
    adapted_logits,
    logits_in_one_batch,
    runner_with,
    write_adapter,
    write_random_adapter,
)
from tests.support.logits import compile_model, reference_logits
from tests.support.models import FAMILIES
from warmturn_server.errors import StartupError
from warmturn_server.models.formats.lora import Adapter
from warmturn_server.runtime.cpu import kernels

NAMES = "", "a", "b", "c"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    every = "_proj", "gate_proj"
    return [
        write_random_adapter(root / "a", 0),
        write_random_adapter(root / "b", 1, rank=19, targets=every, use_rslora=True),
        write_random_adapter(root / "c", 2, rank=1, targets=["1.self_attn.k_proj", "1.mlp.gate_proj"], lora_alpha=3),
    ]


@pytest.fixture(scope="module")
def merged(tiny_model, data_dir, folders):
    return np.array([adapted_logits(tiny_model, data_dir, adapter=own and str(own)) for own in (None, *folders)])


@pytest.mark.parametrize(
    ("precision", "layout"), [("fp32", "paged"), ("fp32", "dense"), ("int8", "paged"), ("int8", "dense")]
)
def test_each_row_gets_what_its_merged_adapter_gives(tiny_model, data_dir, folders, merged, precision, layout):
    runner = runner_with(compile_model(tiny_model, data_dir, precision), folders, layout)
    runner.adapters.remove("a")  # so that its ranks are used again, and are not in one run
    runner.adapters.remove("b")
    for folder in (folders[1], folders[0]):
        runner.adapters.add(folder.name, runner.adapters.prepare(Adapter(folder).low_rank_deltas()))
    for chunks in ([50], [30, 18, 1, 1]):
        errors = np.linalg.norm(logits_in_one_batch(runner, NAMES, chunks) - merged, axis=1)
        # In int8 the base's row shows what quantizing alone costs.
        assert errors.max() < (1e-4 if precision == "fp32" else 1.5 * errors[0])
        assert 2 * errors.max() < np.linalg.norm(merged[1:] - merged[0], axis=1).min()


@pytest.mark.parametrize("path", [own for own in kernels.vector_paths() if own != "portable"])
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_row_is_the_same_bit_for_bit_in_any_batch(tiny_model, data_dir, folders, monkeypatch, precision, path):
    monkeypatch.setenv("WARMTURN_CPU_VECTORS", path)
    model = compile_model(tiny_model, data_dir, precision)
    together = logits_in_one_batch(runner_with(model, folders), NAMES)
    other = runner_with(model, folders[::-1], threads=1)
    assert np.array_equal(together, [logits_in_one_batch(other, [name], [7, 41, 1, 1])[0] for name in NAMES])
    assert np.array_equal(together[0], logits_in_one_batch(runner_with(model, []), [""])[0])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"targets": ["lm_head"]}, "it changes lm_head"),
        ({"rank": 41}, "its rank is 41"),
        ({"config": FAMILIES["llama"] | {"hidden_size": 32}}, "has the shape"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tiny_model, data_dir, tmp_path, change, cause):
    with pytest.raises(StartupError, match=cause):
        runner_with(compile_model(tiny_model, data_dir), [write_random_adapter(tmp_path / "x", 0, **change)])


def peft_adapters(base, root):
    """Returns three adapters' folders, and PEFT's logits for the base and for each."""
    linears = (
        r".*\.(h|layers)\.\d+\.(?!.*(expert|router|moe|mlp\.gate$|forward\.gate$)).*(proj\w*|_linear|c_attn|c_fc|w\d)"
    )
    options = (
        {"r": 4},
        {"r": 9, "use_rslora": True},
        {"r": 2, "alpha_pattern": {"q_proj": 3}, "rank_pattern": {"v_proj": 5}},
    )
    expected = [
        write_adapter(base, root / name, target_modules=linears, lora_alpha=3 + index, **own)
        for index, (name, own) in enumerate(zip("abc", options, strict=True))
    ]
    return [root / name for name in "abc"], np.array([reference_logits(base, TOKENS)[-1], *expected])


ADAPTABLE = [name for name in FAMILIES if name != "nemotron_h"]  # PEFT refuses to adapt all of its linears


@pytest.mark.integration
@pytest.mark.parametrize(
    "family", some_in_full(ADAPTABLE, ["llama", "granitemoehybrid", "qwen3_5", "gemma4", "gpt2", "phi3"])
)
def test_three_adapters_and_their_base_give_pefts_logits(families, data_dir, tmp_path, family):
    folders, expected = peft_adapters(families[family], tmp_path)
    runner = runner_with(compile_model(families[family], data_dir), folders)
    for chunks in ([50], [41, 7, 1, 1]):
        np.testing.assert_allclose(logits_in_one_batch(runner, NAMES, chunks), expected, atol=2e-4)
    quantized = logits_in_one_batch(runner_with(compile_model(families[family], data_dir, "int8"), folders), NAMES)
    errors = np.linalg.norm(quantized[:, None] - expected, axis=2)
    assert (3 * errors.diagonal() < np.sort(errors)[:, 1]).all(), errors


@pytest.mark.integration
@pytest.mark.parametrize(("precision", "limit"), [("fp16", 0.01), ("int8", 0.1)])
def test_on_the_gpus_path_in_graph_replays(interpreter, families, tmp_path, precision, limit):
    folders, expected = peft_adapters(families["qwen3"], tmp_path)
    env = interpreter | {"FAKE_CUDA_GRAPH_LOG": str(tmp_path / "runs")}
    run(env, "adapters", tmp_path, tmp_path / "out.npy", precision, families["qwen3"], *folders)
    assert np.linalg.norm(np.load(tmp_path / "out.npy") - expected) < limit * np.linalg.norm(expected)
    assert (tmp_path / "runs").read_text().split().count("replay") == 4
