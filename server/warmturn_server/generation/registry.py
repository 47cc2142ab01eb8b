"""The server's models, by name."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from warmturn_server.errors import Reason, RequestError, invalid, quoted
from warmturn_server.generation.adapter_catalog import AdapterCatalog, base_name
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.encoder import Encoder
from warmturn_server.generation.engine_link import EngineClient
from warmturn_server.generation.generator import Generator
from warmturn_server.generation.limits import Limits
from warmturn_server.generation.served import ModelKind
from warmturn_server.util.fair_pool import current_tenant

AnyModel = Generator | Encoder

_MOST_LISTED = 50  # in an error


class Models:
    """Finds a model for the current tenant, who sees only those that it may use. An empty name is the default."""

    def __init__(
        self,
        models: Sequence[AnyModel],
        limits: Limits,
        adapters: AdapterCatalog | None = None,
        *,
        shares_prefixes: bool = True,
    ) -> None:
        self._all, self.limits, self.shares_prefixes = models, limits, shares_prefixes
        self._adapters = adapters or AdapterCatalog()
        self.generators = [model for model in models if isinstance(model, Generator)]
        self.engines: list[EngineClient] = [model.engine for model in self.generators]

    def visible(self) -> list[AnyModel]:
        """Returns the models in the order of the command line, and then the adapters."""
        names = [model.name for model in self._all]
        names += [files.name for files in self._adapters if files.name not in names]
        return [model for name in names if self._is_allowed(name) and (model := self._named(name))]

    def find(self, name: str, *kinds: ModelKind) -> AnyModel:
        """Returns a model by its name. The default is the first of the first of `kinds` that the server has."""
        names = [name] if name else [own.name for kind in kinds for own in self._all if own.served.kind is kind]
        if not (found := next(filter(None, map(self._named, filter(self._is_allowed, names))), None)):
            wanted = f"model {quoted(name)}" if name else f"default model for {kinds[0]}"
            visible = self.visible()[:_MOST_LISTED]
            message = f"this server has no {wanted}; its models are: {_listed(visible)}"
            listed = ", ".join(model.name for model in visible)
            raise RequestError(Reason.MODEL_NOT_FOUND, message, field="model", models=listed)
        return found

    def generator(self, name: str) -> Generator:
        """Returns a model that generates."""
        if not isinstance(model := self.find(name, ModelKind.GENERATION, ModelKind.EMBEDDING), Generator):
            raise self._unfit(model, "generate")
        return model

    def embedder(self, name: str) -> AnyModel:
        """Returns a model that embeds. The default is an embedding model, if there is one."""
        model = self.find(name, ModelKind.EMBEDDING, ModelKind.GENERATION)
        if model.served.kind is ModelKind.RERANKING:
            raise self._unfit(model, "embed")
        return model

    def reranker(self, name: str) -> Encoder:
        """Returns a cross-encoder."""
        model = self.find(name, ModelKind.RERANKING)
        if not isinstance(model, Encoder) or model.served.kind is not ModelKind.RERANKING:
            raise self._unfit(model, "rerank")
        return model

    def recorded(self, name: str) -> str:
        """Returns the name for a session to record, once it is checked.

        A session on a server's only, unnamed model records none, and so follows `--model` when that changes.
        """
        generator = self.generator(name)
        return generator.name if name or generator.served.is_named or not self._has_one_generator else ""

    def is_on(self, recorded: str, name: str) -> bool:
        """Returns whether a session's model is the one of this name."""
        return (recorded or self.default_name()) == self.generator(name).name

    def default_name(self) -> str:
        """Returns the name of the model of a session that records none, if there is such a model."""
        try:
            return self.generator("").name
        except RequestError:
            return ""

    def from_http(self, name: str) -> str:
        """Returns the name that an HTTP request means. Clients must give one, so with no choice, any is the default."""
        is_known = any(model.name == name for model in self._all)
        return name if is_known or not self._has_one_generator else ""

    def text_side(self, name: str) -> ChatModel | None:
        """Returns the tokenizer and template of the model that wrote a stored reply, unless that is gone."""
        try:
            return self.generator(name).model
        except RequestError:
            return None

    def check_can_fit(self, num_messages: int) -> None:
        """Refuses more messages than any model has room for."""
        if self.generators:
            max(self.generators, key=lambda own: own.model.context_length).model.check_can_fit(num_messages)

    @property
    def _has_one_generator(self) -> bool:
        count = sum(own.served.kind is ModelKind.GENERATION for own in self._all) or len(self.generators)
        return count == 1 and not self._adapters

    def _is_allowed(self, name: str) -> bool:
        return (allowed := self.limits.models_of(current_tenant.get())) is None or name in allowed

    def _named(self, name: str) -> AnyModel | None:
        """An adapter goes with the model that it was trained on, if its name says which, and else with the first."""
        if model := next((own for own in self._all if own.name == name), None):
            return model
        if not (files := self._adapters.find(name)):
            return None
        bases = [own for own in self.generators if own.served.takes_adapters]
        wanted = base_name(files) if len(bases) > 1 else ""
        return next((own for own in bases if Path(own.served.source_name).name == wanted), bases[0]).with_adapter(files)

    def _unfit(self, model: AnyModel, action: str) -> RequestError:
        problem = f"{quoted(model.name)} is for {model.served.kind}, and cannot {action}"
        return invalid("model", f"{problem}; this server's models are: {_listed(self.visible()[:_MOST_LISTED])}")


def _listed(models: Iterable[AnyModel]) -> str:
    return ", ".join(f"{model.name} ({model.served.kind})" for model in models) or "none for this tenant"
