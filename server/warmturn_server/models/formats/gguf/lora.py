"""Merges a LoRA adapter that llama.cpp's converter wrote into a checkpoint's weights, as they are read."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.config import Config
from warmturn_server.models.formats import lora
from warmturn_server.models.formats.checkpoint import Checkpoint
from warmturn_server.models.formats.gguf import blocks, header, layout, settings
from warmturn_server.models.formats.tensors import Floats, Indices, Tensor

# Model types that share one layout in GGUF.
_SAME_LAYOUT = {"mistral": "llama", "ministral3": "llama", "granitemoehybrid": "granite", "gemma4_unified": "gemma4"}
_A, _B = ".lora_a", ".lora_b"


class GgufAdapter:
    """A GGUF file of type adapter. Its base may be a GGUF file or a checkpoint."""

    def __init__(self, path: Path) -> None:
        self.path = path
        values, self._stored = header.read_files([path])
        self._metadata = metadata = Config(values, str(path))
        if metadata.get("general.type") != "adapter":
            raise StartupError(f"{path} is a GGUF file, but not an adapter")
        metadata.require("adapter.type", "lora")
        if metadata.get("general.architecture") == "gpt2":  # the converter transposes its changes wrongly
            raise StartupError(f"{path}: an adapter for gpt2 is not supported as GGUF: give PEFT's folder")
        if "adapter.alora.invocation_tokens" in metadata:
            raise StartupError(f"{path}: an adapter with alora invocation tokens is not supported")

    def merge_into(self, base: Checkpoint) -> Checkpoint:
        """Returns the checkpoint with the adapter's changes."""
        config = base.config.text_model()
        family, own = str(config.get("model_type")).removesuffix("_text"), settings.model_type(self._metadata)
        if _SAME_LAYOUT.get(own, own) != _SAME_LAYOUT.get(family, family):
            raise StartupError(f"{self.path} is an adapter for {own}, and the base model is {family}")
        config = Config({**config.values, "model_type": family}, str(self.path))
        # The converter rearranged the changes as it does the weights, so they are restored in the same way.
        changes = layout.restore_changes(self._changes(), config)
        tensors = lora.with_own_head(base.tensors)
        for name, change in changes.items():
            if name not in tensors:
                raise StartupError(f"{self.path} has {change.label}, but the base model has no {name}")
            tensors[name] = partial(_merged, tensors[name], change)
        return replace(base, tensors=tensors, weight_files=[*base.weight_files, self.path])

    def _changes(self) -> dict[str, Tensor]:
        """Returns what is added to each matrix, and any norm that was trained whole, under GGUF's names."""
        stored = {name: blocks.open_tensor(tensor) for name, tensor in self._stored.items()}
        changes = {name: tensor for name, tensor in stored.items() if name.endswith("_norm.weight")}
        for name in sorted({name.removesuffix(_A).removesuffix(_B) for name in stored.keys() - changes.keys()}):
            if not {name + _A, name + _B} <= stored.keys():
                raise StartupError(f"{self.path}: {quoted(name)} needs both lora_a and lora_b")
            changes[name] = self._product(name, stored[name + _A], stored[name + _B])
        if not changes:
            raise StartupError(f"{self.path} has no tensors")
        return changes

    def _product(self, name: str, a: Tensor, b: Tensor) -> Tensor:
        if not 2 <= len(a.shape) == len(b.shape):
            raise StartupError(f"{self.path}: {name} has parts of shapes {a.shape} and {b.shape}, which do not fit")
        left, right = (a, b.transposed()) if name.endswith("token_embd.weight") else (b, a)
        *experts, height, rank = left.shape
        if right.shape[:-1] != (*experts, rank):
            raise StartupError(f"{self.path}: {name} has parts of shapes {a.shape} and {b.shape}, which do not fit")
        scale = self._metadata.number("adapter.lora.alpha") / rank if self._metadata.get("adapter.lora.alpha") else 1

        def fetch(rows: Indices) -> Floats:
            factors, owners = np.float32(scale) * left.float_rows(rows), rows // height
            product = np.empty((len(rows), right.shape[-1]), np.float32)
            for expert in np.unique(owners):
                product[owners == expert] = factors[owners == expert] @ right.rows(expert * rank, rank).read()
            return product

        return Tensor(self.path, name, (*experts, height, right.shape[-1]), fetch)


def _merged(open_base: Callable[[], Tensor], change: Tensor) -> Tensor:
    base = open_base()
    if base.shape != change.shape:
        raise StartupError(f"{change.file}: {change.label} does not fit the base model's weight of shape {base.shape}")
    if len(base.shape) == 1:  # a norm
        return replace(change, label=base.label)
    if base.transpose:  # rows are cheap only in the order in which they are stored
        return _merged(base.transposed, change.transposed()).transposed()
    return Tensor(change.file, base.label, base.shape, lambda rows: base.float_rows(rows) + change.float_rows(rows))
