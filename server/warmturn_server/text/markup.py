"""The tags with which models set reasoning and tool calls apart, and each family's tags for reasoning."""

import re
from collections.abc import Collection
from dataclasses import dataclass

# What may be a token of its own.
TAG = re.compile(r"(<[^<>]+>|\[/?[A-Z_]+\])")


class Markup(str):
    """Text that the server wrote, in which a control token's spelling does stand for that token."""


@dataclass(frozen=True)
class ReasoningFormat:
    """How a model writes its reasoning."""

    opening: str
    closing: str
    gap: str = ""  # between the closing and what follows
    answer_prefix: str = ""
    framing: tuple[str, ...] = ()  # other markers, which are no part of the reply


THINK = ReasoningFormat("<think>", "</think>", gap="\n\n")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")
GEMMA_THOUGHT = ReasoningFormat("<|channel>thought", "<channel|>")
HARMONY_ANALYSIS = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    gap="<|start|>assistant",
    answer_prefix="<|channel|>final<|message|>",
    framing=(
        *("<|start|>assistant", "<|end|>", "<|call|>", "<|channel|>commentary<|message|>"),
        *(f"<|channel|>final{kind}<|message|>" for kind in ("", " json", " <|constrain|>json", "<|constrain|>json")),
    ),
)
_REASONING_FORMATS = HARMONY_ANALYSIS, GEMMA_THOUGHT, MISTRAL_THINK, THINK


def detect_reasoning(template: str, control_tokens: Collection[str]) -> ReasoningFormat | None:
    """Returns the format whose tags the chat template has, or else the tokenizer."""
    for source in (template, control_tokens):
        for candidate in _REASONING_FORMATS:
            if all(tag in source for tag in TAG.findall(candidate.opening)) or (
                candidate is THINK and THINK.closing in source
            ):
                return candidate
    return None
