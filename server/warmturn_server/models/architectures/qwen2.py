"""Qwen2 and 2.5: Llama, with biases on queries, keys and values, and an optional window in the later layers."""

from collections.abc import Mapping
from typing import ClassVar

from warmturn_server.models.architectures.llama import Llama


class Qwen2(Llama):
    """The architecture for model_type qwen2."""

    defaults: ClassVar[Mapping[str, object]] = {"max_position_embeddings": 32_768}

    def windows(self) -> Mapping[int, int]:
        if not self.config.flag("use_sliding_window"):
            return {}
        first = 0 if self.config.get("max_window_layers") == 0 else self.config.count("max_window_layers", 28)
        return self.config.sliding_windows(range(first, self.num_layers))
