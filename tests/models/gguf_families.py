"""A tiny checkpoint of each family, with what llama.cpp's converter needs and within what GGUF can say."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.models import FAMILIES, auto_class, write_family

_LLAMA_3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_LONG_ROPE = {"type": "longrope", "short_factor": [1.0 + i / 4 for i in range(8)], "long_factor": [9.0] * 8}
_GRANITE = {"model_type": "granite", "architectures": ["GraniteForCausalLM"]}
_CHANGES = {
    "llama": {"rope_scaling": {"rope_type": "llama3", **_LLAMA_3_ROPE}},
    "mistral": {"sliding_window": None},
    "gemma3": {"num_hidden_layers": 7, "sliding_window_pattern": 6, "query_pre_attn_scalar": 16},
    "gpt2": {"n_ctx": 1024, "n_embd": 64, "n_head": 4},
    "lfm2_moe": {"routed_scaling_factor": 1.0, "tie_word_embeddings": True},
    "nemotron_h": {"hybrid_override_pattern": "M*ME", "moe_latent_size": 32},
    "muse_glimmer": {"text_config": FAMILIES["muse_glimmer"]["text_config"] | {"intermediate_size": 96}},
    "phi3": {"rope_scaling": _LONG_ROPE, "original_max_position_embeddings": 256},
    "qwen3_5_moe": {"shared_expert_intermediate_size": 64},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]},
}
_VARIANTS = {
    "granite": ("granitemoehybrid", _GRANITE),
    "nemotron_h without experts": ("nemotron_h", {"hybrid_override_pattern": "M-*-"}),
    "granite with experts": ("granitemoehybrid", {"num_local_experts": 8, "num_experts_per_tok": 4}),
}
_GRANITE_EXPERTS = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}
NAMES = [*FAMILIES, *_VARIANTS]


def write_for_converter(folder, name):

    family, changes = _VARIANTS.get(name, (name, _CHANGES.get(name, {})))
    sizes = {"max_position_embeddings": 4096, "intermediate_size": 96} if family != "gpt2" else {}
    if family == "gemma4":  # a matrix is quantized only if its rows are whole blocks
        sizes["hidden_size_per_layer_input"] = 32
    write_family(folder, family, **sizes | changes)
    # As transformers saves it: with every setting, and with the tensors' published names.
    model = auto_class(folder).from_pretrained(folder)
    written = json.loads((folder / "config.json").read_text())
    model.save_pretrained(folder)
    if name in ("granite with experts", "lfm2_moe", "nemotron_h"):
        save_file(
            dict(_as_published(load_file(folder / "model.safetensors"))), folder / "model.safetensors", {"format": "pt"}
        )
    config = json.loads((folder / "config.json").read_text())
    config |= {key: written[key] for key in ("layer_types", "block_ff_dim") if key in written}
    if name == "nemotron_h without experts":  # the converter goes by this key, and knows MLPs only by their letter
        del config["num_experts_per_tok"], config["layers_block_type"]
        config |= {"hybrid_override_pattern": written["hybrid_override_pattern"], "num_hidden_layers": 4}
    config |= {"mtp_num_hidden_layers": 1} if family.startswith("qwen3_5") else {}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _as_published(weights):
    for name, values in weights.items():
        module, _, matrix = name.rpartition(".")
        if module.endswith("feed_forward.experts"):  # LFM2 has a tensor for each
            for index, expert in enumerate(values):
                parts = (
                    {"w2": expert}
                    if matrix == "down_proj"
                    else dict(zip(("w1", "w3"), np.split(expert, 2), strict=True))
                )
                yield from ((f"{module}.{index}.{own}.weight", part) for own, part in parts.items())
        elif module.endswith("mixer.experts"):
            yield from ((f"{module}.{index}.{matrix}.weight", expert) for index, expert in enumerate(values))
        else:
            own = next((own for own in _GRANITE_EXPERTS if name.endswith(own)), "")
            yield name.removesuffix(own) + _GRANITE_EXPERTS.get(own, ""), values
