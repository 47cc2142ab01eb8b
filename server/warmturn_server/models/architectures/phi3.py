"""Phi-3 and Phi-4: Llama, with its projections stored fused, and perhaps with partial rotary and LongRoPE."""

from collections.abc import Mapping
from typing import ClassVar

from warmturn_server.models.architectures.llama import Llama
from warmturn_server.models.compiler.layers import Layers


class Phi3(Llama):
    """The architecture for model_type phi3."""

    defaults: ClassVar[Mapping[str, object]] = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    may_rotate_part_of_a_head: ClassVar = True

    def windows(self) -> Mapping[int, int]:
        return self.config.sliding_windows(range(self.num_layers)) if "sliding_window" in self.config else {}

    def project(self, layers: Layers, x: str, module: str) -> str:
        return layers.linear(
            x, self.width, {f"{module}.qkv_proj": self.heads.q_width + 2 * self.heads.kv_width}, is_qkv=True
        )

    def mlp(self, layers: Layers, x: str, index: int) -> str:
        module, inner_width = f"model.layers.{index}.mlp", self.config.count("intermediate_size")
        gated = layers.gated_halves(x, self.width, f"{module}.gate_up_proj", inner_width, self.gate)
        return layers.linear(gated, inner_width, {f"{module}.down_proj": self.width})
