"""Granite: Llama, with constant multipliers on its embedding, attention scores, residual branches and logits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from warmturn_server.errors import StartupError
from warmturn_server.models.architectures.llama import Llama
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
    """The architecture for model_type granitemoehybrid, in the models without Mamba layers."""

    defaults: ClassVar[Mapping[str, object]] = {**Granite.defaults, "shared_intermediate_size": 1024}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        kinds = config.get("layer_types")  # without it, all layers are Mamba
        if not isinstance(kinds, list) or any(kind not in ("attention", "full_attention") for kind in kinds):
            raise StartupError("config.json: Granite's Mamba layers are not supported, only layer_types of attention")
        if count := config.count_or_zero("num_local_experts", 8):
            top_k = config.count("num_experts_per_tok", 2)
            self.experts = experts.Experts(count, top_k, self.width, config.count("intermediate_size"))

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
        weights = experts.read_gated(
            checkpoint, module, spec, output_scale=lambda _: self.branch_scale, stacked_names=stacked
        )
        chosen = layers.mix_experts(x, layers.exact_linear(x, self.width, {router: spec.count}), spec, weights)
        return layers.graph.node("Add", [shared, chosen])
