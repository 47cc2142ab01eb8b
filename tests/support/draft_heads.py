"""Tiny models with draft heads, and the logits that transformers' modules give for a draft."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.logits import reference_model

NUM_DRAFT_TOKENS = 96  # of EAGLE-3's vocabulary
_ASSISTANT = {"model_type": "gemma4_assistant", "backbone_hidden_size": 64, "num_centroids": 16}
_ASSISTANT |= {"centroid_intermediate_top_k": 5, "use_ordered_embeddings": True}


def _random(shapes):
    random = np.random.default_rng(0)
    return {
        name: (
            random.normal(0, shape[-1] ** -0.5, shape) if len(shape) > 1 else random.uniform(0.5, 1.2, shape)
        ).astype(np.float32)
        for name, shape in shapes.items()
    }


def _write(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def mtp_shapes(shapes):
    """Returns the shapes of the MTP layer that goes with those of a Qwen3.5 model."""
    query = next(name for name in shapes if "q_proj" in name)
    block, width = query.partition("self_attn")[0], shapes[query][1]
    own = {name.replace(block, "mtp.layers.0."): shape for name, shape in shapes.items() if name.startswith(block)}
    own |= {f"mtp.{name}.weight": (width,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    return own | {"mtp.fc.weight": (width, 2 * width)}


def with_mtp(source, folder):
    """Copies a Qwen3.5 model, and gives it an MTP layer."""
    tensors = load_file(shutil.copytree(source, folder) / "model.safetensors")
    own = _random(mtp_shapes({name: tensor.shape for name, tensor in tensors.items()}))
    save_file(tensors | {name: x - (x.ndim == 1) for name, x in own.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    name = "Qwen3_5MoeForCausalLM" if "moe" in config["model_type"] else "Qwen3_5ForCausalLM"
    (folder / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1, "architectures": [name]}))
    return folder


def write_eagle(folder, **changes):
    config = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "draft_vocab_size": NUM_DRAFT_TOKENS}
    config |= {"max_position_embeddings": 64, "eagle_aux_hidden_state_layer_ids": [0, 1, 1]}
    sizes = config | changes
    width, inner, vocabulary = sizes["hidden_size"], sizes["intermediate_size"], sizes["draft_vocab_size"]
    kv_width = width * sizes["num_key_value_heads"] // sizes["num_attention_heads"]
    block = {"self_attn.q_proj": (width, 2 * width), "self_attn.o_proj": (width, width)}
    block |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (kv_width, 2 * width))
    block |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    block |= dict.fromkeys(("hidden_norm", "input_layernorm", "post_attention_layernorm"), (width,))
    shapes = {f"midlayer.{name}": shape for name, shape in block.items()}
    shapes |= {"fc": (width, 3 * width), "norm": (width,), "lm_head": (vocabulary, width)}
    tensors = _random({f"{name}.weight": shape for name, shape in shapes.items()})
    return _write(folder, sizes, tensors | {"d2t": np.arange(vocabulary) % NUM_DRAFT_TOKENS, "t2d": np.ones(4, bool)})


def write_assistant(folder, served):
    import transformers

    text = json.loads((served / "config.json").read_text()) | {"model_type": "gemma4_text", "hidden_size": 32}
    text |= {"num_hidden_layers": 2, "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
    config = _ASSISTANT | {"text_config": text | {"num_attention_heads": 2}}
    model = transformers.Gemma4AssistantForCausalLM(transformers.Gemma4AssistantConfig(**config))
    tensors = _random({name: tuple(own.shape) for name, own in model.state_dict().items() if name != "lm_head.weight"})
    tensors["masked_embedding.token_ordering"] = np.random.default_rng(0).permutation(model.vocab_size)
    return _write(folder, config, tensors)


def write_pair(kind, families, folder):
    """Returns a served model, and the head to give as --draft-model unless the model has its own."""
    if kind.startswith("qwen3_5"):
        return with_mtp(families[kind], folder / "served"), None
    if kind == "assistant":
        return families["gemma4"], write_assistant(folder / "head", families["gemma4"])
    return families["llama"], write_eagle(folder / "head", norm_before_residual=kind != "eagle3")


def reference_for(kind, served, head):
    """Returns a function from a sequence and a draft to the head's logits for the draft's next token."""
    model = reference_model(served)
    reference = _mtp if kind.startswith("qwen3_5") else _assistant if kind == "assistant" else _eagle
    return reference(model, head or served)


def _chained(model, step, first_states):
    """`step` gives the logits and the states of all places, from the states and embeddings that go into them."""
    import torch

    def logits(token_ids, draft):
        states = first_states(model(torch.tensor([token_ids[:-1]]), output_hidden_states=True).hidden_states)
        for depth in range(len(draft) + 1):
            rows, guessed = step(model.get_input_embeddings()(torch.tensor([token_ids[1:] + draft[:depth]])), states)
            states = torch.cat([states, guessed[:, -1:]], dim=1)
        return rows[0, -1].numpy()

    return logits


def _attention_inputs(rotary, x):
    import torch

    positions = torch.arange(1, 1 + x.shape[1])[None]
    mask = torch.full((x.shape[1],) * 2, -torch.inf).triu(1)[None, None]
    return rotary(x, positions), mask, positions


def _mtp(model, folder):
    import torch
    from transformers.modeling_layers import MtpLayer

    decoder, config = model.get_decoder(), model.config.get_text_config()
    index = config.layer_types.index("full_attention")
    layer = MtpLayer(config, type(decoder.layers[0]), type(decoder.norm), index).requires_grad_(False)
    names = {"layers.0": "mtp_block", "fc": "eh_proj", "norm": "post_norm"}
    names |= {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
    tensors = load_file(folder / "model.safetensors")
    layer.load_state_dict(
        {
            name.replace(f"mtp.{stored}.", f"{own}."): torch.tensor(tensor)
            for stored, own in names.items()
            for name, tensor in tensors.items()
            if name.startswith(f"mtp.{stored}.")
        }
    )

    def step(embedded, states):
        rotary = lambda x, positions: decoder.rotary_emb(x, positions.expand(3, 1, -1))  # noqa: E731
        guessed = layer(embedded, states, *_attention_inputs(rotary, states), None)
        return model.lm_head(guessed), guessed

    return _chained(model, step, lambda states: states[-1])


def _eagle(model, folder):
    """transformers has no EAGLE-3, so this puts its Llama layer together as the paper has it."""
    import torch
    from transformers.models.llama import modeling_llama as llama

    settings = json.loads((folder / "config.json").read_text())
    config = llama.LlamaConfig(**settings, attn_implementation="eager")
    weights = {name: torch.tensor(own) for name, own in load_file(folder / "model.safetensors").items()}
    layer = llama.LlamaDecoderLayer(config, 0).requires_grad_(False)
    for name, parameter in layer.named_parameters():
        parameter.data = weights[f"midlayer.{name}"]

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, (64,), weights[f"{name}.weight"], config.rms_norm_eps)

    def step(embedded, states):
        both = torch.cat([layer.input_layernorm(embedded), normalized := norm(states, "midlayer.hidden_norm")], dim=2)
        waves, mask, _ = _attention_inputs(llama.LlamaRotaryEmbedding(config), states)
        x = layer.self_attn(both, waves, mask)[0] + (normalized if settings["norm_before_residual"] else states)
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        return norm(x, "norm") @ weights["lm_head.weight"].T, x

    layers = settings["eagle_aux_hidden_state_layer_ids"]
    return _chained(
        model, step, lambda states: torch.cat([states[at] for at in layers], dim=2) @ weights["fc.weight"].T
    )


def _assistant(model, folder):
    import torch
    import transformers

    assistant = transformers.Gemma4AssistantForCausalLM.from_pretrained(folder).requires_grad_(False)

    def logits(token_ids, draft):
        given = {"output_hidden_states": True, "return_shared_kv_states": True}
        served, window = model(torch.tensor([token_ids[:-1]]), **given), model.config.sliding_window
        shared, state = dict(served.shared_kv_states), served.hidden_states[-1][:, -1:]
        shared["sliding_attention"] = tuple(own[:, :, -window:] for own in shared["sliding_attention"])
        for token_id in [token_ids[-1], *draft]:
            both = torch.cat([model.get_input_embeddings()(torch.tensor([[token_id]])), state], dim=2)
            position = torch.tensor([[len(token_ids) - 1]])
            output = assistant(inputs_embeds=both, position_ids=position, shared_kv_states=shared, use_cache=False)
            state = output.last_hidden_state
        rows = output.logits[0, 0]
        return torch.where(rows > rows.min(), rows, -torch.inf).numpy()  # the least marks the other clusters

    return logits
