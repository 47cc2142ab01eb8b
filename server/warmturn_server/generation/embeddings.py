"""What a caller can ask of an embedding, and what it gets, from an encoder or from a model that generates."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace

import numpy as np

from warmturn_server.errors import Reason, RequestError, invalid, quoted
from warmturn_server.generation.limits import MAX_EMBED_TEXTS, MAX_PAGE_BYTES, check_count
from warmturn_server.models.embedding import EmbeddingConfig, Pooling
from warmturn_server.runtime.batch import Rows

# Waits until the tenant's rate allows it to compute so many tokens.
Throttle = Callable[[int], AbstractAsyncContextManager[None]]


@dataclass(frozen=True)
class Vectors:
    """Embeddings of the text at `index` in a request."""

    index: int
    rows: Rows
    token_count: int


SendVectors = Callable[[Vectors], Awaitable[None]]


@dataclass(frozen=True)
class EmbedOrder:
    """Texts or one sequence of token ids to embed. Without a `pooling`, the model's own files say how."""

    texts: Sequence[str]
    token_ids: Sequence[int] = ()
    pooling: Pooling | None = None
    normalize: bool = False
    dimensions: int | None = None
    prompt_name: str = ""
    truncate: bool = False

    def settled(self, config: EmbeddingConfig, width: int) -> "EmbedOrder":
        """Validates it, and returns a copy with a pooling."""
        if config.problem and not self.pooling:
            message = f"this model's own embeddings cannot be reproduced: {config.problem}"
            raise RequestError(Reason.NO_HIDDEN_STATES, message)
        check_count("texts", len(self.texts), "entries", MAX_EMBED_TEXTS)
        if bool(self.texts) == bool(self.token_ids):
            raise invalid("texts", "or token_ids must be given, and not both")
        if self.dimensions is not None and not 0 < self.dimensions <= width:
            raise invalid("dimensions", f"must be from 1 to {width} for this model, not {self.dimensions}")
        if self.prompt_name and self.token_ids:
            raise invalid("prompt_name", "goes only with texts")
        if self.prompt_name and self.prompt_name not in config.prompts:
            known = ", ".join(sorted(config.prompts)) or "none, so put any prefix that it needs into the texts"
            raise invalid("prompt_name", f"is {quoted(self.prompt_name)}, and this model's prompts are {known}")
        if self.pooling:
            return self
        normalize, dimensions = self.normalize or config.normalizes, self.dimensions or config.dimensions
        return replace(self, pooling=config.pooling, normalize=normalize, dimensions=dimensions)

    def prompt(self, config: EmbeddingConfig) -> str:
        """Returns what goes before each text."""
        return config.prompts[self.prompt_name] if self.prompt_name else config.prompt

    async def deliver(self, index: int, rows: Rows, token_count: int, send: SendVectors) -> None:
        """Cuts and normalizes a text's rows, and sends them in parts that a response can hold."""
        rows = rows[:, : self.dimensions]
        if self.normalize:
            rows = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
        for start in range(0, len(rows), step := rows_per_response(rows)):
            await send(Vectors(index, rows[start : start + step], token_count))


def rows_per_response(rows: Rows) -> int:
    """Returns how many of these rows one response holds."""
    return max(1, MAX_PAGE_BYTES // rows[0].nbytes)
