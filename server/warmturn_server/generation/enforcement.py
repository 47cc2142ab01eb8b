"""Makes a reply fit its schemas: by a grammar while it is written, and by a check of the rest once it is finished."""

from collections.abc import Collection
from dataclasses import replace
from itertools import zip_longest

from warmturn_server.errors import Reason, RequestError, invalid, quoted
from warmturn_server.generation.events import Answer, FinishReason
from warmturn_server.generation.reply_form import ReplyForm
from warmturn_server.text import json_text
from warmturn_server.text.grammar import sandbox, trial
from warmturn_server.text.grammar.compiler import GrammarChecker
from warmturn_server.text.grammar.lark import Grammar
from warmturn_server.text.grammar.quoting import as_one_terminal
from warmturn_server.text.grammar.schema import Schema
from warmturn_server.text.messages import ToolCall
from warmturn_server.util.workers import off_loop_if_large

# Each tool that the compiler refuses costs another trial compile. After this many, only the names of calls are held.
_MOST_REFUSED_TOOLS = 4
_SUCCESSES = FinishReason.END_OF_TURN, FinishReason.STOP, FinishReason.TOOL_CALLS


async def grammar_for(form: ReplyForm, grammars: GrammarChecker, work: int) -> Grammar | None:
    """Returns the grammar of a whole reply, or else of its calls, if it has one. `work` is the size of its schemas."""
    return form.grammar or (await _call_grammar(form, grammars, work) if form.tool_fields else None)


async def checked(answer: Answer, form: ReplyForm, held: Collection[ToolCall] | None) -> Answer:
    """Returns an answer with its `unenforced_keywords`, or raises if a finished part of it breaks its schema.

    `held` are the calls that a grammar held from start to end, or None for all.
    """
    reason, unenforced = answer.finish.reason, list(form.unenforced)
    parts = form.unproven(answer.message, held, is_whole=reason is not FinishReason.STOP)
    if parts and (reason in _SUCCESSES or answer.message.tool_calls):  # a caller runs the whole calls of a cut reply
        data = await off_loop_if_large(sum(len(schema) + len(text) for _, schema, text in parts), _encode, parts)
        if (results := await sandbox.run(trial.check_values, data)) is None:
            raise invalid(parts[0][0], f"cannot be checked: {trial.TOO_COMPLEX}")
        for (field, _, _), path in zip(parts, results, strict=True):
            if path:
                raise _violation(field, f"it breaks {quoted(Schema.pointer('#', *path))}")
            if path is None:
                unenforced.append(f"{field}#")
    if inputs := form.custom_inputs(answer.message):
        data = await off_loop_if_large(sum(len(own) + len(text) for _, own, text in inputs), _encode_inputs, inputs)
        for (field, _, _), matches in zip_longest(inputs, await sandbox.run(trial.check_texts, data) or ()):
            if not matches:
                raise _violation(field, "its input does not match the tool's grammar")
    return replace(answer, finish=replace(answer.finish, unenforced_keywords=tuple(dict.fromkeys(unenforced))))


async def _call_grammar(form: ReplyForm, grammars: GrammarChecker, work: int) -> Grammar:
    """Returns the grammar of the calls that a model chooses to make. A schema that does not compile is left out."""
    free_fields: Collection[str] = ()
    while True:
        try:
            grammar = await off_loop_if_large(work, form.call_grammar, free_fields)
            await grammars.check(grammar)
            return grammar
        except RequestError as error:
            field = error.metadata.get("field", "")
            if len(free_fields) == len(form.tool_fields) or form.has_input_grammar(field):
                raise
            is_to_blame = field in form.tool_fields and len(free_fields) < _MOST_REFUSED_TOOLS
            free_fields = (*free_fields, field) if is_to_blame else form.tool_fields


def _encode(parts: list[tuple[str, str, str]]) -> bytes:
    pairs = []
    for field, schema, text in parts:
        try:
            pairs.append((json_text.parse(schema), json_text.parse(text)))
        except ValueError as error:
            raise _violation(field, f"it is not whole JSON, which a stop string can cause ({error})") from None
    return json_text.write(pairs).encode()


def _encode_inputs(inputs: list[tuple[str, str, str]]) -> bytes:
    return json_text.write([(as_one_terminal(grammar), text) for _, grammar, text in inputs]).encode()


def _violation(field: str, cause: str) -> RequestError:
    message = f"{field} does not hold for the model's reply: {cause}. Ask again, and say so in the prompt"
    return RequestError(Reason.SCHEMA_VIOLATED, message, field=field)
