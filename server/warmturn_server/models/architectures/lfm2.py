"""LFM2 and 2.5: Llama's blocks, most of them with a short gated convolution in place of attention."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.architectures.llama import Llama, ModuleNames
from warmturn_server.models.cache_specs import AttentionSpec, CacheSpec, RecurrentSpec
from warmturn_server.models.compiler import experts
from warmturn_server.models.compiler.experts import Experts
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

    @cached_property
    def cache_specs(self) -> Sequence[CacheSpec]:
        if (length := self.config.count("conv_L_cache", 3)) < 2:
            raise StartupError("config.json: LFM2 needs a conv_L_cache of 2 or more")
        attention, convolution = AttentionSpec(self.heads), RecurrentSpec(length, self.width)
        return [attention if index in self._attending else convolution for index in range(self.num_layers)]

    def mlp_width(self, layers: Layers, gate: str) -> int:
        """Takes it from the weights, since config.json has only a formula's inputs, under several names."""
        return layers.checkpoint.num_rows(f"{gate}.weight")

    def mix(self, layers: Layers, x: str, index: int) -> str:
        if index in self._attending:
            return super().mix(layers, x, index)
        module, width, graph = f"model.layers.{index}.conv", self.width, layers.graph
        in_gate, out_gate, x = graph.split(layers.linear(x, width, {f"{module}.in_proj": 3 * width}), *[width] * 3)
        x = layers.convolve(graph.node("Mul", [in_gate, x]), index, f"{module}.conv")
        return layers.linear(graph.node("Mul", [out_gate, x]), width, {f"{module}.out_proj": width})

    def _attention_layers(self) -> list[int]:
        if "layer_types" in self.config:
            return self.config.layers_of_type("full_attention", others="conv")
        indices = self.config.get("full_attn_idxs", list(range(self.num_layers)))
        if not isinstance(indices, list) or not all(type(index) is int for index in indices):
            raise StartupError(f"config.json: full_attn_idxs must be a list of layer numbers, not {quoted(indices)}")
        return [index for index in range(self.num_layers) if index in indices]


class Lfm2Moe(Lfm2):
    """The architecture for model_type lfm2_moe. After its first layers, it has experts that are chosen by sigmoid."""

    experts: Experts

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.require("norm_topk_prob", True)
        sizes = config.count("num_experts", 32), config.count("num_experts_per_tok", 4)
        self.experts = Experts(*sizes, self.width, config.count("moe_intermediate_size", 1792))

    def mlp(self, layers: Layers, x: str, index: int) -> str:
        if index < self.config.count_or_zero("num_dense_layers", 2):
            return super().mlp(layers, x, index)
        module, spec = f"model.layers.{index}.feed_forward", self.experts
        bias = None if self.config.flag("use_expert_bias") is False else f"{module}.expert_bias"
        logits = layers.exact_linear(x, self.width, {f"{module}.gate": spec.count})
        scale = self.config.number("routed_scaling_factor", 1)
        weights = experts.read(layers.checkpoint, f"{module}.experts", spec, ("w1", "w3", "w2"), lambda _: scale)
        return layers.mix_experts(x, layers.sigmoid_routing(logits, bias, spec), spec, weights)
