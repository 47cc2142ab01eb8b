"""Implements warmturn.v1.SessionService."""

from collections.abc import AsyncIterator
from functools import partial

from warmturn.v1 import session_service_pb2 as pb
from warmturn_server.errors import invalid
from warmturn_server.frontend.backend import Backend
from warmturn_server.frontend.grpc import convert
from warmturn_server.frontend.grpc.handlers import quota_exempt, read_only
from warmturn_server.generation.limits import MAX_LABELS, check_count, check_labels, check_metadata, check_session_id
from warmturn_server.sessions.session import RunningTurn, Session, Setup, TurnRequest
from warmturn_server.text.messages import Message, Role

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["SessionService"]


class SessionService:
    """Has a method for each RPC. session_service.proto documents them."""

    def __init__(self, backend: Backend) -> None:
        self._models, self._limits, services = backend.models, backend.limits, backend.sessions
        self._sessions, self._turns, self._transfer = services.manager, services.turns, services.transfer
        self._catalog, self._detached, self._annotations = services.catalog, services.detached, services.annotations
        self._default_ttl_seconds = backend.default_ttl_seconds

    async def CreateSession(self, request: pb.CreateSessionRequest, tenant: str) -> pb.CreateSessionResponse:
        key = convert.read_key(tenant, request.session_id, required=False)
        setup = Setup(
            request.system_prompt,
            convert.read_settings(request.settings, self._limits),
            convert.read_tools(request.tools),
            request.raw,
            convert.read_ttl(request.ttl) if request.HasField("ttl") else self._default_ttl_seconds,
            check_labels(request.labels) or None,
            request.model,
        )
        session = await self._sessions.create(key, setup, await convert.read_messages(request.messages, self._models))
        return pb.CreateSessionResponse(session=self._write(session))

    async def Generate(
        self, request: pb.GenerateRequest, tenant: str, write: convert.Write[pb.GenerateResponse]
    ) -> None:
        prompt = request.prompt  # each read of a field decodes it again
        if prompt and request.messages:
            raise invalid("prompt", "and messages are both set: give one of them")

        key = convert.read_key(tenant, request.session_id)
        messages = await convert.read_messages(request.messages, self._models)
        turn = TurnRequest(
            (Message(Role.USER, prompt),) if prompt else messages,
            convert.read_settings(request.settings, self._limits),
            convert.read_tools(request.tools),
            request.context,
            request.keep_message_count if request.HasField("keep_message_count") else None,
            request.continue_reply,
            reply_metadata=check_metadata(request.reply_metadata, "reply_metadata"),
        )
        request_id = convert.read_request_id(request.request_id)
        send = convert.event_sender(pb.GenerateResponse, write, partial(self._turns.author, key, request_id))
        turns = self._detached if request.detach else self._turns
        finish = await turns.generate(key, turn, request_id, request.etag, send)
        await write(pb.GenerateResponse(finish=convert.write_finish(finish)))

    @quota_exempt
    async def WatchTurn(
        self, request: pb.WatchTurnRequest, tenant: str, write: convert.Write[pb.GenerateResponse]
    ) -> None:
        key, request_id = convert.read_key(tenant, request.session_id), convert.read_request_id(request.request_id)
        send = convert.event_sender(pb.GenerateResponse, write, partial(self._turns.author, key, request_id))
        finish = await self._detached.watcher.watch(key, request_id, request.skip_token_count, send)
        await write(pb.GenerateResponse(finish=convert.write_finish(finish)))

    async def WarmSession(self, request: pb.WarmSessionRequest, tenant: str) -> pb.WarmSessionResponse:
        await self._sessions.warm(convert.read_key(tenant, request.session_id))
        return pb.WarmSessionResponse()

    @quota_exempt
    async def ClearSession(self, request: pb.ClearSessionRequest, tenant: str) -> pb.ClearSessionResponse:
        key = convert.read_key(tenant, request.session_id)
        session = await self._sessions.clear(key, request.include_system_prompt, request.etag)
        return pb.ClearSessionResponse(session=self._write(session))

    async def UpdateSession(self, request: pb.UpdateSessionRequest, tenant: str) -> pb.UpdateSessionResponse:
        key = convert.read_key(tenant, request.session_id)
        if (change := convert.read_update(request, self._limits)).changes_prompt or change.ttl_seconds is not None:
            session = await self._sessions.update(key, change, request.etag)
        else:
            session = await self._annotations.set_labels(
                key, change.labels, request.etag, replaces=change.replaces_labels
            )
        return pb.UpdateSessionResponse(session=self._write(session))

    async def UpdateMessage(self, request: pb.UpdateMessageRequest, tenant: str) -> pb.UpdateMessageResponse:
        key = convert.read_key(tenant, request.session_id)
        check_count("removed_keys", len(request.removed_keys), "entries", MAX_LABELS)
        changes = dict.fromkeys(request.removed_keys) | (check_metadata(request.metadata, "metadata") or {})
        session, message = await self._annotations.set_metadata(key, request.message_id, changes, request.etag)
        return pb.UpdateMessageResponse(session=self._write(session), message=convert.write_message(message))

    async def AppendMessages(self, request: pb.AppendMessagesRequest, tenant: str) -> pb.AppendMessagesResponse:
        key = convert.read_key(tenant, request.session_id)
        session = await self._sessions.append(
            key, await convert.read_messages(request.messages, self._models), request.etag
        )
        return pb.AppendMessagesResponse(session=self._write(session))

    @quota_exempt
    @read_only
    async def ListMessages(self, request: pb.ListMessagesRequest, tenant: str) -> pb.ListMessagesResponse:
        key = convert.read_key(tenant, request.session_id)
        page, next_token = await self._catalog.list_messages(key, request.page_size, request.page_token)
        return pb.ListMessagesResponse(
            messages=map(convert.write_message, page),
            message_infos=[convert.write_message_info(message.info) for message in page if message.info],
            next_page_token=next_token,
        )

    @quota_exempt
    @read_only
    async def GetSession(self, request: pb.GetSessionRequest, tenant: str) -> pb.GetSessionResponse:
        session, turn = await self._detached.session_with_turn(convert.read_key(tenant, request.session_id))
        return pb.GetSessionResponse(session=self._write(session, turn))

    @quota_exempt
    @read_only
    async def ListSessions(self, request: pb.ListSessionsRequest, tenant: str) -> pb.ListSessionsResponse:
        if request.order not in pb.SessionOrder.values():
            raise invalid("order", f"is {request.order}, which this server does not know")
        labels, newest_first = check_labels(request.labels), request.order == pb.SESSION_ORDER_LAST_UPDATED
        page, next_token = await self._catalog.list_sessions(
            tenant, labels, newest_first, request.page_size, request.page_token
        )
        if request.omit_system_prompts:
            page = [session.with_setup(system_prompt="") for session in page]
        return pb.ListSessionsResponse(sessions=map(self._write, page), next_page_token=next_token)

    @quota_exempt
    async def DeleteSession(self, request: pb.DeleteSessionRequest, tenant: str) -> pb.DeleteSessionResponse:
        await self._sessions.delete(convert.read_key(tenant, request.session_id), request.etag)
        return pb.DeleteSessionResponse()

    @quota_exempt
    async def DeleteSessions(self, request: pb.DeleteSessionsRequest, tenant: str) -> pb.DeleteSessionsResponse:
        count = await self._catalog.delete_labelled(tenant, check_labels(request.labels))
        return pb.DeleteSessionsResponse(deleted_count=count)

    @quota_exempt
    async def CancelTurn(self, request: pb.CancelTurnRequest, tenant: str) -> pb.CancelTurnResponse:
        key = convert.read_key(tenant, request.session_id)
        session, cancelled = await self._turns.cancel(key, convert.read_request_id(request.request_id))
        return pb.CancelTurnResponse(session=self._write(session), cancelled=cancelled)

    async def ForkSession(self, request: pb.ForkSessionRequest, tenant: str) -> pb.ForkSessionResponse:
        key = convert.read_key(tenant, request.session_id)
        if request.new_session_id:
            check_session_id("new_session_id", request.new_session_id)
        count = request.keep_message_count if request.HasField("keep_message_count") else None
        session = await self._sessions.fork(key, request.new_session_id, count)
        return pb.ForkSessionResponse(session=self._write(session))

    @quota_exempt
    async def RewindSession(self, request: pb.RewindSessionRequest, tenant: str) -> pb.RewindSessionResponse:
        key = convert.read_key(tenant, request.session_id)
        if not request.HasField("keep_message_count"):
            raise invalid("keep_message_count", "is required; 0 removes every message")
        session = await self._sessions.rewind(key, request.keep_message_count, request.etag)
        return pb.RewindSessionResponse(session=self._write(session))

    async def ExportSession(
        self, request: pb.ExportSessionRequest, tenant: str, write: convert.Write[pb.ExportSessionResponse]
    ) -> None:
        key = convert.read_key(tenant, request.session_id)
        await self._transfer.export(key, request.include_cache, lambda data: write(pb.ExportSessionResponse(data=data)))

    async def ImportSession(
        self, requests: AsyncIterator[pb.ImportSessionRequest], tenant: str
    ) -> pb.ImportSessionResponse:
        first = await anext(requests, pb.ImportSessionRequest())

        async def chunks() -> AsyncIterator[bytes]:
            yield first.data
            async for request in requests:
                if request.session_id not in ("", first.session_id):
                    raise invalid("session_id", "belongs in the first piece")
                yield request.data

        key = convert.read_key(tenant, first.session_id, required=False)
        session, num_cached, miss = await self._transfer.import_(key, chunks())
        return pb.ImportSessionResponse(
            session=self._write(session), cached_token_count=num_cached, cache_miss=convert.write_miss(miss)
        )

    def _write(self, session: Session, turn: RunningTurn | None = None) -> pb.Session:
        return convert.write_session(session, self._models.default_name(), turn)
