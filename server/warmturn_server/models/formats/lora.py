"""Reads a PEFT LoRA adapter: as low-rank deltas, or merged into a checkpoint's weights as those are read."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.config import Config
from warmturn_server.models.files import read_json
from warmturn_server.models.formats.checkpoint import Checkpoint, Tensors, module_of
from warmturn_server.models.formats.quantized import plain_tensor
from warmturn_server.models.formats.safetensors_files import read_arrays
from warmturn_server.models.formats.tensors import FileArray, Floats, Indices, Piece, Tensor

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_PART = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")
_TOKEN_ROWS = ".trainable_tokens_delta"  # in spite of its name, it replaces them
_WRAPPERS = re.compile(r"\.(modules_to_save|token_adapter)\.")
# Those of other modalities, and those that only training reads.
_UNUSED = re.compile(r"vision|visual|audio|multi_modal|\.original_module\.|\.lora_(velora|monteclora)_")
_EMBEDDINGS, _HEAD = ("model.embed_tokens.weight", "transformer.wte.weight", "wte.weight"), "lm_head.weight"
_UNSUPPORTED = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("invocation_string", "target_parameters", "use_bdlora", "use_qalora"),
)
# The others also change the base model's weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class LowRank(NamedTuple):
    """The change of a module's weight: `up` times `down`."""

    down: Floats  # [rank, inputs]
    up: Floats  # [outputs, rank]


class Adapter:
    """A folder that PEFT's `save_pretrained` wrote. Its settings are checked before its weights are needed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._settings = settings = Config(read_json(folder / ADAPTER_CONFIG), str(folder / ADAPTER_CONFIG))
        settings.require("peft_type", "LORA")
        settings.require("init_lora_weights", *_PLAIN_INITIALIZATIONS)
        if key := next((key for key in _UNSUPPORTED if settings.get(key)), None):
            raise StartupError(f"{settings.file}: an adapter with {key} is not supported")

    @property
    def base(self) -> tuple[str, str | None]:
        """The model that it was trained on, and its revision if that is given."""
        name, revision = self._settings.get("base_model_name_or_path"), self._settings.get("revision")
        if not name or not isinstance(name, str):
            raise StartupError(f"{self._settings.file} names no base model: give --model and --adapter")
        return name, revision if isinstance(revision, str) else None

    def low_rank_deltas(self) -> dict[str, LowRank]:
        """Returns each module's change, or raises if the adapter has more to it than that."""
        modules: dict[str, dict[str, FileArray]] = defaultdict(dict)
        for name, array in self._arrays().items():
            if not (part := _PART.fullmatch(name)) or part[2] == "magnitude_vector" or ".lora_embedding_" in name:
                raise StartupError(
                    f"it has {array.name}, which only a merged adapter can: give it as the one --adapter"
                )
            modules[module_of(part[1])][part[2]] = array
        deltas = {}
        for module, parts in modules.items():
            shapes = [parts[name].shape if name in parts else () for name in "AB"]
            if list(map(len, shapes)) != [2, 2] or shapes[0][0] != shapes[1][1] or not all(shapes[0] + shapes[1]):
                raise StartupError(f"its {module} needs a lora_A and a lora_B of one rank")
            down, up = (plain_tensor(parts[name]).read() for name in "AB")
            deltas[module] = LowRank(down, up * np.float32(self._scale(parts["A"], len(down))))
        return deltas

    def merge_into(self, base: Checkpoint) -> Checkpoint:
        """Returns the checkpoint with the adapter's changes."""
        arrays, config, embedding = self._arrays(), base.config, _embedding_name(base.tensors)
        is_tied = _HEAD not in base.tensors or bool(config.text_model().flag("tie_word_embeddings"))
        tensors = with_own_head(base.tensors)  # PEFT changes one of a tied pair alone

        def in_base(name: str, array: FileArray) -> str:
            if not (found := next((n for n in (name, name.removeprefix("transformer.")) if n in tensors), None)):
                raise StartupError(f"{array.file} has {array.name}, but the base model has no {name}")
            return found

        modules: dict[str, dict[str, FileArray]] = defaultdict(dict)
        token_rows: dict[str, tuple[FileArray, Indices]] = {}
        for name, array in arrays.items():
            if name.endswith(_TOKEN_ROWS):
                token_rows[in_base(name.replace(_TOKEN_ROWS, ".weight"), array)] = array, self._token_ids(array)
                continue
            if part := _PART.fullmatch(name):
                modules[in_base(f"{part[1]}.weight", array)][part[2]] = array
                continue
            tensors[name := in_base(name, array)] = partial(plain_tensor, array)  # it was trained whole
            if name == embedding:  # with tokens added, perhaps
                config = config.with_text_settings({"vocab_size": array.shape[0]})
        if is_tied and embedding in token_rows:
            token_rows.setdefault(_HEAD, token_rows[embedding])
        for name, (array, token_ids) in token_rows.items():
            tensors[name] = partial(_with_rows, tensors[name], array, token_ids)
        for name, parts in modules.items():
            is_transposed = config.get("model_type") == "gpt2" and name not in (_HEAD, embedding)
            tensors[name] = partial(self._merged, tensors[name], parts, is_transposed)
        if is_tied and self._settings.get("ensure_weight_tying") and not any(n.startswith("lm_head.") for n in arrays):
            tensors = with_own_head({name: own for name, own in tensors.items() if name != _HEAD})
        files = [*base.weight_files, self.folder / ADAPTER_WEIGHTS, self.folder / ADAPTER_CONFIG]
        return replace(base, config=config, tensors=tensors, weight_files=files)

    def _merged(self, open_base: Callable[[], Tensor], parts: dict[str, FileArray], is_transposed: bool) -> Tensor:
        base, first = open_base().transposed() if is_transposed else open_base(), next(iter(parts.values()))
        module = _peft_name(first)
        is_embedding = ".lora_embedding_" in first.name or "embed" in module
        if not parts.keys() >= {"A", "B"} or (is_embedding and "magnitude_vector" in parts):
            raise StartupError(f"{first.file}: {module} needs both lora_A and lora_B, and an embedding no DoRA")
        a, b = plain_tensor(parts["A"]), plain_tensor(parts["B"])
        left, right = (a.transposed(), b.transposed()) if is_embedding and len(a.shape + b.shape) == 4 else (b, a)
        rank, magnitude = right.shape[0], parts.get("magnitude_vector")
        fits = (left.shape, right.shape) == ((base.num_rows, rank), (rank, base.shape[-1]))
        if not fits or (magnitude and magnitude.shape != base.shape[:1]):
            raise StartupError(f"{first.file}: {module} does not fit the base model's weight of shape {base.shape}")
        scale = self._scale(first, rank)

        def fetch(rows: Indices) -> Piece:
            merged = base.float_rows(rows) + np.float32(scale) * left.float_rows(rows) @ _whole(right)
            if magnitude:  # DoRA sets each row's length
                merged *= (magnitude[rows].astype(np.float32) / np.linalg.norm(merged, axis=1))[:, None]
            return merged

        merged = Tensor(first.file, base.label, base.shape, fetch)
        return merged.transposed() if is_transposed else merged

    def _token_ids(self, array: FileArray) -> Indices:
        """Returns the tokens whose rows an array holds. The setting is one list, or a list for each module."""
        settings, key = self._settings, "trainable_token_indices"
        if isinstance(settings.get(key), dict):
            settings, module = settings.section(key), array.name.partition(".token_adapter.")[0]
            key = next((target for target in settings.values if module.endswith(target)), key)
        return np.array(settings.numbers(key), np.float64).clip(max=2**31).astype(np.int64)

    def _arrays(self) -> dict[str, FileArray]:
        arrays = read_arrays([self.folder / ADAPTER_WEIGHTS])
        if not (used := {_WRAPPERS.sub(".", name): own for name, own in arrays.items() if not _UNUSED.search(name)}):
            raise StartupError(f"{self.folder / ADAPTER_WEIGHTS} has no tensors for the language model")
        return used

    def _scale(self, array: FileArray, rank: int) -> float:
        return self._alpha(_peft_name(array)) / (math.sqrt(rank) if self._settings.flag("use_rslora") else rank)

    def _alpha(self, module: str) -> float:
        patterns = self._settings.section("alpha_pattern")
        try:
            key = next((key for key in patterns.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        except re.error as error:
            raise StartupError(
                f"{self._settings.file}: alpha_pattern has the bad key {quoted(error.pattern)}"
            ) from error
        return patterns.number(key) if key else self._settings.number("lora_alpha", 8)


def with_own_head(tensors: Tensors) -> dict[str, Callable[[], Tensor]]:
    """Returns the tensors with a copy of the embedding as the head, if they have none."""
    if _HEAD in tensors or not (embedding := _embedding_name(tensors)):
        return dict(tensors)
    return {**tensors, _HEAD: lambda: replace(tensors[embedding](), label=_HEAD)}


def _peft_name(array: FileArray) -> str:
    return array.name.removeprefix("base_model.model.").partition(".lora_")[0]


def _embedding_name(tensors: Tensors) -> str:
    return next((name for name in _EMBEDDINGS if name in tensors), "")


def _with_rows(open_base: Callable[[], Tensor], array: FileArray, token_ids: Indices) -> Tensor:
    """Returns an embedding or a head in which these tokens have the array's rows."""
    base, trained = open_base(), plain_tensor(array)
    if trained.shape != (len(token_ids), base.shape[-1]) or token_ids.max() >= base.num_rows:
        raise StartupError(
            f"{array.file}: {array.name} and trainable_token_indices do not fit the base model's {base.shape}"
        )
    places = np.full(base.num_rows, -1)
    places[token_ids] = np.arange(len(token_ids))

    def fetch(rows: Indices) -> Piece:
        own = places[rows]
        return np.where(own[:, None] < 0, base.float_rows(rows), _whole(trained)[own])

    return Tensor(array.file, base.label, base.shape, fetch)


@lru_cache(4)
def _whole(tensor: Tensor) -> Floats:
    return tensor.read()
