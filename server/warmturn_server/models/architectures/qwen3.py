"""Qwen3: Qwen2, with each query and key head normalized, and perhaps with experts."""

from collections.abc import Mapping
from typing import ClassVar

from warmturn_server.models.architectures.llama import ModuleNames
from warmturn_server.models.architectures.qwen2 import Qwen2
from warmturn_server.models.compiler import experts
from warmturn_server.models.compiler.experts import Experts
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.config import Config


class Qwen3(Qwen2):
    """The architecture for model_type qwen3."""

    names: ClassVar = ModuleNames(head_norms=("q_norm", "k_norm"))
    defaults: ClassVar[Mapping[str, object]] = {**Qwen2.defaults, "head_dim": 128}


class Qwen3Moe(Qwen3):
    """The architecture for model_type qwen3_moe."""

    defaults: ClassVar[Mapping[str, object]] = {**Qwen2.defaults, "num_key_value_heads": 4}
    experts: Experts

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.experts = Experts(
            config.count("num_experts", config.count("num_local_experts", 128)),
            config.count("num_experts_per_tok", 8),
            self.width,
            config.count("moe_intermediate_size", 768),
            normalizes=bool(config.flag("norm_topk_prob")),
        )

    def windows(self) -> Mapping[int, int]:
        return self.config.sliding_windows(range(self.num_layers)) if self.config.flag("use_sliding_window") else {}

    def mlp(self, layers: Layers, x: str, index: int) -> str:
        if index in self.config.numbers("mlp_only_layers") or (index + 1) % self.config.count("decoder_sparse_step", 1):
            return super().mlp(layers, x, index)
        module, spec = f"model.layers.{index}.mlp", self.experts
        logits = layers.exact_linear(x, self.width, {f"{module}.gate": spec.count})
        return layers.mix_experts(x, logits, spec, experts.read(layers.checkpoint, f"{module}.experts", spec))
