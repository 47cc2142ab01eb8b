"""Between protobuf messages and the server's own values."""

import re
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from warmturn.v1 import generation_pb2, session_service_pb2
from warmturn_server.errors import invalid, quoted
from warmturn_server.sessions.limits import MAX_ID_LENGTH
from warmturn_server.sessions.session import DEFAULT_TENANT, Finish, Session, SessionKey
from warmturn_server.sessions.settings import SETTING_NAMES, Settings
from warmturn_server.text.prompt import Message, Role

# An id must be able to stand in a header, a log line and a file name.
_SESSION_ID = re.compile(rf"(?!\.)[A-Za-z0-9_.:@-]{{1,{MAX_ID_LENGTH}}}")
_ROLES = {
    generation_pb2.ROLE_USER: Role.USER,
    generation_pb2.ROLE_ASSISTANT: Role.ASSISTANT,
    generation_pb2.ROLE_TOOL: Role.TOOL,
}


def read_key(session_id: str, *, required: bool = True) -> SessionKey:
    if not session_id and required:
        raise invalid("session_id", "is required")
    if session_id and not _SESSION_ID.fullmatch(session_id):
        rule = f"up to {MAX_ID_LENGTH} ASCII letters, digits and -_.:@, not starting with a dot"
        raise invalid("session_id", f"must be {rule}, not {quoted(session_id)}")
    return SessionKey(DEFAULT_TENANT, session_id)


def read_request_id(request_id: str) -> str:
    if len(request_id) > MAX_ID_LENGTH:
        raise invalid("request_id", f"has {len(request_id)} characters, and the limit is {MAX_ID_LENGTH}")
    return request_id


def read_messages(messages: Iterable[generation_pb2.Message]) -> tuple[Message, ...]:
    result = []
    for index, message in enumerate(messages):
        if message.role not in _ROLES:
            hint = "; set the session's system_prompt instead" if message.role == generation_pb2.ROLE_SYSTEM else ""
            raise invalid(f"messages[{index}].role", f"must be ROLE_USER, ROLE_ASSISTANT or ROLE_TOOL{hint}")
        result.append(Message(_ROLES[message.role], message.text))
    return tuple(result)


def read_settings(settings: generation_pb2.Settings) -> Settings:
    given: dict[str, Any] = {field.name: value for field, value in settings.ListFields()}
    return Settings(**{**given, "stop": tuple(settings.stop) or None, "token_bias": dict(settings.token_bias) or None})


def read_update(request: session_service_pb2.UpdateSessionRequest) -> tuple[str | None, list[str]]:
    """The new system prompt, if there is to be one, and the names of the settings to replace."""
    if not request.update_mask.paths:
        names = [field.name for field, _ in request.settings.ListFields()]
        if not names and not request.HasField("system_prompt"):
            raise invalid("update_mask", "is empty, and neither settings nor system_prompt is set: nothing to update")
        return request.system_prompt if request.HasField("system_prompt") else None, names
    paths = set(request.update_mask.paths)
    if unknown := paths - {"*", "system_prompt", "settings", *(f"settings.{name}" for name in SETTING_NAMES)}:
        raise invalid("update_mask", f"has {quoted(min(unknown))}; use system_prompt, settings, settings.<field> or *")
    names = [name for name in SETTING_NAMES if paths & {"*", "settings", f"settings.{name}"}]
    return request.system_prompt if paths & {"*", "system_prompt"} else None, names


def write_settings(settings: Settings) -> generation_pb2.Settings:
    return generation_pb2.Settings(**settings.given())


def write_message(message: Message) -> generation_pb2.Message:
    return generation_pb2.Message(role=generation_pb2.Role.Value(f"ROLE_{message.role.name}"), text=message.text)


def write_session(session: Session) -> session_service_pb2.Session:
    result = session_service_pb2.Session(
        id=session.key.id,
        etag=session.etag,
        system_prompt=session.system_prompt,
        settings=write_settings(session.settings),
        message_count=len(session.messages),
        routing_key=session.key.id,
        raw=session.raw,
    )
    result.create_time.FromDatetime(session.created_at)
    result.update_time.FromDatetime(session.updated_at)
    return result


def write_finish(finish: Finish) -> generation_pb2.Finish:
    result = generation_pb2.Finish(
        reason=generation_pb2.FinishReason.Value(f"FINISH_REASON_{finish.reason.name}"),
        usage=generation_pb2.Usage(
            prompt_token_count=finish.prompt_token_count,
            cached_token_count=finish.cached_token_count,
            generated_token_count=finish.generated_token_count,
        ),
        seed=finish.seed,
        etag=finish.etag,
        replayed=finish.replayed,
    )
    result.timings.queue.FromTimedelta(timedelta(seconds=finish.queue_seconds))
    result.timings.prefill.FromTimedelta(timedelta(seconds=finish.prefill_seconds))
    result.timings.decode.FromTimedelta(timedelta(seconds=finish.decode_seconds))
    return result
