"""Runs a model's Jinja chat template in a sandbox, with the helpers that transformers gives it."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, meta, nodes, parser, sandbox

from warmturn_server.errors import Reason, RequestError, StartupError
from warmturn_server.models.files import Json
from warmturn_server.util.fair_pool import checkpoint

_OURS = ("messages", "tools", "add_generation_prompt", "strftime_now")
_PROBE = "WhereAmI"


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks spans for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012  (Jinja's interface)

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML and sorts keys. Filters such as `map` give it iterators."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, default=list, **options)


class ChatTemplate:
    """A compiled template. `tool_source` is a second one, for conversations with tools."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], tool_source: str | None = None) -> None:
        self.source = source + (tool_source or "")
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        constants = {**special_tokens, "raise_exception": _raise_exception}
        try:
            trees = [environment.parse(text) for text in (source, tool_source) if text is not None]
            variables = {name for tree in trees for name in meta.find_undeclared_variables(tree)}
            self._templates = [environment.from_string(tree, constants) for tree in trees]
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"the chat template has an error on line {error.lineno}: {error.message}") from error
        # What a caller may set. Special tokens and the server's own variables are not among them.
        self.option_names = {name for name in variables - {*constants, *_OURS} if not name.endswith("_token")}
        self._needs_parts = False
        self._needs_parts = not self._shows(_PROBE) and self._shows(_as_parts(_PROBE))

    def render(
        self, messages: Sequence[Json], tools: Sequence[Json], options: Json, *, for_reply: bool, now: datetime
    ) -> str:
        """Returns the prompt's text, or raises TEMPLATE_REJECTED."""
        if self._needs_parts:
            messages = [{**message, "content": _as_parts(message["content"])} for message in messages]
        ours = dict(zip(_OURS, (messages, tools or None, for_reply, now.strftime), strict=True))
        # Templates that do not call `strftime_now` have a date from their release, or none.
        defaults = {"documents": None, "date_string": f"{now:%d %b %Y}", "datetime": f"{now:%d %b %Y}"}
        parts = []
        try:
            for part in self._templates[-1 if tools else 0].generate({**defaults, **options, **ours}):
                parts.append(part)
                checkpoint()
        except CancelledError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            message = f"the model's chat template refused this conversation: {error!s:.500}"
            raise RequestError(Reason.TEMPLATE_REJECTED, message) from error
        return "".join(parts)

    def _shows(self, content: object) -> bool:
        """Returns whether a question with this content reaches the prompt. Some vision models' must be a list."""
        try:
            return _PROBE in self.render(
                [{"role": "user", "content": content}], (), {}, for_reply=True, now=datetime.now()
            )
        except RequestError:
            return False


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
