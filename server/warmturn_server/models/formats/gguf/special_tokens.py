"""Finds a GGUF vocabulary's control tokens and end tokens, which files often mark wrongly or not at all."""

import re
from collections.abc import Collection, Sequence

from gguf.constants import TokenType

# A file names one to three end tokens, where generation_config.json may have had more. llama.cpp goes by spelling too.
_END_SPELLINGS = {
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "<\uff5cend▁of▁sentence\uff5c>", "<EOT>", "▁<EOT>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<turn|>"),
    *("<|return|>", "<|call|>", "<|tool_response>"),
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),  # these end an infill
}
_MARKER = re.compile(r"</?[^\s<>]{2,}>|\[/?[A-Z_]{3,}\]")


def corrected_types(
    tokens: Sequence[str], types: Sequence[float], merges: Sequence[list[str]], named: Collection[int], templates: str
) -> list[float]:
    """Returns the tokens' types, with the markers that a conversion left NORMAL as added tokens again.

    Such a marker is a token that no merge makes, so that nothing could ever be tokenized to it. Those that are
    `named` by the file, or spelled like an end or as `<|...|>`, become control tokens. The others must be in the
    `templates`, and keep their text.
    """
    corrected, merged = list(types), set(map("".join, merges))
    for token_id, token in enumerate(tokens):
        if types[token_id] == TokenType.NORMAL and token not in merged and _MARKER.fullmatch(token):
            if token_id in named or token in _END_SPELLINGS or (token.startswith("<|") and token.endswith("|>")):
                corrected[token_id] = TokenType.CONTROL
            elif token in templates:
                corrected[token_id] = TokenType.USER_DEFINED
    return corrected


def end_ids(tokens: Sequence[str], types: Sequence[float]) -> list[int]:
    """Returns the tokens whose spelling says that they end a text or a turn."""
    # In Harmony, <|end|> ends only one message of a reply.
    spellings = _END_SPELLINGS - {"<|end|>"} if "<|return|>" in tokens else _END_SPELLINGS
    return [
        token_id
        for token_id, (token, kind) in enumerate(zip(tokens, types, strict=False))
        if (token in spellings and kind in (TokenType.CONTROL, TokenType.USER_DEFINED))
        or (token == "</s>" and kind == TokenType.CONTROL)  # in other vocabularies it is an HTML tag
    ]
