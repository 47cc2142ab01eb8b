"""Implements warmturn.v1.ModelService: the calls that need no session."""

from collections.abc import Awaitable, Callable

from warmturn.v1 import model_service_pb2 as pb
from warmturn_server.errors import invalid
from warmturn_server.frontend.backend import Backend
from warmturn_server.frontend.grpc import convert
from warmturn_server.frontend.grpc.convert import Write
from warmturn_server.frontend.grpc.handlers import quota_exempt, read_only
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.embeddings import EmbedOrder, Vectors
from warmturn_server.generation.events import Answer, Send, discard
from warmturn_server.generation.generator import Generator
from warmturn_server.generation.registry import AnyModel
from warmturn_server.generation.scoring import Scores
from warmturn_server.generation.served import ModelKind
from warmturn_server.generation.settings import Settings
from warmturn_server.models.embedding import Pooling
from warmturn_server.util.workers import off_loop_if_large

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["ModelService"]
_POOLINGS = {
    pb.POOLING_UNSPECIFIED: None,
    pb.POOLING_MEAN: Pooling.MEAN,
    pb.POOLING_LAST: Pooling.LAST,
    pb.POOLING_PER_TOKEN: Pooling.PER_TOKEN,
}


class ModelService:
    """Has a method for each RPC. model_service.proto documents them."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._models = backend, backend.models

    @quota_exempt
    async def GetModel(self, request: pb.GetModelRequest, tenant: str) -> pb.GetModelResponse:
        return _describe(self._models.find(request.model, *ModelKind))

    @quota_exempt
    async def ListModels(self, request: pb.ListModelsRequest, tenant: str) -> pb.ListModelsResponse:
        return pb.ListModelsResponse(models=map(_describe, self._models.visible()))

    async def Chat(self, request: pb.ChatRequest, tenant: str, write: Write[pb.ChatResponse]) -> None:
        generator = self._models.generator(request.model)
        answer = await self._chat(generator, request, tenant, _sender(pb.ChatResponse, write, generator))
        await write(pb.ChatResponse(finish=convert.write_finish(answer.finish)))

    async def ChatOnce(self, request: pb.ChatOnceRequest, tenant: str) -> pb.ChatOnceResponse:
        answer = await self._chat(generator := self._models.generator(request.model), request, tenant, discard)
        return pb.ChatOnceResponse(
            message=convert.write_message(answer.message),
            finish=convert.write_finish(answer.finish),
            token_ids=answer.ids,
            logprobs=await off_loop_if_large(
                256 * len(answer.logprobs), convert.write_logprobs, answer.ids, answer.logprobs, generator.model
            ),
        )

    async def Complete(self, request: pb.CompleteRequest, tenant: str, write: Write[pb.CompleteResponse]) -> None:
        generator = self._models.generator(request.model)
        settings, send = (
            convert.read_settings(request.settings, generator.limits),
            _sender(pb.CompleteResponse, write, generator),
        )
        prompt = await generator.text_prompt(request.text, request.token_ids, settings)
        answer = await generator.stream(
            generator.scratch_cache(tenant), prompt, settings, (), send, continues_text=True
        )
        await write(pb.CompleteResponse(finish=convert.write_finish(answer.finish)))

    async def Score(self, request: pb.ScoreRequest, tenant: str, write: Write[pb.ScoreResponse]) -> None:
        def send(scores: Scores) -> Awaitable[None]:
            logits = b"" if scores.logits is None else scores.logits.astype("<f4", copy=False).tobytes()
            return write(
                pb.ScoreResponse(
                    token_ids=scores.token_ids,
                    logprobs=[step.chosen for step in scores.logprobs],
                    greedy=scores.greedy,
                    logits=logits,
                    perplexity=scores.perplexity,
                    cached_token_count=scores.cached_token_count,
                )
            )

        given, context = (request.text, request.token_ids), (request.context, request.context_token_ids)
        cache = (generator := self._models.generator(request.model)).scratch_cache(tenant)
        await self._backend.scorer(generator, tenant).score(given, context, cache, request.include_logits, send)

    async def Embed(self, request: pb.EmbedRequest, tenant: str, write: Write[pb.EmbedResponse]) -> None:
        if request.pooling not in _POOLINGS:
            raise invalid("pooling", f"is {request.pooling}, which this server does not know")

        def send(vectors: Vectors) -> Awaitable[None]:
            rows = [pb.Vector(values=row) for row in vectors.rows.tolist()]
            return write(pb.EmbedResponse(index=vectors.index, vectors=rows, token_count=vectors.token_count))

        dimensions = request.dimensions if request.HasField("dimensions") else None
        form = _POOLINGS[request.pooling], request.normalize, dimensions, request.prompt_name, request.truncate
        order = EmbedOrder(request.texts, request.token_ids, *form)
        await self._backend.embed(self._models.embedder(request.model), order, tenant, send)

    @read_only
    async def Rerank(self, request: pb.RerankRequest, tenant: str) -> pb.RerankResponse:
        given = request.query, request.documents, request.top_n, request.truncate
        ranking = await self._models.reranker(request.model).rerank(*given, self._backend.throttle(tenant))
        results = [pb.RerankResult(index=index, relevance_score=score) for index, score in ranking.results]
        return pb.RerankResponse(results=results, token_count=ranking.token_count)

    @read_only
    async def Tokenize(self, request: pb.TokenizeRequest, tenant: str) -> pb.TokenizeResponse:
        generator = self._models.generator(request.model)
        tokenizer, given = generator.model.tokenizer, {field.name for field, _ in request.ListFields()} - {"model"}
        for_messages = {"messages", "tools", "template_options"}
        if misplaced := given - for_messages if request.messages else given & for_messages:
            raise invalid(min(misplaced), "does not go with messages" if request.messages else "needs messages")
        if request.messages:
            messages = await convert.read_messages(request.messages, self._models, in_session=False)
            settings, tools = Settings(template_options=request.template_options), convert.read_tools(request.tools)
            parts = generator.token_ids(await generator.conversation(messages, tools, settings))
        else:
            pieces = [request.text]
            if request.parse_control_tokens:
                pieces = await off_loop_if_large(len(pieces[0]), tokenizer.split_marked_up, pieces[0])
            parts = generator.encode(pieces)
        response = pb.TokenizeResponse(
            token_ids=[] if request.messages or request.omit_start_token else tokenizer.start_ids
        )
        async for token_ids in parts:
            response.token_ids.extend(token_ids)
        return response

    @read_only
    async def Detokenize(self, request: pb.DetokenizeRequest, tenant: str) -> pb.DetokenizeResponse:
        generator = self._models.generator(request.model)
        text = await generator.decode(request.token_ids, include_special=request.include_special_tokens)
        return pb.DetokenizeResponse(text=text)

    async def _chat(
        self, generator: Generator, request: pb.ChatRequest | pb.ChatOnceRequest, tenant: str, send: Send
    ) -> Answer:
        messages = await convert.read_messages(request.messages, self._models, in_session=False)
        tools, settings = (
            convert.read_tools(request.tools),
            convert.read_settings(request.settings, generator.limits),
        )
        prompt = await generator.chat_prompt(messages, tools, settings)
        return await generator.stream(generator.scratch_cache(tenant), prompt, settings, tools, send)


def _sender(response: Callable[..., convert.Response], write: Write[convert.Response], generator: Generator) -> Send:
    async def model() -> ChatModel:
        return generator.model

    return convert.event_sender(response, write, model)


def _describe(model: AnyModel) -> pb.GetModelResponse:
    served = model.served
    response = pb.GetModelResponse(
        name=model.name,
        revision=served.revision,
        kind=served.kind,
        base_model=served.name if served.name != model.name else "",
        context_length=model.max_length,
        dimensions=served.compiled.embedding.dimensions or served.width,
        device=served.compiled.target.device,
        precision=served.compiled.target.precision,
        fingerprint=served.compiled.fingerprint,
        takes_images=not served.why_blind,
        kv_layout=served.layout or "",
        kv_dtype=served.kv_type or "",
        vocab_size=(model.model if isinstance(model, Generator) else model).num_token_ids,
    )
    if isinstance(model, Generator):
        response.kv_capacity_tokens = model.engine.facts.capacity
        response.default_settings.CopyFrom(convert.write_settings(model.model.defaults))
    return response
