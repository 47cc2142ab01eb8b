"""Programs written against a release, and what users stored with it, work with this server."""

import os
import re
import subprocess
import sys
from contextlib import closing

import pytest

import warmturn
from tests.support.heavy import connect, long_export, write_keys
from tests.support.metrics import scrape
from tests.support.models import letters_only
from tests.support.programs import ROOT, eventually, free_port
from tests.support.refusals import refuses
from tests.support.releases import RELEASES, install_release
from tests.support.server import run_server_command
from warmturn import Message
from warmturn_server.sessions.store.interface import Listing
from warmturn_server.sessions.store.opening import open_store

pytestmark = pytest.mark.integration


@pytest.fixture(params=["sqlite", "valkey"])
def store_url(request, new_store):
    """The kinds that the releases have."""
    return new_store(request.param)


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    return install_release(request.param, tmp_path_factory.mktemp("release"))


def test_its_client_gets_the_same_results_and_metrics(release, serve):
    def observe(server_env):
        metrics = f"127.0.0.1:{free_port()}"
        server = serve("--precision", "fp32", "--metrics-listen", metrics, env=server_env)
        command = [sys.executable, "-P", ROOT / "tests/support/client_program.py", server.address]
        output = subprocess.check_output(command, env=os.environ | release, text=True)
        return output, {(sample.name, *sorted(sample.labels.items())) for sample in scrape(metrics)}

    (old_output, old_metrics), (new_output, new_metrics) = observe(release), observe(None)
    assert len(old_output.splitlines()) == 18
    assert new_output == old_output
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


def test_its_store_exports_and_compiled_folder_open_whole(release, serve, tiny_model, store_url, tmp_path):
    folder = tmp_path / "compiled"
    options = "--model", tiny_model, "--device", "cpu", "--data-dir", tmp_path, "--output", folder
    assert run_server_command("compile", *options, env=release).returncode == 0
    old = serve("--store", store_url, model=folder, env=release)
    session = old.client.create_session(session_id="chat", system_prompt="Één zin.", ttl=9999, **letters_only(9))
    first = session.generate("Hi", request_id="first", top_logprobs=2).result()
    info, messages, export = session.info(), list(session.messages()), session.export(include_cache=True)
    expected = session.fork().generate("And?").result()
    old.stop()

    client = serve("--store", store_url, model=folder).client
    assert client.session("chat").info() == info
    assert [(item.id, item.create_time) for item in client.session("chat").transcript()] == [("0", None), ("1", None)]
    assert client.session("chat").watch("first").result().text == first.text
    resumed = client.session("chat").watch("first", skip_token_count=2)
    assert (refuses(resumed.result, warmturn.ReplyRestartedError), resumed.result().text) == (True, first.text)
    replay = client.session("chat").generate("Hi", request_id="first", top_logprobs=2).result()
    assert (replay.finish.replayed, replay.ids, replay.logprobs) == (True, first.ids, first.logprobs)
    imported = client.import_session(export, session_id="copy")
    assert imported.imported.cached_token_count > first.finish.usage.prompt_token_count
    for session in (client.session("chat"), imported):
        assert list(session.messages()) == messages
        assert session.generate("And?").result().ids == expected.ids


def test_what_it_stores_counts_against_byte_quotas_and_opens_past_them(release, serve, store_url, tmp_path):
    """Both releases run on one store, as in a rolling update."""
    old = serve("--store", store_url, env=release).client
    large = old.import_session(data := long_export(600, "x" * 1000, num_kept=2), session_id="before")
    keys = write_keys(tmp_path / "keys.toml", {"default": {"max_stored_bytes": 1_000_000}})
    with connect(serve("--store", store_url, "--api-keys", keys, "--max-session-size", "100kB"), "default") as client:

        def has_room():
            return not refuses(lambda: client.create_session().delete(), warmturn.QuotaExceededError)

        assert has_room()
        assert client.session("before").export() == large.export()
        with pytest.raises(warmturn.SessionTooLargeError):
            client.session("before").generate("Hi").result()
        during = old.import_session(data, session_id="during")
        eventually(lambda: not has_room())
        during.delete()
        eventually(has_room)
        client.session("before").rewind(2)
        assert client.session("before").generate("Hi", **letters_only(2)).result().text


@pytest.mark.parametrize("novelty", ["label", pytest.param("detach", marks=pytest.mark.full)])
def test_it_shares_a_store_until_that_has_what_it_would_lose(release, serve, store_url, novelty):
    def newest_first():
        return [info.id for info in new.list_sessions(newest_first=True)]

    old = serve("--store", store_url, env=release).client
    for name in "abc":
        old.create_session(session_id=name, **letters_only(3))
    new = serve("--store", store_url).client
    assert newest_first() == list("cba")
    for client in (new, old, new):
        client.session("b").generate("Hi").result()
    old.session("c").delete()
    old.create_session(session_id="d")
    old.session("a").generate("Hi").result()
    eventually(lambda: newest_first() == list("adb"))
    assert list(old.session("b").messages()) == list(new.session("b").messages())
    assert old.import_session(new.session("b").export(), session_id="c").info().message_count == 6

    if novelty == "label":
        new.session("b").update(labels={"user": "1"})
    else:
        new.session("b").generate("Hi", detach=True).result()
    before = new.session("b").info()
    for call in (old.session("b").generate("Lost?").result, old.session("b").fork, old.session("b").clear):
        with pytest.raises(warmturn.StoreUnavailableError, match=r"format 2.*upgrade warmturn"):
            call()
    with pytest.raises(RuntimeError, match=r"format 2.*upgrade warmturn"):
        serve("--store", store_url, env=release)
    assert new.session("b").info() == before
    eventually(lambda: newest_first() == list("bcad"))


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
    return connection
sqlite3.connect, valkey.Valkey.execute_command = watched, lambda *a, **k: step() or execute(*a, **k)
open_store(sys.argv[1], pathlib.Path())
"""


def test_the_migration_of_its_store_survives_kills(release, serve, store_url):
    old = serve("--store", store_url, env=release)
    names = [old.client.create_session(messages=[Message("user", str(number))]).id for number in range(300)]
    old.stop()
    num_kills, stride = 0, 8 if store_url.startswith("sqlite") else 2
    while code := subprocess.run(
        [sys.executable, "-c", KILLED_MIGRATION, store_url, str(5 + stride * num_kills)]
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
