"""Reads how a model's maker turns its hidden states into an embedding, from sentence-transformers' files."""

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

import tokenizers

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.config import Config
from warmturn_server.models.files import (
    ENCODER_CONFIG,
    MODULES_FILE,
    POOLING_CONFIG,
    SENTENCE_CONFIG,
    read_json,
    read_json_value,
    read_text,
)

# Older files have a flag for each mode.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class Pooling(Enum):
    """How a text's hidden states become its embedding."""

    MEAN = auto()
    LAST = auto()
    PER_TOKEN = auto()


_POOLINGS = {"mean": Pooling.MEAN, "lasttoken": Pooling.LAST}


@dataclass(frozen=True)
class EmbeddingConfig:
    """How a model embeds a text. The defaults are for one that does not say."""

    pooling: Pooling = Pooling.MEAN
    normalizes: bool = False
    prompt: str = ""  # goes before each text
    end_ids: tuple[int, ...] = ()  # what the tokenizer puts after it
    problem: str = ""  # why the maker's embeddings cannot be reproduced, if they cannot. The model can still generate

    @classmethod
    def read(cls, folder: Path) -> "EmbeddingConfig":
        """Reads a folder's files."""
        if not (folder / MODULES_FILE).exists() and not (folder / POOLING_CONFIG).exists():
            return cls()
        try:
            return _read(folder)
        except StartupError as error:
            return cls(problem=str(error).replace(f"{folder}/", ""))


def _read(folder: Path) -> EmbeddingConfig:
    kinds = _module_kinds(folder)
    pooling, model, encoder = (
        Config(read_json(folder / name, optional=name != POOLING_CONFIG), name)
        for name in (POOLING_CONFIG, SENTENCE_CONFIG, ENCODER_CONFIG)
    )
    stated = pooling.get("pooling_mode") or [mode for flag, mode in _MODE_FLAGS.items() if pooling.get(flag)] or "mean"
    mode = "+".join(map(str, stated)) if isinstance(stated, list) else str(stated)
    if mode not in _POOLINGS:
        raise StartupError(f"its pooling {quoted(mode)} is not supported, only {' and '.join(_POOLINGS)}")
    model.require("truncate_dim", None)
    encoder.require("do_lower_case", False)
    if "message" in encoder.section("modality_config") or encoder.get("processing_kwargs"):
        raise StartupError(f"{ENCODER_CONFIG}: a message modality and processing_kwargs are not supported")
    prompt = str(model.section("prompts").get(str(model.get("default_prompt_name")), ""))
    if prompt and mode == "mean":
        pooling.require("include_prompt", True)
    return EmbeddingConfig(_POOLINGS[mode], "Normalize" in kinds, prompt, _end_ids(folder / "tokenizer.json"))


def _module_kinds(folder: Path) -> list[str]:
    """Returns the classes that a text passes through, or raises if one is not supported."""
    modules = read_json_value(folder / MODULES_FILE) if (folder / MODULES_FILE).exists() else []
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise StartupError(f"{MODULES_FILE} must hold a list of modules")
    kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
    for kind, module in zip(kinds, modules, strict=True):
        if kind not in ("Transformer", "Pooling", "Normalize"):
            raise StartupError(f"{MODULES_FILE}: the module {quoted(kind)} is not supported")
        if kind == "Pooling" and f"{module.get('path')}/config.json" != POOLING_CONFIG:
            raise StartupError(f"{MODULES_FILE}: the pooling must be in {POOLING_CONFIG}")
    return kinds


def _end_ids(path: Path) -> tuple[int, ...]:
    try:
        tokenizer = tokenizers.Tokenizer.from_str(read_text(path))
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"{path} is not a usable tokenizer: {error}") from error
    tokenizer.no_padding()
    sample = tokenizer.encode("a")
    last = max((index for index, owner in enumerate(sample.sequence_ids) if owner is not None), default=len(sample))
    return tuple(sample.ids[last + 1 :])
