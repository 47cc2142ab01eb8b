"""BERT: learned positions, and blocks with a layer norm after each sum. RoBERTa and MPNet override parts."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from warmturn_server.models.compiler import activations
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.config import Config
from warmturn_server.models.encoders.encoder import Encoder

_NUM_BUCKETS, _FARTHEST = 32, 128  # of MPNet's distances, whatever its config.json says


class Bert(Encoder):
    """The base of the encoders with learned positions."""

    defaults: ClassVar[Mapping[str, object]] = {"max_position_embeddings": 512, "type_vocab_size": 2}
    # What a checkpoint calls an attention's queries, keys, values, output and norm, and the head's two linears.
    attention_names: ClassVar = "self.query", "self.key", "self.value", "output.dense", "output.LayerNorm"
    head_names: ClassVar = "pooler.dense", "classifier"
    first_position = 0

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.config.require("position_embedding_type", "absolute")
        self.epsilon = self.config.number("layer_norm_eps", 1e-12)
        self._activate = activations.named_in(self.config, "hidden_act")

    @property
    def max_length(self) -> int:
        return super().max_length - self.first_position

    def hidden_states(self, layers: Layers) -> str:
        graph, width, checkpoint = layers.graph, self.width, layers.checkpoint
        checkpoint.refuse_extra_layer(f"encoder.layer.{self.num_layers}.output.dense")
        x = layers.embed("embeddings.word_embeddings", self.config.count("vocab_size"), width)
        if num_types := self.config.count_or_zero("type_vocab_size"):
            types = checkpoint.tensor("embeddings.token_type_embeddings.weight", num_types, width)
            x = graph.node("Add", [x, layers.look_up(types.take(np.arange(2) % num_types), "token_type_ids")])
        table = checkpoint.tensor("embeddings.position_embeddings.weight", self.first_position + self.max_length, width)
        positions = layers.look_up(table.rows(self.first_position, self.max_length), "position_ids")
        x, bias = layers.add_layer_norm(x, positions, "embeddings.LayerNorm", width, self.epsilon)[0], self.bias(layers)
        for module in (f"encoder.layer.{index}" for index in range(self.num_layers)):
            *projections, output, norm = (f"{module}.attention.{name}" for name in self.attention_names)
            qkv = graph.split(layers.linear(x, width, dict.fromkeys(projections, width)), width, width, width)
            mixed = layers.linear(self.attend(layers, qkv, bias), width, {output: width})
            x = layers.add_layer_norm(mixed, x, norm, width, self.epsilon)[0]
            inner = layers.linear(x, width, {f"{module}.intermediate.dense": self.inner_width})
            mixed = layers.linear(self._activate(graph, inner), self.inner_width, {f"{module}.output.dense": width})
            x = layers.add_layer_norm(mixed, x, f"{module}.output.LayerNorm", width, self.epsilon)[0]
        return x

    def bias(self, layers: Layers) -> str:
        """Returns what every attention adds to its scores, if anything."""
        return ""

    def score(self, layers: Layers, x: str) -> str:
        pooled = layers.exact_linear(self.first_rows(layers, x), self.width, {self.head_names[0]: self.width})
        return layers.exact_linear(layers.graph.node("Tanh", [pooled]), self.width, {self.head_names[1]: 1})


class Roberta(Bert):
    """RoBERTa and XLM-RoBERTa, whose positions start after the id of the padding token."""

    head_names: ClassVar = "classifier.dense", "classifier.out_proj"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.first_position = config.count_or_zero("pad_token_id", 1) + 1


class MpNet(Bert):
    """MPNet, whose attention has a learned bias for each bucket of distances."""

    defaults: ClassVar[Mapping[str, object]] = {"max_position_embeddings": 512}
    attention_names: ClassVar = "attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm"
    head_names: ClassVar = Roberta.head_names
    first_position = 2

    def bias(self, layers: Layers) -> str:
        graph, count = layers.graph, self.config.count("relative_attention_num_buckets", _NUM_BUCKETS)
        table = layers.checkpoint.tensor("encoder.relative_attention_bias.weight", count, self.num_heads)
        # A negative distance is an index from the table's end.
        distances = np.r_[0 : self.max_length, 1 - self.max_length : 0]
        by_pair = layers.look_up(table.take(_buckets(distances)), "distances", ["length", "length"])
        return graph.node("Unsqueeze", [graph.node("Transpose", [by_pair], perm=[2, 0, 1]), graph.integers(0)])


def _buckets(distances: np.ndarray) -> np.ndarray:
    """Each direction has a bucket for each short distance, and as many on a logarithmic scale."""
    size, num_exact = np.abs(distances), _NUM_BUCKETS // 4
    share = np.log(np.maximum(size, 1).astype(np.float32) / num_exact) / np.float32(np.log(_FARTHEST / num_exact))
    far = np.minimum(num_exact + (share * num_exact).astype(np.int64), 2 * num_exact - 1)
    return np.asarray(np.where(size < num_exact, size, far) + (distances > 0) * 2 * num_exact)
