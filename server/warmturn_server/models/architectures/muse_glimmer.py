"""Muse Glimmer: norms before and after each half of a block, gated attention, and global layers without rotary."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from warmturn_server.models.architectures.llama import Llama, ModuleNames
from warmturn_server.models.compiler import nodes
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.compiler.rotary import Rotary
from warmturn_server.models.config import Config


class MuseGlimmer(Llama):
    """The architecture for model_type muse_glimmer."""

    names: ClassVar = ModuleNames(mlp_norm="pre_feedforward_layernorm")
    defaults: ClassVar[Mapping[str, object]] = {
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "sliding_window": 2048,
    }
    norm_offset: ClassVar = 1

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.require("hidden_activation", "silu", "swish")
        self.logit_scale = config.number("output_multiplier", 26**-0.5)
        self.logit_cap = config.number("final_logit_softcapping", 20)
        self._usually_sliding = [index for index in range(self.num_layers) if (self.num_layers - 1 - index) % 4]

    def windows(self) -> Mapping[int, int]:
        return self.config.sliding_windows(self._usually_sliding)

    def rotary(self, index: int) -> Rotary:
        usual, turns = super().rotary(index), index in self._usually_sliding
        if "layer_rope_theta" in self.config:  # transformers reads only whether each is zero
            turns = bool(self.config.numbers("layer_rope_theta", self.num_layers)[index])
        return usual if turns else replace(usual, frequencies=0 * usual.frequencies)

    def blocks(self, layers: Layers, residual: str) -> str:
        layers.plain_norms.add(self.names.final_norm)
        return super().blocks(layers, layers.rms_norm(residual, None, self.width, self.epsilon))

    def mix(self, layers: Layers, x: str, index: int) -> str:
        module, heads, graph = f"model.layers.{index}.self_attn", self.heads, layers.graph
        gains = layers.filled(heads.size, self.config.number("qk_scale_factor", 3.87)), layers.filled(heads.size, 1)
        qkv, norms = self.project(layers, x, module), nodes.HeadNorms(*gains, self.epsilon)
        gate = graph.node("Sigmoid", [layers.linear(x, self.width, {f"{module}.gate_proj": heads.q_width})])
        mixed = graph.node("Mul", [layers.attend(qkv, index, self.rotary(index), norms=norms), gate])
        x = layers.linear(mixed, heads.q_width, {f"{module}.o_proj": self.width})
        return self._post_norm(layers, x, f"model.layers.{index}.post_attention_layernorm")

    def mlp(self, layers: Layers, x: str, index: int) -> str:
        x = super().mlp(layers, x, index)
        return self._post_norm(layers, x, f"model.layers.{index}.post_feedforward_layernorm")

    def _post_norm(self, layers: Layers, x: str, module: str) -> str:
        return layers.rms_norm(x, module, self.width, self.config.number("post_norm_eps", 1e-8))
