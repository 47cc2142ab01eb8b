"""`warmturn generate` in pipes, and `warmturn chat` on a terminal."""

import io
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pexpect
import pytest

from tests.support.models import letters_only
from tests.support.server import Server
from warmturn import terminal
from warmturn.chat import Chat

WARMTURN = str(Path(sys.executable).with_name("warmturn"))
FRANCE = "What is the capital of France?"


@pytest.fixture(scope="module")
def server(real_model, data_dir):
    with Server(real_model, data_dir) as server:
        yield server


@pytest.fixture
def run(server):
    def run(*arguments, stdin=b""):
        env = {**os.environ, "WARMTURN_ADDRESS": server.address}
        return subprocess.run([WARMTURN, *arguments], input=stdin, env=env, capture_output=True, timeout=120)

    return run


def test_generate_prints_the_reply_alone_and_leaves_no_session(run, server):
    result = run("generate", "--stop", ".", *FRANCE.split())
    assert (result.returncode, result.stdout, result.stderr) == (0, b"The capital of France is Paris\n", b"")
    assert list(server.client.list_sessions()) == []


def test_generate_reports_figures_and_cuts_on_standard_error(run):
    assert b"cut short" in run("generate", "--max-tokens", "2", FRANCE).stderr
    assert b"tokens/s" in run("generate", "--stats", "--max-tokens", "2", FRANCE).stderr


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        (["--choice", "oui", "--choice", "non"], "oui|non"),
        (["--regex", r"[0-9]{3}-[a-c]"], "[0-9]{3}-[a-c]"),
        (["--json-schema", '{"type": "boolean"}', "--context-policy", "drop-oldest"], "true|false"),
    ],
)
def test_generate_keeps_to_a_form(run, options, pattern):
    assert re.fullmatch(f"({pattern})\n", run("generate", *options, FRANCE).stdout.decode())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_generate_reads_standard_input_and_continues_a_session(run, server, encoding):
    options = ["generate", "--session", "kept", "--system", "Be brief.", "--max-tokens", "1"]
    assert run(*options, stdin="één\r\ntwee\r\n".encode(encoding)).returncode == 0
    assert run(*options, "Count:", "-", stdin=b"a b").returncode == 0
    assert b"another system prompt" in run("generate", "--session", "kept", "--system", "Ramble.", "Hi").stderr
    session = server.client.session("kept")
    assert [message.text for message in session.messages()][::2] == ["één\ntwee", "Count: a b"]
    session.delete()


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [([], b"", b"prompt is empty"), ([], b"caf\xe9", b"not UTF-8"), (["--top-p", "0", "Hi"], b"", b"settings.top_p")],
)
def test_generate_fails_with_the_cause(run, server, arguments, stdin, cause):
    result = run("generate", *arguments, stdin=stdin)
    assert (result.returncode, result.stdout) == (1, b"")
    assert result.stderr.startswith(b"error: ")
    assert cause in result.stderr
    assert list(server.client.list_sessions()) == []


@pytest.mark.parametrize("flag", ["--json-schema", "--regex"])
def test_a_form_from_an_empty_file_is_refused(flag):
    done = subprocess.run([WARMTURN, "generate", flag, "", "Hi"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, f"{flag} is empty" in done.stderr) == (1, "", True)


def test_an_absent_server_is_explained(run):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = run("chat", "--address", f"127.0.0.1:{unused.getsockname()[1]}")
    assert result.returncode == 1
    assert b"start one with `warmturn-server serve`" in result.stderr


def test_a_closed_pipe_ends_generate_quietly(server):
    command = [WARMTURN, "generate", "--address", server.address, "Write a long story."]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        process.stdout.close()
        assert process.stderr.read() == b""
    assert list(server.client.list_sessions()) == []


def test_a_full_disk_and_bad_chat_settings_are_errors(run, server):
    with Path("/dev/full").open("wb") as full:
        command = [WARMTURN, "generate", "--address", server.address, "Hi"]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (1, b"error: cannot write the reply: No space left on device\n")
    result = run("chat", "--temperature", "-1", stdin=b"Hi\n")
    assert result.returncode == 1
    assert result.stderr.startswith(b"error: settings.temperature")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_leaves_no_temporary_session(server, number):
    command = [WARMTURN, "generate", "--address", server.address, "Write a long story."]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        process.send_signal(number)
        assert process.wait() == 128 + number
    assert list(server.client.list_sessions()) == []


@pytest.mark.integration
def test_an_interrupt_at_any_moment_of_a_stream_is_only_that(client):
    def read_until_interrupted(turn, seconds):
        for index, _ in enumerate(terminal.interruptible(turn)):
            if index == 0:
                signal.setitimer(signal.ITIMER_PROF, seconds)

    moments, previous = random.Random(0), signal.signal(signal.SIGPROF, signal.default_int_handler)
    try:
        for _ in range(200):
            with (
                client.create_session().generate("Hi", **letters_only(100_000)) as turn,
                pytest.raises(KeyboardInterrupt),
            ):
                read_until_interrupted(turn, moments.uniform(1e-5, 3e-3))
    finally:
        signal.signal(signal.SIGPROF, previous)


def test_loopback_bypasses_a_proxy(run, monkeypatch):
    with socket.socket() as dead_proxy:
        dead_proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{dead_proxy.getsockname()[1]}")
        monkeypatch.setenv("no_grpc_proxy", "")
        assert run("generate", "--max-tokens", "1", "Hi").returncode == 0


def test_chat_admits_when_ctrl_c_came_too_late(server, monkeypatch, capsys):
    session = server.client.create_session()

    def lagging_terminal(text):
        while not session.info().message_count:
            time.sleep(0.01)
        raise KeyboardInterrupt

    monkeypatch.setattr(terminal, "write", lagging_terminal)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
    Chat(session, {"max_tokens": 3}).run()
    session.delete()
    assert "the whole reply is in the conversation" in capsys.readouterr().out


def test_chat_on_a_terminal(server):
    env = {**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    chat = pexpect.spawn(WARMTURN, ["chat", "--address", server.address], env=env, encoding="utf-8", timeout=60)

    def say(line, answer):
        chat.expect("you>")
        chat.send(line + "\r")
        chat.expect(answer)

    say("/system Be [b]rief.", "System prompt set")
    (info,) = server.client.list_sessions()
    session = server.client.session(info.id)
    say(FRANCE, r"(?s)Paris.* [\d.]+ tokens/s")
    say("Write a very long story that starts with the words once upon a time.", "Once upon")
    chat.sendintr()
    chat.expect("as it was before")
    assert session.info().message_count == 2
    say("/nonsense", "Unknown command")
    say("/Clear", "Cleared")
    assert session.info().message_count == 0
    say("/system", r"Be \[b\]rief\.")
    say("/clear all", "with the system prompt")
    assert session.info().system_prompt == ""
    chat.expect("you>")
    chat.sendeof()
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0
    assert list(server.client.list_sessions()) == []


def test_chat_reads_piped_lines(run, server):
    lines = b"\xef\xbb\xbf/etc/hosts is what?\r\n\n//clear\n/quit\nnever sent\n"
    assert run("chat", "--session", "piped", "--max-tokens", "1", stdin=lines).returncode == 0
    session = server.client.session("piped")
    assert [message.text for message in session.messages()][::2] == ["/etc/hosts is what?", "/clear"]
    session.delete()


def test_a_reply_cannot_steer_the_terminal():
    assert terminal.harmless("a\x1b]0;title\x07\r\x9b\tb\n") == "a]0;title\tb\n"
    assert terminal.harmless("pay \u202e001\u2069 שלום") == r"pay \u202e001\u2069 שלום"


@pytest.mark.integration
def test_the_support_bot_example(serve):
    encoders = "--model", "sentence-transformers/all-MiniLM-L6-v2", "--model", "cross-encoder/ms-marco-MiniLM-L6-v2"
    server = serve(*encoders, model="ibm-granite/granite-4.0-350m")
    example = Path(__file__).parents[2] / "client/examples/support_bot.py"
    output = subprocess.check_output([sys.executable, example, server.address], text=True)
    expected = [
        r"Answer: .*\b3 days.*",
        r"Edited: (.*\b5 years.*)",
        r"Reloaded, user: How many years is the warranty on a frame\?",
        r"Reloaded, assistant: \1 \('source', 'Warranty'\) \('vote', 'up'\)",
        r"Reloaded, user: Within how many days can I get my money back\?",
        r"Reloaded, assistant: .*\b30 days.* \('source', 'Returns'\)",
        r"Stopped: cancelled",
        r"Chats: \['Write a very long story[^']*', '[A-Z]\w+( \w+){1,2}'\]",
        r"Deleted: 2 and left \[\]\n",
    ]
    assert re.fullmatch("\n".join(expected), output, re.DOTALL), output
