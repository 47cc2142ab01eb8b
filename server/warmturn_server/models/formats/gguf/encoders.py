"""Translates a GGUF file of BERT, RoBERTa or ModernBERT into the settings, tensors and tokenizer of a checkpoint."""

import base64
from collections.abc import Mapping, Sequence

from gguf.constants import PoolingType, TokenType

from warmturn_server.errors import StartupError
from warmturn_server.models.config import Config
from warmturn_server.models.files import Json
from warmturn_server.models.formats.gguf import layout, text_files
from warmturn_server.models.formats.gguf.header import StoredTensor
from warmturn_server.models.formats.tensors import Tensor

ARCHITECTURES = {"bert": "bert", "modern-bert": "modernbert"}

_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",  # the converter cuts off RoBERTa's unused positions, so it is a BERT
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_MODERN_KEYS = {
    "attention.layer_norm_epsilon": "norm_eps",
    "attention.sliding_window": "local_attention",
    "attention.sliding_window_pattern": "global_attn_every_n_layers",
    "rope.freq_base": "global_rope_theta",
    "rope.freq_base_swa": "local_rope_theta",
    "hidden_activation": "hidden_activation",
    "classifier.activation": "classifier_activation",
}
_BERT_OUTER = {
    "token_embd.": "embeddings.word_embeddings.",
    "token_types.": "embeddings.token_type_embeddings.",
    "position_embd.": "embeddings.position_embeddings.",
    "token_embd_norm.": "embeddings.LayerNorm.",
    "cls.": "pooler.dense.",
    "cls.output.": "classifier.",
}
_BERT = {
    **{f"attn_{name[0]}.": f"attention.self.{name}." for name in ("query", "key", "value")},
    "attn_output.": "attention.output.dense.",
    "attn_output_norm.": "attention.output.LayerNorm.",
    "ffn_up.": "intermediate.dense.",
    "ffn_down.": "output.dense.",
    "layer_output_norm.": "output.LayerNorm.",
}
_MODERN_OUTER = {
    "token_embd.": "embeddings.tok_embeddings.",
    "token_embd_norm.": "embeddings.norm.",
    "output_norm.": "final_norm.",
    "cls.": "head.dense.",
    "cls.norm.": "head.norm.",
    "cls.output.": "classifier.",
}
_MODERN = {"attn_norm.": "attn_norm.", "attn_qkv.": "attn.Wqkv.", "attn_output.": "attn.Wo."}
_MODERN |= {"ffn_norm.": "mlp_norm.", "ffn_up.": "mlp.Wi.", "ffn_down.": "mlp.Wo."}
_USUAL_IDS = {"bert": {"bos": 101, "seperator": 102, "unknown": 100}, "t5": {"unknown": 3}}  # GGUF's own spelling


def read_config(metadata: Config, tensors: Mapping[str, StoredTensor]) -> Config:
    """Returns the settings that the model's config.json would have."""
    architecture = str(metadata.get("general.architecture"))
    own, is_reranker = metadata.under(f"{architecture}."), "cls.output.weight" in tensors
    if "token_embd.weight" not in tensors:
        raise StartupError(f"{metadata.file} lacks the weights of a whole model")
    if is_reranker and "cls.weight" not in tensors:
        raise StartupError(f"{metadata.file}: its conversion left out this reranker's pooler, so give the checkpoint")
    own.require("decision.block_count", 0)
    config: Json = {ours: own.get(key) for key, ours in _KEYS.items()}
    if architecture == "bert":
        types = tensors["token_types.weight"].shape if "token_types.weight" in tensors else (0, 0)
        config["type_vocab_size"] = types[0] if len(types) > 1 else 1
        config["layer_norm_eps"] = own.get("attention.layer_norm_epsilon")
    else:
        config |= {ours: own.get(key) for key, ours in _MODERN_KEYS.items()}
        config["classifier_pooling"] = "cls" if own.get("classifier.pooling_type") == PoolingType.CLS else "mean"
    config |= {"model_type": ARCHITECTURES[architecture], "vocab_size": tensors["token_embd.weight"].shape[0]}
    if is_reranker:
        labels = own.strings("classifier.output_labels") or ["score"]
        config |= {"architectures": ["ForSequenceClassification"], "num_labels": len(labels)}
    return Config(config, metadata.file)


def restore(stored: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Returns the tensors by transformers' names."""
    is_bert = config.get("model_type") == "bert"
    outer, inner, prefix = (_BERT_OUTER, _BERT, "encoder.layer") if is_bert else (_MODERN_OUTER, _MODERN, "layers")
    tensors = layout.renamed_by_layer(stored, outer, inner, prefix)
    for name in tensors.keys() & {"embeddings.token_type_embeddings.weight", "classifier.weight"}:
        if len(tensors[name].shape) == 1:  # an axis of size 1 was dropped
            tensors[name] = tensors[name].stacked_as(1)
    return tensors


def tokenizer_files(metadata: Config) -> dict[str, Json]:
    """Returns the contents of tokenizer.json, and perhaps of a pooling's file."""
    tokens, kind = text_files.strings(metadata, "tokenizer.ggml.tokens"), metadata.get("tokenizer.ggml.model")
    types, own = metadata.numbers("tokenizer.ggml.token_type", len(tokens)), metadata.under("tokenizer.ggml.")

    def token_id(*names: str) -> int:
        usual = next((_USUAL_IDS.get(str(kind), {})[n] for n in names if n in _USUAL_IDS.get(str(kind), {})), None)
        found = next((own.get(key) for name in names if (key := f"{name}_token_id") in own), usual)
        if not isinstance(found, int) or not 0 <= found < len(tokens):
            raise StartupError(f"{metadata.file} has no valid tokenizer.ggml.{names[0]}_token_id")
        return found

    if kind == "bert":
        tokenizer = _wordpiece(own, tokens, types, token_id("unknown"))
    elif kind == "t5":
        tokenizer = _unigram(own, tokens, types, token_id("unknown"))
    else:
        tokenizer = text_files.text_files(metadata)["tokenizer.json"]
    first, last = ("[CLS]", token_id("cls", "bos")), ("[SEP]", token_id("seperator", "eos"))
    is_roberta = kind != "bert" and metadata.get("general.architecture") == "bert"
    frame = {"type": "RobertaProcessing", "trim_offsets": False, "add_prefix_space": False} if is_roberta else {}
    tokenizer["post_processor"] = {"type": "BertProcessing", "cls": first, "sep": last} | frame
    is_ranked = metadata.get(f"{metadata.get('general.architecture')}.pooling_type") == PoolingType.RANK
    return {"tokenizer.json": tokenizer, **({} if is_ranked else text_files.pooling(metadata))}


def _wordpiece(own: Config, tokens: Sequence[str], types: Sequence[float], unknown: int) -> Json:
    """The file marks the pieces that start a word, where WordPiece marks those that go on with one."""
    pieces = [
        token[1:] if token.startswith("▁") else f"##{token}" if kind == TokenType.NORMAL else token
        for token, kind in zip(tokens, types, strict=True)
    ]
    lowercases = own.flag("normalizer.lowercase") is not False
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "lowercase": lowercases}
    model = {"type": "WordPiece", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "normalizer": normalizer | {"strip_accents": own.flag("normalizer.strip_accents")},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": model | {"unk_token": pieces[unknown], "vocab": {piece: at for at, piece in enumerate(pieces)}},
    }


def _unigram(own: Config, tokens: Sequence[str], types: Sequence[float], unknown: int) -> Json:
    scores, table = own.get("scores"), own.get("precompiled_charsmap", [])
    if not isinstance(scores, list) or len(scores) != len(tokens) or not isinstance(table, list):
        raise StartupError(f"{own.file}: tokenizer.ggml.scores must have a number for each token")
    encoded = base64.b64encode(bytes(byte & 255 for byte in table)).decode()
    scheme = "always" if own.flag("add_space_prefix") else "never"
    steps = [{"type": "WhitespaceSplit"}] * bool(own.flag("remove_extra_whitespaces"))
    steps += [{"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}]
    # No text has a space left by then, so it cannot spell a piece that has one.
    pieces = [token if kind == TokenType.NORMAL else f" {token}" for token, kind in zip(tokens, types, strict=True)]
    return {
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": encoded} if table else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "Unigram", "unk_id": unknown, "vocab": list(zip(pieces, scores, strict=True))},
    }
