"""Implements warmturn.v1.ModelService: the calls that need no session."""

from collections.abc import Awaitable

from warmturn.v1 import model_service_pb2 as pb
from warmturn_server.errors import invalid
from warmturn_server.frontend.backend import Backend
from warmturn_server.frontend.grpc import convert
from warmturn_server.frontend.grpc.convert import Write
from warmturn_server.frontend.grpc.handlers import quota_exempt, read_only
from warmturn_server.generation.events import Answer, Send, discard
from warmturn_server.generation.scoring import Scores, Vectors
from warmturn_server.generation.settings import Settings
from warmturn_server.models.embedding import Pooling
from warmturn_server.util.workers import off_loop_if_large

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["ModelService"]
_POOLINGS = {pb.POOLING_UNSPECIFIED: None} | {pb.Pooling.Value(f"POOLING_{kind.name}"): kind for kind in Pooling}


class ModelService:
    """Has a method for each RPC. model_service.proto documents them."""

    def __init__(self, backend: Backend) -> None:
        self._model, self._generator, self._scorer = backend.model, backend.generator, backend.scorer
        self._tokenizer, self._capacity = backend.model.chat.tokenizer, backend.engine.facts.capacity

    @quota_exempt
    async def GetModel(self, request: pb.GetModelRequest, tenant: str) -> pb.GetModelResponse:
        model = self._model
        return pb.GetModelResponse(
            name=model.identity.name,
            revision=model.identity.revision,
            context_length=self._generator.max_length,
            device=model.compiled.target.device,
            precision=model.compiled.target.precision,
            kv_layout=model.layout,
            fingerprint=model.compiled.fingerprint,
            kv_dtype=model.kv_type,
            kv_capacity_tokens=self._capacity,
            vocab_size=model.chat.num_token_ids,
            default_settings=convert.write_settings(model.chat.defaults),
        )

    async def Chat(self, request: pb.ChatRequest, tenant: str, write: Write[pb.ChatResponse]) -> None:
        answer = await self._chat(request, tenant, convert.event_sender(pb.ChatResponse, write, self._tokenizer))
        await write(pb.ChatResponse(finish=convert.write_finish(answer.finish)))

    async def ChatOnce(self, request: pb.ChatOnceRequest, tenant: str) -> pb.ChatOnceResponse:
        answer = await self._chat(request, tenant, discard)
        return pb.ChatOnceResponse(
            message=convert.write_message(answer.message),
            finish=convert.write_finish(answer.finish),
            token_ids=answer.ids,
            logprobs=await off_loop_if_large(
                256 * len(answer.logprobs), convert.write_logprobs, answer.ids, answer.logprobs, self._tokenizer
            ),
        )

    async def Complete(self, request: pb.CompleteRequest, tenant: str, write: Write[pb.CompleteResponse]) -> None:
        settings = convert.read_settings(request.settings, self._generator.limits)
        send = convert.event_sender(pb.CompleteResponse, write, self._tokenizer)
        prompt = await self._generator.text_prompt(request.text, request.token_ids, settings)
        cache = self._generator.scratch_cache(tenant)
        answer = await self._generator.stream(cache, prompt, settings, (), send, continues_text=True)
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
        cache = self._generator.scratch_cache(tenant)
        await self._scorer(tenant).score(given, context, cache, request.include_logits, send)

    async def Embed(self, request: pb.EmbedRequest, tenant: str, write: Write[pb.EmbedResponse]) -> None:
        if request.pooling not in _POOLINGS:
            raise invalid("pooling", f"is {request.pooling}, which this server does not know")

        def send(vectors: Vectors) -> Awaitable[None]:
            rows = [pb.Vector(values=row) for row in vectors.rows.tolist()]
            return write(pb.EmbedResponse(index=vectors.index, vectors=rows, token_count=vectors.token_count))

        config, pooling = self._model.compiled.embedding, _POOLINGS[request.pooling]
        await self._scorer(tenant).embed(request.texts, request.token_ids, config, pooling, request.normalize, send)

    @read_only
    async def Tokenize(self, request: pb.TokenizeRequest, tenant: str) -> pb.TokenizeResponse:
        tokenizer, given = self._tokenizer, {field.name for field, _ in request.ListFields()}
        for_messages = {"messages", "tools", "template_options"}
        if misplaced := given - for_messages if request.messages else given & for_messages:
            raise invalid(min(misplaced), "does not go with messages" if request.messages else "needs messages")
        if request.messages:
            messages = await convert.read_messages(request.messages, self._model.chat, in_session=False)
            settings, tools = Settings(template_options=request.template_options), convert.read_tools(request.tools)
            parts = self._generator.token_ids(await self._generator.conversation(messages, tools, settings))
        else:
            pieces = [request.text]
            if request.parse_control_tokens:
                pieces = await off_loop_if_large(len(pieces[0]), tokenizer.split_marked_up, pieces[0])
            parts = self._generator.encode(pieces)
        response = pb.TokenizeResponse(
            token_ids=[] if request.messages or request.omit_start_token else tokenizer.start_ids
        )
        async for token_ids in parts:
            response.token_ids.extend(token_ids)
        return response

    @read_only
    async def Detokenize(self, request: pb.DetokenizeRequest, tenant: str) -> pb.DetokenizeResponse:
        text = await self._generator.decode(request.token_ids, include_special=request.include_special_tokens)
        return pb.DetokenizeResponse(text=text)

    async def _chat(self, request: pb.ChatRequest | pb.ChatOnceRequest, tenant: str, send: Send) -> Answer:
        messages = await convert.read_messages(request.messages, self._model.chat, in_session=False)
        tools, settings = (
            convert.read_tools(request.tools),
            convert.read_settings(request.settings, self._generator.limits),
        )
        prompt = await self._generator.chat_prompt(messages, tools, settings)
        return await self._generator.stream(self._generator.scratch_cache(tenant), prompt, settings, tools, send)
