"""Adapters that peft wrote give the logits that peft gives."""

import json
import shutil

import numpy as np
import pytest

from tests.support.adapters import TOKENS, adapted_logits, write_adapter
from tests.support.logits import reference_logits
from tests.support.models import TEMPLATE, write_tiny_model
from warmturn import Message
from warmturn_server.errors import StartupError

pytestmark = pytest.mark.integration


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"target_modules": "all-linear", "use_dora": True}),
        (
            "qwen3",
            {"target_modules": "all-linear", "rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\.up_proj": 40}},
        ),
        ("qwen2", {"target_modules": ["embed_tokens", "v_proj"], "bias": "all"}),
        ("qwen2", {"target_modules": ["lm_head"], "modules_to_save": ["input_layernorm"]}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"], "resized_to": 320}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("llama", {"target_modules": ["q_proj"], "trainable_token_indices": [60, 41, 7]}),
        ("qwen2", {"target_modules": ["q_proj"], "trainable_token_indices": [60, 41, 7]}),  # its head is tied
        ("llama", {"target_modules": ["q_proj"], "trainable_token_indices": {"embed_tokens": [50], "lm_head": [3, 9]}}),
        ("qwen2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"target_modules": "all-linear", "init_lora_weights": "nora"}),
        ("llama", {"target_modules": ["embed_tokens", "q_proj"], "init_lora_weights": "mica"}),
        ("llama", {"target_modules": ["q_proj"], "velora_config": {}}),
        ("llama", {"target_modules": ["q_proj"], "monteclora_config": {}}),
        ("phi3", {"target_modules": "all-linear"}),
        ("qwen3_5", {"target_modules": "all-linear"}),
    ],
    ids=lambda value: value if isinstance(value, str) else list(value)[-1],
)
def test_an_adapter_is_merged(families, data_dir, tmp_path, family, options):
    expected = write_adapter(families[family], tmp_path, **options)
    assert np.abs(expected[:288] - reference_logits(families[family], TOKENS)[-1]).max() > 0.01
    np.testing.assert_allclose(adapted_logits(families[family], data_dir, adapter=str(tmp_path)), expected, atol=2e-4)


def test_an_adapter_finds_its_base_or_lies_beside_it_and_brings_its_template(tiny_model, data_dir, serve, tmp_path):
    expected = write_adapter(tiny_model, adapter := tmp_path / "adapter", target_modules=["v_proj"])
    beside = shutil.copytree(adapter, shutil.copytree(tiny_model, tmp_path / "both"), dirs_exist_ok=True)
    for model, choice in (adapter, {}), (beside, {}), (beside, {"adapter": str(beside)}):
        np.testing.assert_allclose(adapted_logits(model, data_dir, **choice), expected, atol=2e-4)
    (adapter / "chat_template.jinja").write_text("Tuned. " + TEMPLATE)
    client = serve("--adapter", adapter).client
    assert client.detokenize(client.tokenize_chat([Message("user", "Hi")])).startswith("Tuned. ")


def test_an_adapter_that_cannot_be_merged_is_refused_by_name(tiny_model, data_dir, tmp_path):
    write_adapter(tiny_model, adapter := tmp_path / "adapter", target_modules=["v_proj"])
    settings = json.loads((adapter / "adapter_config.json").read_text())
    others = {"does not fit": {"hidden_size": 128}, "base model has no model.layers.1": {"num_hidden_layers": 1}}
    for number, (cause, sizes) in enumerate(others.items()):
        with pytest.raises(StartupError, match=cause):
            adapted_logits(write_tiny_model(tmp_path / str(number), **sizes), data_dir, adapter=str(adapter))
    for cause, changes in {
        "peft_type 'IA3'": {"peft_type": "IA3"},
        "init_lora_weights 'pissa'": {"init_lora_weights": "pissa"},
        "target_parameters is not supported": {"target_parameters": ["experts.down_proj"]},
        "give --model and --adapter": {"base_model_name_or_path": str(tmp_path / "gone")},
        "is not a checkpoint": {"base_model_name_or_path": str(adapter)},
    }.items():
        (adapter / "adapter_config.json").write_text(json.dumps(settings | changes))
        with pytest.raises(StartupError, match=cause):
            adapted_logits(adapter, data_dir)
