"""Encodes and decodes the JSON records that stores and exports hold."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass, replace
from typing import Any, TypeVar

import msgspec

from warmturn_server.sessions.session import CommittedTurn, Messages, Session, Setup, State, TurnRequest
from warmturn_server.sessions.store.interface import Found, Row, SessionKey
from warmturn_server.text.messages import Message, images_of

Value = TypeVar("Value")


def encode(value: object) -> bytes:
    """Returns a value as JSON without the fields that have their defaults, so that a new field changes no old bytes."""
    return msgspec.json.encode(_plain(value), order="sorted")


def decode(data: bytes | memoryview, kind: type[Value]) -> Value:
    """Parses a record, checking the type of every field."""
    return msgspec.json.decode(data, type=kind)


def decode_messages(messages: Sequence[bytes]) -> Messages:
    """Parses stored messages."""
    return decode(b"[%s]" % b",".join(messages), Messages)


def encode_messages(messages: Sequence[Message]) -> list[bytes]:
    """Returns the records of messages. Their images' files are stored apart."""
    return [encode(message.without_image_data()) for message in messages]


def image_files_of(messages: Sequence[Message]) -> dict[str, bytes]:
    """Returns the files that came with messages, by digest."""
    return {image.digest: image.data for image in images_of(messages) if image.data}


def digest(request: TurnRequest) -> str:
    """Returns a hash of a turn's request, to tell a retry from another use of its request id."""
    return hashlib.sha256(encode(request)).hexdigest()[:32]


def label_digests(labels: Mapping[str, str] | None) -> list[str]:
    """Returns what a store indexes for each label. It has a fixed size, and none of the caller's text."""
    return [hashlib.sha256(msgspec.json.encode(label)).hexdigest()[:32] for label in (labels or {}).items()]


def recency(session: Session) -> str:
    """Returns a session's position in a listing by time."""
    return f"{msgspec.to_builtins(session.state.updated_at).removesuffix('Z')} {session.key.id}"


def session_from(tenant: str, row: Row) -> Session:
    """Decodes a store's row."""
    setup, state = decode(row.setup, Setup), decode(row.state, State)
    return Session(SessionKey(tenant, row.id), setup, state, row.message_count, row.uid, row.etag)


def turn_from(found: Found) -> CommittedTurn | None:
    """Decodes the turn of a read, with its reply's present position."""
    if found.turn is None or found.turn_position is None:
        return None
    return replace(decode(found.turn, CommittedTurn), position=found.turn_position)


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        given = ((field, getattr(value, field.name)) for field in fields(value))
        return {field.name: _plain(item) for field, item in given if field.default is MISSING or item != field.default}
    if isinstance(value, tuple) and value and is_dataclass(value[0]):
        return [_plain(item) for item in value]
    return {str(key): item for key, item in value.items()} if isinstance(value, dict) else value
