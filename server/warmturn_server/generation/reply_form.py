"""Builds the grammar that a reply must match, and the parser that finds its reasoning and tool calls."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from enum import Enum, auto

from warmturn_server.errors import invalid, quoted
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.settings import TOOL_MODES, Settings
from warmturn_server.text import json_text
from warmturn_server.text.grammar.lark import Grammar
from warmturn_server.text.grammar.schema import Schema
from warmturn_server.text.markup import THINK
from warmturn_server.text.messages import RAW_KEY, Message, Tool, ToolCall
from warmturn_server.text.reply import ReplyParser
from warmturn_server.text.tools import forcing
from warmturn_server.text.tools.arguments import JsonArguments

_TAIL_TOKENS = 32  # enough for a tag, spelled byte by byte, and the whitespace after it
_MAX_UNENFORCED = 100
_JSON_FIELD = "settings.json_schema"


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
        self._tools = {
            f"tools[{index}].parameters": tool
            for index, tool in enumerate(tools)
            if choice in ("auto", "required", tool.name)
        }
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
        self._schemas: dict[str, Schema] = {}  # as the latest grammar has them, by their fields
        self.grammar = self._grammar()  # of the whole reply
        shows_opening = is_chat and self._reasoning is _Reasoning.OPEN and not self._separates and not self.grammar
        self._opened_with = tail[tail.rfind(tags.opening) :] if shows_opening and not continued else ""
        if self.grammar and continued:
            raise invalid("continue_reply", f"cannot go with {self.grammar.field}, which applies to a whole reply")
        for name in ("ignore_eos", "min_tokens"):
            if self.grammar and getattr(settings, name):
                raise invalid(f"settings.{name}", f"cannot go with {self.grammar.field}, which ends the reply")

    @property
    def banned_tokens(self) -> list[int]:
        """The token that opens a tool call, if there are tools but none may be called."""
        controls, opening = self._model.tokenizer.control_ids, self._format.opening if self._format else ""
        return [controls[opening]] if opening in controls and not self._tools else []

    @property
    def unenforced(self) -> tuple[str, ...]:
        """The schema keywords that the grammar of the whole reply leaves out."""
        schemas = self._schemas.values() if self.grammar else ()
        return tuple(dict.fromkeys(item for schema in schemas for item in schema.unenforced))[:_MAX_UNENFORCED]

    @property
    def tool_fields(self) -> Collection[str]:
        """The request's fields with the schemas of the tools that may be called."""
        return self._tools.keys()

    def call_grammar(self, free_fields: Collection[str]) -> Grammar:
        """Returns the grammar of a call that the model begins. Of the tools in `free_fields` it holds only names."""
        call_format = self._model.tool_support.require()
        # So that a call that would have been right without the grammar keeps its tokens.
        grammar = Grammar(self._model.tokenizer.control_ids, "tools", forces_tokens=False)
        # No schema is refused here, strict or not: what the grammar leaves out is checked in the finished call.
        schemas = (self._tool_schema(field, is_strict=False) for field in self._tools if field not in free_fields)
        self._schemas = {schema.field: schema for schema in schemas if forcing.can_spell(call_format, schema)}
        free_names = [tool.name for field, tool in self._tools.items() if field not in self._schemas]
        rule = forcing.chosen_calls_rule(
            grammar, call_format, self._held_tools(), free_names, several=self._allows_several
        )
        grammar.rule(rule, name="start")
        return grammar

    def unproven(
        self, reply: Message, held_calls: Collection[ToolCall] | None, *, is_whole: bool
    ) -> list[tuple[str, str, str]]:
        """Returns the field, schema and JSON text of each part of a reply that its grammar does not prove to fit.

        `held_calls` are those that the grammar held from start to end, or None for all. `is_whole` is false if a stop
        string cut the answer.
        """
        if self._settings.json_schema and not reply.tool_calls and not self._forces_call:
            is_proven = is_whole and not self._schemas[_JSON_FIELD].unenforced
            return [] if is_proven else [(_JSON_FIELD, self._settings.json_schema, reply.text)]
        # In other notations the grammar is our translation of the schema, and types are inferred as a call is read.
        is_json = self._format is not None and type(self._format.arguments) is JsonArguments
        exact = {field for field, schema in self._schemas.items() if is_json and not schema.unenforced}
        fields, parts = {tool.name: field for field, tool in self._tools.items()}, []
        for call in reply.tool_calls:
            field, is_held = fields[call.name], held_calls is None or replace(call, id="") in held_calls
            if not (is_held and field in exact):
                parts.append((field, self._tools[field].schema, call.arguments))
        return parts

    def has_input_grammar(self, field: str) -> bool:
        """Returns whether a field is that of a custom tool with a grammar."""
        return field in self._tools and bool(self._tools[field].input_grammar)

    def custom_inputs(self, reply: Message) -> list[tuple[str, str, str]]:
        """Returns the field, grammar and input of each call of a custom tool that has a grammar."""
        grammars = {tool.name: (field, tool.input_grammar) for field, tool in self._tools.items() if tool.input_grammar}
        calls = [call for call in reply.tool_calls if call.name in grammars]
        return [(*grammars[call.name], str(json_text.parse(call.arguments).get(RAW_KEY, ""))) for call in calls]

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
            is_strict = bool(self._settings.strict_schema)
            self._schemas |= {own: self._tool_schema(own, is_strict=is_strict) for own in self._tools}
            options.append(
                forcing.forced_calls_rule(grammar, self._format, self._held_tools(), several=self._allows_several)
            )
        grammar.rule(f"{self._reasoning_rule(grammar)} ({' | '.join(options)})", name="start")
        return grammar

    def _tool_schema(self, field: str, *, is_strict: bool) -> Schema:
        given = {"type": "object", **self._given_schemas[self._tools[field].name]}
        schema = Schema(given, field, is_strict=is_strict, is_tool=True)
        schema.input_grammar = self._tools[field].input_grammar or ""
        return schema

    def _held_tools(self) -> dict[str, Schema]:
        return {tool.name: self._schemas[field] for field, tool in self._tools.items() if field in self._schemas}

    def _answer_rule(self, grammar: Grammar, field: str) -> str:
        if self._settings.json_schema:
            given = json_text.read_object(field, self._settings.json_schema)
            self._schemas[field] = Schema(given, field, is_strict=bool(self._settings.strict_schema))
            return grammar.schema(self._schemas[field].json, field)
        if self._settings.regex:
            return grammar.regex(self._settings.regex, field)
        if self._settings.grammar:
            return grammar.nested(self._settings.grammar, field)
        return grammar.choices(self._settings.choices or (), field)

    def _reasoning_rule(self, grammar: Grammar) -> str:
        """Allows reasoning before the answer only if it is separated, since it would spoil the answer's form."""
        if not self._separates or self._reasoning is _Reasoning.CLOSED:
            return ""
        rest = f"{grammar.text_through(self._tags.closing)} {grammar.markup(self._tags.gap)}"
        return rest if self._reasoning is _Reasoning.OPEN else f"({grammar.markup(self._tags.opening)} {rest})?"
