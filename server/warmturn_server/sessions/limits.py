"""How much callers may ask for."""

from dataclasses import dataclass

MAX_ID_LENGTH = 128
DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000
# A page closes early at this size, to stay under the 4 MiB that gRPC clients accept by default.
MAX_PAGE_BYTES = 1 << 20


@dataclass(frozen=True)
class Limits:
    max_message_size: int = 4 << 20  # bytes in one request
    max_sessions: int = 100_000
    max_stop_strings: int = 64
    max_stop_length: int = 1024  # characters
    max_bias_entries: int = 4096
