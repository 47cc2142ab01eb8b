"""The export format: a session as lines of JSON with a checksum, optionally followed by its KV cache."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from warmturn_server.errors import RequestError, invalid, quoted
from warmturn_server.sessions import records
from warmturn_server.sessions.session import Messages, Session, Setup
from warmturn_server.text.messages import Message

VERSION = 1
_NAME = b"warmturn-session "
_CHECKSUM = b"sha256 "


@dataclass(frozen=True)
class Header:
    """The line before the messages, with the rest of the session."""

    id: str
    created_at: datetime  # templates read it
    setup: Setup
    num_omitted: int = 0


def write_lines(session: Session, messages: Messages) -> bytes:
    """Returns the text part of an export."""
    header = Header(session.key.id, session.state.created_at, session.setup, session.state.num_omitted)
    text = b"\n".join([b"%s%d" % (_NAME, VERSION), *map(records.encode, (header, *messages)), b""])
    return text + _CHECKSUM + hashlib.sha256(text).hexdigest().encode() + b"\n"


class ExportReader:
    """Parses an export that arrives in pieces of any size. Its lines may have gained a BOM or CRLF."""

    def __init__(self, max_size: int, max_cache_size: int) -> None:
        self._max_size = max_size
        self._max_cache_size = max_cache_size
        self._size = 0
        self._line = bytearray()
        self._lines: list[bytes] = []
        self._hash = hashlib.sha256()
        self._is_whole = False
        self.cache = bytearray()  # one that is larger than any of this server's is cut off

    def feed(self, data: bytes) -> None:
        """Takes the next piece."""
        start = 0
        while not self._is_whole and start < len(data):
            end = data.find(b"\n", start) + 1 or len(data)
            self._line += data[start:end]
            self._size += end - start
            start = end
            if self._size > self._max_size:
                raise invalid("data", f"has a transcript of over {self._max_size} bytes (--max-import-size)")
            if self._line.endswith(b"\n") or (not self._lines and len(self._line) > 100):
                self._take_line()
        self.cache += data[start : start + self._max_cache_size - len(self.cache)]

    @property
    def has_cache(self) -> bool:
        """Whether anything but whitespace follows the transcript."""
        return bool(self.cache[:8].strip())

    @property
    def is_cache_too_large(self) -> bool:
        """Whether the cache is larger than any that this server could have written."""
        return len(self.cache) >= self._max_cache_size

    def finish(self) -> tuple[Header, Iterator[Message]]:
        """Checks that the transcript was whole, and returns its header and messages."""
        if not self._is_whole and (not self._lines or self._line.startswith(_CHECKSUM)):
            self._take_line()
        if not self._is_whole or len(self._lines) < 2:
            raise invalid("data", "is cut short: the transcript has no end")
        return self._decode(1, Header), (self._decode(number, Message) for number in range(2, len(self._lines)))

    def _take_line(self) -> None:
        line, self._line = bytes(self._line.rstrip()), bytearray()
        if not self._lines:
            _check_first_line(line := line.removeprefix(b"\xef\xbb\xbf"))
        if not line.startswith(_CHECKSUM):
            self._lines.append(line)
            self._hash.update(line + b"\n")
        elif line.removeprefix(_CHECKSUM) == self._hash.hexdigest().encode():
            self._is_whole = True
        else:
            raise invalid("data", "is damaged, or was edited: the transcript does not match its checksum")

    def _decode(self, number: int, kind: type[records.Value]) -> records.Value:
        try:
            return records.decode(self._lines[number], kind)
        except (ValueError, RecursionError) as error:
            raise invalid("data", f"is malformed in line {number + 1}: {error!s:.200}") from error


def _check_first_line(line: bytes) -> None:
    if not line.startswith(_NAME):
        raise _not_an_export(line)
    if (version := line.removeprefix(_NAME).decode(errors="replace")) != str(VERSION):
        raise invalid("data", f"has format {quoted(version)}, and this release reads {VERSION}: upgrade warmturn")


def _not_an_export(line: bytes) -> RequestError:
    if line.startswith((b"\xff\xfe", b"\xfe\xff")):
        return invalid("data", "was converted to UTF-16, as PowerShell's > does: export it again with --output")
    return invalid("data", "is not an exported session" if line else "is empty")
