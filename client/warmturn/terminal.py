"""Shows a model's words, and a turn's figures, to a person."""

import json
import queue
import re
import sys
import threading
from collections.abc import Iterable, Iterator

from warmturn.types import CacheSource, Finish, FinishReason, Message, Token

# Everything that a terminal would obey, but for tab and newline.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# These reorder the text around them, so that it reads as something else.
_BIDI_CONTROLS = re.compile(r"[\u202a-\u202e\u2066-\u2069]")
_CUT_SHORT = {
    FinishReason.MAX_TOKENS: "cut short at the token limit (--max-tokens)",
    FinishReason.CONTEXT_FULL: "cut short because the model's context is full",
    FinishReason.CANCELLED: "stopped by another caller",
}

_SOURCES = {
    CacheSource.SHARED: " (shared)",
    CacheSource.HOST: " (in host memory)",
    CacheSource.DISK: " (on disk)",
    CacheSource.REMOTE: " (from another replica)",
}


def harmless(text: str) -> str:
    """Removes control characters, and escapes those that change the direction of text."""
    return _BIDI_CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", _CONTROLS.sub("", text))


def write(text: str) -> None:
    """Writes text, without control characters if the output is a terminal."""
    sys.stdout.buffer.write((harmless(text) if sys.stdout.isatty() else text).encode())
    sys.stdout.buffer.flush()


def interruptible(tokens: Iterable[Token]) -> Iterator[Token]:
    """Yields what another thread reads, since a signal's exception inside gRPC's wait can break the stream's lock."""
    events: queue.SimpleQueue[Token | Exception | None] = queue.SimpleQueue()

    def read() -> None:
        try:
            for token in tokens:
                events.put(token)
            events.put(None)
        except Exception as error:
            events.put(error)

    threading.Thread(target=read, daemon=True).start()
    while (event := events.get()) is not None:
        if isinstance(event, Exception):
            raise event
        yield event


def transcribe(message: Message) -> str:
    calls = [f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in message.tool_calls]
    reasoning = [f"(thinking: {message.reasoning.strip()})"] if message.reasoning else []
    text = "".join(part if isinstance(part, str) else "[image] " for part in message.parts)
    return f"{message.role}> " + "\n".join(filter(None, [*reasoning, text or message.text, *calls]))


def summary(finish: Finish) -> str:
    usage, speed = finish.usage, finish.tokens_per_second
    parts = [
        f"{usage.generated_token_count} tokens" + (f", {speed:.1f} tokens/s" if speed else ""),
        f"first after {finish.timings.queue + finish.timings.prefill:.2f} s",
        f"{usage.cached_token_count} of {usage.prompt_token_count} prompt tokens cached"
        + _SOURCES.get(finish.cache_source, ""),
    ]
    return "; ".join(parts + warnings(finish))


def warnings(finish: Finish) -> list[str]:
    omitted = finish.omitted_message_count
    notes = [_CUT_SHORT.get(finish.reason), f"the oldest {omitted} messages were left out" if omitted else None]
    return [note for note in notes if note]
