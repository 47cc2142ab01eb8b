"""What the clients add to the RPCs. The server tests cover the blocking client's calls."""

import asyncio
import inspect
import math
import socket
import threading

import pydantic
import pytest

import warmturn
from tests.support.models import letters_only, write_model_for_template
from tests.support.refusals import refused_field
from warmturn import Message
from warmturn.v1 import generation_pb2

ENDLESS = letters_only(100_000)


def test_settings_are_those_of_the_api():
    assert set(warmturn.Settings.__annotations__) == set(generation_pb2.Settings.DESCRIPTOR.fields_by_name)


@pytest.mark.parametrize("name", ["Client", "Session", "Turn"])
def test_the_asyncio_client_has_the_same_methods(name):
    def methods(kind):
        public = [item for item in inspect.getmembers(kind, inspect.isfunction) if not item[0].startswith("_")]
        return {method: inspect.signature(function).parameters for method, function in public}

    assert methods(getattr(warmturn, f"Async{name}")) == methods(getattr(warmturn, name))


def test_a_turn_can_be_read_in_parts(client):
    turn = client.create_session().generate("Hi", **letters_only(6))
    first = next(turn)
    assert (turn.text, turn.finish) == (first.text, None)
    reply = turn.result()
    assert reply.text.startswith(first.text)
    assert (len(reply.text), list(turn), turn.result()) == (6, [], reply)
    assert reply.finish.tokens_per_second == 5 / reply.finish.timings.decode


def test_breaking_out_of_a_loop_cancels_the_turn(client):
    session = client.create_session()
    for _ in session.generate("Hi", **ENDLESS):
        break
    assert session.clear().message_count == 0


def test_another_thread_can_cancel_a_turn(client):
    turn = client.create_session().generate("Hi", **ENDLESS)
    threading.Timer(0.1, turn.cancel).start()
    with pytest.raises(warmturn.CancelledError):
        turn.result()


def test_an_absent_server_is_unavailable():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with (
            warmturn.Client(f"127.0.0.1:{unused.getsockname()[1]}") as client,
            pytest.raises(warmturn.UnavailableError),
        ):
            client.get_model()


def test_an_infinite_timeout_and_a_closed_client(client, shared_server):
    with warmturn.Client(shared_server.address, timeout=math.inf) as other:
        session = other.create_session()
    for call in (session.info, lambda: session.generate("Hi")):
        with pytest.raises(warmturn.CancelledError, match="closed"):
            call()


def test_the_asyncio_client(client, shared_server):
    expected = client.create_session(session_id="sync", system_prompt="S").generate("Hi", **letters_only(8)).result()

    async def use():
        async with warmturn.AsyncClient(shared_server.address, timeout=30) as aio:
            assert await aio.get_model() == client.get_model()
            sessions = [await aio.create_session(session_id=name, system_prompt="S") for name in "ab"]
            replies = await asyncio.gather(*(s.generate("Hi", **letters_only(8)).result() for s in sessions))
            assert [reply.ids for reply in replies] == [expected.ids] * 2
            assert [info.id async for info in aio.list_sessions(page_size=1)] == ["a", "b", "sync"]

            session = aio.session("a")
            assert (await session.append(Message("user", "More"))).message_count == 3
            text = "".join([token.text async for token in session.generate(**letters_only(4))])
            assert [message.text async for message in session.messages(page_size=3)] == [
                "Hi",
                expected.text,
                "More",
                text,
            ]
            assert (await session.update(seed=0)).settings == {"seed": 0}
            assert (await session.clear(include_system_prompt=True)) == await session.info()
            with pytest.raises(warmturn.InvalidFieldError, match="top_p"):
                await session.generate("Hi", top_p=0).result()
            await session.delete()
            with pytest.raises(warmturn.SessionNotFoundError) as raised:
                await session.info()
            assert raised.value.metadata == {"session_id": "a"}

    asyncio.run(use())


def test_every_way_to_leave_an_asyncio_turn_frees_the_session(client, shared_server):
    async def use():
        async with warmturn.AsyncClient(shared_server.address, timeout=30) as aio:
            session = await aio.create_session()
            async with session.generate("Hi", **ENDLESS) as turn:
                await anext(turn)
            with pytest.raises(warmturn.CancelledError):
                await turn.result()

            async for _ in session.generate("Hi", **ENDLESS):
                break

            with pytest.raises(TimeoutError):
                await asyncio.wait_for(session.generate("Hi", **ENDLESS).result(), 0.2)

            turn = session.generate("Hi", **ENDLESS)
            asyncio.get_running_loop().call_later(0.2, turn.cancel)
            with pytest.raises(warmturn.CancelledError):
                await turn.result()

            with pytest.raises(warmturn.DeadlineExceededError):
                await session.generate("Hi", timeout=0.2, **ENDLESS).result()
            assert (await session.clear()).message_count == 0

    asyncio.run(use())


def test_dictionaries_and_pydantic_models_stand_for_messages_and_schemas(serve, tmp_path):
    class Answer(pydantic.BaseModel):
        is_dry: bool

    client = serve(model=write_model_for_template(tmp_path / "model", "qwen3")).client
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"is_dry": true}'}}
    given = [
        {"role": "user", "content": [{"type": "text", "text": "Ra"}, {"type": "text", "text": "in?"}]},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "tool_call_id": "c", "content": "Dry"},
    ]
    session = client.create_session(messages=given, tools=[warmturn.Tool("f", "", Answer)])
    own = warmturn.ToolCall("f", {"is_dry": True}, "c")
    assert list(session.messages()) == [
        warmturn.Message("user", "Rain?"),
        warmturn.Message("assistant", "", (own,)),
        own.result("Dry"),
    ]
    assert session.info().tools[0].parameters == Answer.model_json_schema()
    reply = client.chat_once(
        [{"role": "developer", "content": "JSON"}, given[0]], json_schema=Answer, strict_schema=True
    )
    assert Answer.model_validate_json(reply.text).model_fields_set == {"is_dry"}
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {}}]}
    for wrong, field in [({"role": "user", "text": "Hi"}, ""), ({"content": "Hi"}, ".role"), (image, ".content")]:
        assert refused_field(client.chat_once, [wrong]) == f"messages[0]{field}"


@pytest.mark.parametrize("address", ["http://localhost:50051", "HTTPS://user:secret@localhost:50051/v1"])
def test_a_url_gets_the_fix(address):
    with pytest.raises(warmturn.InvalidFieldError, match=r"not a URL: use localhost:50051($|, with TLS)"):
        warmturn.Client(address)
