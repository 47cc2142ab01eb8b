"""The export format: a session as lines of JSON with a checksum, optionally followed by its KV cache.

Each image is a line of base64 before its message.
"""

import base64
import binascii
import hashlib
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime

from warmturn_server.errors import RequestError, invalid, quoted
from warmturn_server.generation.limits import MAX_IMAGES
from warmturn_server.sessions import records
from warmturn_server.sessions.session import Session, Setup
from warmturn_server.sessions.store import rules
from warmturn_server.sessions.store.interface import SLICE_BYTES, SLICE_MESSAGES
from warmturn_server.text.messages import Image, Message
from warmturn_server.util.workers import off_loop_if_large

VERSION = 2
_NAME = b"warmturn-session "
_CHECKSUM, _IMAGE = b"sha256 ", b"image "


@dataclass(frozen=True)
class Header:
    """The line before the messages, with the rest of the session."""

    id: str
    created_at: datetime
    setup: Setup
    num_omitted: int = 0


async def write_lines(
    session: Session, slices: AsyncIterable[list[bytes]], read_image: Callable[[str], Awaitable[bytes]]
) -> AsyncIterator[bytes]:
    """Yields the text part of an export. A message's line is its stored record."""
    header = Header(session.key.id, session.state.created_at, session.setup, session.state.num_omitted)
    checksum, lines = hashlib.sha256(), [b"%s%d" % (_NAME, VERSION), records.encode(header)]

    def take(image: bytes = b"") -> bytes:
        checksum.update(text := b"\n".join([*lines, *([_IMAGE + base64.b64encode(image)] if image else []), b""]))
        lines.clear()
        return text

    async for messages in slices:
        for message in messages:
            for image in rules.images_in(message):
                yield await off_loop_if_large(image.size, take, await read_image(image.digest))
            lines.append(message)
        yield take()
    yield _CHECKSUM + checksum.hexdigest().encode() + b"\n"


class ExportReader:
    """Parses an export that arrives in pieces of any size. Its lines may have gained a BOM or CRLF."""

    def __init__(self, max_size: int | None, max_line_size: int, max_cache_size: int) -> None:
        self._max_size = max_size
        self._max_line_size = max_line_size
        self._max_cache_size = max_cache_size
        self._size = self._num_lines = 0
        self._line = bytearray()
        self._images: list[Image] = []  # for the next message
        self._hash = hashlib.sha256()
        self._is_whole = False
        self.header: Header | None = None
        self.cache = bytearray()  # one that is larger than any of this server's is cut off

    def feed(self, data: bytes) -> Iterator[list[Message]]:
        """Takes the next piece, and yields its messages in slices. They are unverified until `finish` returns."""
        start, messages, yielded_at = 0, [], self._size - len(self._line)
        while not self._is_whole and start < len(data):
            end = data.find(b"\n", start) + 1 or len(data)
            self._line += data[start:end]
            self._size += end - start
            start = end
            if self._max_size is not None and self._size > self._max_size:
                raise invalid("data", f"has a transcript of over {self._max_size} bytes (--max-import-size)")
            if len(self._line) > self._max_line_size:
                raise invalid("data", f"has a line of over {self._max_line_size} bytes (see --max-message-size)")
            is_complete = self._line.endswith(b"\n") or (not self._num_lines and len(self._line) > 100)
            if is_complete and (message := self._take_line()):
                messages.append(message)
                if len(messages) == SLICE_MESSAGES or message.images or self._size - yielded_at > SLICE_BYTES:
                    yield messages
                    messages, yielded_at = [], self._size
        self.cache += memoryview(data)[start : start + self._max_cache_size - len(self.cache)]
        if messages:
            yield messages

    @property
    def has_cache(self) -> bool:
        """Whether anything but whitespace follows the transcript."""
        return bool(self.cache[:8].strip())

    @property
    def is_cache_too_large(self) -> bool:
        """Whether the cache is larger than any that this server could have written."""
        return len(self.cache) >= self._max_cache_size

    def finish(self) -> Header:
        """Checks that the transcript was whole, and returns its header."""
        if not self._is_whole and (not self._num_lines or self._line.startswith(_CHECKSUM)):
            self._take_line()
        if not self._is_whole or not self.header:
            raise invalid("data", "is cut short: the transcript has no end")
        return self.header

    def _take_line(self) -> Message | None:
        line, self._line = self._line.rstrip(), bytearray()
        self._num_lines += 1
        if self._num_lines == 1:
            _check_first_line(line := line.removeprefix(b"\xef\xbb\xbf"))
        elif line.startswith(_CHECKSUM):
            if line.removeprefix(_CHECKSUM) != self._hash.hexdigest().encode():
                raise invalid("data", "is damaged, or was edited: the transcript does not match its checksum")
            self._is_whole = True
            return None
        self._hash.update(line)
        self._hash.update(b"\n")
        if self._num_lines == 2:
            self.header = self._decode(line, Header)
        elif line.startswith(_IMAGE):
            self._take_image(line)
        elif self._num_lines > 2:
            return self._with_images(self._decode(line, Message))
        return None

    def _take_image(self, line: bytearray) -> None:
        try:
            data = base64.b64decode(memoryview(line)[len(_IMAGE) :], validate=True)
        except binascii.Error as error:
            raise invalid("data", f"is damaged in line {self._num_lines}: {error}") from error
        self._images.append(Image(data=data, place=f"data's line {self._num_lines}"))
        if len(self._images) > MAX_IMAGES or sum(len(image.data) for image in self._images) > self._max_line_size:
            raise invalid("data", "has a message with too many images, or too large ones (see --max-message-size)")

    def _with_images(self, message: Message) -> Message:
        """Only their places are taken from the record. The rest is found again from their files."""
        files, self._images = self._images, []
        if len(files) != len(message.images):
            raise invalid("data", f"is damaged: line {self._num_lines} does not follow as many images as it has")
        images = tuple(replace(file, at=image.at) for file, image in zip(files, message.images, strict=True))
        return replace(message, images=images) if images else message

    def _decode(self, line: bytearray, kind: type[records.Value]) -> records.Value:
        try:
            return records.decode(memoryview(line), kind)
        except (ValueError, RecursionError) as error:
            raise invalid("data", f"is damaged or malformed in line {self._num_lines}: {error!s:.200}") from error


def _check_first_line(line: bytearray) -> None:
    if not line.startswith(_NAME):
        raise _not_an_export(line)
    if (version := line.removeprefix(_NAME).decode(errors="replace")) not in ("1", str(VERSION)):
        raise invalid("data", f"has format {quoted(version)}, and this release reads up to {VERSION}: upgrade warmturn")


def _not_an_export(line: bytearray) -> RequestError:
    if line.startswith((b"\xff\xfe", b"\xfe\xff")):
        return invalid("data", "was converted to UTF-16, as PowerShell's > does: export it again with --output")
    return invalid("data", "is not an exported session" if line else "is empty")
