"""Two servers on one store."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta

import grpc
import pytest

import warmturn
from tests.support.models import letters_only
from tests.support.programs import eventually
from tests.support.server import SMALL_WINDOW, Server
from tests.support.valkey import Valkey
from warmturn import FinishReason, Message
from warmturn.v1 import session_service_pb2 as pb
from warmturn.v1.session_service_pb2_grpc import SessionServiceStub

ENDLESS = letters_only(2**31 - 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("replicas")


@pytest.fixture(scope="module", params=["sqlite", "valkey", "postgresql"])
def replicas(request, tiny_model, data_dir, folder):
    with Valkey(folder / "valkey") if request.param == "valkey" else nullcontext() as valkey:
        store = valkey.url if valkey else f"sqlite:{folder}/sqlite/sessions.db"
        if request.param == "postgresql":
            store = request.getfixturevalue("postgres_server").new_database()
        options = ["--store", store, "--precision", "fp32", "--lease", "1s", "--kv-dir", folder / f"{request.param}-kv"]
        options += ["--kv-memory", "32MiB"]
        with Server(tiny_model, data_dir, *options) as first, Server(tiny_model, data_dir, *options) as second:
            yield first, second
    assert "Traceback" not in first.log + second.log


@pytest.fixture
def handles(replicas):
    """Of one session, on each replica."""
    session = replicas[0].client.create_session(**letters_only(5))
    return session, replicas[1].client.session(session.id)


def test_conversations_sent_to_either_at_random_equal_those_of_one_server(replicas, client):
    def converse(clients, number):
        moves, places, replies = random.Random(number), random.Random(-number), []
        name = clients[0].create_session(system_prompt=f"Reader {number % 2}", **letters_only(15, temperature=0)).id
        for turn in range(12):
            session = places.choice(clients).session(name)
            if (move := moves.random()) < 0.15:
                session.rewind(moves.randint(0, session.info().message_count))
            elif move < 0.3:
                name = session.fork().id
            elif move < 0.4:
                session.append(Message("user", "Also this."))
            replies.append(places.choice(clients).session(name).generate(f"Question {turn}").result().ids)
        return replies, list(session.messages())

    with ThreadPoolExecutor(6) as pool:
        spread = list(pool.map(converse, [[server.client for server in replicas]] * 6, range(6)))
    assert spread == [converse([client], number) for number in range(6)]


def test_the_other_replica_refuses_before_it_streams_and_replays_afterwards(handles):
    here, there = handles
    with here.generate("Hi", **ENDLESS) as running:
        next(running)
        time.sleep(1.5)  # longer than the lease, which must be renewed
        with pytest.raises(warmturn.SessionBusyError):
            next(there.generate("Hi"))
    first = there.generate("Hi", request_id="r", temperature=2).result()
    again = here.generate("Hi", request_id="r", temperature=2).result()
    assert (again.ids, again.finish.etag, again.finish.replayed) == (first.ids, first.finish.etag, True)
    assert here.info().message_count == 2


def test_a_replica_that_lost_its_lease_cannot_commit(replicas, handles):
    here, there = handles
    running = here.generate("Slow", **letters_only(6000, temperature=1))
    next(running)
    pid = replicas[0].process.pid

    def overtakes():
        """Stopped inside a transaction, a process holds SQLite's lock, so it gets another chance to stop."""
        os.kill(pid, signal.SIGSTOP)
        try:
            time.sleep(1.1)
            return there.generate("Quick").result()
        except warmturn.StoreUnavailableError:
            return None
        finally:
            os.kill(pid, signal.SIGCONT)

    reply = eventually(overtakes)
    with pytest.raises(warmturn.SessionBusyError, match="lost its lease"):
        running.result()
    assert list(here.messages()) == [Message("user", "Quick"), Message("assistant", reply.text)]


@pytest.mark.parametrize("stopper", [0, 1])
def test_cancel_turn_keeps_the_partial_reply(handles, stopper):
    session, stopper = handles[0], handles[stopper]
    assert not stopper.cancel_turn()
    turn = session.generate("Hi", **ENDLESS, stop="!" * 9)
    next(turn)
    assert not stopper.cancel_turn("another")
    assert stopper.cancel_turn(turn.request_id)
    stored, reply = list(stopper.messages()), turn.result()
    assert stored == [Message("user", "Hi"), Message("assistant", reply.text)]
    assert (reply.finish.reason, reply.finish.usage.generated_token_count) == (FinishReason.CANCELLED, len(reply.text))
    assert stopper.generate("Hi", request_id=turn.request_id, **ENDLESS, stop="!" * 9).result().text == reply.text
    assert session.generate("And?").result().finish.cache_miss is None


def test_cancel_turn_needs_neither_a_token_nor_a_reader(replicas, handles):
    here, there = handles
    turn = here.generate("x" * 60_000)
    eventually(there.cancel_turn)
    assert (turn.result().text, turn.finish.reason, there.info().message_count) == ("", FinishReason.CANCELLED, 2)
    there.clear()
    with grpc.insecure_channel(replicas[0].address, SMALL_WINDOW) as channel:
        request = pb.GenerateRequest(session_id=here.id, prompt="Hi", settings=ENDLESS | {"top_logprobs": 20})
        stalled = SessionServiceStub(channel).Generate(request)
        first = next(stalled)
        time.sleep(1)
        assert there.cancel_turn()
        assert "".join(event.token.text for event in [first, *stalled]) == list(there.messages())[1].text


def test_deletion_and_expiry_remove_every_copy(replicas, folder):
    here, there = (server.client for server in replicas)
    deleted = here.create_session(system_prompt="first-secret " * 9)
    expiring = here.create_session(system_prompt="second-secret " * 9, ttl=timedelta(hours=1))
    info = expiring.info()
    assert (info.ttl, info.expire_time) == (timedelta(hours=1), info.update_time + timedelta(hours=1))

    def is_cached(text):
        prompt = here.tokenize_chat([Message("system", text * 9), Message("user", "")])
        return here.complete(prompt, max_tokens=1).result().finish.usage.cached_token_count > 50

    there.session(deleted.id).delete()
    there.session(expiring.id).update(ttl=0.2)
    time.sleep(2.5)
    for session in (deleted, expiring):
        with pytest.raises(warmturn.SessionNotFoundError):
            session.info()
    assert not is_cached("first-secret ")
    assert not is_cached("second-secret ")
    assert is_cached("second-secret ")  # the probe itself left a cache, so it can see one
    assert not [
        path for path in folder.glob("sqlite/sessions.db*") if path.is_file() and b"secret" in path.read_bytes()
    ]
