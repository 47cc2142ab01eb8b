"""Tiny random checkpoints, written the way that real ones are."""

import functools
import json
import re
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from warmturn_server.gpu_check import random_models

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_TEMPLATES = Path(__file__).parents[2] / "build/templates/trl/chat_templates"
RECORDED_FAMILIES = Path(__file__).with_name("families.json")  # see record_families.py
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
IM_START, IM_END, END_OF_TEXT, THINK, END_THINK = range(256, 261)
NUM_TOKENS = 261
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 80,  # not a whole number of int8 blocks
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 288,  # the head has rows that the tokenizer lacks
    "max_position_embeddings": 131072,  # a turn this long outlasts any test that needs a busy session
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "tie_word_embeddings": False,
    "eos_token_id": IM_END,
}
_SHARED = {key: value for key, value in CONFIG.items() if key not in ("architectures", "model_type")}
_GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.15, "residual_multiplier": 0.4, "logits_scaling": 1.5}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
_GEMMA = {key: value for key, value in _SHARED.items() if key not in ("rope_theta", "tie_word_embeddings")}
_GEMMA |= {"head_dim": 16, "sliding_window": 21, "max_position_embeddings": 4096, "final_logit_softcapping": 9.0}
_GEMMA_4 = _GEMMA | {"model_type": "gemma4_text", "global_head_dim": 32, "hidden_size_per_layer_input": 0}
_SLIDING_THEN_FULL = ["sliding_attention", "full_attention"]
_QWEN_3_5 = _SHARED | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "max_position_embeddings": 4096,
}
_LEARNED_BUFFERS = "layer_scalar", "_bias", "std_scale", "put_min", "put_max"
FAMILIES = {
    "llama": CONFIG,
    "mistral": {**_SHARED, "model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 21},
    "qwen2": {**_SHARED, "model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "tie_word_embeddings": True},
    "qwen3": {**_SHARED, "model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "head_dim": 32},
    "granitemoehybrid": {
        **_SHARED,
        **_GRANITE,
        "model_type": "granitemoehybrid",
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "layer_types": ["attention", "attention"],
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "position_embedding_type": "rope",
        "shared_intermediate_size": 96,
        "tie_word_embeddings": True,
    },
    "granite with mamba": {
        **_SHARED,
        **_GRANITE,
        "model_type": "granitemoehybrid",
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "position_embedding_type": "nope",
        "shared_intermediate_size": 96,
        "mamba_n_heads": 4,
        "mamba_d_state": 16,
        "max_position_embeddings": 4096,
    },
    "nemotron_h": {
        **{key: value for key, value in _SHARED.items() if key not in ("num_hidden_layers", "rms_norm_eps")},
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M-*ME",
        "head_dim": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 32,
        "n_groups": 2,
        "n_routed_experts": 8,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 64,
        "moe_shared_expert_intermediate_size": 96,
        "routed_scaling_factor": 0.1,
        "max_position_embeddings": 4096,
    },
    "muse_glimmer": {
        "model_type": "muse_glimmer",
        "eos_token_id": IM_END,
        "text_config": {
            **{key: value for key, value in _GEMMA.items() if key != "eos_token_id"},
            "num_hidden_layers": 3,
            "qk_scale_factor": 0.6,
            "output_multiplier": 0.8,
        },
        "vision_config": {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2},
        "out_hidden_size": 128,
        "projector_hidden_size": 32,
    },
    "lfm2": {
        **{key: _SHARED[key] for key in ("hidden_size", "num_attention_heads", "num_key_value_heads", "vocab_size")},
        "model_type": "lfm2",
        "architectures": ["Lfm2ForCausalLM"],
        "num_hidden_layers": 4,
        "layer_types": ["conv", "conv", "full_attention", "conv"],
        "block_ff_dim": 130,  # the tensors have 96
        "block_multiple_of": 32,
        "max_position_embeddings": 4096,
        "eos_token_id": IM_END,
    },
    "lfm2_moe": {
        **_SHARED,
        **_EXPERTS,
        "model_type": "lfm2_moe",
        "layer_types": ["conv", "full_attention"],
        "num_dense_layers": 1,
        "routed_scaling_factor": 0.1,
    },
    "qwen3_moe": {**_SHARED, **_EXPERTS, "model_type": "qwen3_moe", "norm_topk_prob": True},
    "qwen3_5": {**_QWEN_3_5, "model_type": "qwen3_5_text"},
    "qwen3_5_moe": {**_QWEN_3_5, **_EXPERTS, "model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 48},
    "gemma3": {
        **_GEMMA,
        "model_type": "gemma3_text",
        "num_hidden_layers": 3,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 24,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4": {
        **_GEMMA_4,
        "num_hidden_layers": 4,
        "layer_types": 2 * _SLIDING_THEN_FULL,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 288,
    },
    "gemma4 with experts": {
        **_GEMMA_4,
        "layer_types": _SLIDING_THEN_FULL,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 4,
        "moe_intermediate_size": 64,
    },
    "gpt_oss": {
        **_SHARED,
        "model_type": "gpt_oss",
        "head_dim": 16,
        "intermediate_size": 64,
        "num_local_experts": 8,
        "sliding_window": 21,
    },
    "phi3": {
        **_SHARED,
        "model_type": "phi3",
        "num_attention_heads": 2,
        "partial_rotary_factor": 0.5,
        "pad_token_id": 0,
    },
    "smollm3": {**_SHARED, "model_type": "smollm3", "no_rope_layers": [0, 1], "pad_token_id": 0, "bos_token_id": 1},
    "ministral3": {
        **_SHARED,
        "model_type": "ministral3",
        "head_dim": 32,
        "max_position_embeddings": 4096,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 5000.0,
            "factor": 128.0,
            "original_max_position_embeddings": 32,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
    "gpt2": {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_embd": 48,
        "n_head": 3,
        "n_layer": 2,
        "n_positions": 1024,
        "vocab_size": 288,
        "bos_token_id": END_OF_TEXT,
        "eos_token_id": IM_END,
    },
}


def byte_tokenizer():
    """One token per byte, with the byte as its id, so that tests can count tokens and steer replies."""
    tokenizer = random_models.byte_tokenizer()
    tokenizer.add_tokens([AddedToken(text, special=False, normalized=False) for text in ("<think>", "</think>")])
    return tokenizer


def sentencepiece_tokenizer(form):
    """In either of the two forms that Llama 2's tokenizer comes in."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("▁", "a")], byte_fallback=True))
    if form == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(tokens[:3])
    return tokenizer


def weight_shapes(config):
    """Of a Llama."""
    width, mlp_width, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_size = config.get("head_dim") or width // heads
    kv_width = (config.get("num_key_value_heads") or heads) * head_size
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = (config["vocab_size"], width)
    block = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (heads * head_size, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, heads * head_size),
        "mlp.gate_proj": (mlp_width, width),
        "mlp.up_proj": (mlp_width, width),
        "mlp.down_proj": (width, mlp_width),
    }
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    return shapes


def random_weights(config, seed=0, biases=()):
    random, weights = np.random.default_rng(seed), {}
    for name, shape in weight_shapes(config).items():
        is_gain = len(shape) == 1
        weights[f"{name}.weight"] = (
            random.normal(1, 0.1, shape) if is_gain else random.normal(0, shape[1] ** -0.5, shape)
        )
        if name.endswith(biases):
            weights[f"{name}.bias"] = random.normal(0, 0.3, shape[0])
    return {name: tensor.astype(np.float32) for name, tensor in weights.items()}


def write_tiny_model(folder, *, seed=0, biases=(), template=TEMPLATE, without=(), **overrides):
    config = {key: value for key, value in {**CONFIG, **overrides}.items() if key not in without}
    write_text_files(folder, config, template)
    save_file(random_weights(config, seed, biases), folder / "model.safetensors", {"format": "pt"})
    return folder


def write_large_vocabulary(folder, config):
    """A Llama whose tokenizer has a token for every row of its head."""
    write_tiny_model(folder, **config)
    (folder / "tokenizer.json").write_text(json.dumps(random_models.padded_tokenizer(config["vocab_size"])))
    return folder


def write_family(folder, family, *, template=TEMPLATE, without=(), **overrides):
    """The tensors' names and shapes are transformers', so that they owe nothing to our compiler.

    Those of FAMILIES are recorded. Any other configuration needs torch.
    """
    config = {key: value for key, value in {**FAMILIES[family], **overrides}.items() if key not in without}
    write_text_files(folder, config, template)
    is_recorded = config == FAMILIES[family]
    write_weights(folder, config, recorded_families()[family]["tensors"] if is_recorded else tensors_of(folder))
    return folder


def write_small_model(folder, family):
    """With the head sizes and widths of real models, by which CUDA picks its kernels."""
    write_text_files(folder, config := random_models.FAMILIES[family])
    write_weights(folder, config, tensors_of(folder))
    return folder


@functools.cache
def recorded_families():
    return json.loads(RECORDED_FAMILIES.read_text())


def auto_class(folder):
    import transformers

    has_vision = "vision_config" in json.loads((folder / "config.json").read_text())
    return transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM


def tensors_of(folder):
    """Returns the name, shape and neutral gain of each tensor that transformers has for a folder's config.json."""
    import transformers

    model = auto_class(folder).from_config(transformers.AutoConfig.from_pretrained(folder))
    buffers = [item for item in model.named_buffers() if item[0].endswith(_LEARNED_BUFFERS)]
    return [
        # Some norms store their gain less one.
        [name, list(tensor.shape), 0 if tensor.ndim == 1 and "norm" in name and not tensor.any() else 1]
        for name, tensor in [*model.named_parameters(), *buffers]
    ]


def write_weights(folder, config, tensors):
    random, weights = np.random.default_rng(0), {}
    for name, shape, gain in tensors:
        is_bias = name.endswith(("bias", "A_log"))
        mean, spread = (0, 0.3) if is_bias else (0, shape[-1] ** -0.5) if len(shape) > 1 else (gain, 0.1)
        weights[name] = np.asarray(_like_trained(name, config, random.normal(mean, spread, shape)), np.float32)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def is_router(name):
    return name.endswith((".gate.weight", "router.weight", "router.proj.weight"))


def _like_trained(name, config, values):
    """With these as drawn, a model is chaotic: rounding alone would move its logits as far as a wrong graph does."""
    if is_router(name):  # so that the last expert chosen weighs little, and rounding may swap it
        return 4 * values
    if name.endswith("put_min"):  # Gemma 4's vision encoder clips its linears
        return -values
    if name.endswith("router.scale"):  # it is divided by the root of its length
        return values * len(values) ** 0.5 / 2
    if name.endswith(("experts.down_proj", "post_feedforward_layernorm_2.weight")):  # sharp routers magnify errors
        return values / 3
    if name.endswith("down_proj.weight") and config["model_type"] == "nemotron_h":  # a square doubles errors
        return values / 3
    if name.endswith("A_log"):  # a memory of many tokens
        return values - 4
    if name.endswith(
        ("linear_attn.norm.weight", "mixer.norm.weight")
    ):  # it magnifies a head whose output is nearly zero
        return values / 16
    if name.endswith("k_norm.weight") and config["model_type"].startswith("gemma4"):  # its scores are not divided
        return values / 8
    return values


def write_text_files(folder, config, template=TEMPLATE):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    tokenizer_config = {"chat_template": template, "bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config, indent=2))


def write_model_for_template(folder, name, **overrides):
    """With a real template, whose markers are control tokens as they are in its own model's tokenizer."""
    template = (name if isinstance(name, Path) else REAL_TEMPLATES / f"{name}.jinja").read_text()
    tokenizer = byte_tokenizer()
    calls = ["<|tool_call_start|>", "<|tool_call_end|>"] if "lfm2" in str(name).lower() else []
    calls += ["<|tool_call|>", "<|/tool_call|>"] if "<|/tool|>" in template else []
    markers = r'<\|[\w/"]+\|?>|<\w+(?:\||_of_turn)>|\[/?[A-Z_]{4,}\]|<\uff5c[^<>]+>'
    tokenizer.add_special_tokens(sorted({*calls, *re.findall(markers, template)}))
    tags = sorted(set(re.findall(r"</?tool_(?:call|response)>", template)))
    tokenizer.add_tokens([AddedToken(tag, special=False, normalized=False) for tag in tags])
    write_tiny_model(folder, template=template, **{"vocab_size": max(288, tokenizer.get_vocab_size()), **overrides})
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def letters_only(max_tokens, **more):
    """Settings under which the tiny model writes exactly `max_tokens` lowercase letters.

    A greedy reply repeats itself, so drafts finish it quickly. Give one that must last a temperature.
    """
    return {"token_bias": dict.fromkeys(range(ord("a"), ord("z") + 1), 50), "max_tokens": max_tokens, **more}
