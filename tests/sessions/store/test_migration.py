"""`warmturn-server migrate`, between every kind of store."""

import itertools
import shutil
from contextlib import closing
from dataclasses import replace

import pytest

from tests.sessions.store.stored_sessions import DETACHED, LABELS, MESSAGES, TURN
from tests.support.models import REAL_TEMPLATES
from tests.support.programs import ROOT, eventually
from tests.support.server import run_server_command
from warmturn_server.sessions import records
from warmturn_server.sessions.migration import Result, migrate
from warmturn_server.sessions.session import Setup, State
from warmturn_server.sessions.store.interface import (
    UNLIMITED,
    ByteQuota,
    Change,
    DetachedTurn,
    Listing,
    LogEntry,
    SessionKey,
)
from warmturn_server.sessions.store.opening import open_store

ALL = range(UNLIMITED)


def contents(store):
    keys = [SessionKey(name, row.id) for name in store.tenants() for _, row in store.page(Listing(name), "", 99).rows]
    return {
        key: (
            store.read(key, ALL),
            {name: (at, store.read(key, range(0), 0, name).turn) for name, at in store.turn_positions(key).items()},
            store.read_turn(key, ALL, True)[0],
            store.stopping([key]),
            store.stored_bytes(key.tenant),
        )
        for key in keys
    }


def add(store, key, num_turns, uid="", **setup):
    state, encoded = records.encode(State(key.id)), records.encode(Setup(**setup))
    store.commit(change := Change(key, uid or "-".join(key), "", "0", state, encoded, setup.get("ttl_seconds", 0)))
    for number in range(num_turns):
        messages = {"num_kept": 100 * number, "messages": [b"%d" % number] * 100}
        change = replace(
            change, previous_etag=change.etag, etag=f"e{number}", request_id=f"r\0{number}", turn=b"t", **messages
        )
        store.commit(change)
    return change


@pytest.mark.integration
def test_a_stored_fixture_goes_through_all_stores_and_is_served_whole(serve, new_store, tmp_path):
    shutil.copy(ROOT / "tests/sessions/store/stored/format-2/sessions.db", tmp_path)
    urls = [new_store("sqlite"), new_store("valkey"), new_store("pgbouncer"), f"sqlite:{tmp_path}/last.db"]
    for source, target in itertools.pairwise(urls):
        result = run_server_command("migrate", "--from", source, "--to", target)
        assert result.stdout == "Copied 4 sessions, and 0 were there already.\n", result.stderr
    with closing(open_store(urls[0], tmp_path)) as first, closing(open_store(urls[-1], tmp_path)) as last:
        assert contents(first) == contents(last)
    client = serve("--store", urls[2], "--chat-template", REAL_TEMPLATES / "qwen3.jinja").client
    assert [info.id for info in client.list_sessions(labels=LABELS)] == ["chat", "fork"]
    assert (
        client.session("chat").generate(**TURN).result().finish.replayed,
        list(client.session("chat").messages()),
    ) == (True, MESSAGES)
    assert client.session("cut").generate(**DETACHED).result().text == "a" * 400

    client.session("fork").delete()
    client.create_session(session_id="fork")
    again = run_server_command("migrate", "--from", urls[0], "--to", urls[2])
    assert (again.returncode, again.stdout) == (1, "Copied 0 sessions, and 3 were there already.\n")
    assert ("another session fork" in again.stderr, client.session("cut").info().message_count) == (True, 2)
    missing = run_server_command("migrate", "--from", f"sqlite:{tmp_path}/none.db", "--to", urls[2])
    assert (missing.returncode, "is not a file" in missing.stderr, (tmp_path / "none.db").exists()) == (1, True, False)


class Crashing:
    """Passes calls on to a store until it has none left."""

    max_threads = 1

    def __init__(self, store, num_calls):
        self._store, self._calls = store, iter(range(num_calls))

    def __getattr__(self, name):
        if next(self._calls, None) is None:
            raise InterruptedError
        return getattr(self._store, name)


@pytest.mark.parametrize("kind", ["sqlite", "valkey", "postgresql"])
def test_it_goes_on_after_a_crash_at_any_point_and_keeps_expiry(new_store, tmp_path, kind):
    def run(into):
        return migrate(source, into, lambda *_: None)

    with (
        closing(open_store(f"sqlite:{tmp_path}/source.db", tmp_path)) as source,
        closing(open_store(new_store(kind), tmp_path)) as target,
    ):
        long = add(source, SessionKey("a", "long"), 6)
        for name in ("failed", "stopping"):
            add(source, key := SessionKey("b", name), 0)
            source.start_turn(key, "0", "run", DetachedTurn("d", b"request", b"p"), ByteQuota(), 0)
            source.log_turns([LogEntry(key, "run", b"q", 0, [b"step"] * 300, has_failed=name == "failed")])
            source.request_stop(key, "")
        for num_calls in itertools.count():
            try:
                run(Crashing(target, num_calls))
                break
            except InterruptedError:
                found = target.read(long.key, ALL)
                assert not found or len(found.messages) == 600
        assert (num_calls > 10, contents(target)) == (True, contents(source))

        source.commit(
            replace(
                long,
                previous_etag=long.etag,
                etag="new",
                state=records.encode(State("long")),
                request_id="",
                num_kept=1,
            )
        )
        assert run(target) == {Result.COPIED: 1, Result.ALREADY_THERE: 2}
        assert contents(target) == contents(source)
        add(source, brief := SessionKey("c", "brief"), 0, ttl_seconds=1.5)
        assert (run(target)[Result.COPIED], target.read(brief, ALL) is not None) == (1, True)
        eventually(lambda: not target.read(brief, ALL), 5)
