"""Shows a model's words, and a turn's figures, to a person."""

import re
import sys

from warmturn.types import Finish, FinishReason

# Everything that a terminal would obey, but for tab and newline.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
CUT_SHORT = {
    FinishReason.MAX_TOKENS: "cut short at the token limit (--max-tokens)",
    FinishReason.CONTEXT_FULL: "cut short because the model's context is full",
}


def harmless(text: str) -> str:
    return _CONTROLS.sub("", text)


def write(text: str) -> None:
    """Exact for a pipe, and harmless for a terminal."""
    sys.stdout.buffer.write((harmless(text) if sys.stdout.isatty() else text).encode())
    sys.stdout.buffer.flush()


def summary(finish: Finish) -> str:
    usage, speed = finish.usage, finish.tokens_per_second
    parts = [
        f"{usage.generated_token_count} tokens" + (f", {speed:.1f} tokens/s" if speed else ""),
        f"first after {finish.timings.queue + finish.timings.prefill:.2f} s",
        f"{usage.cached_token_count} of {usage.prompt_token_count} prompt tokens cached",
    ]
    return "; ".join(parts + ([CUT_SHORT[finish.reason]] if finish.reason in CUT_SHORT else []))
