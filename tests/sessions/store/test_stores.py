"""One suite for all stores. Each store object stands for a replica."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from tests.support.postgres import Postgres
from tests.support.programs import eventually, free_port
from tests.support.valkey import Valkey
from warmturn_server.errors import Reason, RequestError, StartupError
from warmturn_server.sessions.store.database import Database
from warmturn_server.sessions.store.interface import (
    REMOVALS_KEPT,
    SCAN_LIMIT,
    SLICE_MESSAGES,
    TIMEOUT_SECONDS,
    Annotation,
    ByteQuota,
    Change,
    DetachedTurn,
    Found,
    Listing,
    LogEntry,
    Outcome,
    Quota,
    Row,
    SessionKey,
    Splice,
)
from warmturn_server.sessions.store.opening import open_store

KEY, ALL = SessionKey("tenant", "a"), range(1 << 31)
STATE, LATER = (b'{"updated_at":"2026-01-01T00:00:00%sZ"}' % fraction for fraction in (b"", b".5"))


@pytest.fixture(params=["sqlite", "valkey", "postgresql", "pgbouncer"])
def store_url(request, new_store):
    return new_store(request.param)


@pytest.fixture
def replica(store_url, tmp_path):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(open_store(store_url, tmp_path)))


def new(key=KEY, **more):
    return Change(key, f"uid of {key}", "", "e1", STATE, b"setup", **more)


def after(change, **more):
    following = {
        "previous_etag": change.etag,
        "etag": change.etag + "+",
        "setup": None,
        "request_id": "",
        "messages": (),
    }
    return replace(change, **{**following, "num_kept": change.num_kept + len(change.messages), **more})


def start_turn(store, etag, run_id, turn, quota=None, ttl_seconds=0):
    return store.start_turn(KEY, etag, run_id, turn, quota or ByteQuota(), ttl_seconds)


def listed(store, listing, after="", limit=1000, **more):
    return [row.id for _, row in store.page(listing, after, limit, **more).rows]


def test_what_one_replica_commits_another_reads(replica):
    writer, reader = replica(), replica()
    assert reader.read(KEY, ALL) is None
    first = new(messages=[b"q", b"\0\xff"], request_id="r\0/é", turn=b"t")
    second = after(first, messages=[b"%d" % number for number in range(9000)], state=LATER)
    assert [writer.commit(first), writer.commit(second)] == [Outcome.DONE] * 2
    row = Row(
        "a",
        first.uid,
        "e1+",
        9002,
        b"setup",
        LATER,
        sum(map(len, [b"setup", *first.messages, b"t", *second.messages])),
    )
    assert reader.read(KEY, ALL, request_id="r\0/é") == Found(row, [*first.messages, *second.messages], b"t", 1)
    assert reader.read(KEY, range(0), request_id="r") == Found(row, [], None)
    assert reader.read(KEY, range(1, 4)).messages == [b"\0\xff", b"0", b"1"]
    assert reader.read(KEY, ALL, max_bytes=3).messages == [b"q", b"\0\xff", b"0"]
    assert reader.read(KEY, range(9002, 9999)).messages == []
    assert reader.read(SessionKey("other", "a"), ALL) is None


def test_a_lease_comes_with_its_session_and_its_last_messages(replica):
    store = replica()
    assert store.acquire(KEY, 60) == (None, 0)
    store.commit(new(messages=[b"a", b"b", b"c"], request_id="r", turn=b"t"))
    for start, messages in [(-2, [b"b", b"c"]), (-9, [b"a", b"b", b"c"]), (9, [])]:
        assert store.acquire(KEY, 60, "r", start=start) == (Found(store.read(KEY, ALL).row, messages, b"t", 2), 9)
    assert store.acquire(KEY, 60).found.messages == []


def test_of_many_commits_on_one_etag_one_wins(replica):
    stores, change = [replica() for _ in range(4)], None
    with ThreadPoolExecutor(4) as pool:
        for count in range(20):
            rivals = [after(change, etag=f"{count}/{n}", messages=[b"%d" % n]) if change else new() for n in range(4)]
            outcomes = list(pool.map(lambda store, rival: store.commit(rival), stores, rivals))
            assert sorted(outcomes) == [Outcome.CONFLICT] * 3 + [Outcome.DONE]
            change = rivals[outcomes.index(Outcome.DONE)]
            assert stores[0].read(KEY, range(0)).row[2:4] == (change.etag, count)


def test_turns_go_with_their_replies(replica):
    store = replica()
    store.commit(change := new(messages=[b"q1", b"a1"], request_id="1", turn=b"t1"))
    store.commit(change := after(change, messages=[b"q2", b"a2"], request_id="2", turn=b"t2"))
    for num_kept, messages, turns in [(3, [b"q1", b"a1", b"q2"], [b"t1", None]), (0, [], [None, None])]:
        store.commit(change := after(change, num_kept=num_kept))
        assert store.read(KEY, ALL).messages == messages
        assert [store.read(KEY, ALL, request_id=name).turn for name in "12"] == turns


def test_a_splice_moves_later_turns_up_frees_its_bytes_and_retires_the_uid(replica):
    store, other = replica(), replica()
    store.commit(change := new(messages=[b"q1", b"a1"], request_id="1", turn=b"t1", labels=["label"]))
    for name in (b"2", b"3"):
        store.commit(change := after(change, messages=[b"q" + name, b"a" + name], request_id=name.decode(), turn=b"tt"))
    assert (store.turn_positions(KEY), store.tenants()) == ({"1": 1, "2": 3, "3": 5}, [KEY.tenant])
    cursor, _ = other.removed_since(None)
    assert other.acquire(KEY, 60)

    def splice(etag, uid, positions, request_id):
        return store.splice(Splice(KEY, uid, etag, uid, STATE, positions, request_id, expires_without_turns=True))

    assert [splice(etag, "u2", range(2, 4), "2") for etag in ("stale", change.etag)] == [Outcome.CONFLICT, Outcome.DONE]
    row = Row("a", "u2", "u2", 4, b"setup", STATE, 5 + 8 + 4)
    assert other.read(KEY, ALL, request_id="3") == Found(row, [b"q1", b"a1", b"q3", b"a3"], b"tt", 3)
    assert splice("u2", "u3", range(4, 4), "1") is Outcome.DONE
    other.release(KEY)
    assert (other.turn_positions(KEY), other.stored_bytes(KEY.tenant)) == ({"3": 3}, 5 + 8 + 2)
    assert other.removed_since(cursor)[1] == other.missing([change.uid, "u2", "u3"]) == [change.uid, "u2"]
    assert (splice("u3", "u4", range(2, 4), "3"), other.read(KEY, ALL)) == (Outcome.DONE, None)
    assert (other.expire(9), other.stored_bytes(KEY.tenant)) == (1, 0)


def test_an_annotation_ignores_the_lease_keeps_the_turns_and_counts_its_bytes(replica):
    store, other = replica(), replica()
    store.commit(change := new(messages=[b"q", b"a"], request_id="1", turn=b"t", labels=["old"]))
    assert other.acquire(KEY, 60)

    def annotate(previous, etag, labels, **more):
        return store.annotate(Annotation(KEY, previous, etag, STATE, labels, ByteQuota(of_tenant=16), **more))

    assert [annotate(etag, "e2", ["new"], setup=b"setup 2") for etag in ("stale", "e1")] == [
        Outcome.CONFLICT,
        Outcome.DONE,
    ]
    outcomes = [annotate("e2", "e3", ["new"], message=text, position=1) for text in (b"a" * 8, b"a, note")]
    assert outcomes == [Outcome.TENANT_BYTES_REACHED, Outcome.DONE]
    row = Row("a", change.uid, "e3", 2, b"setup 2", STATE, 16)
    assert (other.read(KEY, ALL, request_id="1"), other.stored_bytes(KEY.tenant)) == (
        Found(row, [b"q", b"a, note"], b"t", 1),
        16,
    )
    for newest_first in (False, True):
        assert [
            len(store.page(Listing(KEY.tenant, [label], newest_first), "", 9).rows) for label in ("old", "new")
        ] == [0, 1]
    assert not store.acquire(KEY, 60)


@pytest.mark.parametrize("num_messages", [2, SLICE_MESSAGES + 1])
def test_a_commit_with_a_new_uid_retires_the_old_one(replica, num_messages):
    store = replica()
    store.commit(change := new(messages=[b"m"] * num_messages, labels=["label"]))
    for uid, num_kept in (("u2", num_messages - 1), ("u3", 0)):
        cursor, old = store.removed_since(None)[0], change.uid
        change = after(change, uid=uid, num_kept=num_kept)
        assert store.commit(change) is Outcome.DONE
        assert (store.removed_since(cursor)[1], store.missing([old, uid])) == ([old], [old])
        found = store.read(KEY, ALL)
        assert (found.row.uid, found.messages, listed(store, Listing("tenant", ["label"]))) == (
            uid,
            [b"m"] * num_kept,
            ["a"],
        )


def test_a_detached_turn_counts_against_its_tenants_bytes_also_once_it_has_failed(replica):
    store, turn = replica(), DetachedTurn("r", b"request", b"p")
    store.commit(change := new())
    assert start_turn(store, "e1", "1", turn, ByteQuota(of_tenant=12)) is Outcome.TENANT_BYTES_REACHED
    assert start_turn(store, "e1", "1", turn, ByteQuota(of_tenant=13)) is Outcome.DONE
    for entry, size in [
        (LogEntry(KEY, "1", b"pp", 0, [b"a", b"bb"]), 7 + 2 + 3),
        (LogEntry(KEY, "1", b"pp", 1, [b"c"]), 7 + 2 + 2),
        (LogEntry(KEY, "1", b"a long note", has_failed=True), 11),
    ]:
        store.log_turns([entry])
        assert store.stored_bytes("tenant") == 5 + size
    assert store.read_turn(KEY, ALL, True)[0] == ("r", b"", b"a long note", [])
    assert (
        store.commit(new(SessionKey("tenant", "b"), byte_quota=ByteQuota(of_tenant=20))) is Outcome.TENANT_BYTES_REACHED
    )
    store.commit(after(change))
    assert store.stored_bytes("tenant") == 5


def test_racing_creations_and_growth_keep_to_their_quotas(replica):
    stores = [replica() for _ in range(4)]
    for tenant, limit in (("a", {"quota": Quota(of_tenant=10)}), ("b", {"byte_quota": ByteQuota(of_tenant=50)})):
        changes = [new(SessionKey(tenant, str(number)), **limit) for number in range(40)]
        with ThreadPoolExecutor(4) as pool:
            outcomes = list(pool.map(lambda store, change: store.commit(change), stores * 10, changes))
        assert outcomes.count(Outcome.DONE) == stores[0].count(tenant).of_tenant == 10


def test_pages_and_quotas_are_by_tenant(replica):
    store, ids = replica(), sorted(f"{prefix}{number}" for prefix in "aZ_" for number in range(100))
    for key in [*(SessionKey("t", name) for name in reversed(ids)), SessionKey("t2", "a")]:
        store.commit(new(key))
    assert listed(store, Listing("t")) == ids
    assert listed(store, Listing("t"), ids[4], 2) == ids[5:7]
    assert len(listed(store, Listing("t"), max_bytes=5 * len(STATE + b"setup") // 2)) == 3
    assert (store.count("t"), store.count("none")) == ((301, 300), (301, 0))
    assert store.commit(new(quota=Quota(total=301))) is Outcome.TOTAL_REACHED
    assert store.commit(new(SessionKey("t2", "b"), quota=Quota(of_tenant=1))) is Outcome.TENANT_REACHED
    assert store.commit(new(quota=Quota(302, 1))) is Outcome.DONE


def test_a_listing_walks_its_rarest_label_and_no_further_than_a_slice(replica):
    store = replica()
    for number in range(SCAN_LIMIT + 2):
        store.commit(new(SessionKey("t", f"a{number:04}"), labels=["common"]))
    store.commit(change := new(SessionKey("t", "z"), labels=["common", "rare"]))
    store.commit(replace(new(SessionKey("t", "b"), labels=["rare", "common"]), state=LATER))
    assert listed(store, Listing("t", ["common", "rare"])) == ["b", "z"]
    assert listed(store, Listing("t", ["common", "rare"], newest_first=True)) == ["b", "z"]
    page = store.page(Listing("t", ["common"]), "", 10**6)
    assert (len(page.rows), len(listed(store, Listing("t", ["common"]), page.resume_after))) == (SCAN_LIMIT, 4)
    store.commit(change := after(change, state=LATER, messages=[b"m"] * (SLICE_MESSAGES + 1)))
    store.commit(after(change, num_kept=0))  # which gives a large session a new row
    for labels in ([], ["rare"]):
        assert listed(store, Listing("t", labels, newest_first=True), limit=2) == ["z", "b"]


def test_a_detached_turn_keeps_its_session_until_a_commit_and_obeys_only_its_last_run(replica):
    first, second = replica(), replica()
    first.commit(change := new())
    assert first.acquire(KEY, 60, "r", True)
    assert start_turn(first, "stale", "1", DetachedTurn("r", b"request", b"p0")) is Outcome.CONFLICT
    assert start_turn(first, "e1", "1", DetachedTurn("r", b"request", b"p0")) is Outcome.DONE
    assert first.log_turns([LogEntry(KEY, "1", b"p1", 0, [b"a", b"b", b"c"]), LogEntry(KEY, "0", b"")]) == [True, False]
    assert (second.read_turn(KEY, range(1, 9), False), second.abandoned_turns(9)) == (
        (("r", b"", b"p1", [b"b", b"c"]), "r"),
        [],
    )
    first.release(KEY)
    assert (second.abandoned_turns(9), second.request_stop(KEY, "x"), second.request_stop(KEY, "r")) == (
        [(KEY, "r")],
        False,
        True,
    )
    assert [bool(second.acquire(KEY, 60, *turn)) for turn in [(), ("r",), ("x", True), ("r", True)]] == [False] * 3 + [
        True
    ]
    assert (start_turn(second, "e1", "2", DetachedTurn("r", b"", b"p2")), second.stopping([KEY])) == (
        Outcome.DONE,
        [KEY],
    )
    assert second.log_turns([LogEntry(KEY, run, b"p3", 1, [run.encode()]) for run in "21"]) == [True, False]
    assert first.read_turn(KEY, ALL, True)[0] == ("r", b"request", b"p3", [b"a", b"2"])
    second.commit(after(change))
    assert (first.read_turn(KEY, ALL, True), first.abandoned_turns(9), first.stopping([KEY])) == ((None, None), [], [])


def purge(store):
    return sum(1 for _ in iter(lambda: store.purge(None), False))


def test_bytes_are_counted_and_only_growth_meets_their_quotas(replica):
    store, other = replica(), SessionKey("tenant", "b")
    store.commit(change := new(messages=[b"q" * 45, b"a" * 40], request_id="1", turn=b"t" * 10))
    store.commit(new(other))
    assert (store.read(KEY, ALL).row.size, store.stored_bytes("tenant"), store.stored_bytes("other")) == (100, 105, 0)
    for quota, outcome in [
        (ByteQuota(of_session=100), Outcome.SESSION_BYTES_REACHED),
        (ByteQuota(of_tenant=105), Outcome.TENANT_BYTES_REACHED),
        (ByteQuota(101, 106), Outcome.DONE),
    ]:
        assert store.read(KEY, ALL).row.etag == change.etag
        grown = after(change, messages=[b"x"], byte_quota=quota)
        assert store.commit(grown) is outcome
    change = after(grown, num_kept=1, setup=b"s", byte_quota=ByteQuota(1, 1))
    assert store.commit(change) is Outcome.DONE
    assert store.stored_bytes("tenant") == 46 + 5
    store.delete(KEY, change.etag)
    assert store.stored_bytes("tenant") == 5


def test_staged_messages_count_at_once_and_show_only_with_their_commit(replica):
    store, reader, change = replica(), replica(), new(num_kept=3, messages=[b"d"])
    assert store.stage("tenant", change.uid, 0, [b"a", b"b"], ByteQuota()) is Outcome.DONE
    assert store.stage("tenant", change.uid, 2, [b"c"], ByteQuota(of_tenant=2)) is Outcome.TENANT_BYTES_REACHED
    assert store.stage("tenant", change.uid, 2, [b"c"], ByteQuota(of_session=2)) is Outcome.SESSION_BYTES_REACHED
    assert store.commit(change) is Outcome.STAGING_LOST
    assert store.stage("tenant", change.uid, 2, [b"c"], ByteQuota()) is Outcome.DONE
    purge(reader)
    assert (reader.read(KEY, ALL), listed(reader, Listing("tenant")), reader.count("tenant")) == (
        None,
        [],
        (0, 0),
    )
    assert reader.stored_bytes("tenant") == 3
    assert store.commit(change) is Outcome.DONE
    store.discard(change.uid)  # as after a commit whose answer was lost
    purge(store)
    assert (reader.read(KEY, ALL).messages, reader.count("tenant")) == ([b"a", b"b", b"c", b"d"], (1, 1))


@pytest.mark.parametrize("ending", ["discarded", "crashed"])
def test_staged_messages_that_are_given_up_are_freed(replica, monkeypatch, ending):
    if ending == "crashed":
        for module in ("sqlite", "valkey", "postgres"):
            monkeypatch.setattr(f"warmturn_server.sessions.store.{module}.STAGING_SECONDS", 0.2)
    store, change = replica(), new(num_kept=1)
    store.stage("tenant", change.uid, 0, [b"a"], ByteQuota())
    if ending == "discarded":
        store.discard(change.uid)
    eventually(lambda: (purge(store), store.stored_bytes("tenant"))[1] == 0)
    assert store.commit(change) is Outcome.STAGING_LOST


@pytest.mark.parametrize("kind", ["delete", "clear"])
def test_a_long_session_goes_at_once_and_a_sql_store_frees_it_in_slices(replica, store_url, kind):
    store = replica()
    store.commit(change := new(messages=[b"m"] * 10 * SLICE_MESSAGES, request_id="1", turn=b"t"))
    if kind == "delete":
        assert store.delete(KEY, change.etag) is Outcome.DONE
        assert (store.read(KEY, ALL), store.count("tenant")) == (None, (0, 0))
    else:
        assert store.commit(after(change, num_kept=0)) is Outcome.DONE
        assert store.read(KEY, ALL, request_id="1") == (
            Row("a", change.uid, "e1+", 0, b"setup", STATE, 5),
            [],
            None,
            None,
        )
    assert purge(store) >= 10 * (not store_url.startswith("valkey"))
    assert store.stored_bytes("tenant") == (0 if kind == "delete" else 5)


def test_a_lease_excludes_others_until_it_is_released_or_runs_out(replica):
    first, second = replica(), replica()
    first.commit(change := new())
    assert first.acquire(KEY, 0.5)
    assert first.renew([KEY], 60) == []
    time.sleep(0.55)
    second.release(KEY)
    assert second.renew([KEY], 0.001) == [KEY]
    assert not second.acquire(KEY, 60)
    assert second.commit(after(change)) is second.delete(KEY, "e1") is Outcome.CONFLICT
    first.release(KEY)
    assert second.acquire(KEY, 0.05)
    time.sleep(0.1)
    assert first.acquire(KEY, 60)
    assert second.commit(after(change)) is Outcome.CONFLICT
    assert first.acquire(KEY, 60)
    assert first.commit(after(change)) is Outcome.DONE


@pytest.mark.parametrize("kind", ["create", "change", "delete"])
def test_a_replica_that_dies_just_after_its_change_leaves_no_lease(replica, kind):
    dying, other = replica(), replica()
    if kind != "create":
        other.commit(new())
    assert dying.acquire(KEY, 60)

    def change(etag):
        return dying.delete(KEY, etag) if kind == "delete" else dying.commit(replace(new(), previous_etag=etag))

    assert change("stale") is Outcome.CONFLICT
    assert not other.acquire(KEY, 60)
    assert change("" if kind == "create" else "e1") is Outcome.DONE
    assert other.acquire(KEY, 60)
    dying.release(KEY)
    assert not dying.acquire(KEY, 60)


def test_only_the_turn_that_is_meant_is_marked_to_stop(replica):
    runner, other = replica(), replica()
    assert not other.request_stop(KEY, "")
    runner.acquire(KEY, 60)
    assert not other.request_stop(KEY, "")
    for running, asked, is_hit in [
        ("r", "s", False),
        ("r", "r", True),
        ("", "r", False),
        ("", "", True),
        ("r", "", True),
    ]:
        runner.acquire(KEY, 60, running)
        assert other.request_stop(KEY, asked) == is_hit
        assert runner.stopping([SessionKey("x", "y"), KEY]) == [KEY] * is_hit
    runner.release(KEY)
    assert not other.stopping([KEY])


def test_a_session_expires_unless_it_is_leased_or_changed(replica):
    store, changes = replica(), {name: new(SessionKey("t", name), ttl_seconds=0.5, messages=[b"m"]) for name in "abcd"}
    for name, change in changes.items():
        store.commit(change)
        if name == "a":
            store.acquire(change.key, 60)
    store.commit(after(changes["b"], ttl_seconds=0))
    cursor, _ = store.removed_since(None)
    time.sleep(0.55)
    assert listed(store, Listing("t")) == ["a", "b"]
    assert store.acquire(changes["c"].key, 60)
    assert store.read(changes["c"].key, ALL) is store.read(changes["d"].key, ALL) is None
    assert (store.expire(1), store.expire(9), store.count("t").total) == (1, 0, 2)
    assert store.removed_since(cursor) == (cursor + 2, [changes["c"].uid, changes["d"].uid])
    assert store.missing([change.uid for change in changes.values()]) == [changes["c"].uid, changes["d"].uid]
    assert store.commit(after(changes["a"], ttl_seconds=60)) is Outcome.DONE


def test_a_session_does_not_expire_while_its_detached_turn_is_between_replicas(replica):
    first, second = replica(), replica()
    first.commit(new(ttl_seconds=60))
    start_turn(first, "e1", "1", DetachedTurn("r", b"request", b"p"), ttl_seconds=0.3)
    time.sleep(0.35)
    assert (second.expire(9), listed(second, Listing(KEY.tenant))) == (0, [KEY.id])
    assert second.acquire(KEY, 60, "r", True)
    assert second.log_turns([LogEntry(KEY, "1", b"p", has_failed=True)]) == [True]
    second.release(KEY)
    assert second.expire(9) == 1


def test_a_deleted_session_leaves_nothing_to_its_successor(replica):
    store = replica()
    store.commit(new(messages=[b"m"], request_id="r", turn=b"t", ttl_seconds=60))
    assert (store.delete(KEY, "stale"), store.delete(KEY, "e1")) == (Outcome.CONFLICT, Outcome.DONE)
    store.commit(new())
    assert store.read(KEY, ALL, request_id="r")[1:] == ([], None, None)
    assert store.removed_since(1) == (1, [])
    assert store.removed_since(None) == store.removed_since(5) == (1, None)


@pytest.mark.full
def test_a_replica_that_fell_far_behind_is_told_so(replica):
    store = replica()
    for number in range(REMOVALS_KEPT + 1):
        store.commit(new(SessionKey("t", str(number)), ttl_seconds=0.001))
    time.sleep(0.01)
    assert store.expire(10**6) == REMOVALS_KEPT + 1
    assert store.removed_since(0)[1] is None
    assert len(store.removed_since(1)[1]) == REMOVALS_KEPT


def test_a_newer_or_foreign_database_is_refused_untouched(tmp_path):
    open_store(None, tmp_path).close()
    path = tmp_path / "sessions.db"
    for statement, cause in [("user_version = 4", "format 4.*upgrade"), ("application_id = 7", "another program")]:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(f"PRAGMA {statement}")
        before = path.read_bytes()
        with pytest.raises(StartupError, match=cause):
            open_store(None, tmp_path)
        assert path.read_bytes() == before
    path.write_text("Not a database. " * 99)
    with pytest.raises(StartupError, match=r"sessions\.db: file is not a database"):
        open_store(None, tmp_path)


def test_a_newer_valkey_store_is_refused_untouched(valkey_server, tmp_path):
    running = open_store(valkey_server.url, tmp_path)
    valkey_server.client.set("warmturn:format", 4)
    with pytest.raises(StartupError, match=r"format 4.*upgrade"):
        open_store(valkey_server.url, tmp_path)
    with pytest.raises(RequestError, match="format 4") as raised:
        running.commit(new())
    assert raised.value.reason is Reason.STORE_UNAVAILABLE
    assert valkey_server.client.keys() == [b"warmturn:format"]


def test_postgresql_refusals_name_their_cause_at_once_and_no_password(postgres_server, tmp_path):
    url, place = postgres_server.new_database(), f"127.0.0.1:{postgres_server.port}"
    database = url.rpartition("/")[2]
    with closing(open_store(url.replace("postgresql", "POSTGRES"), tmp_path, password="cret")) as running:
        assert running.description == f"postgres://{place}/{database}"
        postgres_server.execute("UPDATE warmturn.format SET version = 4", database)
        with pytest.raises(RequestError, match="format 4"):
            running.commit(new())
    for wrong, cause in [
        (url, "format 4.*upgrade"),
        (f"postgresql://test:cret@{place}/other", 'database "other" does not exist'),
        (f"postgresql://test:se@cret@{place}", "percent-encoded"),
        (f"postgresql://test:se%cret@{place}", "percent-encoded"),
        (f"postgresql://test:cret@{place}?unknown=1", "bad port or option"),
    ]:
        with pytest.raises(StartupError, match=cause) as raised:
            open_store(wrong, tmp_path, wait_seconds=600)
        assert "cret" not in str(raised.value)


@pytest.mark.integration
def test_a_valkey_password(tmp_path):
    with Valkey(tmp_path, "--requirepass", "se/cret") as server:
        place = f"127.0.0.1:{server.port}"
        assert open_store(f"REDIS://:se%2Fcret@{place}/1", tmp_path).description == f"redis://{place}/1"
        assert open_store(server.url, tmp_path, password="se/cret").count("") == (0, 0)
        for url in (f"valkey://:se/cret@{place}", f"valkey://:cret@{place}", f"http://:cret@{place}", "sqlite:"):
            with pytest.raises(StartupError, match="store") as raised:
                open_store(url, tmp_path, wait_seconds=60)
            assert "cret" not in str(raised.value)
    with pytest.raises(StartupError, match=f"cannot use the store at valkey://{place}: .*refused"):
        open_store(server.url, tmp_path)


def test_an_unwritable_data_directory_is_refused_unless_loss_is_allowed(tmp_path, caplog):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"Set --data-dir or --store.*--allow-data-loss"):
        open_store(None, tmp_path / "file/data")
    assert open_store(None, tmp_path / "file/data", allows_data_loss=True).commit(new()) is Outcome.DONE
    assert "will be lost" in caplog.text
    with pytest.raises(StartupError, match="cannot use the store"):
        open_store(f"sqlite:{tmp_path}/file/sessions.db", tmp_path, allows_data_loss=True)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("options", "fix"),
    [
        (["--appendfsync", "everysec"], "Set `appendfsync always`"),
        (
            ["--appendonly", "no", "--maxmemory-policy", "allkeys-lru"],
            "`appendonly yes`, `maxmemory-policy noeviction`",
        ),
        (["--no-appendfsync-on-rewrite", "yes"], "`no-appendfsync-on-rewrite no`"),
        (["--rename-command", "CONFIG", ""], "Permit CONFIG GET"),
    ],
)
def test_a_valkey_that_could_lose_turns_is_refused_untouched_unless_loss_is_allowed(tmp_path, caplog, options, fix):
    with Valkey(tmp_path, *options) as server:
        with pytest.raises(StartupError, match=f"could lose finished turns.*{fix}.*--allow-data-loss"):
            open_store(server.url, tmp_path)
        assert not server.client.keys()
        assert open_store(server.url, tmp_path, allows_data_loss=True).commit(new()) is Outcome.DONE
        assert fix in caplog.text


@pytest.mark.integration
def test_postgresql_is_made_to_wait_for_its_disk_and_is_refused_without_fsync(tmp_path):
    with Postgres() as server:

        def configure(name, value):
            server.execute(f"ALTER SYSTEM SET {name} = '{value}'")
            server.execute("SELECT pg_reload_conf()")
            eventually(lambda: server.execute(f"SHOW {name}") == [(value,)])

        # Left alone, it would now write a commit only after ten seconds.
        configure("synchronous_commit", "off")
        configure("wal_writer_delay", "10s")
        with closing(open_store(server.url(), tmp_path)) as store:
            for name in "abc":
                store.commit(new(SessionKey("t", name)))
        server.kill()
        with closing(open_store(server.start().url(), tmp_path)) as store:
            assert listed(store, Listing("t")) == list("abc")
        configure("fsync", "off")
        with pytest.raises(StartupError, match=r"Set `fsync = on`.*--allow-data-loss"):
            open_store(server.url(), tmp_path)
        open_store(server.url(), tmp_path, allows_data_loss=True).close()


def test_a_postgresql_database_in_sql_ascii_works(postgres_server, tmp_path):
    postgres_server.execute("CREATE DATABASE ascii ENCODING SQL_ASCII TEMPLATE template0")
    with closing(open_store(postgres_server.url("ascii"), tmp_path)) as store:
        assert store.commit(change := new(messages=["é".encode()])) is Outcome.DONE
        assert store.commit(after(change)) is Outcome.DONE
        assert store.read(KEY, ALL)[:2] == (Row("a", change.uid, "e1+", 1, b"setup", STATE, 7), ["é".encode()])


def test_an_outside_reader_does_not_hold_the_store_up(tmp_path):
    store = open_store(None, tmp_path)
    store.commit(new())
    with closing(sqlite3.connect(tmp_path / "sessions.db")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM sessions").fetchall()
        store.delete(KEY, "e1")
        started = time.monotonic()
        store.expire(1)
        assert time.monotonic() - started < TIMEOUT_SECONDS
    store.expire(1)
    assert (tmp_path / "sessions.db-wal").stat().st_size == 0


@pytest.mark.integration
def test_a_read_only_or_cluster_mode_valkey_is_refused_by_name(tmp_path):
    for name, options, cause in [
        ("replica", ["--replicaof", "127.0.0.1", str(free_port())], "read only replica.*Give the primary's address"),
        ("cluster", ["--cluster-enabled", "yes", "--cluster-port", str(free_port())], "(?i)cluster"),
    ]:
        with Valkey(tmp_path / name, *options) as server, pytest.raises(StartupError, match=cause):
            open_store(server.url, tmp_path)


def test_a_server_does_not_checkpoint_a_sqlite_file_while_another_writes(tmp_path):
    """That race corrupts a file under SQLite before 3.51.3."""
    with closing(Database(tmp_path / "s.db")) as writer, closing(Database(tmp_path / "s.db")) as other:
        with ThreadPoolExecutor(1) as pool, writer.writing(durably=False):
            assert not wait([checkpoint := pool.submit(other.empty_log)], timeout=0.3).done
        assert checkpoint.result()
