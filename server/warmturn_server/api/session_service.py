"""warmturn.v1.SessionService."""

from warmturn.v1 import session_service_pb2 as pb
from warmturn_server.api import convert
from warmturn_server.errors import invalid
from warmturn_server.sessions.chat_model import ChatModel
from warmturn_server.sessions.manager import SessionManager
from warmturn_server.sessions.session import DEFAULT_TENANT, TurnRequest
from warmturn_server.text.messages import Message, Role

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["SessionService"]


class SessionService:
    def __init__(self, sessions: SessionManager, model: ChatModel) -> None:
        self._model = model
        self._sessions = sessions

    async def CreateSession(self, request: pb.CreateSessionRequest) -> pb.CreateSessionResponse:
        session = await self._sessions.create(
            convert.read_key(request.session_id, required=False),
            request.system_prompt,
            convert.read_settings(request.settings),
            convert.read_messages(request.messages, self._model),
            convert.read_tools(request.tools),
            raw=request.raw,
        )
        return pb.CreateSessionResponse(session=convert.write_session(session))

    async def Generate(self, request: pb.GenerateRequest, write: convert.Write[pb.GenerateResponse]) -> None:
        if request.prompt and request.messages:
            raise invalid("prompt", "and messages are both set: give one of them")

        key = convert.read_key(request.session_id)
        messages = convert.read_messages(request.messages, self._model)
        turn = TurnRequest(
            (Message(Role.USER, request.prompt),) if request.prompt else messages,
            convert.read_settings(request.settings),
            convert.read_tools(request.tools),
        )
        send = convert.event_sender(pb.GenerateResponse, write, self._model.tokenizer)
        request_id = convert.read_request_id(request.request_id)
        finish = await self._sessions.generate(key, turn, request_id, request.etag, send)
        await write(pb.GenerateResponse(finish=convert.write_finish(finish)))

    async def ClearSession(self, request: pb.ClearSessionRequest) -> pb.ClearSessionResponse:
        key = convert.read_key(request.session_id)
        session = await self._sessions.clear(key, request.include_system_prompt, request.etag)
        return pb.ClearSessionResponse(session=convert.write_session(session))

    async def UpdateSession(self, request: pb.UpdateSessionRequest) -> pb.UpdateSessionResponse:
        key = convert.read_key(request.session_id)
        session = await self._sessions.update(key, convert.read_update(request), request.etag)
        return pb.UpdateSessionResponse(session=convert.write_session(session))

    async def AppendMessages(self, request: pb.AppendMessagesRequest) -> pb.AppendMessagesResponse:
        key = convert.read_key(request.session_id)
        session = await self._sessions.append(key, convert.read_messages(request.messages, self._model), request.etag)
        return pb.AppendMessagesResponse(session=convert.write_session(session))

    async def ListMessages(self, request: pb.ListMessagesRequest) -> pb.ListMessagesResponse:
        key = convert.read_key(request.session_id)
        page, next_token = self._sessions.list_messages(key, request.page_size, request.page_token)
        return pb.ListMessagesResponse(messages=map(convert.write_message, page), next_page_token=next_token)

    async def GetSession(self, request: pb.GetSessionRequest) -> pb.GetSessionResponse:
        session = self._sessions.get(convert.read_key(request.session_id))
        return pb.GetSessionResponse(session=convert.write_session(session))

    async def ListSessions(self, request: pb.ListSessionsRequest) -> pb.ListSessionsResponse:
        page, next_token = self._sessions.list_sessions(DEFAULT_TENANT, request.page_size, request.page_token)
        return pb.ListSessionsResponse(sessions=map(convert.write_session, page), next_page_token=next_token)

    async def DeleteSession(self, request: pb.DeleteSessionRequest) -> pb.DeleteSessionResponse:
        await self._sessions.delete(convert.read_key(request.session_id), request.etag)
        return pb.DeleteSessionResponse()
