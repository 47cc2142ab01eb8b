"""`warmturn sessions`, and the chat's commands that change the history."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.models import letters_only
from tests.support.server import run_server_command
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


def test_bench_compares_grpc_with_a_url_and_draws_a_chart(run, shared_server, tmp_path):
    options = ["bench", "--sessions", "2", "--turns", "2", "--system-words", "9", "--reply-tokens", "4"]
    address, url, chart = shared_server.address, shared_server.base_url, tmp_path / "chart.svg"
    both = [*options, "--address", address, "--url", url]
    reports = json.loads(run(*both, "--json", "--chart", str(chart)))
    assert {name: (own["turns"], own["tokens_per_reply"]) for name, own in reports.items()} == {
        address: (4, 4),
        url: (4, 4),
    }
    assert 0 < reports[url]["first_token_ms_median"] <= reports[url]["first_token_ms_p99"]
    labels = [label.text for label in ElementTree.parse(chart).iterfind(".//{*}text")]
    assert f"{reports[url]['tokens_per_second']:,.1f}, {url}" in labels
    assert b"#" * 30 in run(*both)
    agent = json.loads(
        run(*options, "--url", url, "--workload", "agent", "--prompt-words", "9", "--pause-seconds", "0", "--json")
    )
    assert agent["turns"] == 4
    assert b"/v2/models answered 404" in run(*options, "--url", url.replace("/v1", "/v2"), code=1)
    assert b"2 of 2 sessions failed" in run(*options, "--url", url, "--prompt-words", "30000", code=1)


def test_labels_and_previews_in_the_list(run, client):
    client.create_session(session_id="a", labels={"user": "x=1"}, messages=[Message("user", "Two\nlines")])
    client.create_session(session_id="b")
    assert [line.split()[0] for line in run("sessions", "list", "--newest-first").splitlines()] == [b"ID", b"b", b"a"]
    _, row = run("sessions", "list", "-l", "user=x=1").splitlines()
    assert row.split()[4:] == [b"user=x=1", b"Two", b"lines"]
    assert b"KEY=VALUE" in run("sessions", "delete", "--label", "user", code=1)
    assert b"either ids or --label" in run("sessions", "delete", code=2)
    assert run("sessions", "delete", "--label", "user=x=1") == b"1 deleted\n"


def test_set_changes_a_chats_settings_and_a_bad_one_is_taken_back(run, client):
    session = client.create_session(session_id="a", **letters_only(9))
    lines = "/set max-tokens 3\nA\n/set top_p 7\nB\n/set heat 1\n/set\n/set max_tokens\nC\n/set regex 42\nD\n"
    output = run("chat", "--session", "a", stdin=lines.encode()).decode()
    assert all(text in output for text in ("settings.top_p must be", "no setting heat", "\nmax_tokens 3\n"))
    texts = [message.text for message in session.messages()]
    assert (texts[::2], [len(texts[1]), len(texts[3]), texts[5]]) == (["A", "C", "D"], [3, 9, "42"])


def test_version_help_and_model(run):
    assert run("--version").decode() == f"warmturn {version('warmturn')}\n"
    assert run_server_command("--version").stdout == f"warmturn-server {version('warmturn')}\n"
    assert run("sessions", "list", "-h") == run("sessions", "list", "--help")
    assert "--model" in run_server_command("serve", "-h").stdout
    assert (json.loads(run("model", "--json"))["precision"], b"context length" in run("model")) == ("fp32", True)
    assert b"use localhost:1\n" in run("model", "--address", "http://localhost:1", code=1)
