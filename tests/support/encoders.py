"""Tiny encoders: a BERT that needs no torch, and each family as transformers writes it."""

import json
import string

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

SPECIALS = {"cls_token": "[CLS]", "pad_token": "[PAD]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
WORDS = [*SPECIALS.values(), *string.ascii_lowercase, *string.punctuation, *(f"##{c}" for c in string.ascii_lowercase)]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
SIZES |= {"num_hidden_layers": 2, "max_position_embeddings": 200, "pad_token_id": 1}
FAMILIES = {
    "bert": {},
    "xlm-roberta": {"type_vocab_size": 1},
    "mpnet": {},
    "modernbert": {"local_attention": 16, "classifier_pooling": "mean", "norm_bias": True, "num_hidden_layers": 4}
    | {"hidden_activation": "silu", "bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2},
}
TEXTS = ["A", "the quick fox", "Jumps over dogs", "over dogs, jumps", "x" * 90 + " " + "y" * 80, "on and on " * 5]


def write_tokenizer(folder, *, has_types=True):
    """It has a token for each letter."""
    tokenizer = Tokenizer(models.WordPiece({word: index for index, word in enumerate(WORDS)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(list(SPECIALS.values()))
    pair = "[CLS] $A [SEP] $B:1 [SEP]:1" if has_types else "[CLS] $A [SEP] [SEP] $B [SEP]"
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", pair, [("[CLS]", 0), ("[SEP]", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    names = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
    config = SPECIALS | {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": 190}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"model_input_names": names}))


def write_bert(folder, *, is_reranker=False, **overrides):
    folder.mkdir(parents=True)
    config = SIZES | {"model_type": "bert", "num_hidden_layers": 1, "num_labels": 1}
    config["architectures"] = ["BertForSequenceClassification" if is_reranker else "BertModel"]
    (folder / "config.json").write_text(json.dumps(config | overrides))
    write_tokenizer(folder)
    block, rng = "encoder.layer.0", np.random.default_rng(0)
    shapes = {
        f"embeddings.{name}_embeddings": (n, 64)
        for name, n in {"word": len(WORDS), "position": 200, "token_type": 2}.items()
    }
    shapes |= {
        f"{block}.attention.{name}": (64, 64) for name in ("self.query", "self.key", "self.value", "output.dense")
    }
    shapes |= {f"{block}.intermediate.dense": (96, 64), f"{block}.output.dense": (64, 96)}
    shapes |= {"pooler.dense": (64, 64), "classifier": (1, 64)}
    weights = {f"{name}.weight": rng.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}
    for norm in ("embeddings", f"{block}.attention.output", f"{block}.output"):  # as the first checkpoints name them
        weights |= {
            f"{norm}.LayerNorm.gamma": np.ones(64, np.float32),
            f"{norm}.LayerNorm.beta": np.zeros(64, np.float32),
        }
    save_file(weights, folder / "model.safetensors")
    return folder


def write_encoder(folder, family, *, is_reranker=False, tokenizer=None, **changes):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes, num_labels=1)
    model = (transformers.AutoModelForSequenceClassification if is_reranker else transformers.AutoModel).from_config(
        config
    )
    for parameter in model.parameters():
        parameter.data += 0.12 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder) if tokenizer else write_tokenizer(folder, has_types=family == "bert")
    return folder
