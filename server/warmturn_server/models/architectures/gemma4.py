"""Gemma 4: Gemma 3 with wider global heads, and perhaps with shared caches, inputs for each layer, or experts."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import ClassVar

from warmturn_server.errors import StartupError
from warmturn_server.models.architectures.gemma3 import Gemma3
from warmturn_server.models.architectures.llama import Llama
from warmturn_server.models.cache_specs import AttentionSpec, CacheSpec, Heads, SharedSpec
from warmturn_server.models.compiler import experts, rotary
from warmturn_server.models.compiler.experts import Experts
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.compiler.rotary import Rotary
from warmturn_server.models.config import Config

_USUAL_ROPE = {
    "sliding_attention": {"rope_theta": 10_000},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000},
}


class Gemma4(Gemma3):
    """The architecture for model_type gemma4."""

    defaults: ClassVar[Mapping[str, object]] = {
        **Gemma3.defaults,
        "vocab_size": 262_144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": _USUAL_ROPE,
    }
    norm_offset: ClassVar = 0
    settings_by_layer: ClassVar = ("head_dim", "num_key_value_heads", "intermediate_size")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config = self.config
        self._keys_are_values = bool(config.flag("attention_k_eq_v"))  # in global layers, and before their norms
        self._first_shared = self.num_layers - config.count_or_zero("num_kv_shared_layers")
        if config.flag("enable_moe_block"):
            sizes = config.count("num_experts"), config.count("top_k_experts")
            self.experts = Experts(*sizes, self.width, config.count("moe_intermediate_size"), self.gate)

    def windows(self) -> Mapping[int, int]:
        return {index: size for index, size in super().windows().items() if index < self.num_layers - 1}

    @cached_property
    def cache_specs(self) -> Sequence[CacheSpec]:
        windows = self.windows()
        specs: list[CacheSpec] = [AttentionSpec(self._heads(i), windows.get(i)) for i in range(self._first_shared)]
        sources = {index in windows: index for index in range(self._first_shared)}  # the last of each kind
        if len(sources) < len({index in windows for index in range(self.num_layers)}):
            raise StartupError("config.json: num_kv_shared_layers leaves a kind of layer with no cache to share")
        return specs + [SharedSpec(sources[index in windows]) for index in range(self._first_shared, self.num_layers)]

    def rotary(self, index: int) -> Rotary:
        kind = "sliding_attention" if index in self.windows() else "full_attention"
        config = Config({**self.config.values, "rope_parameters": self.config.section("rope_parameters").get(kind)})
        return rotary.read(config, self._heads(index).size).with_attention_scale(1)

    def mlp_width(self, layers: Layers, gate: str) -> int:
        """Takes it from the weights, since layers that share a cache may have twice the width."""
        return layers.checkpoint.num_rows(f"{gate}.weight")

    def blocks(self, layers: Layers, residual: str) -> str:
        graph, width, epsilon = layers.graph, self.width, self.epsilon
        inputs, keys_and_values = self._layer_inputs(layers, residual), dict[int, list[str]]()
        for index in range(self.num_layers):
            layers.layer_inputs.append(residual)
            block, is_last = f"model.layers.{index}", index == self.num_layers - 1
            x = self._attend(layers, self.norm(layers, residual, index, "input_layernorm"), index, keys_and_values)
            if is_last:
                x, residual = layers.wanted_rows(x), layers.wanted_rows(residual)
            x, residual = layers.add_rms_norm(x, residual, f"{block}.{self.names.mlp_norm}", width, epsilon)
            x = self._mlp_and_experts(layers, x, residual, index) if self.experts else self.mlp(layers, x, index)
            residual = graph.node("Add", [x, residual])
            if inputs:
                own = layers.wanted_rows(inputs[index]) if is_last else inputs[index]
                residual = graph.node("Add", [self._take_input(layers, residual, own, index), residual])
            residual = layers.scale_by_weight(residual, f"{block}.layer_scalar", 1)
        return layers.rms_norm(residual, self.names.final_norm, width, epsilon)

    def _heads(self, index: int) -> Heads:
        config, heads = self.config, self.heads
        if "per_layer_config" in config:
            by_layer = config.section("per_layer_config")
            own = by_layer.section(next((key for key in by_layer.values if key.lstrip("0") == str(index or "")), ""))
            return Heads(
                heads.count, own.count("num_key_value_heads", heads.kv_count), own.count("head_dim", heads.size)
            )
        if index in self.windows():
            return heads
        kv_count = (
            config.count("num_global_key_value_heads", heads.kv_count) if self._keys_are_values else heads.kv_count
        )
        return Heads(heads.count, kv_count, config.count("global_head_dim", 512))

    def _attend(self, layers: Layers, x: str, index: int, keys_and_values: dict[int, list[str]]) -> str:
        module, heads, spec = f"model.layers.{index}.self_attn", self._heads(index), self.cache_specs[index]
        normalize = partial(layers.rms_norm_each, size=heads.size, epsilon=self.epsilon)
        names = "" if isinstance(spec, SharedSpec) else "k" if self._keys_are_values and not spec.window else "kv"  # type: ignore[union-attr]
        widths = {f"{module}.q_proj": heads.q_width} | {f"{module}.{name}_proj": heads.kv_width for name in names}
        queries = layers.linear(x, self.width, widths, is_qkv=True)
        if names:
            queries, *rest = layers.graph.split(queries, *widths.values())
            keys = normalize(rest[0], f"{module}.k_norm", width=heads.kv_width)
            keys_and_values[index] = [keys, normalize(rest[-1], None, width=heads.kv_width)]
        parts = keys_and_values[spec.source if isinstance(spec, SharedSpec) else index]
        qkv = layers.graph.node("Concat", [normalize(queries, f"{module}.q_norm", width=heads.q_width), *parts], axis=1)
        x = layers.linear(
            layers.attend(qkv, index, self.rotary(index)), heads.q_width, {f"{module}.o_proj": self.width}
        )
        return self.norm(layers, x, index, "post_attention_layernorm")

    def _mlp_and_experts(self, layers: Layers, x: str, residual: str, index: int) -> str:
        block, spec, norm = f"model.layers.{index}", self.experts, partial(self.norm, layers, index=index)
        assert spec is not None
        routed = layers.rms_norm(residual, None, self.width, self.epsilon)
        routed = layers.scale_by_weight(routed, f"{block}.router.scale", self.width, self.width**-0.5)
        logits = layers.exact_linear(routed, self.width, {f"{block}.router.proj": spec.count})
        scales = layers.checkpoint.tensor(f"{block}.router.per_expert_scale", spec.count).read()
        weights = experts.read(layers.checkpoint, f"{block}.experts", spec, output_scale=scales.item)
        sparse = layers.mix_experts(norm(residual, name="pre_feedforward_layernorm_2"), logits, spec, weights)
        dense = norm(Llama.mlp(self, layers, x, index), name="post_feedforward_layernorm_1")
        both = layers.graph.node("Add", [dense, norm(sparse, name="post_feedforward_layernorm_2")])
        return norm(both, name="post_feedforward_layernorm")

    def _layer_inputs(self, layers: Layers, embedded: str) -> list[str]:
        """Returns each layer's own vector for each token, in a model that has them."""
        if not (size := self.config.count_or_zero("hidden_size_per_layer_input")):
            return []
        total = size * self.num_layers
        looked_up = layers.embed("model.embed_tokens_per_layer", self.config.count("vocab_size"), total)
        projected = layers.linear(
            embedded, self.width, {"model.per_layer_model_projection": total}, scale=self.width**-0.5
        )
        projected = layers.rms_norm_each(projected, "model.per_layer_projection_norm", size, total, self.epsilon)
        both = layers.graph.node("Add", [projected, layers.scale(looked_up, size**0.5)])
        return layers.graph.split(layers.scale(both, 0.5**0.5), *[size] * self.num_layers)

    def _take_input(self, layers: Layers, residual: str, own: str, index: int) -> str:
        block, size = f"model.layers.{index}", self.config.count("hidden_size_per_layer_input")
        gate = layers.linear(residual, self.width, {f"{block}.per_layer_input_gate": size})
        x = layers.linear(self.gate.apply(layers.graph, gate, own), size, {f"{block}.per_layer_projection": self.width})
        return self.norm(layers, x, index, "post_per_layer_input_norm")


class Gemma4Unified(Gemma4):
    """The architecture for model_type gemma4_unified."""

    defaults: ClassVar[Mapping[str, object]] = {
        **Gemma4.defaults,
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }
