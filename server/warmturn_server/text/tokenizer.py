"""A tokenizer that tells a template's control tokens from the same characters in someone's text."""

import json
import re
import secrets
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import tokenizers

from warmturn_server.errors import StartupError
from warmturn_server.models.files import Json, read_json
from warmturn_server.text.vocabulary import Vocabulary

# Added tokens of only letters, digits and spaces extend the vocabulary; they control nothing.
_PLAIN_WORD = re.compile(r"(?:[^\W_]|[\s▁])+")
_CACHED_WORDS = 1000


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
        longest_first = sorted(self.control_ids, key=len, reverse=True)
        self.control_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.longest_token = max(map(len, [*self.vocabulary.token_bytes, *self.control_ids]))

        # What the tokenizer itself puts before a text, such as BOS. Chat templates write their own.
        original.no_padding()
        sample = original.encode("a")
        marked = zip(sample.ids, sample.sequence_ids, strict=True)
        self.start_ids = [token_id for token_id, _ in takewhile(lambda pair: pair[1] is None, marked)]

        secret = secrets.token_hex(12)
        self._aliases = {text: f"<{secret}:{token_id}>" for text, token_id in self.control_ids.items()}
        aliased = [self._alias(token) for token in definition.get("added_tokens", [])]
        self._inner = tokenizers.Tokenizer.from_str(json.dumps({**definition, "added_tokens": aliased}))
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
        definition = read_json(path)
        try:
            return cls(definition)
        except StartupError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise StartupError(f"{path} is not a usable tokenizer: {error}") from error

    def encode(self, pieces: Sequence[str]) -> list[int]:
        """Encodes `pieces`, which alternate between plain text and one control token, starting with text."""
        text = "".join(self._aliases[piece] if index % 2 else piece for index, piece in enumerate(pieces))
        # The batch form releases the GIL.
        (encoding,) = self._inner.encode_batch_fast([text], add_special_tokens=False)
        return [self._true_ids.get(token_id, token_id) for token_id in encoding.ids]

    def encode_marked_up(self, text: str) -> list[int]:
        """Encodes text in which a control token's spelling does stand for that token."""
        return self.encode(re.split(f"({self.control_pattern.pattern})", text))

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
        data = b"".join(map(self.spell if include_special else self.vocabulary.token_bytes.__getitem__, token_ids))
        return (data.removeprefix(b" ") if self.vocabulary.drops_leading_space else data).decode(errors="replace")

    def _alias(self, token: Json) -> Json:
        alias = self._aliases.get(token["content"])
        return {**token, "content": alias, "normalized": False} if alias else token
