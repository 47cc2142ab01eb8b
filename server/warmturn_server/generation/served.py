"""What the server knows of a model that the engine's process has loaded."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from warmturn_server.generation.chat_model import NO_VISION, ChatModel
from warmturn_server.models.compiled_model import FloatType, Layout, Model


class ModelKind(StrEnum):
    """What a model is for."""

    GENERATION = "generation"
    EMBEDDING = "embedding"
    RERANKING = "reranking"


@dataclass(frozen=True)
class ServedModel:
    """A model under its name. An encoder has no `chat` and no cache."""

    name: str
    revision: str
    compiled: Model
    folder: Path  # that of its tokenizer
    width: int  # of its embeddings, or 0 if it gives none
    chat: ChatModel | None = None
    layout: Layout | None = None
    kv_type: FloatType | None = None
    is_named: bool = False  # by the operator
    source_name: str = ""  # what it is called otherwise
    takes_adapters: bool = False
    why_blind: str = NO_VISION  # empty if it takes images

    @property
    def kind(self) -> ModelKind:
        """A decoder whose files state a pooling is for embedding, though it can generate too."""
        if self.compiled.shape.num_scores:
            return ModelKind.RERANKING
        return ModelKind.EMBEDDING if self.compiled.embedding.is_stated else ModelKind.GENERATION
