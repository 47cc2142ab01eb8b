"""Works out the bytes that each token stands for, from a tokenizer's decoder."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from warmturn_server.errors import StartupError
from warmturn_server.models.files import Json

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE_STEPS = {"Replace", "Metaspace", "ByteFallback", "Fuse", "Strip"}


@dataclass(frozen=True)
class Vocabulary:
    """The bytes of every token."""

    token_bytes: list[bytes]  # by id; empty for special tokens
    drops_leading_space: bool  # as SentencePiece does at the start of a text

    @classmethod
    def from_definition(cls, definition: Json, ids: dict[str, int]) -> "Vocabulary":
        """Builds it from the content of tokenizer.json, and the id of each token."""
        steps = {step["type"]: step for step in _flatten(definition.get("decoder"))}
        spell = _speller(set(steps))
        token_bytes = [b""] * (max(ids.values()) + 1)
        for token, token_id in ids.items():
            token_bytes[token_id] = spell(token)
        for added in definition.get("added_tokens", []):
            text = added["content"] if "ByteLevel" in steps else added["content"].replace("▁", " ")
            token_bytes[ids[added["content"]]] = b"" if added["special"] else text.encode()
        strips = "Strip" in steps and steps["Strip"]["start"] > 0
        prepends = "Metaspace" in steps and steps["Metaspace"].get("prepend_scheme") != "never"
        return cls(token_bytes, strips or prepends)


def _flatten(decoder: Json | None) -> Iterator[Json]:
    if decoder and decoder["type"] == "Sequence":
        for step in decoder["decoders"]:
            yield from _flatten(step)
    elif decoder:
        yield decoder


def _speller(steps: set[str]) -> Callable[[str], bytes]:
    if steps == {"ByteLevel"}:
        # Printable Latin-1 bytes stand for themselves, and the rest are numbered from U+0100.
        printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
        others = (byte for byte in range(256) if byte not in printable)
        table = {chr(byte): byte for byte in printable} | {chr(0x100 + n): byte for n, byte in enumerate(others)}
        return lambda token: bytes(map(table.__getitem__, token)) if table.keys() >= set(token) else token.encode()
    if steps and steps <= _SENTENCEPIECE_STEPS:

        def spell(token: str) -> bytes:
            byte = _BYTE_TOKEN.fullmatch(token) if "ByteFallback" in steps else None
            return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()

        return spell
    raise StartupError(
        f"tokenizer.json: the decoder {'+'.join(sorted(steps)) or 'null'} is not supported, "
        "only byte-level and SentencePiece-style ones"
    )
