"""Qwen3.5: mostly gated delta nets, with gated attention in every fourth block, and perhaps with experts."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar

from warmturn_server.errors import StartupError
from warmturn_server.models.architectures.llama import Llama
from warmturn_server.models.cache_specs import AttentionSpec, CacheSpec, RecurrentSpec
from warmturn_server.models.compiler import experts
from warmturn_server.models.compiler.experts import Experts
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.config import Config


class Qwen35(Llama):
    """The architecture for model_type qwen3_5."""

    defaults: ClassVar[Mapping[str, object]] = {
        "max_position_embeddings": 32_768,
        "head_dim": 256,
        "num_key_value_heads": 4,
        "partial_rotary_factor": 0.25,
    }
    norm_offset: ClassVar = 1
    may_rotate_part_of_a_head: ClassVar = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.require("attention_bias", False)
        num_keys, num_values = config.count("linear_num_key_heads", 16), config.count("linear_num_value_heads", 32)
        key_size, value_size = config.count("linear_key_head_dim", 128), config.count("linear_value_head_dim", 128)
        if num_values % num_keys or (length := config.count("linear_conv_kernel_dim", 4)) < 2:
            raise StartupError(
                "config.json: linear_num_value_heads must be a multiple of linear_num_key_heads, "
                "and linear_conv_kernel_dim 2 or more"
            )
        self._num_values, self._value_width = num_values, num_values * value_size
        qkv_width = 2 * num_keys * key_size + self._value_width
        self._delta_net = RecurrentSpec(length, qkv_width, (num_values, value_size, key_size))

    @cached_property
    def cache_specs(self) -> Sequence[CacheSpec]:
        config, interval = self.config, self.config.count("full_attention_interval", 4)
        usual = range(interval - 1, self.num_layers, interval)
        attending = config.layers_of_type("full_attention", "linear_attention") if "layer_types" in config else usual
        return [
            AttentionSpec(self.heads) if index in attending else self._delta_net for index in range(self.num_layers)
        ]

    def mix(self, layers: Layers, x: str, index: int) -> str:
        if self.cache_specs[index] is not self._delta_net:
            return self._attend(layers, x, index)
        module, graph, qkv_width = f"model.layers.{index}.linear_attn", layers.graph, self._delta_net.conv_width
        widths = {f"{module}.in_proj_qkv": qkv_width, f"{module}.in_proj_z": self._value_width}
        qkv, gate = graph.split(layers.linear(x, self.width, widths), *widths.values())
        qkv = graph.node("com.microsoft::QuickGelu", [layers.convolve(qkv, index, f"{module}.conv1d")], alpha=1.0)
        widths = {f"{module}.in_proj_{name}": self._num_values for name in "ab"}
        decay, beta = graph.split(layers.exact_linear(x, self.width, widths), *widths.values())
        mixed = layers.delta_net(qkv, decay, beta, gate, index, module, self.epsilon)
        return layers.linear(mixed, self._value_width, {f"{module}.out_proj": self.width})

    def _attend(self, layers: Layers, x: str, index: int) -> str:
        module, heads, graph = f"model.layers.{index}.self_attn", self.heads, layers.graph
        both = layers.checkpoint.tensor(f"{module}.q_proj.weight", 2 * heads.q_width, self.width)
        halves = [both.rows(first, heads.size) for first in range(0, both.shape[0], heads.size)]  # query, gate, ...
        keys_and_values = (
            layers.checkpoint.tensor(f"{module}.{n}_proj.weight", heads.kv_width, self.width) for n in "kv"
        )
        qkv = layers.matmul(x, *halves[::2], *keys_and_values, is_qkv=True)
        norms = layers.head_norms([f"{module}.q_norm", f"{module}.k_norm"], heads, self.epsilon)
        gate = graph.node("Sigmoid", [layers.matmul(x, *halves[1::2])])
        mixed = graph.node("Mul", [layers.attend(qkv, index, self.rotary(index), norms=norms), gate])
        return layers.linear(mixed, heads.q_width, {f"{module}.o_proj": self.width})


class Qwen35Moe(Qwen35):
    """The architecture for model_type qwen3_5_moe. Beside its chosen experts, every token has a shared one."""

    defaults: ClassVar[Mapping[str, object]] = {**Qwen35.defaults, "num_key_value_heads": 2}
    experts: Experts

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        sizes = config.count("num_experts", 256), config.count("num_experts_per_tok", 8)
        self.experts = Experts(*sizes, self.width, config.count("moe_intermediate_size", 512))

    def mlp(self, layers: Layers, x: str, index: int) -> str:
        module, spec, graph = f"model.layers.{index}.mlp", self.experts, layers.graph
        widths = {f"{module}.gate": spec.count, f"{module}.shared_expert_gate": 1}
        logits, share = graph.split(layers.exact_linear(x, self.width, widths), *widths.values())
        chosen = layers.mix_experts(x, logits, spec, experts.read(layers.checkpoint, f"{module}.experts", spec))
        modules = [f"{module}.shared_expert.{name}_proj" for name in ("gate", "up", "down")]
        inner_width = self.config.count("shared_expert_intermediate_size", 512)
        shared = layers.gated_mlp(x, self.width, modules, inner_width, self.gate)
        return graph.node("Add", [chosen, graph.node("Mul", [shared, graph.node("Sigmoid", [share])])])
