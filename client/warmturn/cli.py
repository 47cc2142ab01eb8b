"""The `warmturn` command."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import timedelta
from importlib.metadata import version
from typing import Annotated, cast

import typer

from warmturn import bench_cli, errors, sessions_cli, terminal
from warmturn._command import Address, connect, fail, new_app
from warmturn._link import DEFAULT_ADDRESS
from warmturn.client import Client, Session
from warmturn.types import Settings

app = new_app("Talks to a warmturn server.")
app.add_typer(sessions_cli.app, name="sessions")

# A temporary session is deleted at the end. This is for a command that is killed.
_TEMPORARY_TTL = timedelta(days=7)

SessionId = Annotated[
    str, typer.Option("--session", help="Continue or create this session, and keep it. Default: a temporary one.")
]
System = Annotated[str | None, typer.Option(help="The system prompt of a new session.")]
Model = Annotated[str, typer.Option(help="A model or an adapter. A session moves to it. Default: the server's.")]
Raw = Annotated[bool, typer.Option("--raw", help="Use no chat template: the model continues the text.")]
Temperature = Annotated[float | None, typer.Option(help="0 always takes the likeliest token.")]
TopK = Annotated[int | None, typer.Option(help="Sample from the k likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(help="Sample from the fewest tokens with this much probability.")]
MinP = Annotated[float | None, typer.Option(help="Skip tokens under this fraction of the likeliest.")]
RepeatPenalty = Annotated[float | None, typer.Option(help="Above 1 discourages repetition.")]
PresencePenalty = Annotated[float | None, typer.Option(help="Above 0 discourages tokens that the reply has had.")]
FrequencyPenalty = Annotated[float | None, typer.Option(help="The same, for each time that it has had them.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
MaxTokens = Annotated[int | None, typer.Option(help="The longest reply. Default: 1,024.")]
Stop = Annotated[list[str] | None, typer.Option(help="End the reply before this text. Repeatable.")]
ContextPolicy = Annotated[
    str | None, typer.Option(metavar="refuse|drop-oldest", help="What to do when the conversation fills the context.")
]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"warmturn {version('warmturn')}")
        raise typer.Exit


@app.callback()
def start(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command("model")
def show_model(
    model: Model = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
    address: Address = DEFAULT_ADDRESS,
) -> None:
    """Describes a model."""
    with connect(address) as client:
        facts = asdict(client.get_model(model))
        lines = (f"{name.replace('_', ' '):20}{value}" for name, value in facts.items() if value != "")
        terminal.write((json.dumps(facts) if as_json else "\n".join(lines)) + "\n")


@app.command()
def chat(
    context: typer.Context,
    address: Address = DEFAULT_ADDRESS,
    session_id: SessionId = "",
    model: Model = "",
    system: System = None,
    raw: Raw = False,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repeat_penalty: RepeatPenalty = None,
    presence_penalty: PresencePenalty = None,
    frequency_penalty: FrequencyPenalty = None,
    seed: Seed = None,
    max_tokens: MaxTokens = None,
    stop: Stop = None,
    context_policy: ContextPolicy = None,
) -> None:
    """Chats in the terminal."""
    from warmturn.chat import Chat  # the line editor is slow to import, and pipes do not need it

    with connect(address) as client, _open_session(client, session_id, model, system, raw) as session:
        info = client.get_model(session.info().model)
        conversation = Chat(session, _settings(context))
        conversation.note(f"{info.name} on {info.device} ({info.precision}), at {address}", "bold")
        conversation.run()


@app.command()
def generate(
    context: typer.Context,
    prompt: Annotated[list[str] | None, typer.Argument(help="The prompt. None, or -, reads standard input.")] = None,
    address: Address = DEFAULT_ADDRESS,
    session_id: SessionId = "",
    model: Model = "",
    system: System = None,
    raw: Raw = False,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repeat_penalty: RepeatPenalty = None,
    presence_penalty: PresencePenalty = None,
    frequency_penalty: FrequencyPenalty = None,
    seed: Seed = None,
    max_tokens: MaxTokens = None,
    stop: Stop = None,
    context_policy: ContextPolicy = None,
    json_schema: Annotated[str | None, typer.Option(help="Reply in JSON that fits this schema, given as text.")] = None,
    regex: Annotated[str | None, typer.Option(help="Reply with a match of this regular expression.")] = None,
    choices: Annotated[list[str] | None, typer.Option("--choice", help="Reply with one of these. Repeatable.")] = None,
    stats: Annotated[bool, typer.Option("--stats", help="Print token counts and speed to standard error.")] = False,
) -> None:
    """Streams one reply to standard output.

    To ask about piped text, put - where it belongs: git diff | warmturn generate "Summarise:" -
    """
    for flag, value in (("--json-schema", json_schema), ("--regex", regex)):
        if value is not None and not value.strip():  # as from "$(cat FILE)" of an empty or missing file
            fail(f"{flag} is empty, so the reply would not be constrained")
    text = " ".join(_read_input() if word == "-" else word for word in prompt or ["-"])
    if not text.strip() and not raw:  # a raw session can just go on
        fail("the prompt is empty: give it as an argument, or on standard input")
    with (
        connect(address) as client,
        _open_session(client, session_id, model, system, raw) as session,
        session.generate(text, **_settings(context)) as turn,
    ):
        try:
            for token in terminal.interruptible(turn):
                terminal.write(token.text)
        except errors.ReplyRestartedError:
            fail("the stream broke, and its retry gave another reply: the output is incomplete")
        if not turn.text.endswith("\n"):
            terminal.write("\n")
        finish = turn.result().finish
    if note := terminal.summary(finish) if stats else "; ".join(terminal.warnings(finish)):
        typer.echo(note, err=True)


app.command("bench")(bench_cli.run_bench)


def _settings(context: typer.Context) -> Settings:
    given = {name: value for name, value in context.params.items() if value not in ((), [])}
    return cast(Settings, {name: value for name, value in given.items() if name in Settings.__annotations__})


def _read_input() -> str:
    data = sys.stdin.buffer.read() if sys.stdin else b""
    try:
        # JSON's detection of byte order marks and UTF-16 suits any text.
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError as error:
        fail(f"standard input is not UTF-8 text: {error}")


@contextmanager
def _open_session(client: Client, session_id: str, model: str, system: str | None, raw: bool) -> Iterator[Session]:
    try:
        ttl = None if session_id else _TEMPORARY_TTL
        session = client.create_session(
            session_id=session_id, model=model, system_prompt=system or "", raw=raw, ttl=ttl
        )
    except errors.SessionExistsError:
        session = client.session(session_id)
        info = session.info()
        if raw and not info.raw:
            fail(f"session {session_id} uses the chat template, and cannot become raw")
        if system is not None and system != info.system_prompt:
            fail(f"session {session_id} has another system prompt, and changing it would clear its history")
        if model and model != info.model:
            session.update(model=model)
    try:
        yield session
    finally:
        if not session_id:
            client.retry_seconds = 0
            with suppress(errors.WarmturnError):  # whatever ended the command is the error to show
                session.delete()
