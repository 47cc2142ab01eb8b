"""Qwen3: Qwen2, with each query and key head normalized."""

from collections.abc import Mapping
from typing import ClassVar

from warmturn_server.models.architectures.llama import ModuleNames
from warmturn_server.models.architectures.qwen2 import Qwen2


class Qwen3(Qwen2):
    """The architecture for model_type qwen3."""

    names: ClassVar = ModuleNames(head_norms=("q_norm", "k_norm"))
    defaults: ClassVar[Mapping[str, object]] = {**Qwen2.defaults, "head_dim": 128}
