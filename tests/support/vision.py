"""Tiny models that see, pictures to show them, and what transformers makes of both."""

import io
import json
import shutil

import numpy as np
import PIL.Image
from huggingface_hub import snapshot_download

from tests.support.logits import reference_model
from tests.support.models import (
    FAMILIES,
    IM_END,
    NUM_TOKENS,
    byte_tokenizer,
    recorded_families,
    tensors_of,
    write_text_files,
    write_weights,
)

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_TOKEN = NUM_TOKENS  # the first of each family's
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_GEMMA_4 = {"image_token_id": IMAGE_TOKEN, "audio_config": None}, ["<|image|>", "<|image>", "<image|>"]
_GEMMA_4_VISION = _SIZES | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
_GEMMA_4_PROCESSOR = {"patch_size": 4, "max_soft_tokens": 70, "image_mean": [0] * 3, "image_std": [1] * 3}
# Each family's config.json, its tokens for images, what its template writes for one, and its processor's settings.
SEEING = {
    "idefics3": (
        {"text_config": FAMILIES["llama"], "vision_config": _SIZES | {"image_size": 32}, "image_token_id": IMAGE_TOKEN},
        ["<image>", "<fake_token_around_image>", "<global-img>"],
        "<image>",
        _HALVES | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    ),
    "qwen3_5": (
        {
            "text_config": FAMILIES["qwen3_5"]
            | {"rope_parameters": {"rope_theta": 5000.0, "partial_rotary_factor": 0.25, "mrope_section": [4, 2, 2]}},
            "vision_config": {"hidden_size": 32, "intermediate_size": 64, "depth": 2, "num_heads": 2, "patch_size": 4}
            | {"out_hidden_size": 64, "num_position_embeddings": 36},
            "image_token_id": IMAGE_TOKEN,
        },
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
        "<|vision_start|><|image_pad|><|vision_end|>",
        _HALVES | {"patch_size": 4, "size": {"shortest_edge": 1024, "longest_edge": 4096}},
    ),
    "gemma3": (
        # With images, transformers ignores the cap, which no published model has.
        {
            "text_config": FAMILIES["gemma3"] | {"final_logit_softcapping": None},
            "vision_config": _SIZES | {"image_size": 56, "vision_use_head": False},
        }
        | {"image_token_index": IMAGE_TOKEN, "mm_tokens_per_image": 49},
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "<start_of_image>",
        _HALVES | {"size": {"width": 56, "height": 56}, "image_seq_length": 49},
    ),
    "gemma4": (
        {"text_config": FAMILIES["gemma4"], "vision_config": _GEMMA_4_VISION | {"use_clipped_linears": True}}
        | _GEMMA_4[0],
        _GEMMA_4[1],
        "<|image|>",
        _GEMMA_4_PROCESSOR,
    ),
    "gemma4 with experts": (
        {"text_config": FAMILIES["gemma4 with experts"] | {"use_bidirectional_attention": "vision"}}
        | {"vision_config": _GEMMA_4_VISION | {"standardize": True}, **_GEMMA_4[0]},
        _GEMMA_4[1],
        "<|image|>",
        _GEMMA_4_PROCESSOR,
    ),
    "gemma4_unified": (
        {
            "text_config": {key: value for key, value in FAMILIES["gemma4"].items() if "per_layer" not in key}
            | {"model_type": "gemma4_unified_text"},
            "vision_config": {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 80},
            **_GEMMA_4[0],
            "audio_config": {"audio_embed_dim": 32, "output_proj_dims": 32},  # which llama.cpp's converter needs
        },
        _GEMMA_4[1],
        "<|image|>",
        _GEMMA_4_PROCESSOR,
    ),
}
RECORDED = "idefics3", "qwen3_5", "gemma3"  # which need no torch to be written
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ part.text if part.type == 'text' else 'MARKER' }}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_settings(folder, family, template=_TEMPLATE, **processor_changes):
    config, tokens, marker, processor = SEEING[family]
    config = {**config, "model_type": family.split()[0], "eos_token_id": IM_END}
    config["tie_word_embeddings"] = config["text_config"].get("tie_word_embeddings", True)
    write_text_files(folder, config, template.replace("MARKER", marker))
    (tokenizer := byte_tokenizer()).add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | processor_changes))
    return config


def write_seeing(folder, family, **options):
    config = write_settings(folder, family, **options)
    tensors = recorded_families()[f"seeing {family}"]["tensors"] if family in RECORDED else tensors_of(folder)
    write_weights(folder, config, tensors)
    return folder


def picture(seed=0, size=(90, 60)):
    """Returns smooth colours with some noise, so that the filter of a resize matters."""
    random = np.random.default_rng(seed)
    smooth = PIL.Image.fromarray(random.integers(0, 216, (4, 5, 3), np.uint8)).resize(size)
    return PIL.Image.fromarray(np.asarray(smooth) + random.integers(0, 40, (size[1], size[0], 3), np.uint8))


def file_of(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def png(seed=0, size=(90, 60)):
    return file_of(picture(seed, size))


def reference_processor(folder, family):
    import transformers

    settings = json.loads((folder / "preprocessor_config.json").read_text())
    if family == "gemma4_unified":  # its own needs torchvision, and gives the patches of this one, nine to a token
        settings |= {"patch_size": 12, "pooling_kernel_size": 1}
    name = {"idefics3": "Idefics3", "qwen3_5": "Qwen2VL", "gemma3": "Gemma3"}.get(family, "Gemma4")
    return getattr(transformers, f"{name}ImageProcessorPil")(**settings)


def reference_logprobs(folder, family, token_ids, files):
    """Returns transformers' log-probabilities after a prompt with these images."""
    import torch

    ids, pictures = torch.tensor([token_ids]), [PIL.Image.open(io.BytesIO(data)) for data in files]
    inputs = dict(reference_processor(folder, family)(pictures, return_tensors="pt"))
    inputs = {name: value for name, value in inputs.items() if not name.startswith("num_")}
    if family != "idefics3":
        inputs["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = (ids == IMAGE_TOKEN).long()
    model = reference_model(folder)
    if family == "gemma4_unified":
        # Its `forward` lets the global layers see ahead too. Google's code does not, nor do these masks of its own.
        shaped, types = torch.zeros(*ids.shape, 1), inputs["mm_token_type_ids"]
        inputs["attention_mask"] = model.create_masks_for_generate(model.config, shaped, None, None, None, types)
    return model(ids, **inputs).logits[0, -1].log_softmax(0).numpy()


def copy_smolvlm(folder, longest_edge=1024):
    """Its own size of up to 17 tiles an image would take minutes."""
    shutil.copytree(snapshot_download(SMOLVLM, allow_patterns=["*.json", "model.safetensors"]), folder)
    settings = json.loads((path := folder / "preprocessor_config.json").read_text())
    path.write_text(json.dumps(settings | {"size": {"longest_edge": longest_edge}}))
    return folder
