"""SmolLM3: Llama, with no rotary embedding in every fourth layer."""

from collections.abc import Mapping
from typing import ClassVar

from warmturn_server.models.architectures.llama import Llama
from warmturn_server.models.compiler import rotary
from warmturn_server.models.compiler.rotary import Rotary


class SmolLm3(Llama):
    """The architecture for model_type smollm3."""

    defaults: ClassVar[Mapping[str, object]] = {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "rope_theta": 2_000_000,
    }

    def windows(self) -> Mapping[int, int]:
        if not self.config.flag("use_sliding_window") or "sliding_window" not in self.config:
            return {}
        return self.config.sliding_windows(index for index in range(self.num_layers) if not self._has_rope(index))

    def rotary(self, index: int) -> Rotary:
        usual = super().rotary(index)
        return usual if self._has_rope(index) else rotary.identity_rope(self.heads.size, usual.context_length)

    def _has_rope(self, index: int) -> bool:
        if "no_rope_layers" in self.config:  # in spite of its name, 1 means that the layer has it
            return bool(self.config.numbers("no_rope_layers", self.num_layers)[index])
        return (index + 1) % self.config.count("no_rope_layer_interval", 4) != 0
