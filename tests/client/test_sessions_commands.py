"""`warmturn sessions`, and the chat's commands that change the history."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import letters_only
from warmturn import Message

WARMTURN = str(Path(sys.executable).with_name("warmturn"))
HISTORY = [Message("user", "Één?"), Message("assistant", "Twee.")]


@pytest.fixture
def run(shared_server, client, tmp_path):
    def run(*arguments, stdin=b"", code=0):
        env = {**os.environ, "WARMTURN_ADDRESS": shared_server.address}
        result = subprocess.run([WARMTURN, *arguments], input=stdin, env=env, capture_output=True, cwd=tmp_path)
        assert result.returncode == code, result.stderr
        return result.stderr if code else result.stdout

    return run


def test_a_session_goes_out_and_comes_back(run, client, tmp_path):
    assert run("sessions", "list") == b""
    client.create_session(session_id="a", system_prompt="Be brief.", messages=HISTORY, ttl=60)
    assert run("sessions", "show", "a").decode().endswith("\nsystem> Be brief.\n\nuser> Één?\n\nassistant> Twee.\n")
    run("sessions", "export", "a", "--include-cache", "-o", "a file")
    assert run("sessions", "import", "-", "--session", "b", stdin=run("sessions", "export", "a")) == b"b\n"
    assert b"no session c" in run("sessions", "delete", "c", "a", code=1)
    assert b"no session a" in run("sessions", "export", "a", "-o", "a file", code=1)
    assert run("sessions", "import", "a file") == b"a\n"
    assert [line.split()[:2] for line in run("sessions", "list").splitlines()[1:]] == [[b"a", b"2"], [b"b", b"2"]]
    shown = json.loads(run("sessions", "show", "b", "--json"))
    assert (shown["ttl"], shown["messages"][0]["text"]) == (60, "Één?")
    assert b"cannot read nothing" in run("sessions", "import", "nothing", code=1)
    assert b"cannot write no/folder" in run("sessions", "export", "a", "-o", "no/folder", code=1)
    (tmp_path / "notes").write_text("Hello\n")
    assert run("sessions", "import", "notes", code=1) == b"error: notes: data is not an exported session\n"


def test_the_chat_resumes_retries_and_undoes(run, client):
    session = client.create_session(session_id="a", messages=HISTORY, **letters_only(9))
    output = run("chat", "--session", "a", stdin=b"More\n/undo\n/retry\n/retry\n").decode()
    assert "Resuming a, with 2 messages" in output
    assert "assistant> Twee." in output
    assert output.count("That is the same reply") == 1
    question, reply = session.messages()
    assert (question, len(reply.text)) == (HISTORY[0], 9)
    run("chat", "--session", "a", "--top-p", "0", stdin=b"/retry\n", code=1)
    assert list(session.messages()) == [question, reply]
    assert b"no message yet" in run("chat", stdin=b"/undo\n")


def test_bench_reports_its_turns_and_leaves_no_session(run, client):
    options = ["bench", "--sessions", "3", "--turns", "2", "--system-words", "9", "--reply-tokens", "4"]
    report = json.loads(run(*options, "--json"))
    assert (report["turns"], report["failed_sessions"], report["warm_later_turns_percent"]) == (6, 0, 100)
    assert report["tokens_per_second"] == pytest.approx(4 * report["turns_per_second"])
    assert b"first token ms p95" in run(*options)
    assert b"3 of 3 sessions failed. The first: the conversation has" in run(
        *options, "--prompt-words", "30000", code=1
    )
    assert not list(client.list_sessions())
