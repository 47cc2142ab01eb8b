"""A tokenizer that tells a template's control tokens from the same characters in someone's text."""

import json
import math
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from os.path import commonprefix
from pathlib import Path

import tokenizers

from warmturn_server.errors import StartupError, invalid
from warmturn_server.models.files import Json, read_json
from warmturn_server.text.vocabulary import Vocabulary
from warmturn_server.util.fair_pool import checkpoint

# Added tokens of only letters, digits and spaces extend the vocabulary; they control nothing.
_PLAIN_WORD = re.compile(r"(?:[^\W_]|[\s▁])+")
_CACHED_WORDS = 1000
# Tokenizing takes up to 250 bytes of memory for each byte of text and cannot be stopped, so long text goes in windows.
_WINDOW_BYTES = 16 << 10
_LARGEST_WINDOW = 256 << 10  # characters
_SEAM_MARGIN = 512  # characters on both sides of a seam that both windows see


class TooManyTokensError(Exception):
    """A text has at least `count` tokens. The rest of it was not tokenized."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.count = count


class Tokenizer:
    """Wraps a Hugging Face tokenizer so that only a template can write a control token.

    Control tokens get secret aliases, so their usual spelling is ordinary text to the inner tokenizer. A prompt is
    still encoded in one piece, which keeps every rule that looks across a boundary.
    """

    def __init__(self, definition: Json) -> None:
        original = tokenizers.Tokenizer.from_str(json.dumps(definition))
        self.vocabulary = Vocabulary.from_definition(definition, original.get_vocab())
        added = original.get_added_tokens_decoder()
        self.control_ids = {
            token.content: token_id
            for token_id, token in added.items()
            if token.special or not _PLAIN_WORD.fullmatch(token.content)
        }
        self.control_spellings = {token_id: text for text, token_id in self.control_ids.items()}
        self.control_pattern = re.compile(_longest_of(sorted(self.control_ids)) or "(?!)")
        self.longest_token = max(map(len, [*self.vocabulary.token_bytes, *self.control_ids]))

        # What the tokenizer itself puts before a text, such as BOS. Chat templates write their own.
        original.no_padding()
        sample = original.encode("a")
        marked = zip(sample.ids, sample.sequence_ids, strict=True)
        self.start_ids = [token_id for token_id, _ in takewhile(lambda pair: pair[1] is None, marked)]

        secret = secrets.token_hex(12)
        self._aliases = {text: f"<{secret}:{token_id}>" for text, token_id in self.control_ids.items()}
        aliased = [self._alias(token) for token in definition.get("added_tokens", [])]
        self._inner = tokenizers.Tokenizer.from_str(
            json.dumps(
                {**definition, "added_tokens": aliased, "post_processor": None}  # which may trim the offsets
            )
        )
        self._inner.no_truncation()
        self._inner.no_padding()
        # Each thread keeps its own cache of words, and at the usual size they take up to 14 MB each.
        if resize_cache := getattr(self._inner.model, "_resize_cache", None):
            resize_cache(_CACHED_WORDS)
        self._true_ids = {
            self._inner.token_to_id(self._aliases.get(token.content, token.content)): token_id
            for token_id, token in added.items()
        }

    @classmethod
    def read(cls, folder: Path) -> "Tokenizer":
        """Loads a folder's tokenizer.json."""
        path = folder / "tokenizer.json"
        definition, config = read_json(path), read_json(folder / "tokenizer_config.json", optional=True)
        try:
            return cls(_with_listed_tokens(definition, config.get("added_tokens_decoder") or {}))
        except StartupError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise StartupError(f"{path} is not a usable tokenizer: {error}") from error

    def encode(self, pieces: Sequence[str], most: float = math.inf) -> list[int]:
        """Encodes `pieces`, which alternate between plain text and one control token, starting with text.

        Raises `TooManyTokensError` if it passes `most` tokens while there is text left.
        """
        token_ids: list[int] = []
        for part in self.encode_in_parts(pieces, most):
            token_ids += part
            checkpoint()
        return token_ids

    def encode_in_parts(self, pieces: Sequence[str], most: float = math.inf) -> Iterator[list[int]]:
        """Yields the tokens of `encode`, a window of text at a time.

        Windows overlap, and are joined where both have the same tokens at the same place. That gives the tokens of
        the whole text, since a sequence is the BPE encoding of its text if each pair of neighbours is.
        """
        text = "".join(self._aliases[piece] if index % 2 else piece for index, piece in enumerate(pieces))
        if len(text) <= _window_length(text, 0):
            # The batch forms release the GIL.
            yield self._with_true_ids(self._inner.encode_batch_fast([text], add_special_tokens=False)[0].ids)
            return
        window, first, count = self._window(text, 0), 0, 0
        while window.end < len(text):
            seam = window.end - _SEAM_MARGIN
            following = self._window(text, window.word_start(seam - _SEAM_MARGIN))
            (last, tokens), (next_first, next_tokens) = window.tokens_at(seam), following.tokens_at(seam)
            if not tokens or tokens != next_tokens or last < first:
                window = self._widened(text, window, first)
                continue
            if (count := count + last - first) > most:
                raise TooManyTokensError(count)
            yield self._with_true_ids(window.ids[first:last])
            window, first = following, next_first
        yield self._with_true_ids(window.ids[first:])

    def split_marked_up(self, text: str) -> list[str]:
        """Returns the pieces of a text in which a control token's spelling does stand for that token."""
        return re.split(f"({self.control_pattern.pattern})", text)

    def encode_continuation(self, text: str) -> list[int]:
        """Encodes text without the space that a SentencePiece tokenizer puts before it."""
        if not self.vocabulary.drops_leading_space:
            return self.encode([text])
        return self.encode(["\n" + text])[len(self.encode(["\n"])) :]

    def spell(self, token_id: int) -> bytes:
        """Returns a token's bytes. A special token gives its spelling."""
        return self.vocabulary.token_bytes[token_id] or self.control_spellings.get(token_id, "").encode()

    def decode(self, token_ids: Sequence[int], *, include_special: bool = False) -> str:
        """Returns the text of tokens. Bytes that are not UTF-8 become U+FFFD."""
        spell, data = self.spell if include_special else self.vocabulary.token_bytes.__getitem__, bytearray()
        for start in range(0, len(token_ids), 4096):  # a join takes 80 bytes for each of its parts
            data += b"".join(map(spell, token_ids[start : start + 4096]))
            checkpoint()
        return (data.removeprefix(b" ") if self.vocabulary.drops_leading_space else data).decode(errors="replace")

    def _with_true_ids(self, token_ids: list[int]) -> list[int]:
        return list(map(self._true_ids.get, token_ids, token_ids))

    def _window(self, text: str, start: int, length: int = 0) -> "_Window":
        length = length or _window_length(text, start)
        # A line break takes the space that SentencePiece puts before a text.
        prefix = "\n" if start and self.vocabulary.drops_leading_space else ""
        (encoding,) = self._inner.encode_batch([prefix + text[start : start + length]], add_special_tokens=False)
        return _Window(encoding, encoding.ids, start, start + length, start - len(prefix))

    def _widened(self, text: str, window: "_Window", num_final: int) -> "_Window":
        """Doubles a window that ends in a run whose tokens depend on all of it, such as a stack of accents."""
        if (length := 2 * (window.end - window.start)) <= _LARGEST_WINDOW:
            wider = self._window(text, window.start, length)
            if wider.ids[:num_final] == window.ids[:num_final]:
                return wider
        raise invalid("text", f"has a run of over {_LARGEST_WINDOW // 2} characters that the tokenizer cannot split")

    def _alias(self, token: Json) -> Json:
        alias = self._aliases.get(token["content"])
        return {**token, "content": alias, "normalized": False} if alias else token


def _longest_of(texts: Sequence[str]) -> str:
    """Returns a pattern that matches the longest of the sorted `texts`.

    Common prefixes are factored out. `re` tries alternatives one by one with the GIL held, and Gemma has thousands.
    """
    branches = []
    for _, group in groupby(filter(None, texts), lambda text: text[0]):
        prefix = commonprefix(own := list(group))  # noqa: RUF071  (they are no paths)
        branches.append(re.escape(prefix) + _longest_of([text[len(prefix) :] for text in own]))
    return f"(?:{'|'.join(branches)})" + "?" * ("" in texts) if branches else ""


def _with_listed_tokens(definition: Json, listed: Json) -> Json:
    """Adds the tokens that only tokenizer_config.json has, in the order of their ids, as transformers does."""
    known = {token["content"] for token in definition.get("added_tokens", [])}
    if not (missing := [listed[key] for key in sorted(listed, key=int) if listed[key]["content"] not in known]):
        return definition
    tokenizer, flags = (
        tokenizers.Tokenizer.from_str(json.dumps(definition)),
        ("lstrip", "rstrip", "normalized", "special"),
    )
    for token in missing:
        tokenizer.add_tokens([tokenizers.AddedToken(token["content"], **{k: token[k] for k in flags if k in token})])
    return dict(json.loads(tokenizer.to_str()))


def _window_length(text: str, start: int) -> int:
    """Returns about how many characters from `start` on make a window's bytes."""
    sample = text[start : start + _WINDOW_BYTES]
    return _WINDOW_BYTES if sample.isascii() else _WINDOW_BYTES * len(sample) // len(sample.encode(errors="replace"))


@dataclass(frozen=True)
class _Window:
    """The tokens of the characters from `start` to `end` of a text. Positions are in the whole text."""

    encoding: tokenizers.Encoding
    ids: list[int]
    start: int
    end: int
    origin: int  # the position of the encoding's offset 0

    def word_start(self, position: int) -> int:
        """Returns where the word at a position starts, or if the word is very long, where the token does."""
        if (index := self._index_at(position)) is None:
            return position
        word = self.encoding.word_to_chars(self.encoding.token_to_word(index) or 0)
        start = self.origin + word[0] if word else 0
        return start if position - start < 4 * _SEAM_MARGIN else self._span(index)[0]

    def tokens_at(self, position: int) -> tuple[int, list[tuple[int, tuple[int, int]]]]:
        """Returns the index of the token at a position, and that token's and the next one's ids and spans."""
        if (index := self._index_at(position)) is None:
            return 0, []
        return index, [(token_id, self._span(at)) for at, token_id in enumerate(self.ids[index : index + 2], index)]

    def _index_at(self, position: int) -> int | None:
        # A normalizer may leave characters that belong to no token.
        indices = (self.encoding.char_to_token(at - self.origin) for at in range(position, position + 8))
        return next((index for index in indices if index is not None), None)

    def _span(self, index: int) -> tuple[int, int]:
        start, end = self.encoding.token_to_chars(index) or (0, 0)
        return self.origin + start, self.origin + end
