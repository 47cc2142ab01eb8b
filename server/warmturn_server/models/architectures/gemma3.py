"""Gemma 3: a norm before and after each half of a block, gated GELU, and five sliding layers to one global."""

from collections.abc import Mapping
from typing import ClassVar

from warmturn_server.models.architectures.llama import Llama, ModuleNames
from warmturn_server.models.compiler import rotary
from warmturn_server.models.compiler.activations import Gate
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.compiler.rotary import Rotary
from warmturn_server.models.config import Config


class Gemma3(Llama):
    """The architecture for model_type gemma3."""

    names: ClassVar = ModuleNames(mlp_norm="pre_feedforward_layernorm", head_norms=("q_norm", "k_norm"))
    # The published configs leave most sizes to these.
    defaults: ClassVar[Mapping[str, object]] = {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "rope_theta": 1_000_000,
    }
    gate: ClassVar = Gate.TANH_GELU
    norm_offset: ClassVar = 1

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.require("hidden_activation", "gelu_pytorch_tanh")
        config.require("attn_logit_softcapping", None)
        self.embedding_scale = self.width**0.5
        self.logit_cap = config.number("final_logit_softcapping") if "final_logit_softcapping" in config else None

    def windows(self) -> Mapping[int, int]:
        pattern = self.config.count("sliding_window_pattern", 6)
        return self.config.sliding_windows(index for index in range(self.num_layers) if (index + 1) % pattern)

    def rotary(self, index: int) -> Rotary:
        config, is_sliding = self.config, index in self.windows()
        own = config.section("rope_parameters").get("sliding_attention" if is_sliding else "full_attention")
        local = (
            {"rope_theta": config.number("rope_local_base_freq", 10_000), "rope_scaling": None} if is_sliding else {}
        )
        rope = rotary.read(Config({**config.values, **local, "rope_parameters": own}), self.heads.size)
        return rope.with_attention_scale(config.number("query_pre_attn_scalar", 256) ** -0.5)

    def mix(self, layers: Layers, x: str, index: int) -> str:
        return self.norm(layers, super().mix(layers, x, index), index, "post_attention_layernorm")

    def mlp(self, layers: Layers, x: str, index: int) -> str:
        return self.norm(layers, super().mlp(layers, x, index), index, "post_feedforward_layernorm")

    def norm(self, layers: Layers, x: str, index: int, name: str) -> str:
        """Adds one of a block's norms."""
        return layers.rms_norm(x, f"model.layers.{index}.{name}", self.width, self.epsilon)
