"""Reads how a model's maker turns its hidden states into an embedding or a score, from sentence-transformers' files."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray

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
    """How a text's hidden states become its embedding. The values are sentence-transformers' names."""

    MEAN = "mean"
    LAST = "lasttoken"
    FIRST = "cls"
    MAX = "max"
    ROOT_MEAN = "mean_sqrt_len_tokens"
    WEIGHTED_MEAN = "weightedmean"
    PER_TOKEN = ""

    def apply(self, states: NDArray[np.float32], start: int = 0) -> NDArray[np.float32]:
        """Returns the rows that a whole text's states give, leaving out those before `start`."""
        rows = states[min(start, len(states) - 1) :]
        match self:
            case Pooling.PER_TOKEN:
                return states
            case Pooling.FIRST | Pooling.LAST:
                row = rows[-(self is Pooling.LAST)]
            case Pooling.MAX:
                row = rows.max(axis=0)
            case Pooling.WEIGHTED_MEAN:
                row = np.average(rows, 0, np.arange(1, len(states) + 1)[-len(rows) :])
            case _:
                row = rows.sum(axis=0) / len(rows) ** (1 if self is Pooling.MEAN else 0.5)
        return np.array([row], np.float32)


@dataclass(frozen=True)
class EmbeddingConfig:
    """How a model embeds or scores a text. The defaults are for one that does not say."""

    pooling: Pooling = Pooling.MEAN
    normalizes: bool = False
    prompt: str = ""  # goes before each text, unless the caller names another of `prompts`
    end_ids: tuple[int, ...] = ()  # what the tokenizer puts after it
    prompts: Mapping[str, str] = field(default_factory=dict)
    is_stated: bool = False  # by its files, so that it is an embedding model whatever its architecture
    dimensions: int | None = None
    max_length: int | None = None
    pools_prompt: bool = True
    lowercases: bool = False
    has_sigmoid: bool = True  # after a reranker's logit
    problem: str = ""  # why the maker's embeddings cannot be reproduced, if they cannot. The model can still generate

    @classmethod
    def of_decoder(cls, folder: Path) -> "EmbeddingConfig":
        """Reads the files of a model that generates."""
        if not (folder / MODULES_FILE).exists() and not (folder / POOLING_CONFIG).exists():
            return cls()
        try:
            config = _read(folder, (Pooling.MEAN, Pooling.LAST), has_pooling=True)
            if config.lowercases:
                raise StartupError(f"{ENCODER_CONFIG}: do_lower_case is not supported in a model that generates")
            if config.pooling is Pooling.MEAN and not config.pools_prompt and any(config.prompts.values()):
                raise StartupError(f"{POOLING_CONFIG}: include_prompt must be true in a model that generates")
        except StartupError as error:
            return cls(problem=str(error).replace(f"{folder}/", ""))
        return config

    @classmethod
    def of_encoder(cls, folder: Path, *, is_reranker: bool) -> "EmbeddingConfig":
        """Reads an encoder's files, or raises if its maker's results cannot be reproduced."""
        has_pooling = "Pooling" in _module_kinds(folder)
        if is_reranker and has_pooling:
            raise StartupError(f"{MODULES_FILE}: a reranker's own head pools, so it cannot have a Pooling module")
        return _read(folder, tuple(Pooling)[:-1], has_pooling=has_pooling)


def _read(folder: Path, poolings: tuple[Pooling, ...], *, has_pooling: bool) -> EmbeddingConfig:
    kinds = _module_kinds(folder)
    pooling, model, encoder, tokenizer, config = (
        Config(read_json(folder / name, optional=not (name == POOLING_CONFIG and has_pooling)), name)
        for name in (POOLING_CONFIG, SENTENCE_CONFIG, ENCODER_CONFIG, "tokenizer_config.json", "config.json")
    )
    stated = pooling.get("pooling_mode") or [mode for flag, mode in _MODE_FLAGS.items() if pooling.get(flag)] or "mean"
    mode = "+".join(map(str, stated)) if isinstance(stated, list) else str(stated)
    if mode not in (known := [own.value for own in poolings]):
        raise StartupError(f"its pooling {quoted(mode)} is not supported, only {', '.join(known)}")
    if "message" in encoder.section("modality_config") or encoder.get("processing_kwargs"):
        raise StartupError(f"{ENCODER_CONFIG}: a message modality and processing_kwargs are not supported")
    prompts = {name: str(text or "") for name, text in model.section("prompts").values.items()}
    lengths = [
        own.count(key) for own, key in ((encoder, "max_seq_length"), (tokenizer, "model_max_length")) if key in own
    ]
    return EmbeddingConfig(
        Pooling(mode),
        "Normalize" in kinds,
        prompts.get(str(model.get("default_prompt_name")), ""),
        _end_ids(folder / "tokenizer.json"),
        prompts,
        is_stated=True,
        dimensions=model.count_or_zero("truncate_dim") or None,
        max_length=next(iter(lengths), None),
        pools_prompt=pooling.flag("include_prompt") is not False,
        lowercases=bool(encoder.flag("do_lower_case")),
        has_sigmoid=_has_sigmoid(model, config),
    )


def _has_sigmoid(model: Config, config: Config) -> bool:
    """Each generation of the library has its own place for a reranker's activation."""
    older = config.section("sentence_transformers").get(
        "activation_fn", config.get("sbert_ce_default_activation_function")
    )
    name = str(model.get("activation_fn", older) or "Sigmoid").rpartition(".")[2]
    if name not in ("Sigmoid", "Identity"):
        raise StartupError(f"its activation_fn {quoted(name)} is not supported, only Sigmoid and Identity")
    return name == "Sigmoid"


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
