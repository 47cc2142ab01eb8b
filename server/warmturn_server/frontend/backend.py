"""What both frontends translate their calls to."""

from dataclasses import dataclass, field
from functools import partial

from warmturn_server.frontend.call_scope import CallScope
from warmturn_server.frontend.health import Health
from warmturn_server.generation.embeddings import EmbedOrder, SendVectors, Throttle
from warmturn_server.generation.generator import Generator
from warmturn_server.generation.limits import Limits
from warmturn_server.generation.registry import AnyModel, Models
from warmturn_server.generation.scoring import OUTPUT_BYTES_PER_TENANT, Scorer
from warmturn_server.sessions.services import SessionServices
from warmturn_server.util.tenant_semaphore import TenantSemaphore

_RECORDS_AT_ONCE = 4


@dataclass(frozen=True)
class Backend:
    """The services of a running server. gRPC and HTTP share them, and so every quota and bound."""

    models: Models
    limits: Limits
    sessions: SessionServices
    scope: CallScope
    health: Health
    default_ttl_seconds: float
    response_ttl_seconds: float
    _output_bytes: TenantSemaphore = field(default_factory=lambda: TenantSemaphore(OUTPUT_BYTES_PER_TENANT))
    # Decoding holds the GIL, so a tenant's large bodies take turns.
    body_decoding: TenantSemaphore = field(default_factory=lambda: TenantSemaphore(1))
    # A record can be counted only once it has been read, so this bounds the uncounted ones.
    record_reading: TenantSemaphore = field(default_factory=lambda: TenantSemaphore(_RECORDS_AT_ONCE))

    def scorer(self, generator: Generator, tenant: str) -> Scorer:
        """Returns a scorer for one call."""
        return Scorer(generator.model, generator.engine, self._output_bytes, tenant, self.throttle(tenant))

    def throttle(self, tenant: str) -> Throttle:
        """Returns what holds a call to its tenant's rate."""
        return partial(self.scope.within_rate, tenant)

    async def embed(self, model: AnyModel, order: EmbedOrder, tenant: str, send: SendVectors) -> None:
        """Embeds with an encoder, or with a model that generates."""
        if isinstance(model, Generator):
            await self.scorer(model, tenant).embed(order, model.served.compiled.embedding, send)
        else:
            await model.embed(order, self.throttle(tenant), send)
