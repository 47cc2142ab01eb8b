"""The clients' own retries, through a relay that cuts connections."""

import asyncio
import socket
import threading
import time
from contextlib import suppress

import grpc
import pytest

import warmturn
from tests.support.models import letters_only
from tests.support.programs import eventually


class Relay:
    """Passes bytes both ways, and cuts the connection when the server has sent `cut_after` more."""

    def __init__(self, address):
        host, port = address.split(":")
        self._target, self._listener = (host, int(port)), socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.cut_after = self.cut_at_text = None
        self.before_cut = lambda: None
        self.cuts = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(self._target)
                for ends in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target, is_from_server):
        with suppress(OSError):
            while data := source.recv(256 if self.cut_after else 65536):
                if is_from_server and self._is_due(data):
                    self.cut_after = self.cut_at_text = None
                    self.before_cut()
                    self.cuts += 1
                    break
                target.sendall(data)
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()

    def _is_due(self, data):
        if self.cut_after is not None:
            self.cut_after -= len(data)
            return self.cut_after <= 0
        return self.cut_at_text is not None and self.cut_at_text in data


@pytest.fixture
def relay(shared_server):
    yield (relay := Relay(shared_server.address))
    relay.close()


@pytest.fixture
def far(relay, client):
    with warmturn.Client(relay.address, timeout=60) as far:
        yield far


@pytest.mark.parametrize("was_committed", [False, True])
def test_a_cut_stream_goes_on_where_it_was(relay, far, client, was_committed):
    session = far.create_session(**letters_only(1500, temperature=2), top_logprobs=1)
    relay.cut_after = 2000
    if was_committed:
        relay.before_cut = lambda: eventually(lambda: client.session(session.id).info().message_count)
    turn = session.generate("Hi")
    tokens = list(turn)
    assert (relay.cuts, turn.finish.replayed) == (1, was_committed)
    assert [message.text for message in session.messages()] == ["Hi", "".join(token.text for token in tokens)]
    assert [step.chosen.id for token in tokens for step in token.logprobs] == list(turn.result().ids)
    assert bytes(turn.result().ids).decode() == turn.text


def change_the_reply(relay, client, session):
    relay.cut_after = 2000

    def interfere():
        """Once the server has seen the cut, and before the client's retry."""
        eventually(lambda: relay.cuts)
        client.session(session.id).update(token_bias={ord("!"): 99}, max_tokens=7)

    thread = threading.Thread(target=interfere)
    thread.start()
    return thread


def test_two_different_replies_are_never_joined(relay, far, client):
    session = far.create_session(**letters_only(100_000))
    interference, turn = change_the_reply(relay, client, session), session.generate("Hi")
    next(turn)
    interference.join()
    with pytest.raises(warmturn.ReplyRestartedError):
        list(turn)
    assert "".join(token.text for token in turn) == turn.result().text == "!" * 7


def test_a_reply_that_nobody_saw_is_replaced_in_silence(relay, far, client):
    session = far.create_session(**letters_only(100_000))
    interference, turn = change_the_reply(relay, client, session), session.generate("Hi")
    interference.join()
    assert turn.result().text == "!" * 7


def test_the_asyncio_client_and_a_call_without_a_session(relay, client):
    async def read():
        async with warmturn.AsyncClient(relay.address) as far:
            await far.get_model()
            relay.cut_after = 2000
            turn = far.complete("Hi", **letters_only(1500, temperature=2))
            return "".join([token.text async for token in turn]), turn.finish.seed

    text, seed = asyncio.run(read())
    assert relay.cuts == 1
    assert text == client.complete("Hi", **letters_only(1500, temperature=2, seed=seed)).result().text


def test_a_lost_answer_makes_one_session_and_an_append_is_not_repeated(relay, far, client):
    far.get_model()
    relay.cut_at_text = b"Be brief."
    session = far.create_session(system_prompt="Be brief.")
    relay.cut_at_text = b"Be brief."
    with pytest.raises(warmturn.UnavailableError):
        session.append(warmturn.Message("user", "Once"))
    assert (relay.cuts, [info.message_count for info in client.list_sessions()]) == (2, [1])


def test_attempts_that_get_no_further_are_given_up(relay, far):
    session = far.create_session(**letters_only(100_000))
    far.retry_seconds, relay.cut_after = 0.5, 2000
    relay.before_cut = lambda: setattr(relay, "cut_after", 2000 if relay.cuts == 0 else 1200)
    with pytest.raises((warmturn.UnavailableError, warmturn.SessionBusyError)):
        session.generate("Hi").result()
    assert 1 < relay.cuts < 20


def test_retries_end(serve):
    server = serve()
    with warmturn.Client(server.address, retry_seconds=1) as client:
        session = client.create_session()
        server.kill()
        with pytest.raises(warmturn.UnavailableError):
            session.generate("Hi").result()
        client.retry_seconds, started = 600, time.monotonic()
        with pytest.raises((warmturn.UnavailableError, warmturn.DeadlineExceededError)):
            session.generate("Hi", timeout=0.5).result()
        threading.Timer(0.2, (turn := session.generate("Hi")).cancel).start()
        with pytest.raises(warmturn.CancelledError):
            turn.result()
        assert time.monotonic() - started < 60


def test_a_finished_turn_leaves_its_call_ended_and_not_cancelled(shared_server, client):
    async def codes():
        async with warmturn.AsyncClient(shared_server.address) as other:
            for _ in range(50):
                async with other.complete("Hi", max_tokens=1) as turn:
                    await turn.result()
                assert await turn._call.code() is grpc.StatusCode.OK

    asyncio.run(codes())
    for _ in range(50):
        with client.complete("Hi", max_tokens=1) as turn:
            turn.result()
        assert turn._call.code() is grpc.StatusCode.OK
