"""The `warmturn sessions` commands."""

import base64
import json
import os
import sys
import tempfile
from dataclasses import asdict
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated

import typer

from warmturn import errors, terminal
from warmturn._command import Address, connect, fail, new_app
from warmturn._link import DEFAULT_ADDRESS
from warmturn.types import SessionInfo

app = new_app("Lists, shows, exports, imports and deletes stored sessions.")

SessionId = Annotated[str, typer.Argument(metavar="ID")]
AsJson = Annotated[bool, typer.Option("--json", help="Print a line of JSON for each session.")]


Label = Annotated[
    list[str] | None,
    typer.Option("--label", "-l", metavar="KEY=VALUE", help="Only sessions with this label. Repeatable."),
]


@app.command("list")
def list_sessions(
    labels: Label = None,
    newest_first: Annotated[bool, typer.Option("--newest-first", help="Default: in the order of their ids.")] = False,
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
) -> None:
    """Lists sessions, with their labels and the start of their first questions."""
    with connect(address) as client:
        listed = client.list_sessions(
            labels=_labels(labels), newest_first=newest_first, omit_system_prompts=not as_json
        )
        for index, info in enumerate(listed):
            if not index and not as_json:
                terminal.write(_row("ID", "MESSAGES", "UPDATED", "EXPIRES", "LABELS", "PREVIEW"))
            times = _time(info.update_time), _time(info.expire_time)
            shown = ",".join(map("=".join, sorted(info.labels.items()))) or "-"
            terminal.write(
                _json(info) if as_json else _row(info.id, str(info.message_count), *times, shown, info.preview)
            )


@app.command()
def show(session_id: SessionId, as_json: AsJson = False, address: Address = DEFAULT_ADDRESS) -> None:
    """Prints a session's transcript."""
    with connect(address) as client:
        session = client.session(session_id)
        info = session.info()
        if as_json:
            terminal.write(_json(info, messages=[asdict(message) for message in session.messages()]))
            return
        times = f"updated {_time(info.update_time)}, expires {_time(info.expire_time)}"
        terminal.write(f"{info.id}: {info.message_count} messages, {times}\n")
        if info.system_prompt:
            terminal.write(f"\nsystem> {info.system_prompt}\n")
        for message in session.messages():
            terminal.write(f"\n{terminal.transcribe(message)}\n")


@app.command()
def export(
    session_id: SessionId,
    output: Annotated[Path, typer.Option("--output", "-o", help="Default: standard output.")] = Path("-"),
    include_cache: Annotated[bool, typer.Option("--include-cache", help="Add the KV cache, which is large.")] = False,
    address: Address = DEFAULT_ADDRESS,
) -> None:
    """Writes a session as a file."""
    if str(output) == "-" and sys.stdout.isatty():
        fail("an export is for a file: give --output, or redirect it")
    with connect(address) as client:
        data = client.session(session_id).export(include_cache=include_cache)
        if str(output) == "-":
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
            return
    try:
        _write_whole(output.expanduser(), data)
    except OSError as error:
        fail(f"cannot write {output}: {error.strerror}")


@app.command("import")
def import_session(
    file: Annotated[Path, typer.Argument(help="An export, or - for standard input.")],
    session_id: Annotated[str, typer.Option("--session", help="Its new id. Default: the one in the file.")] = "",
    address: Address = DEFAULT_ADDRESS,
) -> None:
    """Creates a session from an export, and prints its id."""
    try:
        data = sys.stdin.buffer.read() if str(file) == "-" else file.expanduser().read_bytes()
    except OSError as error:
        fail(f"cannot read {file}: {error.strerror}")
    with connect(address) as client:
        try:
            session = client.import_session(data, session_id=session_id)
        except errors.InvalidFieldError as error:
            fail(f"{file}: {error}" if error.metadata["field"] == "data" else str(error))
        if session.imported and session.imported.cache_miss:
            typer.echo(f"the cache was left out ({session.imported.cache_miss}), and will be computed again", err=True)
        terminal.write(f"{session.id}\n")


@app.command()
def delete(
    session_ids: Annotated[list[str] | None, typer.Argument(metavar="ID...")] = None,
    labels: Label = None,
    address: Address = DEFAULT_ADDRESS,
) -> None:
    """Deletes sessions, with their caches: by id, or all that have the given labels."""
    if bool(session_ids) == bool(labels):
        raise typer.BadParameter("give either ids or --label")
    problems = []
    with connect(address) as client:
        if labels:
            terminal.write(f"{client.delete_sessions(_labels(labels))} deleted\n")
        for session_id in session_ids or ():
            try:
                client.session(session_id).delete()
            except (errors.SessionNotFoundError, errors.SessionBusyError, errors.InvalidFieldError) as error:
                problems.append(str(error))
    if problems:
        fail("\nerror: ".join(problems))


def _labels(given: list[str] | None) -> dict[str, str]:
    labels: dict[str, str] = {}
    for key, equals, value in (item.partition("=") for item in given or ()):
        if not equals or labels.setdefault(key, value) != value:
            fail(f"--label takes KEY=VALUE, with one value for each key, and {key!r} has {'two' if equals else 'none'}")
    return labels


def _row(session_id: str, count: str, updated: str, expires: str, labels: str, preview: str) -> str:
    labels, preview = (" ".join(text.split()) for text in (labels, preview))
    return f"{session_id:32}  {count:>8}  {updated:20}  {expires:20}  {labels:24}  {preview}".rstrip() + "\n"


def _time(time: datetime | None) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ") if time else "never"


def _json(info: SessionInfo, **more: object) -> str:
    def plain(value: datetime | timedelta | bytes) -> object:
        if isinstance(value, bytes):
            return {"image": base64.b64encode(value).decode()}
        return value.isoformat() if isinstance(value, datetime) else value.total_seconds()

    return json.dumps(asdict(info) | more, ensure_ascii=False, default=plain) + "\n"


def _write_whole(path: Path, data: bytes) -> None:
    """Writes a file whole or not at all, so that a failure leaves an earlier export as it was."""
    if path.exists() and not path.is_file():  # a pipe or a device
        path.write_bytes(data)
        return
    path = path.resolve()
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".warmturn-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
