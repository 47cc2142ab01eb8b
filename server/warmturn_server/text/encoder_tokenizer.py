"""Tokenizes the texts and pairs of texts that an encoder reads, with the special tokens around them."""

import json
from array import array
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import tokenizers

from warmturn_server.errors import StartupError
from warmturn_server.models.files import read_text
from warmturn_server.util.fair_pool import checkpoint

# A long text is read only as far as it could matter. Its last tokens there may be those of half a word.
_USUAL_CHARACTERS, _MOST_CHARACTERS, _SPARE_TOKENS = 8, 128, 64


class Pieces(NamedTuple):
    """A text's tokens, without special ones."""

    token_ids: Sequence[int]
    is_whole: bool


class EncoderTokenizer:
    """Text that spells a special token stays text. Any thread may call it."""

    def __init__(self, folder: Path, *, lowercases: bool = False) -> None:
        path = folder / "tokenizer.json"
        try:
            self._inner = inner = tokenizers.Tokenizer.from_str(_without_special_pieces(read_text(path)))
        except Exception as error:  # the library raises nothing narrower
            raise StartupError(f"{path} is not a usable tokenizer: {error}") from error
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = True
        self._lowercases = lowercases
        self.size: int = inner.get_vocab_size()
        single, pair = inner.encode("a"), inner.encode("a", "a")
        self.frames = {1: _frame(single), 2: _frame(pair)}  # the special tokens around one text, and around two
        self._has_second_type = bool(pair.type_ids[-1:] == [1])

    def pieces(self, text: str, most: int) -> Pieces:
        """Returns a text's tokens, or at least the first `most` if it has more."""
        for size in (_USUAL_CHARACTERS, _MOST_CHARACTERS):
            start = text[: size * (most + _SPARE_TOKENS)]
            (encoding,) = self._inner.encode_batch_fast(
                [start.lower() if self._lowercases else start], add_special_tokens=False
            )
            checkpoint()
            if len(start) == len(text) or len(encoding) > most + _SPARE_TOKENS:
                break
        return Pieces(array("i", encoding.ids), len(start) == len(text))

    def framed(self, *texts: Sequence[int]) -> tuple[Sequence[int], int]:
        """Returns one or two texts with their special tokens, and how many of the last have the second token type."""
        first, *others = self.frames[len(texts)]
        token_ids = array("i", first)
        for text, following in zip(texts, others, strict=True):
            token_ids.extend(text)
            token_ids.extend(following)
        return token_ids, (len(texts[-1]) + len(others[-1])) * (len(texts) == 2 and self._has_second_type)


def _without_special_pieces(text: str) -> str:
    """Hides the special tokens of a Unigram tokenizer, whose own pieces would match them in any text."""
    if "unk_id" not in (file := json.loads(text))["model"]:  # older files do not name their type
        return text
    special = {token["content"] for token in file.get("added_tokens", []) if token["special"]}
    # No text has a space left by then, so it cannot spell a piece that has one.
    file["model"]["vocab"] = [[" " * (piece in special) + piece, score] for piece, score in file["model"]["vocab"]]
    file["added_tokens"] = [token for token in file.get("added_tokens", []) if not token["special"]]
    return json.dumps(file)


def _frame(sample: tokenizers.Encoding) -> list[list[int]]:
    """Returns the special tokens before each text of a sample, and after the last."""
    frame: list[list[int]] = [[]]
    for owner, run in groupby(zip(sample.sequence_ids, sample.ids, strict=True), lambda pair: pair[0]):
        if owner is None:
            frame[-1] += [token_id for _, token_id in run]
        else:
            frame.append([])
    return frame
