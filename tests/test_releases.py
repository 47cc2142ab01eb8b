"""Programs written against a release, and what users stored with it, work with this server."""

import os
import re
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

import warmturn
from tests.support.heavy import connect, long_export, write_keys
from tests.support.metrics import scrape
from tests.support.models import letters_only
from tests.support.openai_api import LETTERS
from tests.support.openai_api import connect as connect_openai
from tests.support.programs import ROOT, eventually, free_port
from tests.support.refusals import refuses
from tests.support.releases import RELEASES, install_release
from tests.support.server import HTTP, run_server_command
from warmturn import Message
from warmturn_server.sessions.store.interface import Listing
from warmturn_server.sessions.store.opening import open_store

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module", params=RELEASES)
def commit(request):
    return request.param


@pytest.fixture(scope="module")
def release(commit, tmp_path_factory):
    return install_release(commit, tmp_path_factory.mktemp("release"))


@pytest.fixture(params=["sqlite", "valkey", "postgresql"])
def store_url(request, commit, new_store):
    if (commit, request.param) == ("ffb2aca", "postgresql"):
        pytest.skip("that release has no such store")
    return new_store(request.param)


def test_its_client_gets_the_same_results_and_metrics(release, serve):
    def observe(server_env):
        metrics = f"127.0.0.1:{free_port()}"
        server = serve("--precision", "fp32", "--metrics-listen", metrics, env=server_env)
        command = [sys.executable, "-P", ROOT / "tests/support/client_program.py", server.address]
        output = subprocess.check_output(command, env=os.environ | release, text=True)
        # A label that is added changes no query of one model's series.
        return output, {
            (sample.name, *sorted(sample.labels.items() - {("model", "tiny")})) for sample in scrape(metrics)
        }

    (old_output, old_metrics), (new_output, new_metrics) = observe(release), observe(None)
    assert len(old_output.splitlines()) == 18
    # A fingerprint names compiled weights and caches, and so changes with the compiler.
    assert re.sub(r"fingerprint='\w{32}'", "", new_output) == re.sub(r"fingerprint='\w{32}'", "", old_output)
    assert len(old_metrics) > 50
    assert old_metrics <= new_metrics


@pytest.mark.parametrize("command", ["serve", "compile", "check"])
def test_its_flags_are_still_there(release, command):
    old, new = (
        set(re.findall(r"^ +(?:-\w, )?(--[a-z-]+)", run_server_command(command, "--help", env=env).stdout, re.M))
        for env in (release, None)
    )
    assert "--model" in old
    assert old <= new


def test_its_store_exports_and_compiled_folder_open_whole(commit, release, serve, tiny_model, store_url, tmp_path):
    folder = tmp_path / "compiled"
    options = "--model", tiny_model, "--device", "cpu", "--data-dir", tmp_path, "--output", folder
    assert run_server_command("compile", *options, env=release).returncode == 0
    old = serve("--store", store_url, model=folder, env=release)
    session = old.client.create_session(session_id="chat", system_prompt="Één zin.", ttl=9999, **letters_only(9))
    first = session.generate("Hi", request_id="first", top_logprobs=2).result()
    info, messages, export = session.info(), list(session.messages()), session.export(include_cache=True)
    expected = session.fork().generate("And?").result()
    transcript = None if commit == "ffb2aca" else list(session.transcript())
    old.stop()

    client = serve("--store", store_url, model=folder).client
    assert client.session("chat").info() == replace(info, model="tiny")
    assert client.session("chat").watch("first").result().text == first.text
    stored, resumed = (
        list(client.session("chat").transcript()),
        client.session("chat").watch("first", skip_token_count=2),
    )
    if commit == "ffb2aca":  # it stored neither the ids of messages nor the text of each token
        assert [(item.id, item.create_time) for item in stored] == [("0", None), ("1", None)]
        assert (refuses(resumed.result, warmturn.ReplyRestartedError), resumed.result().text) == (True, first.text)
    else:
        assert (stored, resumed.result().text) == (transcript, first.text[2:])
    replay = client.session("chat").generate("Hi", request_id="first", top_logprobs=2).result()
    assert (replay.finish.replayed, replay.ids, replay.logprobs) == (True, first.ids, first.logprobs)
    imported = client.import_session(export, session_id="copy")
    assert imported.imported.cached_token_count > first.finish.usage.prompt_token_count
    for session in (client.session("chat"), imported):
        assert list(session.messages()) == messages
        assert session.generate("And?").result().ids == expected.ids


def test_what_it_stored_counts_against_byte_quotas_and_opens_past_them(release, serve, store_url, tmp_path):
    old = serve("--store", store_url, env=release)
    for name in "ab":
        old.client.import_session(long_export(600, "x" * 1000, num_kept=2), session_id=name)
    export = old.client.session("a").export()
    old.stop()
    keys = write_keys(tmp_path / "keys.toml", {"default": {"max_stored_bytes": 1_000_000}})
    with connect(serve("--store", store_url, "--api-keys", keys, "--max-session-size", "100kB"), "default") as client:
        assert refuses(client.create_session, warmturn.QuotaExceededError)
        client.session("b").delete()
        client.create_session()
        # All but the format's version, and so the checksum.
        assert client.session("a").export().splitlines()[1:-1] == export.splitlines()[1:-1]
        with pytest.raises(warmturn.SessionTooLargeError):
            client.session("a").generate("Hi").result()
        client.session("a").rewind(2)
        assert client.session("a").generate("Hi", **letters_only(2)).result().text


def test_it_stops_at_a_migrated_store_and_its_saved_caches_go(release, serve, store_url, tmp_path):
    options, advice = ("--store", store_url, "--kv-dir", tmp_path / "kv"), r"format 3.*upgrade warmturn"
    old = serve(*options, env=release)
    (session := old.client.create_session(session_id="s", **letters_only(3))).generate("Hi").result()
    before = session.info()
    if store_url.startswith("sqlite"):  # where it would write without the lock that keeps the file whole
        with pytest.raises(RuntimeError, match="older release has it open: stop that one"):
            serve(*options)
        assert session.info() == before
    else:
        with pytest.raises(RuntimeError, match="did not start"):
            serve(*options, "--kv-memory", 1)
        assert session.info() == before
        with closing(open_store(store_url, ROOT)):
            for call in (session.generate("Lost?").result, session.fork, session.clear):
                with pytest.raises(warmturn.StoreUnavailableError, match=advice):
                    call()
    old.stop()
    assert list(tmp_path.glob("kv/*/*.kv"))  # which may hold text that it has removed
    assert serve(*options).client.session("s").info() == replace(before, model="tiny")
    eventually(lambda: not list(tmp_path.glob("kv/*/*")))
    with pytest.raises(RuntimeError, match=advice):
        serve(*options, env=release)


def test_its_responses_and_detached_turns_go_on_and_can_be_deleted(commit, release, serve, store_url):
    if commit == "ffb2aca":
        pytest.skip("that release has neither")

    def respond(text, previous=None):
        after = {"previous_response_id": previous.id} if previous else {}
        return api.responses.create(model="m", input=text, max_output_tokens=3, extra_body=LETTERS, **after)

    api = connect_openai((old := serve(*HTTP, "--store", store_url, "--lease", "1s", env=release)).base_url)
    second = respond("Two", first := respond("One"))
    branch = respond("Branch", first)
    next(old.client.create_session(session_id="cut").generate("Go", detach=True, **letters_only(10**5)))
    old.kill()

    api = connect_openai((server := serve(*HTTP, "--store", store_url)).base_url)
    assert [api.responses.retrieve(own.id) for own in (first, second, branch)] == [first, second, branch]
    later = respond("Later", first)
    api.responses.delete(first.id)
    for response, text in ((second, "Two"), (branch, "Branch"), (later, "Later")):
        assert [item.content[0].text for item in api.responses.input_items.list(response.id)] == [text]
    with closing(open_store(store_url, ROOT)) as store:

        def bytes_beside_sessions():
            return store.stored_bytes("default") - sum(
                row.size for _, row in store.page(Listing("default"), "", 9).rows
            )

        assert bytes_beside_sessions() > 0
        assert server.client.session("cut").cancel_turn()
        assert (server.client.session("cut").info().message_count, bytes_beside_sessions()) == (2, 0)


# Opens a store, and dies at once after a number of SQLite's steps or of calls to Valkey.
KILLED_MIGRATION = """
import itertools, os, pathlib, sqlite3, sys, valkey
from warmturn_server.sessions.store.opening import open_store
steps, connect, execute = itertools.count(), sqlite3.connect, valkey.Valkey.execute_command
def step(*_):
    if next(steps) == int(sys.argv[2]):
        os.kill(os.getpid(), 9)
def watched(*arguments, **options):
    (connection := connect(*arguments, **options)).set_progress_handler(step, 500)
    connection.set_trace_callback(step)
    return connection
sqlite3.connect, valkey.Valkey.execute_command = watched, lambda *a, **k: step() or execute(*a, **k)
open_store(sys.argv[1], pathlib.Path())
"""


@pytest.mark.parametrize("kind", ["sqlite", "valkey"])  # PostgreSQL's is one transaction on its server
def test_the_migration_of_its_store_survives_kills(commit, release, serve, new_store, kind):
    store_url = new_store(kind)
    old = serve("--store", store_url, env=release)
    names = [old.client.create_session(messages=[Message("user", str(number))]).id for number in range(300)]
    old.stop()
    num_kills, stride = 0, 16 if (commit, kind) == ("ffb2aca", "sqlite") else 2
    while code := subprocess.run(
        [sys.executable, "-c", KILLED_MIGRATION, store_url, str(stride * num_kills)]
    ).returncode:
        assert code == -9
        num_kills += 1
    assert num_kills >= 2
    client = serve("--store", store_url).client
    assert [info.id for info in client.list_sessions(newest_first=True)] == names[::-1]
    assert [next(client.session(name).messages()).text for name in names] == list(map(str, range(300)))
    with closing(open_store(store_url, ROOT)) as store:
        sizes = [row.size for _, row in store.page(Listing("default"), "", 999).rows]
        assert (min(sizes) > 0, store.stored_bytes("default")) == (True, sum(sizes))
