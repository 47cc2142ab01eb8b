"""Sizes the prompt chunks that share a step with running replies, so that those keep flowing."""

# How many plain decoding steps a chunk may cost.
_STEPS_PER_CHUNK = 5
# Smaller chunks would spend most of their time reading the weights.
_SMALLEST_CHUNK = 16


class Pacer:
    def __init__(self) -> None:
        self._decode_seconds = 0.0
        self._token_seconds = 0.0  # grows along a prompt, with its attention

    def chunk(self, most: int) -> int:
        is_known = self._decode_seconds and self._token_seconds
        affordable = int(_STEPS_PER_CHUNK * self._decode_seconds / self._token_seconds) if is_known else 0
        return min(most, max(affordable, _SMALLEST_CHUNK))

    def observe(self, num_decoding: int, num_prompt_tokens: int, seconds: float) -> None:
        if not num_prompt_tokens:
            self._decode_seconds = _blend(self._decode_seconds, seconds)
        elif num_prompt_tokens >= _SMALLEST_CHUNK:
            own = max(seconds - self._decode_seconds, seconds / 2) if num_decoding else seconds
            self._token_seconds = _blend(self._token_seconds, own / num_prompt_tokens)


def _blend(old: float, new: float) -> float:
    """One slow step, when the thread lost its core, moves it little."""
    return old + (min(new, 2 * old) - old) / 4 if old else new
