"""gpt-oss: attention with sinks, a sliding window in every other layer, and experts with a clamped activation."""

from collections.abc import Mapping
from typing import ClassVar

from warmturn_server.models.architectures.llama import Llama, ModuleNames
from warmturn_server.models.compiler import experts
from warmturn_server.models.compiler.activations import CLAMP_LIMIT, CLAMPED_SLOPE, Gate
from warmturn_server.models.compiler.experts import Experts
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.config import Config

_USUAL_ROPE = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Llama):
    """The architecture for model_type gpt_oss."""

    names: ClassVar = ModuleNames(sinks="sinks")
    defaults: ClassVar[Mapping[str, object]] = {
        "max_position_embeddings": 131_072,
        "head_dim": 64,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
    }
    gate: ClassVar = Gate.CLAMPED_SILU
    experts: Experts

    def __init__(self, config: Config) -> None:
        rope = {} if "rope_scaling" in config or "rope_parameters" in config else {"rope_parameters": _USUAL_ROPE}
        super().__init__(Config({"sliding_window": 128, **config.values, **rope}))
        config.require("swiglu_limit", CLAMP_LIMIT)
        config.require("swiglu_alpha", CLAMPED_SLOPE)
        sizes = (
            config.count("num_local_experts", config.count("num_experts", 128)),
            config.count("num_experts_per_tok", 4),
        )
        self.experts = Experts(*sizes, self.width, config.count("intermediate_size"), self.gate)

    def windows(self) -> Mapping[int, int]:
        return self.config.sliding_windows(range(0, self.num_layers, 2))

    def mlp(self, layers: Layers, x: str, index: int) -> str:
        module, spec = f"model.layers.{index}.mlp", self.experts
        logits = layers.exact_linear(x, self.width, {f"{module}.router": spec.count})
        return layers.mix_experts(
            x, logits, spec, experts.read_transposed(layers.checkpoint, f"{module}.experts", spec)
        )
