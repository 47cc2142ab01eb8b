"""How much callers may ask for."""

from dataclasses import dataclass

from warmturn_server.errors import invalid

MAX_ID_LENGTH = 128
MAX_TOOLS = 128
MAX_TOP_LOGPROBS = 20
MAX_EMBED_TEXTS = 2048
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
    max_grammar_size: int = 256 << 10  # bytes in a schema, a regex, all choices, all tools or the template options


def check_count(field: str, count: int, unit: str, maximum: int, flag: str = "") -> None:
    if count > maximum:
        raise invalid(field, f"has {count} {unit}, and the server's limit is {maximum}" + (flag and f" ({flag})"))
