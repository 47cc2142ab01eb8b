"""Builds the grammar that a reply must match, and the parser that finds its reasoning and tool calls."""

from collections.abc import Sequence
from enum import Enum, auto

from warmturn_server.errors import invalid, quoted
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.settings import TOOL_MODES, Settings
from warmturn_server.models.files import Json
from warmturn_server.text import json_text
from warmturn_server.text.grammar.lark import Grammar, literal
from warmturn_server.text.messages import Tool
from warmturn_server.text.reply import END_THINK, GAP_AFTER_REASONING, THINK, ReplyParser
from warmturn_server.text.tools.syntax import WHOLE_OBJECT_KEYWORDS

_TAIL_TOKENS = 16  # enough for a tag, spelled byte by byte, and the whitespace after it


class _Reasoning(Enum):
    """Whether the prompt leaves the model before, inside or after its reasoning."""

    MAY_START = auto()
    OPEN = auto()
    CLOSED = auto()


class ReplyForm:
    """The form of one reply, given its settings, its tools and the end of its prompt."""

    def __init__(
        self, model: ChatModel, settings: Settings, tools: Sequence[Tool], prompt_ids: Sequence[int] = ()
    ) -> None:
        self._model = model
        self._settings = settings
        choice = settings.tool_choice or "auto"
        self._forces_call = choice not in ("auto", "none")
        self._allows_several = choice in TOOL_MODES
        self._tools = {i: tool for i, tool in enumerate(tools) if choice in ("auto", "required", tool.name)}
        if self._forces_call and not self._tools:
            raise invalid("settings.tool_choice", f"is {quoted(choice)}, but no such tool is declared")
        self._format = model.tool_support.require() if tools else None
        tail = model.tokenizer.decode(prompt_ids[-_TAIL_TOKENS:], include_special=True).rstrip()
        self._reasoning = _Reasoning.OPEN if tail.endswith(THINK) else _Reasoning.MAY_START
        if tail.endswith(END_THINK) or not (self._reasoning is _Reasoning.OPEN or model.can_reason):
            self._reasoning = _Reasoning.CLOSED
        self.grammar = self._grammar()
        if self.grammar and settings.ignore_eos:
            raise invalid("settings.ignore_eos", f"cannot go with {self.grammar.field}, which ends the reply")

    @property
    def banned_token(self) -> int | None:
        """The token that opens a tool call, if there are tools but none may be called."""
        return self._model.tokenizer.control_ids.get(self._format.opening) if self._format and not self._tools else None

    def parser(self) -> ReplyParser:
        """Returns a new parser for the reply."""
        return ReplyParser(
            self._format if self._tools else None,
            {tool.name for tool in self._tools.values()},
            separates_reasoning=bool(self._settings.separate_reasoning),
            starts_in_reasoning=self._reasoning is _Reasoning.OPEN,
            is_constrained=self.grammar is not None,
        )

    def _grammar(self) -> Grammar | None:
        constraint = self._settings.constraint
        if not (constraint or self._forces_call):
            return None
        field = f"settings.{'tool_choice' if self._forces_call else constraint}"
        grammar = Grammar(self._model.tokenizer.control_ids, field)
        options = [] if self._forces_call else [self._answer_rule(grammar, field)]
        if self._format and self._tools:
            calls = []
            for index, tool in self._tools.items():
                calls.append(self._format.call_rule(grammar, tool.name, _arguments(tool), f"tools[{index}].parameters"))
            call = grammar.rule(" | ".join(calls))
            options.append(self._format.calls_rule(grammar, call, several=self._allows_several))
        grammar.rule(f"{self._reasoning_rule(grammar)} ({' | '.join(options)})", name="start")
        return grammar

    def _answer_rule(self, grammar: Grammar, field: str) -> str:
        if self._settings.json_schema:
            return grammar.schema(json_text.read_object(field, self._settings.json_schema), field)
        if self._settings.regex:
            return grammar.regex(self._settings.regex, field)
        return grammar.choices(self._settings.choices or (), field)

    def _reasoning_rule(self, grammar: Grammar) -> str:
        """Allows reasoning before the answer only if it is separated, since it would spoil the answer's form."""
        if not self._settings.separate_reasoning or self._reasoning is _Reasoning.CLOSED:
            return ""
        rest = f"{grammar.text_through(END_THINK)} {literal(GAP_AFTER_REASONING)}"
        return rest if self._reasoning is _Reasoning.OPEN else f"({grammar.marker(THINK)} {rest})?"


def _arguments(tool: Tool) -> Json:
    """Returns a tool's schema. A plain list of properties allows no others, as the function would refuse them."""
    schema = {"type": "object", **json_text.parse(tool.schema)}
    properties, required = schema.get("properties"), schema.get("required", [])
    is_plain = isinstance(properties, dict) and isinstance(required, list) and not WHOLE_OBJECT_KEYWORDS & schema.keys()
    is_complete = is_plain and all(isinstance(name, str) and name in schema["properties"] for name in required)
    return {"additionalProperties": False, **schema} if is_complete else schema
