"""LFM2 and 2.5: Llama's blocks, most of them with a short gated convolution in place of attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.architectures.llama import Llama, ModuleNames
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.config import Config

_OTHER_SPELLINGS = {"norm_eps": "rms_norm_eps", "theta": "rope_theta"}


class Lfm2(Llama):
    """The architecture for model_type lfm2."""

    names: ClassVar = ModuleNames(
        mixer_norm="operator_norm",
        mlp_norm="ffn_norm",
        final_norm="model.embedding_norm",
        attention_output="out_proj",
        head_norms=("q_layernorm", "k_layernorm"),
        mlp=("feed_forward.w1", "feed_forward.w3", "feed_forward.w2"),
    )
    defaults: ClassVar[Mapping[str, object]] = {
        "max_position_embeddings": 128_000,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1_000_000,
    }

    def __init__(self, config: Config) -> None:
        respelled = {usual: config.number(own) for own, usual in _OTHER_SPELLINGS.items() if own in config}
        super().__init__(Config({**config.values, **respelled}))
        self._attending = self._attention_layers()
        self._kernel_length = config.count("conv_L_cache", 3)
        if not self._attending or self._kernel_length < 2:
            raise StartupError("config.json: LFM2 needs at least one attention layer, and a conv_L_cache of 2 or more")
        self.shape = replace(
            self.shape,
            kv_size=2 * len(self._attending) * self.heads.kv_width,
            state_size=(self.num_layers - len(self._attending)) * (self._kernel_length - 1) * self.width,
        )

    def mlp_width(self, layers: Layers, gate: str) -> int:
        """Takes it from the weights, since config.json has only a formula's inputs, under several names."""
        return layers.checkpoint.num_rows(f"{gate}.weight")

    def mix(self, layers: Layers, x: str, index: int) -> str:
        if index in self._attending:
            return super().mix(layers, x, index)
        module, width, graph = f"model.layers.{index}.conv", self.width, layers.graph
        in_gate, out_gate, x = graph.split(layers.linear(x, width, {f"{module}.in_proj": 3 * width}), *[width] * 3)
        x = layers.convolve(graph.node("Mul", [in_gate, x]), index, f"{module}.conv", width, self._kernel_length)
        return layers.linear(graph.node("Mul", [out_gate, x]), width, {f"{module}.out_proj": width})

    def _attention_layers(self) -> list[int]:
        if "layer_types" in self.config:
            return self.config.layers_of_type("full_attention", others="conv")
        indices = self.config.get("full_attn_idxs", list(range(self.num_layers)))
        if not isinstance(indices, list) or not all(type(index) is int for index in indices):
            raise StartupError(f"config.json: full_attn_idxs must be a list of layer numbers, not {quoted(indices)}")
        return [index for index in range(self.num_layers) if index in indices]
