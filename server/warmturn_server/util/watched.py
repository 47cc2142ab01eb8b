"""A value that is read from files, and again when they change."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from warmturn_server.errors import StartupError

log = logging.getLogger(__name__)

Value = TypeVar("Value")

_CHECK_SECONDS = 1


class Watched(Generic[Value]):
    """Parses files, and again when they change.

    Bad files raise at first. Later they leave the last good value in use, since a rotation may be half done.
    """

    def __init__(self, what: str, paths: Sequence[Path], parse: Callable[..., Value]) -> None:
        """`parse` takes the bytes of each file, and raises `StartupError`."""
        self._what = what
        self._paths = paths
        self._parse = parse
        self._contents = self._read()
        self._value = parse(*self._contents)
        self._checked_at = time.monotonic()
        self._complaint = ""

    def get(self) -> Value:
        """Returns the current value, checking the files at most once a second."""
        if (now := time.monotonic()) - self._checked_at > _CHECK_SECONDS:
            self._checked_at = now
            try:
                if (contents := self._read()) != self._contents:
                    self._value, self._contents = self._parse(*contents), contents
                    log.info("reloaded the %s", self._what)
                self._complaint = ""
            except StartupError as error:
                if str(error) != self._complaint:
                    log.error("keeping the old %s: %s", self._what, error)
                self._complaint = str(error)
        return self._value

    def _read(self) -> list[bytes]:
        try:
            return [path.read_bytes() for path in self._paths]
        except OSError as error:
            raise StartupError(f"cannot read {error.filename}: {error.strerror}") from error
