"""Builds the grammar that a reply must match, and the parser that finds its reasoning and tool calls."""

from collections.abc import Sequence
from enum import Enum, auto

from warmturn_server.errors import invalid, quoted
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.settings import TOOL_MODES, Settings
from warmturn_server.models.files import Json
from warmturn_server.text import json_text
from warmturn_server.text.grammar.lark import Grammar
from warmturn_server.text.grammar.schema import Schema
from warmturn_server.text.markup import THINK
from warmturn_server.text.messages import Message, Tool
from warmturn_server.text.reply import ReplyParser
from warmturn_server.text.tools import forcing

_TAIL_TOKENS = 32  # enough for a tag, spelled byte by byte, and the whitespace after it
_MAX_UNENFORCED = 100


class _Reasoning(Enum):
    """Whether the prompt leaves the model before, inside or after its reasoning."""

    MAY_START = auto()
    OPEN = auto()
    CLOSED = auto()


class ReplyForm:
    """The form of one reply, given its settings, its tools and the end of its prompt."""

    def __init__(
        self,
        model: ChatModel,
        settings: Settings,
        tools: Sequence[Tool],
        prompt_ids: Sequence[int] = (),
        *,
        is_chat: bool = True,
        continued: Message | None = None,
    ) -> None:
        """`continued` is the reply's beginning, with which the prompt ends."""
        self._model = model
        self._settings = settings
        choice = settings.tool_choice or "auto"
        self._forces_call = choice not in ("auto", "none")
        self._allows_several = choice in TOOL_MODES and not settings.single_tool_call
        self._tools = {i: tool for i, tool in enumerate(tools) if choice in ("auto", "required", tool.name)}
        if self._forces_call and not self._tools:
            raise invalid("settings.tool_choice", f"is {quoted(choice)}, but no such tool is declared")
        self._format = model.tool_support.require() if self._tools else model.tool_support.format if tools else None
        self._tags = tags = (is_chat and model.reasoning) or THINK
        # Other tags than <think> are special tokens, which no reader wants and which could not go back into a prompt.
        wish = settings.separate_reasoning
        self._separates = tags.opening != THINK.opening if wish is None else wish
        tail = model.tokenizer.decode(prompt_ids[-_TAIL_TOKENS:], include_special=True)
        self._reasoning = _Reasoning.OPEN if tail.rstrip().endswith(tags.opening) else _Reasoning.MAY_START
        if tail.rstrip().endswith(tags.closing) or not (self._reasoning is _Reasoning.OPEN or model.reasoning):
            self._reasoning = _Reasoning.CLOSED
        if continued:
            self._reasoning = _Reasoning.CLOSED
            if model.unfinished_reasoning(continued) is not None:
                self._reasoning, self._separates = _Reasoning.OPEN, not continued.text
        self._given_schemas = {tool.name: json_text.parse(tool.schema) for tool in self._tools.values()}
        self._schemas: list[Schema] = []
        self.grammar = self._grammar()
        shows_opening = is_chat and self._reasoning is _Reasoning.OPEN and not self._separates and not self.grammar
        self._opened_with = tail[tail.rfind(tags.opening) :] if shows_opening and not continued else ""
        if self.grammar and continued:
            raise invalid("continue_reply", f"cannot go with {self.grammar.field}, which applies to a whole reply")
        if self.grammar and settings.ignore_eos:
            raise invalid("settings.ignore_eos", f"cannot go with {self.grammar.field}, which ends the reply")

    @property
    def banned_token(self) -> int | None:
        """The token that opens a tool call, if there are tools but none may be called."""
        return self._model.tokenizer.control_ids.get(self._format.opening) if self._format and not self._tools else None

    @property
    def unenforced(self) -> tuple[str, ...]:
        """The schema keywords that the grammar leaves out."""
        return tuple(dict.fromkeys(item for schema in self._schemas for item in schema.unenforced))[:_MAX_UNENFORCED]

    def parser(self) -> ReplyParser:
        """Returns a new parser for the reply."""
        return ReplyParser(
            self._format if self._tools else None,
            self._given_schemas,
            self._tags,
            separates_reasoning=self._separates,
            prefix=self._opened_with,
            starts_in_reasoning=self._reasoning is _Reasoning.OPEN,
            is_constrained=self.grammar is not None,
        )

    def _grammar(self) -> Grammar | None:
        constraint = self._settings.constraint
        if not (constraint or self._forces_call):
            return None
        field = f"settings.{'tool_choice' if self._forces_call else constraint}"
        grammar = Grammar(self._model.tokenizer.control_ids, field)
        options = []
        if not self._forces_call:
            options.append(f"{grammar.markup(self._tags.answer_prefix)} {self._answer_rule(grammar, field)}")
        if self._format and self._tools:
            # A function would refuse arguments that its schema does not list.
            schemas = {
                tool.name: self._schema(
                    {"type": "object", **self._given_schemas[tool.name]}, f"tools[{index}].parameters", closes_top=True
                )
                for index, tool in self._tools.items()
            }
            options.append(forcing.calls_rule(grammar, self._format, schemas, several=self._allows_several))
        grammar.rule(f"{self._reasoning_rule(grammar)} ({' | '.join(options)})", name="start")
        return grammar

    def _schema(self, given: Json, field: str, *, closes_top: bool = False) -> Schema:
        self._schemas.append(Schema(given, field, is_strict=bool(self._settings.strict_schema), closes_top=closes_top))
        return self._schemas[-1]

    def _answer_rule(self, grammar: Grammar, field: str) -> str:
        if self._settings.json_schema:
            return grammar.schema(
                self._schema(json_text.read_object(field, self._settings.json_schema), field).json, field
            )
        if self._settings.regex:
            return grammar.regex(self._settings.regex, field)
        return grammar.choices(self._settings.choices or (), field)

    def _reasoning_rule(self, grammar: Grammar) -> str:
        """Allows reasoning before the answer only if it is separated, since it would spoil the answer's form."""
        if not self._separates or self._reasoning is _Reasoning.CLOSED:
            return ""
        rest = f"{grammar.text_through(self._tags.closing)} {grammar.markup(self._tags.gap)}"
        return rest if self._reasoning is _Reasoning.OPEN else f"({grammar.markup(self._tags.opening)} {rest})?"
