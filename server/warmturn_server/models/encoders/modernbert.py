"""ModernBERT: pre-norm blocks with rotary attention, most of them over a window, and a gated GELU MLP."""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar

import numpy as np

from warmturn_server.models.compiler import activations, rotary
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.config import Config
from warmturn_server.models.encoders.encoder import Encoder

_FULL, _SLIDING = "full_attention", "sliding_attention"


class ModernBert(Encoder):
    """ModernBERT and the models that are built on it."""

    defaults: ClassVar[Mapping[str, object]] = {
        "max_position_embeddings": 8192,
        "norm_eps": 1e-5,
        "local_attention": 128,
        "global_attn_every_n_layers": 3,
        "global_rope_theta": 160_000,
        "local_rope_theta": 10_000,
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config, period = self.config, self.config.count("global_attn_every_n_layers")
        config.require("classifier_pooling", "cls", "mean")
        config.require("rope_scaling", None)
        self._activations = [activations.named_in(config, f"{key}_activation") for key in ("hidden", "classifier")]
        self._sliding = [index for index in range(self.num_layers) if index % period]
        if "layer_types" in config:
            self._sliding = config.layers_of_type(_SLIDING, _FULL)
        self._rotaries = {}
        for kind, key in ((_FULL, "global_rope_theta"), (_SLIDING, "local_rope_theta")):
            own = config.section("rope_parameters").section(kind)
            own.require("rope_type", "default")
            settings = {"rope_theta": own.number("rope_theta", config.number(key))}
            settings["max_position_embeddings"] = self.max_length
            self._rotaries[kind] = rotary.read(Config(settings), self.width // self.num_heads)

    def hidden_states(self, layers: Layers) -> str:
        graph, width, inner = layers.graph, self.width, self.inner_width
        layers.checkpoint.refuse_extra_layer(f"layers.{self.num_layers}.mlp.Wo")
        tokens = layers.embed("embeddings.tok_embeddings", self.config.count("vocab_size"), width)
        x = residual = self._norm(layers, tokens, "embeddings.norm")
        for index in range(self.num_layers):
            module = f"layers.{index}"
            mixed = layers.linear(self._attend(layers, x, index), width, {f"{module}.attn.Wo": width})
            residual = graph.node("Add", [residual, mixed])
            x = self._norm(layers, residual, f"{module}.mlp_norm")
            gate, value = graph.split(layers.linear(x, width, {f"{module}.mlp.Wi": 2 * inner}), inner, inner)
            gated = graph.node("Mul", [self._activations[0](graph, gate), value])
            residual = graph.node("Add", [residual, layers.linear(gated, inner, {f"{module}.mlp.Wo": width})])
            is_last = index == self.num_layers - 1
            x = self._norm(layers, residual, "final_norm" if is_last else f"layers.{index + 1}.attn_norm")
        return x

    def score(self, layers: Layers, x: str) -> str:
        graph = layers.graph
        if self.config.get("classifier_pooling") == "mean":
            x = graph.node("MatMul", [graph.input("mean_weights", layers.floats.dtype, ["texts", "tokens"]), x])
        else:
            x = self.first_rows(layers, x)
        x = self._activations[1](graph, layers.exact_linear(x, self.width, {"head.dense": self.width}))
        return layers.exact_linear(self._norm(layers, x, "head.norm"), self.width, {"classifier": 1})

    def _attend(self, layers: Layers, x: str, index: int) -> str:
        graph, width, kind = layers.graph, self.width, _SLIDING if index in self._sliding else _FULL
        qkv = graph.split(layers.linear(x, width, {f"layers.{index}.attn.Wqkv": 3 * width}), width, width, width)
        positions = graph.reshape(graph.input("position_ids", np.int64, ["tokens"]), 1)
        tables = [
            layers.computed(f"{kind}.{f.__name__}", partial(self._rotaries[kind].table, f)) for f in (np.cos, np.sin)
        ]
        for part in (0, 1):  # each token is a sequence of its own, with its position
            inputs = [graph.node("Unsqueeze", [qkv[part], graph.integers(1)]), positions, *tables]
            qkv[part] = graph.reshape(graph.node("com.microsoft::RotaryEmbedding", inputs), width)
        if kind == _FULL:
            return self.attend(layers, qkv)
        return self.attend_nearby(layers, qkv, max(1, self.config.count("local_attention") // 2))

    def _norm(self, layers: Layers, x: str, module: str) -> str:
        return layers.layer_norm(x, module, self.width, self.config.number("norm_eps"))
