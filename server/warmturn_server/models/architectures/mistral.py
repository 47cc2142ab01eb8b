"""Mistral: Llama, with attention over a sliding window. Ministral 3 also sharpens attention at far positions."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from warmturn_server.models.architectures.llama import Llama
from warmturn_server.models.compiler import rotary
from warmturn_server.models.compiler.layers import Layers


class Mistral(Llama):
    """The architecture for model_type mistral."""

    defaults: ClassVar[Mapping[str, object]] = {"max_position_embeddings": 131_072, "num_key_value_heads": 8}

    def windows(self) -> Mapping[int, int]:
        return self.config.sliding_windows(range(self.num_layers))


class Ministral3(Mistral):
    """The architecture for model_type ministral3."""

    defaults: ClassVar[Mapping[str, object]] = {**Mistral.defaults, "head_dim": 128, "rms_norm_eps": 1e-5}

    def windows(self) -> Mapping[int, int]:
        return super().windows() if "sliding_window" in self.config else {}

    def project(self, layers: Layers, x: str, module: str) -> str:
        rope, heads, context_length = rotary.settings(self.config), self.heads, self.rotary(0).context_length
        if rope.get("llama_4_scaling_beta") == 0:
            return super().project(layers, x, module)
        beta, trained = rope.number("llama_4_scaling_beta"), rope.count("original_max_position_embeddings")
        queries, rest = layers.graph.split(super().project(layers, x, module), heads.q_width, 2 * heads.kv_width)
        queries = layers.scale_by_position(
            queries, "query_scales", lambda: 1 + beta * np.log1p(np.arange(context_length) // trained)
        )
        return layers.graph.node("Concat", [queries, rest], axis=1)
