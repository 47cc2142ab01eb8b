"""Mistral: Llama, with attention over a sliding window."""

from collections.abc import Mapping
from typing import ClassVar

from warmturn_server.models.architectures.llama import Llama


class Mistral(Llama):
    """The architecture for model_type mistral."""

    defaults: ClassVar[Mapping[str, object]] = {"max_position_embeddings": 131_072, "num_key_value_heads": 8}

    def windows(self) -> Mapping[int, int]:
        return self.config.sliding_windows(range(self.num_layers))
