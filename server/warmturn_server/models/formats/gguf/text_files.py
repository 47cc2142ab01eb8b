"""Writes a GGUF file's tokenizer, templates and sampling defaults as the files that transformers would have."""

from collections.abc import Sequence
from typing import Any

from gguf.constants import PoolingType, TokenType

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.config import Config
from warmturn_server.models.files import POOLING_CONFIG, Json
from warmturn_server.models.formats.gguf import special_tokens

_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"(?:{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*)"
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
_NFC = {"type": "NFC"}


def _splitting(word: str, most_digits: int, *, marks: str = "", after_punctuation: str = "") -> list[Json]:
    punctuation = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n{after_punctuation}]*"
    pattern = rf"{word}|\p{{N}}{{1,{most_digits}}}|{punctuation}|\s*[\r\n]+|\s+(?!\S)|\s+"
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [split, _BYTES | {"use_regex": False}]


# A file has only the name of its splitting rule. With each: the normalizer, and whether whole words skip the merges.
_RULES: dict[str, tuple[list[Json], Json | None, bool]] = {
    **dict.fromkeys(("gpt-2", "roberta-bpe"), ([_BYTES], None, False)),
    "modern-bert": ([_BYTES], _NFC, False),
    **dict.fromkeys(
        ("smollm", "starcoder", "refact"), ([{"type": "Digits", "individual_digits": True}, _BYTES], None, False)
    ),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "smaug-bpe", "lfm2"), (_splitting(_WORD, 3), None, True)),
    "dbrx": (_splitting(_WORD, 3), None, False),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_splitting(_WORD, 1), _NFC, False)),
    "qwen35": (_splitting(rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+", 1, marks=r"\p{M}"), _NFC, False),
    **dict.fromkeys(("tekken", "pixtral"), (_splitting(_CASED_WORD, 1, after_punctuation="/"), None, True)),
    "gpt-4o": (_splitting(f"{_CASED_WORD}{_CONTRACTION}?", 3, after_punctuation="/"), None, True),
}
_ADDS_BOS = ("llama-bpe", "llama3", "llama-v3", "lfm2", "tekken", "pixtral")  # where the file does not say
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_NAMED_TOKENS = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_END_TOKENS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # where the file does not say
_POOLING_MODES = {kind: kind.name.lower() for kind in PoolingType} | {PoolingType.LAST: "lasttoken"}
_TEMPLATE = "tokenizer.chat_template"


def text_files(metadata: Config) -> dict[str, Json]:
    """Returns the contents of tokenizer.json, tokenizer_config.json, generation_config.json and perhaps a pooling's."""
    tokens, kind = strings(metadata, "tokenizer.ggml.tokens"), metadata.get("tokenizer.ggml.model")
    types = metadata.numbers("tokenizer.ggml.token_type", len(tokens))
    # Padding up to the embedding's size is left out, so that it is never sampled.
    tokens = tokens[: max((i + 1 for i, own in enumerate(types) if own != TokenType.UNUSED), default=1)]
    usual_ids = _SENTENCEPIECE_IDS if kind == "llama" else {}
    ids = {n: metadata.get(f"tokenizer.ggml.{n}_token_id", usual_ids.get(n)) for n in (*_NAMED_TOKENS, *_END_TOKENS)}
    known = {name: value for name, value in ids.items() if isinstance(value, int) and 0 <= value < len(tokens)}
    templates = {
        key.removeprefix(_TEMPLATE).lstrip(".") or "default": value
        for key, value in metadata.values.items()
        if f"{key}.".startswith(f"{_TEMPLATE}.")
    }
    if kind == "llama":
        merges = _merges_by_score(metadata, tokens, types)
    else:
        merges = [merge.split(" ", 1) for merge in metadata.strings("tokenizer.ggml.merges")]
    types = special_tokens.corrected_types(tokens, types, merges, known.values(), "".join(map(str, templates.values())))
    end_ids = {known[name] for name in _END_TOKENS if name in known} | {*special_tokens.end_ids(tokens, types)}
    return {
        "tokenizer.json": _tokenizer(metadata, tokens, types, merges, known),
        "tokenizer_config.json": {
            "chat_template": templates or None,
            **{ours: tokens[known[theirs]] for theirs, ours in _NAMED_TOKENS.items() if theirs in known},
        },
        "generation_config.json": {"eos_token_id": sorted(end_ids), **_sampling(metadata, len(tokens))},
        **pooling(metadata),
    }


def _sampling(metadata: Config, num_tokens: int) -> Json:
    metadata.require("general.sampling.mirostat", 0)
    metadata.require("general.sampling.xtc_probability", 0)
    # Six digits undo the rounding to fp32.
    sampling: Json = {
        ours: float(f"{value:.6g}")
        for theirs, ours in _SAMPLING.items()
        if isinstance(value := metadata.get(f"general.sampling.{theirs}"), int | float)
    }
    if sampling.get("repetition_penalty", 1) != 1:
        metadata.require("general.sampling.penalty_last_n", -1)  # the whole context
    listed = metadata.get("tokenizer.ggml.suppress_tokens", [])
    if not isinstance(listed, list) or not all(type(token_id) is int for token_id in listed):
        raise StartupError(f"{metadata.file}: tokenizer.ggml.suppress_tokens must be a list of token ids")
    suppressed = [token_id for token_id in listed if 0 <= token_id < num_tokens]
    return ({"do_sample": True, **sampling} if sampling else {}) | (
        {"suppress_tokens": suppressed} if suppressed else {}
    )


def pooling(metadata: Config) -> dict[str, Json]:
    """Returns sentence-transformers' file for the pooling, if one is stated."""
    stated = metadata.get(f"{metadata.get('general.architecture')}.pooling_type")
    mode = next((mode for kind, mode in _POOLING_MODES.items() if kind == stated), str(stated))
    return {POOLING_CONFIG: {"pooling_mode": mode}} if stated else {}


def _tokenizer(
    metadata: Config, tokens: list[str], types: Sequence[float], merges: list[list[str]], named_ids: dict[str, int]
) -> Json:
    kind, rule = metadata.get("tokenizer.ggml.model"), metadata.get("tokenizer.ggml.pre")
    vocabulary: dict[str, int] = {}
    for token_id, token in enumerate(tokens):  # every id needs an entry, even a repeated token's
        vocabulary[f"[REPEATED{token_id}]" if token in vocabulary else token] = token_id
    if kind == "gpt2":
        if not isinstance(rule, str) or rule not in _RULES:
            raise StartupError(
                f"{metadata.file}: the tokenizer's splitting rule {quoted(rule)} is not supported, "
                f"only {', '.join(_RULES)}"
            )
        steps, normalizer, ignores_merges = _RULES[rule]
        if (uses_nfc := metadata.flag("tokenizer.ggml.normalizer.nfc")) is not None:
            normalizer = _NFC if uses_nfc else None
        parts = {"normalizer": normalizer, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
        parts |= {"decoder": _BYTES, "model": {"ignore_merges": ignores_merges}}
    elif kind in ("llama", "gemma4"):
        parts = _sentencepiece(adds_space=bool(metadata.get("tokenizer.ggml.add_space_prefix", kind == "llama")))
    else:
        raise StartupError(f"{metadata.file}: the tokenizer model {quoted(kind)} is not supported")
    for step in ("lowercase", "strip_accents"):
        metadata.require(f"tokenizer.ggml.normalizer.{step}", False)
    if kind != "llama":
        metadata.require("tokenizer.ggml.metaspace.prepend_scheme", "never")
    # Phi-3's tokens swallow the whitespace after them, which the file cannot say.
    strips = kind == "llama" and metadata.get("general.architecture") == "phi3"
    added = [
        {"id": token_id, "content": token, "special": types[token_id] != TokenType.USER_DEFINED}
        | {"rstrip": strips and token not in ("<unk>", "<s>", "<|endoftext|>")}
        | dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        for token, token_id in vocabulary.items()
        if token and types[token_id] in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    ]
    # Early conversions of Gemma 4 say that it has no start token.
    adds_bos = kind == "gemma4" or metadata.get("tokenizer.ggml.add_bos_token", kind != "gpt2" or rule in _ADDS_BOS)
    adds_eos = metadata.get("tokenizer.ggml.add_eos_token")
    return {
        **parts,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, **(parts["model"] or {})},
        "added_tokens": added,
        "post_processor": _between(
            named_ids.get("bos") if adds_bos else None, named_ids.get("eos") if adds_eos else None
        ),
    }


def _sentencepiece(*, adds_space: bool) -> Json:
    def replace(old: str, new: str) -> Json:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    normalizers = [{"type": "Prepend", "prepend": "▁"}] * adds_space + [replace(" ", "▁")]
    decoders = [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * adds_space
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"byte_fallback": True},
    }


def _merges_by_score(metadata: Config, tokens: list[str], types: Sequence[float]) -> list[list[str]]:
    """SentencePiece joins any two neighbours that spell a token, the one with the highest score first."""
    scores = metadata.get("tokenizer.ggml.scores")
    if not isinstance(scores, list) or len(scores) < len(tokens) or not isinstance(scores[0], int | float):
        raise StartupError(f"{metadata.file}: tokenizer.ggml.scores must have a number for each token")
    normal = {token: scores[i] for i, token in enumerate(tokens) if types[i] == TokenType.NORMAL and len(token) < 256}
    return [
        [token[:cut], token[cut:]]
        for token in sorted(normal, key=normal.__getitem__, reverse=True)
        for cut in range(1, len(token))
        if token[:cut] in normal and token[cut:] in normal
    ]


def _between(start_id: int | None, end_id: int | None) -> Json:
    """Returns a post-processor that puts a text between these tokens."""
    added = {name: token_id for name, token_id in (("start", start_id), ("end", end_id)) if token_id is not None}
    start, end = ([{"SpecialToken": {"id": name, "type_id": 0}}] * (name in added) for name in ("start", "end"))
    pieces = [*start, {"Sequence": {"id": "A", "type_id": 0}}, *end]
    special = {name: {"id": name, "ids": [token_id], "tokens": [name]} for name, token_id in added.items()}
    return {"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": special}


def strings(metadata: Config, key: str) -> list[Any]:
    """Returns a list that must be there."""
    if not isinstance(values := metadata.get(key), list) or not values or not isinstance(values[0], str):
        raise StartupError(f"{metadata.file} has no list of strings as {key}")
    return values
