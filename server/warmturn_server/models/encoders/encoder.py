"""What all encoders share. Their linears take a batch's tokens in one row, and only attention sees them by text.

runtime/encoder.py computes the inputs that are named here.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.compiled_model import Device, ModelShape, Output
from warmturn_server.models.compiler.graph import element_type
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.config import Config

_EMBEDDING_CLASSES = "Model", "ForMaskedLM", "ForPreTraining"
_TASK_WRAPPER = re.compile(r"^(bert|roberta|mpnet|model)\.")


def pads_texts(device: Device) -> bool:
    """Returns whether a batch has texts of several lengths. On a CPU, a mask would cost attention its linear memory."""
    return device is Device.CUDA


class Encoder(ABC):
    """A family of encoders, set up from its config.json. One with a classification head is a reranker."""

    defaults: ClassVar[Mapping[str, object]]  # what transformers assumes where config.json is silent
    cache_specs = ()

    def __init__(self, config: Config) -> None:
        self.config = config = config.with_defaults(self.defaults)
        self.width, self.num_heads = config.count("hidden_size"), config.count("num_attention_heads")
        self.num_layers, self.inner_width = config.count("num_hidden_layers"), config.count("intermediate_size")
        if self.width % self.num_heads:
            raise StartupError("config.json: hidden_size must be a multiple of num_attention_heads")
        config.require("is_decoder", False)
        config.require("quantization_config", None)
        classes = config.strings("architectures") or ["Model"]
        self.is_reranker = classes[0].endswith("ForSequenceClassification")
        if not (self.is_reranker or classes[0].endswith(_EMBEDDING_CLASSES)):
            raise StartupError(f"config.json: {quoted(classes[0])} is neither an embedding model nor a reranker")
        num_labels = len(config.section("id2label").values) or config.count("num_labels", 2)
        if self.is_reranker and num_labels != 1:
            raise StartupError(f"config.json: a reranker gives one score, and this classifier has {num_labels} labels")

    @property
    def shape(self) -> ModelShape:
        """The model's sizes."""
        return ModelShape(self.config.count("vocab_size"), self.max_length, 0, num_scores=int(self.is_reranker))

    @property
    def max_length(self) -> int:
        """The most tokens that it has positions for."""
        return self.config.count("max_position_embeddings")

    @abstractmethod
    def hidden_states(self, layers: Layers) -> str:
        """Adds the embeddings and all blocks."""

    @abstractmethod
    def score(self, layers: Layers, x: str) -> str:
        """Adds a reranker's head, which gives one row for each text."""

    def build(self, layers: Layers) -> None:
        """Adds the whole model to a graph."""
        layers.checkpoint.tensors = {_plain(name): own for name, own in layers.checkpoint.tensors.items()}
        x, output = self.hidden_states(layers), Output.HIDDEN_STATES
        if self.is_reranker:
            x, output = self.score(layers, x), Output.LOGITS
        name = layers.graph.output(output.value, np.float32, ["rows", 1 if self.is_reranker else self.width])
        layers.graph.node("Cast", [x], [name], to=element_type(np.float32))

    def attend(self, layers: Layers, qkv: list[str], bias: str = "") -> str:
        """Adds attention in both directions over each whole text. `bias` is [1, heads, length, length]."""
        graph = layers.graph
        if not pads_texts(layers.target.device):
            shape = graph.input("batch_shape", np.int64, [3])
            return self._attention(layers, [graph.node("Reshape", [part, shape]) for part in qkv], "", bias)
        rows = graph.input("text_rows", np.int64, ["texts", "length"])
        lengths = graph.input("text_lengths", np.int32, ["texts"])
        mixed = self._attention(layers, [graph.node("Gather", [part, rows]) for part in qkv], lengths, bias)
        return graph.node("Gather", [mixed, graph.input("token_places", np.int64, ["tokens"])])

    def attend_nearby(self, layers: Layers, qkv: list[str], reach: int) -> str:
        """Adds attention over the tokens up to `reach` away. Each block of that many queries sees three of keys."""
        graph = layers.graph
        queries = graph.input("block_queries", np.int64, ["blocks", reach])
        keys = graph.input("block_keys", np.int64, ["blocks", 3 * reach])
        bias = graph.input("block_bias", layers.floats.dtype, ["blocks", 1, reach, 3 * reach])
        blocks = [graph.node("Gather", pair) for pair in zip(qkv, (queries, keys, keys), strict=True)]
        mixed = self._attention(layers, blocks, "", bias)
        return graph.node("Gather", [mixed, graph.input("token_numbers", np.int64, ["tokens"])])

    def first_rows(self, layers: Layers, x: str) -> str:
        """Keeps the first row of each text."""
        return layers.graph.node("Gather", [x, layers.graph.input("text_starts", np.int64, ["texts"])])

    def _attention(self, layers: Layers, qkv: list[str], lengths: str, bias: str) -> str:
        graph, inputs = layers.graph, [*qkv, "", lengths, bias]
        mixed = graph.node("com.microsoft::MultiHeadAttention", inputs, num_heads=self.num_heads)
        return graph.reshape(mixed, self.width)


def _plain(name: str) -> str:
    """Returns a tensor's name without its task's prefix, and without TensorFlow's words for a norm's weights."""
    return _TASK_WRAPPER.sub("", name).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
