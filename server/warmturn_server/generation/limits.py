"""The limits on what a request may hold, and their checks."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from warmturn_server.errors import invalid, quoted

MAX_ID_LENGTH = 128
LONGEST_SECONDS = 100 * 365 * 86400  # of a ttl, or of any duration in an option
MAX_TOOLS = 128
MAX_LABELS, MAX_LABEL_KEY_LENGTH, MAX_LABEL_VALUE_LENGTH = 32, 128, 1024
MAX_METADATA_VALUE_LENGTH = 16_384
MAX_EMBED_TEXTS = 2048
MAX_IMAGES, MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_ASPECT_RATIO = 500, 20 << 20, 1 << 26, 200
ROOM_FOR_IMAGES = 32 << 20  # the largest image in base64, and text
DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000
# A page closes early at this size, to stay under the 4 MiB that gRPC clients accept by default.
MAX_PAGE_BYTES = 1 << 20

# An id must be able to stand in a header, a log line and a file name.
_SESSION_ID = re.compile(rf"(?!\.)[A-Za-z0-9_.:@-]{{1,{MAX_ID_LENGTH}}}")


@dataclass(frozen=True)
class Limits:
    """The limits that the server's options set."""

    max_message_size: int = 4 << 20  # bytes in one request
    room_for_images: int = 0  # a request may grow to this size by its images
    max_sessions: int = 1_000_000
    max_stop_strings: int = 64
    max_stop_length: int = 1024  # characters
    max_bias_entries: int = 4096
    max_grammar_size: int = 256 << 10  # bytes in a schema, a regex, all choices, all tools or the template options
    max_session_size: int = 256 << 20  # bytes in the store
    max_import_size: int | None = None  # bytes in an imported transcript, besides `max_session_size`
    max_bytes_in_flight: int = 64 << 20  # of one tenant's large requests and responses
    # A tenant's own quotas, if it has them.
    max_sessions_of: Callable[[str], int | None] = lambda tenant: None
    max_stored_bytes_of: Callable[[str], int | None] = lambda tenant: None
    models_of: Callable[[str], Collection[str] | None] = lambda tenant: None

    @property
    def max_request_size(self) -> int:
        """The bytes that a request may have, with its images."""
        return max(self.max_message_size, self.room_for_images)

    @property
    def max_json_values(self) -> int:
        """How many keys and values an HTTP body may have. A token id takes about six bytes."""
        return max(self.max_message_size, Limits.max_message_size) // 4

    @property
    def max_json_containers(self) -> int:
        """How many arrays and objects an HTTP body may have. The shortest message takes about 32 bytes."""
        return self.max_json_values // 8


def check_count(field: str, count: int, unit: str, maximum: int, flag: str = "") -> None:
    """Raises if a field has more than `maximum` of something. `flag` names the option that sets the limit."""
    if count > maximum:
        raise invalid(field, f"has {count} {unit}, and the server's limit is {maximum}" + (flag and f" ({flag})"))


def is_session_id(text: str) -> bool:
    """Returns whether a session could have this id."""
    return bool(_SESSION_ID.fullmatch(text))


def check_session_id(field: str, session_id: str) -> None:
    """Raises unless the id is safe in a header, a log line and a file name."""
    if not is_session_id(session_id):
        rule = f"up to {MAX_ID_LENGTH} ASCII letters, digits and -_.:@, not starting with a dot"
        raise invalid(field, f"must be {rule}, not {quoted(session_id)}")


def check_ttl(seconds: float) -> float:
    """Returns a ttl, once its range is checked."""
    if not 0 <= seconds <= LONGEST_SECONDS:
        raise invalid("ttl", f"must be from 0, which is forever, to 100 years, not {seconds:g} seconds")
    return seconds


def check_labels(
    labels: Mapping[str, str], field: str = "labels", longest: int = MAX_LABEL_VALUE_LENGTH
) -> dict[str, str]:
    """Returns a copy of labels, once their number and lengths are checked."""
    check_count(field, len(labels), "entries", MAX_LABELS)
    for key, value in labels.items():
        if not 0 < len(key) <= MAX_LABEL_KEY_LENGTH:
            raise invalid(field, f"must have keys of 1 to {MAX_LABEL_KEY_LENGTH} characters, not {quoted(key)}")
        check_count(field, len(value), f"characters in the value of {quoted(key)}", longest)
    return dict(labels)


def check_metadata(metadata: Mapping[str, str] | None, field: str) -> dict[str, str] | None:
    """Returns a copy of a message's metadata, or None if it has none. Its values may be longer than a label's."""
    return check_labels(metadata, field, MAX_METADATA_VALUE_LENGTH) if metadata else None
