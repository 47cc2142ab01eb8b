"""Servers and stores that are killed, stopped or full."""

import itertools
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
import pytest

import warmturn
from tests.support.heavy import long_export
from tests.support.models import letters_only
from tests.support.postgres import Postgres
from tests.support.programs import eventually, free_port
from tests.support.valkey import Valkey
from warmturn import Message


@pytest.fixture(params=["sqlite", "valkey", "postgresql"])
def store_url(request, new_store):
    return new_store(request.param)


def test_a_restart_keeps_everything_and_waits_for_no_lease(serve, tmp_path):
    options = ["--store", "", "--data-dir", tmp_path, "--lease", "1h"]
    first = serve(*options)
    session = first.client.create_session(system_prompt="Be brief.", ttl=3600, seed=2**64 - 1, **letters_only(5))
    reply = session.generate("Hi", request_id="1", top_logprobs=2).result()
    before = session.info(), list(session.messages())
    next(running := session.generate("Go on", max_tokens=10**6))
    first.kill()
    running.cancel()

    session = serve(*options).client.session(session.id)
    assert (session.info(), list(session.messages())) == before
    replayed = session.generate("Hi", request_id="1", top_logprobs=2).result()
    assert (replayed.text, replayed.logprobs, replayed.finish.replayed) == (reply.text, reply.logprobs, True)
    assert session.generate("Go on").result().finish.cache_miss == "absent"
    assert (tmp_path / "sessions.db").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("kills", [3, pytest.param(50, marks=pytest.mark.full)])
def test_kills_under_load_lose_no_turn_and_double_none(serve, store_url, request, kills):
    options = ["--store", store_url, "--listen", f"127.0.0.1:{free_port()}", "--lease", "500ms"]
    server, moments, ending = serve(*options), random.Random(kills), threading.Event()
    finished, cuts = [{} for _ in range(6)], []

    def talk(number):
        """Even talkers retry. Odd ones give a broken turn up, which may then be whole or absent.

        Two detach their turns, and two give them context.
        """
        kind = [{}, {"detach": True}, {"context": "x", "detach": False}][number // 2]
        with warmturn.Client(server.address, retry_seconds=120) as client:
            session = client.create_session(**letters_only(12, temperature=1))
            client.retry_seconds = 0 if number % 2 else 120
            sessions = [session.id]
            for turn in itertools.takewhile(lambda _: not ending.is_set(), itertools.count()):
                try:
                    if turn % 25 == 24:
                        sessions.append((session := client.create_session(**letters_only(12, temperature=1))).id)
                    finished[number][str(turn)] = session.generate(str(turn), **kind).result().text
                except warmturn.WarmturnError as error:
                    if not number % 2:
                        raise
                    cuts.append(error)
                    time.sleep(0.05)
        return sessions

    def wait_for_turns():
        counts = list(map(len, finished))
        eventually(lambda: any(t.done() for t in talks) or all(map(int.__lt__, counts, map(len, finished))), 120)

    with ThreadPoolExecutor(6) as pool:
        talks = [pool.submit(talk, number) for number in range(6)]
        try:
            for _ in range(kills):
                wait_for_turns()
                time.sleep(moments.uniform(0, 0.3))
                server.kill()
                if store_url.startswith("valkey") and moments.random() < 0.5:
                    request.getfixturevalue("valkey_server").kill()
                    request.getfixturevalue("valkey_server").start()
                if store_url.startswith("postgresql") and moments.random() < 0.5:
                    request.getfixturevalue("postgres_server").kill()
                    request.getfixturevalue("postgres_server").start()
                assert "Traceback" not in server.log
                server = serve(*options)
            wait_for_turns()
        finally:
            ending.set()

    assert len(cuts) >= kills
    eventually(
        lambda: not any(server.client.session(name).info().running_turn for own in talks for name in own.result())
    )
    for number, talked in enumerate(talks):
        messages = [message for name in talked.result() for message in server.client.session(name).messages()]
        assert [message.role for message in messages] == ["user", "assistant"] * (len(messages) // 2)
        stored = [(question.text, reply.text) for question, reply in zip(messages[::2], messages[1::2], strict=True)]
        assert [int(turn) for turn, _ in stored] == sorted({int(turn) for turn, _ in stored})
        assert all(len(reply) == 12 for _, reply in stored)
        assert finished[number].items() <= set(stored)
        assert number % 2 or len(stored) == len(finished[number])
    print(f"\n{kills} kills: {sum(map(len, finished))} finished turns, all stored once")


@contextmanager
def small_disk(folder):
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def assert_fails_and_recovers(session, outage, error, code):
    session.generate("Before").result()
    kept = list(session.messages())
    with outage:
        with pytest.raises(error, match="the session store is") as raised:  # noqa: PT012
            for _ in range(1000):  # a file has some room inside
                kept += [Message("user", "x" * 50), Message("assistant", session.generate("x" * 50).result().text)]
        assert (raised.value.code, raised.value.retry_after > 0) == (code, True)
        assert session._client.complete("No store needed", max_tokens=1).result().ids
    assert list(session.messages()) == kept
    assert session.generate("After").result().text
    assert session.info().message_count == len(kept) + 2


def test_a_full_disk(serve, tmp_path):
    @contextmanager
    def filled():
        with suppress(OSError):
            (disk / "ballast").write_bytes(bytes(4 << 20))
        yield
        assert session.info().message_count
        (disk / "ballast").unlink()

    with small_disk(tmp_path / "disk") as disk:
        server = serve("--store", f"sqlite:{disk}/sessions.db", "--kv-dir", disk / "kv")
        session = server.client.create_session(**letters_only(5))
        assert_fails_and_recovers(session, filled(), warmturn.StoreFullError, grpc.StatusCode.RESOURCE_EXHAUSTED)
        with suppress(OSError):
            (disk / "ballast").write_bytes(bytes(4 << 20))
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert "cannot save caches" in server.log


def test_deleting_works_on_a_disk_that_sessions_have_filled(serve, tmp_path):
    def fill():
        with pytest.raises(warmturn.StoreFullError):  # noqa: PT012
            for number in range(1000):
                sessions.append(client.import_session(long_export(2, "x" * 10_000, 2), session_id=str(number)))

    with small_disk(tmp_path / "disk") as disk:
        server, sessions = serve("--store", f"sqlite:{disk}/sessions.db"), []
        client = server.client
        fill()
        with suppress(OSError):
            (disk / "ballast").write_bytes(bytes(4 << 20))
        sessions[-1].clear()
        assert len(sessions) > 5
        while sessions:
            sessions.pop().delete()
        eventually(lambda: fill() or sessions)
        server.stop()


@pytest.mark.parametrize("is_replaced", [False, True])
def test_no_turn_is_acknowledged_into_a_file_that_is_gone(serve, tmp_path, is_replaced):
    client = serve("--store", f"sqlite:{tmp_path}/data/sessions.db").client
    next(turn := client.create_session().generate("Hi", **letters_only(3000, temperature=1)))
    (tmp_path / "data").rename(tmp_path / "gone")
    if is_replaced:
        shutil.copytree(tmp_path / "gone", tmp_path / "data")
    for call in (turn.result, client.create_session):
        with pytest.raises(warmturn.StoreUnavailableError, match="removed or replaced"):
            call()


def test_a_failover_that_moves_the_address_to_another_valkey(serve, valkey_server, tmp_path):
    """The old primary keeps its connections, as it does behind a Kubernetes Service."""
    session = serve("--store", valkey_server.url).client.create_session(**letters_only(5))
    session.generate("Before").result()
    old, address = valkey_server.client, valkey_server.port
    old.config_set("repl-diskless-sync-delay", 0)
    with Valkey(tmp_path / "second", "--replicaof", "127.0.0.1", str(address)) as second:
        new = second.client
        eventually(lambda: new.info("replication")["master_link_status"] == "up")
        new.replicaof("NO", "ONE")
        old.config_set("port", free_port())
        new.config_set("port", address)
        old.replicaof("127.0.0.1", address)
        assert session.generate("After").result().text
        assert [message.text for message in session.messages()][::2] == ["Before", "After"]


def test_a_valkey_that_is_full_stopped_or_frozen(serve, valkey_server):
    server = serve("--store", valkey_server.url)

    @contextmanager
    def full():
        spare = server.client.create_session(messages=[Message("user", "Hi")])
        valkey_server.client.config_set("maxmemory", 1)
        yield
        spare.clear()
        spare.delete()
        valkey_server.client.config_set("maxmemory", 0)

    @contextmanager
    def stopped():
        valkey_server.kill()
        yield
        eventually(lambda: "the session store is unavailable" in server.log)
        valkey_server.start()

    @contextmanager
    def frozen():
        os.kill(valkey_server.process.pid, signal.SIGSTOP)
        yield
        os.kill(valkey_server.process.pid, signal.SIGCONT)

    for outage, error, code in [
        (full, warmturn.StoreFullError, grpc.StatusCode.RESOURCE_EXHAUSTED),
        (stopped, warmturn.StoreUnavailableError, grpc.StatusCode.UNAVAILABLE),
        (frozen, warmturn.StoreUnavailableError, grpc.StatusCode.UNAVAILABLE),
    ]:
        assert_fails_and_recovers(server.client.create_session(**letters_only(5)), outage(), error, code)
    assert "Traceback" not in server.log


def test_a_postgresql_that_is_stopped_or_frozen(serve, postgres_server):
    server = serve("--store", postgres_server.new_database())

    @contextmanager
    def stopped():
        postgres_server.kill()
        try:
            yield
        finally:
            postgres_server.start()

    @contextmanager
    def frozen():
        postgres_server.send_to_all(signal.SIGSTOP)
        try:
            yield
        finally:
            postgres_server.send_to_all(signal.SIGCONT)

    for outage in (stopped, frozen):
        session = server.client.create_session(**letters_only(5))
        assert_fails_and_recovers(session, outage(), warmturn.StoreUnavailableError, grpc.StatusCode.UNAVAILABLE)
    assert "Traceback" not in server.log


@pytest.mark.integration
def test_promoting_a_synchronous_standby_under_load_loses_no_turn_and_doubles_none(serve):
    replies, ending = [[] for _ in range(6)], threading.Event()

    def talk(number):
        with warmturn.Client(servers[number % 2].address, retry_seconds=60) as client:
            session = client.create_session(**letters_only(5, temperature=1))
            while not ending.is_set():
                question = str(len(replies[number]) // 2)
                replies[number] += question, session.generate(question, detach=number > 3).result().text
            return [message.text for message in session.messages()]

    def wait_for_turns():
        counts = [len(own) + 10 for own in replies]
        eventually(lambda: any(t.done() for t in talks) or all(map(int.__lt__, counts, map(len, replies))), 90)

    with Postgres() as primary, Postgres(primary) as standby, ThreadPoolExecutor(6) as pool:
        primary.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
        primary.execute("SELECT pg_reload_conf()")
        eventually(lambda: primary.execute("SELECT sync_state FROM pg_stat_replication") == [("sync",)])
        url = f"postgresql://test@127.0.0.1:{standby.port},127.0.0.1:{primary.port}/postgres"
        servers = [serve("--store", url, "--lease", "1s") for _ in range(2)]
        talks = [pool.submit(talk, number) for number in range(6)]
        try:
            wait_for_turns()
            primary.kill()
            standby.execute("SELECT pg_promote()")
            wait_for_turns()
        finally:
            ending.set()
        assert [own.result() for own in talks] == replies
    assert not any("Traceback" in server.log for server in servers)


def test_a_turn_that_outlives_an_outage_can_still_be_stopped(serve, valkey_server):
    session = serve("--store", valkey_server.url, "--lease", "500ms").client.create_session()
    next(turn := session.generate("Hi", **letters_only(10**6)))
    valkey_server.kill()
    time.sleep(0.6)
    valkey_server.start()
    eventually(session.cancel_turn, 5)
    assert turn.result().finish.reason == "cancelled"
