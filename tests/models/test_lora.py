"""Adapters that peft wrote give the logits that peft gives."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.logits import compile_model, logits_after_chunks, reference_logits, reference_model, runner_for
from tests.support.models import TEMPLATE, write_tiny_model
from warmturn import Message
from warmturn_server.errors import StartupError

pytestmark = pytest.mark.integration

TOKENS = list(range(40, 90))


def write_adapter(base, folder, resized_to=None, **options):
    """Returns the adapted model's logits after `TOKENS`."""
    import peft
    import torch

    torch.manual_seed(0)
    model = reference_model(base)
    if resized_to:
        model.resize_token_embeddings(resized_to, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 12, **options})).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
        model.save_pretrained(folder, save_embedding_layers=bool(resized_to))
        return model(torch.tensor([TOKENS])).logits[0, -1].numpy()


def logits(model, data_dir, **choice):
    return logits_after_chunks(runner_for(compile_model(model, data_dir, **choice)), TOKENS, [len(TOKENS)])[0]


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
        ("phi3", {"target_modules": "all-linear"}),
        ("qwen3_5", {"target_modules": "all-linear"}),
    ],
    ids=lambda value: value if isinstance(value, str) else list(value)[-1],
)
def test_an_adapter_is_merged(families, data_dir, tmp_path, family, options):
    expected = write_adapter(families[family], tmp_path, **options)
    assert np.abs(expected[:288] - reference_logits(families[family], TOKENS)[-1]).max() > 0.01
    np.testing.assert_allclose(logits(families[family], data_dir, adapter=str(tmp_path)), expected, atol=2e-4)


def test_an_adapter_finds_its_base_or_lies_beside_it_and_brings_its_template(tiny_model, data_dir, serve, tmp_path):
    expected = write_adapter(tiny_model, adapter := tmp_path / "adapter", target_modules=["v_proj"])
    beside = shutil.copytree(adapter, shutil.copytree(tiny_model, tmp_path / "both"), dirs_exist_ok=True)
    for model, choice in (adapter, {}), (beside, {}), (beside, {"adapter": str(beside)}):
        np.testing.assert_allclose(logits(model, data_dir, **choice), expected, atol=2e-4)
    (adapter / "chat_template.jinja").write_text("Tuned. " + TEMPLATE)
    client = serve("--adapter", adapter).client
    assert client.detokenize(client.tokenize_chat([Message("user", "Hi")])).startswith("Tuned. ")


def test_an_adapter_that_cannot_be_merged_is_refused_by_name(tiny_model, data_dir, tmp_path):
    write_adapter(tiny_model, adapter := tmp_path / "adapter", target_modules=["v_proj"])
    settings = json.loads((adapter / "adapter_config.json").read_text())
    others = {"does not fit": {"hidden_size": 128}, "base model has no model.layers.1": {"num_hidden_layers": 1}}
    for number, (cause, sizes) in enumerate(others.items()):
        with pytest.raises(StartupError, match=cause):
            logits(write_tiny_model(tmp_path / str(number), **sizes), data_dir, adapter=str(adapter))
    for cause, changes in {
        "peft_type 'IA3'": {"peft_type": "IA3"},
        "init_lora_weights 'pissa'": {"init_lora_weights": "pissa"},
        "target_parameters is not supported": {"target_parameters": ["experts.down_proj"]},
        "give --model and --adapter": {"base_model_name_or_path": str(tmp_path / "gone")},
        "is not a checkpoint": {"base_model_name_or_path": str(adapter)},
    }.items():
        (adapter / "adapter_config.json").write_text(json.dumps(settings | changes))
        with pytest.raises(StartupError, match=cause):
            logits(adapter, data_dir)


@pytest.mark.parametrize(
    "rename",
    ["_orig_mod.{}".format, "base_model.model.{}".format, lambda name: name.removeprefix("model.")],
    ids=["torch.compile", "peft", "no wrapper"],
)
def test_names_that_training_tools_leave(tiny_model, data_dir, tmp_path, rename):
    path = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    save_file({rename(name): values for name, values in load_file(path).items()}, path)
    np.testing.assert_array_equal(logits(path.parent, data_dir), logits(tiny_model, data_dir))
