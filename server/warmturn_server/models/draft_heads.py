"""Pairs a draft head with the model that it drafts for: the model's own MTP layer, EAGLE-3, or Gemma 4's assistant."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from warmturn_server.errors import StartupError
from warmturn_server.models import architectures
from warmturn_server.models.architectures.heads import EMBEDDING, LM_HEAD
from warmturn_server.models.architectures.llama import Llama
from warmturn_server.models.config import Config
from warmturn_server.models.files import Json
from warmturn_server.models.formats.checkpoint import Checkpoint, Tensors
from warmturn_server.models.formats.tensors import Tensor

_MTP = re.compile(r"^(model\.)?mtp\.")
_EAGLE_LAYERS = "eagle_aux_hidden_state_layer_ids"


class Pair(NamedTuple):
    """The two checkpoints to compile. The served model's now keeps, for each token, the state that the head reads."""

    served: Checkpoint
    head: Checkpoint

    @property
    def reads_served_cache(self) -> bool:
        """Whether the head attends over the served model's cache, and has none of its own."""
        return self.head.config.get("draft_head") == "assistant"


def is_head(config: Config) -> bool:
    """Returns whether config.json is that of a head, which cannot run alone."""
    return "draft_vocab_size" in config or "backbone_hidden_size" in config


def built_in(served: Checkpoint) -> Pair | None:
    """Returns a model with its own MTP layer, if it has one that can be used."""
    own = {_MTP.sub("model.", name): tensor for name, tensor in served.tensors.items() if _MTP.match(name)}
    if not (own and str(served.config.text_model().get("model_type")).startswith("qwen3_5")):
        return None
    return _pair(served, replace(served, tensors=own, config=Config({})), {"draft_head": "mtp"}, {"are_final": True})


def attach(served: Checkpoint, head: Checkpoint) -> Pair:
    """Returns a model with a head that was published apart from it."""
    if not isinstance(body := architectures.for_config(served.config), Llama):
        raise StartupError("the served model's architecture has no draft heads")
    named = {re.sub(r"^(model\.)?(?!lm_head|model)", "model.", name): own for name, own in head.tensors.items()}
    tensors, config = {name.replace(".midlayer.", ".layers.0."): own for name, own in named.items()}, head.config
    is_assistant = "backbone_hidden_size" in config
    config = Config({**config.values, **config.section("transformer_layer_config").values})
    width = config.count("backbone_hidden_size" if is_assistant else "hidden_size")
    if (expected := config.count("target_hidden_size", width)) != body.width:
        raise StartupError(f"it is for a model of width {expected}, and the served model's is {body.width}")
    if is_assistant:
        if not str(body.config.get("model_type")).startswith("gemma4"):
            raise StartupError("it is an assistant for Gemma 4, which the served model is not")
        tensors = {**_borrowed(tensors, {"lm_head.weight": "model.embed_tokens.weight"}, "own"), **tensors}
        return _pair(served, replace(head, tensors=tensors), {"draft_head": "assistant"}, {"are_final": True})

    config.require("num_hidden_layers", 1)
    if any(name.startswith("model.fc_norm") for name in tensors):
        raise StartupError("a head with fc_norm is not supported")
    # A list in eagle_config counts layers' outputs, and the other their inputs.
    outputs = [layer + 1 for layer in config.section("eagle_config").numbers(_EAGLE_LAYERS)]
    layers = config.numbers(_EAGLE_LAYERS) or outputs or [2, body.num_layers // 2, max(0, body.num_layers - 3)]
    kept = {"layers": layers, "width": width, "epsilon": config.number("rms_norm_eps", 1e-6)}
    more = {"draft_head": "eagle3", "state_width": width, "context": body.shape.context_length}
    pair = _pair(served, replace(head, tensors=tensors, config=config), more, kept)
    fusing = _borrowed(tensors, {f"head.{name}.weight": f"model.{name}.weight" for name in ("fc", "input_norm")})
    own_embedding = _borrowed(tensors, {f"{EMBEDDING}.weight": "model.embed_tokens.weight"}, "own")
    return Pair(
        replace(pair.served, tensors={**served.tensors, **fusing}, weight_files=pair.head.weight_files),
        replace(pair.head, tensors={**pair.head.tensors, **own_embedding}),
    )


def _pair(served: Checkpoint, head: Checkpoint, settings: Json, kept: Mapping[str, object]) -> Pair:
    text, body = served.config.text_model(), architectures.for_config(served.config)
    assert isinstance(body, Llama)
    embedding, lm_head = served.vocabulary_modules("model.embed_tokens")
    shared = _borrowed(
        served.tensors, {f"{EMBEDDING}.weight": f"{embedding}.weight", f"{LM_HEAD}.weight": f"{lm_head}.weight"}
    )
    config = Config({**head.config.values, "served": text.values, "state_width": body.width, **settings})
    files = list(dict.fromkeys([*served.weight_files, *head.weight_files]))
    return Pair(
        replace(served, config=served.config.with_text_settings({"kept_states": kept})),
        replace(head, config=config, tensors={**head.tensors, **shared}, weight_files=files),
    )


def _borrowed(tensors: Tensors, names: Mapping[str, str], origin: str = "borrowed") -> Tensors:
    """Returns those of the tensors that exist, under new names. Their labels change too, since those name weights."""

    def relabelled(name: str) -> Callable[[], Tensor]:
        return lambda: replace(tensor := tensors[name](), label=f"{origin}.{tensor.label}")

    return {new: relabelled(old) for new, old in names.items() if old in tensors}
