"""Nemotron-H: each layer is a norm and one of Mamba-2, attention without rotary, an ungated MLP, or experts."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.architectures.llama import Llama
from warmturn_server.models.architectures.mamba import Mamba
from warmturn_server.models.cache_specs import AttentionSpec, CacheSpec
from warmturn_server.models.compiler import experts
from warmturn_server.models.compiler.activations import Gate
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.compiler.rotary import Rotary, identity_rope
from warmturn_server.models.config import Config

# The letters of hybrid_override_pattern, by the names in layers_block_type.
_MAMBA, _ATTENTION, _MLP, _EXPERTS = "M*-E"
_KINDS = {"mamba": _MAMBA, "linear_attention": _MAMBA, "attention": _ATTENTION, "full_attention": _ATTENTION}
_KINDS |= {"mlp": _MLP, "moe": _EXPERTS}
_OTHER_SPELLINGS = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "layer_norm_epsilon": "rms_norm_eps"}


class NemotronH(Llama):
    """The architecture for model_type nemotron_h."""

    defaults: ClassVar[Mapping[str, object]] = {
        "max_position_embeddings": 4096,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
    }
    gate: ClassVar = Gate.SQUARED_RELU

    def __init__(self, config: Config) -> None:
        names = config.strings("layers_block_type") or config.strings("layer_types")
        self._kinds = [_KINDS.get(name, name) for name in names] or list(str(config.get("hybrid_override_pattern", "")))
        if unknown := set(self._kinds) - set(_KINDS.values()):
            raise StartupError(f"config.json: layer type {quoted(min(unknown))} is not supported")
        respelled = {usual: config.number(own) for own, usual in _OTHER_SPELLINGS.items() if own in config}
        super().__init__(Config({**config.values, **respelled, "num_hidden_layers": len(self._kinds) or None}))
        config = self.config
        config.require("mlp_hidden_act", "relu2")
        config.require("mamba_hidden_act", "silu", "swish")
        sizes = {"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4}
        heads, head_size, state_size, groups, conv_length = (config.count(*item) for item in sizes.items())
        self._mamba = Mamba(self.width, heads, head_size, state_size, groups, conv_length, self.epsilon)
        self._mamba.check(config)
        # Only these have a cache, and are numbered for it.
        self._mixers = [index for index, kind in enumerate(self._kinds) if kind in (_MAMBA, _ATTENTION)]
        if _EXPERTS in self._kinds:
            config.require("norm_topk_prob", True)
            count, top_k = config.count("n_routed_experts", 8), config.count("num_experts_per_tok", 2)
            widths = config.count("moe_latent_size", self.width), config.count("moe_intermediate_size")
            self.experts = experts.Experts(count, top_k, *widths, self.gate)
            groups, top_groups = config.count("n_group", 1), config.count("topk_group", 1)
            self._groups = (groups, top_groups) if top_groups < groups else ()
            if self._groups and (count % groups or count < 2 * groups or top_groups * count < top_k * groups):
                raise StartupError("config.json: n_group and topk_group do not fit the numbers of experts")

    @cached_property
    def cache_specs(self) -> Sequence[CacheSpec]:
        return [self._mamba.spec if self._kinds[i] == _MAMBA else AttentionSpec(self.heads) for i in self._mixers]

    def rotary(self, index: int) -> Rotary:
        return identity_rope(16, self.config.count("max_position_embeddings"))  # the smallest table that kernels take

    def build(self, layers: Layers) -> None:
        width, epsilon, vocab_size = self.width, self.epsilon, self.config.count("vocab_size")
        layers.checkpoint.refuse_extra_layer(f"model.layers.{self.num_layers}.norm")
        embedding, head = layers.checkpoint.vocabulary_modules("model.embeddings")
        residual = layers.embed(embedding, vocab_size, width)
        x = layers.rms_norm(residual, "model.layers.0.norm", width, epsilon)
        for index in range(self.num_layers):
            x = self.mix(layers, x, index)
            if index == self._mixers[-1]:
                x, residual = layers.wanted_rows(x), layers.wanted_rows(residual)
            next_norm = "model.norm_f" if index == self.num_layers - 1 else f"model.layers.{index + 1}.norm"
            x, residual = layers.add_rms_norm(x, residual, next_norm, width, epsilon)
        layers.output_logits(x, head, vocab_size, width)

    def mix(self, layers: Layers, x: str, index: int) -> str:
        module, kind = f"model.layers.{index}.mixer", self._kinds[index]
        if kind == _MLP:
            return self._mlp(layers, x, module)
        if kind == _EXPERTS:
            shared = self._mlp(layers, x, f"{module}.shared_experts")
            return layers.graph.node("Add", [self._chosen_experts(layers, x, module), shared])
        if kind == _MAMBA:
            return self._mamba.add(layers, x, self._mixers.index(index), module)
        mixed = layers.attend(self.project(layers, x, module), self._mixers.index(index), self.rotary(index))
        return layers.linear(mixed, self.heads.q_width, {f"{module}.o_proj": self.width})

    def _mlp(self, layers: Layers, x: str, module: str) -> str:
        inner = layers.checkpoint.num_rows(f"{module}.up_proj.weight")  # it may differ between layers
        x = layers.linear(x, self.width, {f"{module}.up_proj": inner})
        return layers.linear(self.gate.apply(layers.graph, x, x), inner, {f"{module}.down_proj": self.width})

    def _chosen_experts(self, layers: Layers, x: str, module: str) -> str:
        spec, names = self.experts, ("up_proj", "down_proj")
        assert spec is not None
        logits = layers.exact_linear(x, self.width, {f"{module}.gate": spec.count})
        logits = layers.sigmoid_routing(logits, f"{module}.gate.e_score_correction_bias", spec, self._groups)
        scale = self.config.number("routed_scaling_factor", 1)
        weights = experts.read(layers.checkpoint, f"{module}.experts", spec, names, lambda _: scale, names)
        if "moe_latent_size" not in self.config:
            return layers.mix_experts(x, logits, spec, weights)
        x = layers.linear(x, self.width, {f"{module}.fc1_latent_proj": spec.width})
        x = layers.mix_experts(x, logits, spec, weights)
        return layers.linear(x, spec.width, {f"{module}.fc2_latent_proj": self.width})
