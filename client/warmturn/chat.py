"""The terminal chat."""

import json
import re
import shlex
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import cast

from prompt_toolkit import HTML, PromptSession
from prompt_toolkit.completion import WordCompleter
from rich.console import Console

from warmturn import errors, terminal
from warmturn._turn import Turn
from warmturn.client import Session
from warmturn.types import Settings

_RECAP_MESSAGES = 4
_TEXT_SETTINGS = ("stop", "regex", "tool_choice")  # so that 42 stays text
_COMMANDS = {
    "/image": "send a picture with your next message: /image PATH",
    "/retry": "answer your last message again",
    "/undo": "take back your last message, and its reply",
    "/clear": "forget the conversation, and keep the system prompt; /clear all drops that too",
    "/system": "show the system prompt; /system TEXT sets it, and forgets the conversation",
    "/set": "show this chat's settings; /set temperature 0.7 changes one, and /set temperature unsets it",
    "/help": "show this",
    "/quit": "leave (so does Ctrl-D)",
}
# A line such as "/etc/hosts is a file" is a message, not a command.
_COMMAND = re.compile(r"(/[a-z]+)(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)


class Chat:
    def __init__(self, session: Session, settings: Settings) -> None:
        self._session = session
        self._settings = settings
        self._last_good_settings: Settings | None = None  # until a turn has tried what /set changed
        self._images: list[bytes] = []  # for the next message
        self._console = Console(markup=False, highlight=False, emoji=False)

    def note(self, text: str, style: str = "dim") -> None:
        self._console.print(terminal.harmless(text), style=style, soft_wrap=True)

    def run(self) -> None:
        self.note("Ctrl-C stops a reply, /help lists the commands, Ctrl-D leaves.")
        self._recap()
        for line in _read_lines():
            command = _COMMAND.fullmatch(line.strip())
            try:
                if command and command[1].lower() in ("/quit", "/exit"):
                    return
                if command:
                    self._obey(command[1].lower(), command[2] or "")
                elif line.strip():
                    self._answer(line.removeprefix("/") if line.startswith("//") else line)
            except KeyboardInterrupt:
                self.note("Stopped.")
            except errors.StoreUnavailableError as error:
                self.note(f"error: {error}", "red")
            except errors.InvalidFieldError as error:
                if error.metadata.get("field", "").startswith("messages"):  # such as an image
                    self.note(f"error: {error}", "red")
                    continue
                if self._last_good_settings is None:
                    raise  # every later turn would fail in the same way
                self._settings, self._last_good_settings = self._last_good_settings, None
                self.note(f"error: {error}. The settings are as they were before /set.", "red")
            except (errors.UnavailableError, errors.SessionNotFoundError):
                raise
            except errors.WarmturnError as error:
                self.note(f"error: {error}", "red")

    def _obey(self, command: str, argument: str) -> None:
        match command, argument:
            case "/clear", "" | "all":
                self._session.clear(include_system_prompt=bool(argument))
                self.note("Cleared, with the system prompt." if argument else "Cleared.")
            case "/retry" | "/undo", "":
                self._go_back(is_retry=command == "/retry")
            case "/image", path if path:
                self._attach(path)
            case "/system", "":
                self.note(self._session.info().system_prompt or "There is no system prompt. /system TEXT sets one.")
            case "/system", text:
                self._session.update(system_prompt=text)
                self.note("System prompt set, and the conversation cleared.")
            case "/set", "":
                given = [f"{name} {json.dumps(value)}" for name, value in self._settings.items() if value is not None]
                self.note("\n".join(given) or "No settings: the session's and the model's apply.")
            case "/set", text:
                self._set(*text.split(maxsplit=1))
            case _:
                if command != "/help":
                    self.note(f"Unknown command: {command} {argument}", "red")
                for name, meaning in _COMMANDS.items():
                    self.note(f"{name:8} {meaning}")
                self.note("Start a message with // to send one that starts with /.")

    def _attach(self, typed: str) -> None:
        path = Path(typed).expanduser()
        with suppress(ValueError, OSError):  # a terminal quotes or escapes the name of a file that is dropped on it
            path = path if path.exists() else Path(*shlex.split(typed)).expanduser()
        try:
            self._images.append(path.read_bytes())
            self.note(f"{path.name} goes with your next message.")
        except OSError as error:
            self.note(f"Cannot read {typed}: {error.strerror}.", "red")

    def _set(self, name: str, text: str = "") -> None:
        if (name := name.lower().replace("-", "_")) not in Settings.__annotations__:
            self.note(f"There is no setting {name}. These are: {', '.join(Settings.__annotations__)}.", "red")
            return
        value: object = text or None
        if name not in _TEXT_SETTINGS or text.startswith(('"', '["')):
            with suppress(ValueError):
                value = json.loads(text)
        if self._last_good_settings is None:
            self._last_good_settings = self._settings
        self._settings = cast(Settings, {**self._settings, name: value})
        self.note(f"{name} is {json.dumps(value) if text else 'unset'}.")

    def _recap(self) -> None:
        if count := self._session.info().message_count:
            self.note(f"Resuming {self._session.id}, with {count} messages.\n")
            for message in deque(self._session.messages(), _RECAP_MESSAGES):
                self.note(terminal.transcribe(message) + "\n")

    def _go_back(self, *, is_retry: bool) -> None:
        etag, messages = self._session.info().etag, list(self._session.messages())
        question = max((index for index, message in enumerate(messages) if message.role == "user"), default=None)
        if question is None:
            self.note("You have sent no message yet.")
        elif is_retry:
            if self._answer("", question + 1, etag) == messages[-1].text and len(messages) > question + 1:
                self.note("That is the same reply. For others, chat with a --temperature above 0 and no --seed.\n")
        else:
            self._session.rewind(question, etag=etag)
            self.note("Took back your last message.")

    def _stream(self, turn: Turn) -> None:
        while True:
            try:
                for token in terminal.interruptible(turn):
                    terminal.write(token.text)
                return
            except errors.ReplyRestartedError:
                self.note("\nThe connection broke, and the reply starts over.")

    def _answer(self, prompt: str, keep_message_count: int | None = None, etag: str = "") -> str | None:
        before, images = self._session.info().etag, list[bytes]()
        if prompt:
            images, self._images = self._images, []
        try:
            with self._session.generate(
                prompt, images=images, keep_message_count=keep_message_count, etag=etag, **self._settings
            ) as turn:
                try:
                    self._stream(turn)
                finally:
                    terminal.write("\n")
                self.note(terminal.summary(turn.result().finish) + "\n")
                self._last_good_settings = None
                return turn.text
        except KeyboardInterrupt:
            if self._session.info().etag == before:
                self.note("Stopped. The conversation is as it was before.\n")
            else:  # the server was ahead of the terminal
                self.note("Stopped, but the server had finished: the whole reply is in the conversation.\n")
            return None


def _read_lines() -> Iterator[str]:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        yield from (line.removeprefix("\ufeff").rstrip("\r\n") for line in sys.stdin)
        return
    completer = WordCompleter(list(_COMMANDS), sentence=True)
    editor: PromptSession[str] = PromptSession(
        completer=completer, complete_while_typing=False, reserve_space_for_menu=0
    )
    while True:
        try:
            yield editor.prompt(HTML("<b><ansicyan>you> </ansicyan></b>"))
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
