"""Granite: Llama, with constant multipliers on its embedding, attention scores, residual branches and logits."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from warmturn_server.models.architectures.llama import Llama
from warmturn_server.models.architectures.mamba import Mamba
from warmturn_server.models.cache_specs import AttentionSpec, CacheSpec
from warmturn_server.models.compiler import experts
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.compiler.rotary import Rotary
from warmturn_server.models.config import Config


class Granite(Llama):
    """The architecture for model_type granite. Its multipliers add no node to a block, so that blocks still fuse."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.embedding_scale = config.number("embedding_multiplier", 1)
        self.branch_scale = config.number("residual_multiplier", 1)
        self.logit_scale = 1 / config.number("logits_scaling", 1)

    def rotary(self, index: int) -> Rotary:
        return super().rotary(index).with_attention_scale(self.config.number("attention_multiplier", 1))


class GraniteHybrid(Granite):
    """The architecture for model_type granitemoehybrid, which may have Mamba-2 layers and experts."""

    defaults: ClassVar[Mapping[str, object]] = {**Granite.defaults, "shared_intermediate_size": 1024}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._mamba_layers = config.layers_of_type("linear_attention", "full_attention")
        if count := config.count_or_zero("num_local_experts", 8):
            top_k = config.count("num_experts_per_tok", 2)
            self.experts = experts.Experts(count, top_k, self.width, config.count("intermediate_size"))

    @cached_property
    def cache_specs(self) -> Sequence[CacheSpec]:
        attention = AttentionSpec(self.heads)
        return [self._mamba.spec if index in self._mamba_layers else attention for index in range(self.num_layers)]

    @cached_property
    def _mamba(self) -> Mamba:
        config, num_heads = self.config, self.config.count("mamba_n_heads", 128)
        sizes = config.count("mamba_d_state", 256), config.count("mamba_n_groups", 1), config.count("mamba_d_conv", 4)
        head_size = max(1, config.count("mamba_expand", 2) * self.width // num_heads)
        (mamba := Mamba(self.width, num_heads, head_size, *sizes, self.epsilon)).check(config)
        return mamba

    def mix(self, layers: Layers, x: str, index: int) -> str:
        if index not in self._mamba_layers:
            return super().mix(layers, x, index)
        return self._mamba.add(layers, x, index, f"model.layers.{index}.mamba", self.branch_scale)

    def rotary(self, index: int) -> Rotary:
        usual = super().rotary(index)
        has_rope = self.config.get("position_embedding_type") == "rope"
        return usual if has_rope else replace(usual, frequencies=0 * usual.frequencies)

    def mlp(self, layers: Layers, x: str, index: int) -> str:
        module, mlp_width = f"model.layers.{index}.shared_mlp", self.config.count("shared_intermediate_size")
        gated = layers.gated_halves(x, self.width, f"{module}.input_linear", mlp_width, self.gate)
        shared = layers.linear(gated, mlp_width, {f"{module}.output_linear": self.width}, scale=self.branch_scale)
        if not (spec := self.experts):
            return shared
        module, checkpoint = f"model.layers.{index}.block_sparse_moe", layers.checkpoint
        router, stacked = f"{module}.router.layer", ("input_linear.weight", "output_linear.weight")
        if f"{router}.weight" not in checkpoint:  # the names that transformers has in memory
            router, stacked = f"{module}.router", ("experts.gate_up_proj", "experts.down_proj")
        weights = experts.read(
            checkpoint, module, spec, output_scale=lambda _: self.branch_scale, stacked_names=stacked
        )
        chosen = layers.mix_experts(x, layers.exact_linear(x, self.width, {router: spec.count}), spec, weights)
        return layers.graph.node("Add", [shared, chosen])
