"""Sessions with images: stored once, warm from every tier, and never confused with another image."""

import random
from contextlib import closing

import numpy as np
import pytest

import warmturn
from tests.support.metrics import metric
from tests.support.models import letters_only
from tests.support.programs import eventually, free_port
from tests.support.vision import RECORDED, png, write_seeing
from warmturn import Message
from warmturn_server.sessions.migration import migrate
from warmturn_server.sessions.store.interface import SessionKey
from warmturn_server.sessions.store.opening import open_store
from warmturn_server.sessions.store.rules import images_in

KEY = SessionKey("default", "one")
FP32 = "--precision", "fp32"
GREEDY = letters_only(3, temperature=0, top_logprobs=5)
CAT, DOG = png(1), png(2)


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    root = tmp_path_factory.mktemp("seeing")
    return {family: write_seeing(root / family, family) for family in RECORDED}


def logprobs_of(reply):
    return [top.logprob for own in reply.logprobs for top in own.top]


@pytest.mark.parametrize("family", RECORDED)
def test_warm_equals_cold(serve, seeing, request, tmp_path, family):
    """On two replicas whose devices hold about one session. All images have one size, and so the same tokens."""
    shared = "--store", f"sqlite:{tmp_path}/sessions.db", "--kv-shared", f"file://{tmp_path}/shared", *FP32
    tiers = (
        "--kv-memory",
        "900KiB" if family == "qwen3_5" else "600KiB",
        "--kv-host-memory",
        "500KiB",
        "--prefill-chunk",
        37,
    )
    replicas = [serve(*shared, *tiers, model=seeing[family]).client for _ in range(2)]
    cold = serve(*FP32, "--no-prefix-sharing", model=seeing[family]).client
    dice, files, num_warm = random.Random(family), [png(seed) for seed in range(3)], 0
    names = [replicas[0].create_session().id for _ in range(3)]
    for _ in range(400 if request.config.getoption("--full") else 50):
        client = replicas[dice.random() < 0.3]
        session = client.session(names[place := dice.randrange(3)])
        count = session.info().message_count
        match "rewind" if count > 4 else dice.choice(["ask", "ask", "ask", "append", "fork", "reimport", "edit"]):
            case "rewind":
                session.rewind(dice.randrange(3))
            case "append":
                session.append(Message("user", parts=[dice.choice(files)]))
            case "fork":
                names[(place + 1) % 3] = session.fork().id
            case "reimport":
                data = session.export(include_cache=dice.random() < 0.7)
                session.delete()
                client.import_session(data)
            case action:
                options = {"keep_message_count": dice.randrange(count + 1)} if action == "edit" else {}
                images = dice.sample(files, dice.randrange(2))
                reply = session.generate(dice.choice("ab"), images=images, **options, **GREEDY).result()
                expected = cold.chat(list(session.messages())[:-1], **GREEDY).result()
                assert expected.finish.usage.cached_token_count == 0
                np.testing.assert_allclose(logprobs_of(reply), logprobs_of(expected), atol=1e-4)
                num_warm += reply.finish.usage.cached_token_count > 60
    assert num_warm >= 5


def test_two_images_never_share_a_cache_and_a_warm_turn_encodes_none(serve, seeing, tmp_path):
    options = (
        "--store",
        f"sqlite:{tmp_path}/sessions.db",
        "--kv-dir",
        tmp_path / "kv",
        "--metrics-listen",
        address := f"127.0.0.1:{free_port()}",
    )
    server = serve(*options, model=seeing["idefics3"])
    first, other, same = (
        server.client.create_session(session_id=name).generate("What?", images=[file], **GREEDY).result()
        for name, file in (("cat", CAT), ("dog", DOG), ("again", CAT))
    )
    assert logprobs_of(first) == logprobs_of(same) != logprobs_of(other)
    assert other.finish.usage.cached_token_count < 30 < 100 < same.finish.usage.cached_token_count
    assert metric(address, "encoded_images_total") == 2
    server.stop()
    server = serve(*options, model=seeing["idefics3"])
    assert server.client.session("cat").generate("And?", **GREEDY).result().finish.cache_source == "disk"
    assert metric(address, "encoded_images_total") == 0


@pytest.mark.parametrize("kind", ["sqlite", "valkey", "postgresql"])
def test_an_image_is_stored_once_counted_for_each_message_and_goes_with_the_last(
    serve, new_store, seeing, tmp_path, kind
):
    client, photo = serve("--store", url := new_store(kind), model=seeing["qwen3_5"]).client, png(3, (400, 300))
    messages = [Message("user", "Ab", parts=("A", photo, "b", photo)), Message("user", parts=(CAT,))]
    session = client.create_session(session_id="one", messages=messages)
    assert list(session.messages()) == messages
    with (
        closing(open_store(url, tmp_path)) as store,
        closing(open_store(f"sqlite:{tmp_path}/copy.db", tmp_path)) as copy,
    ):
        (digest, _), _ = ([image.digest for image in images_in(own)] for own in store.read(KEY, range(2)).messages)
        assert 0 < store.stored_bytes("default") - 2 * len(photo) - len(CAT) < 2000
        session.fork("two").update_message(next(session.transcript()).id, {"liked": "yes"})
        client.import_session(session.export(), session_id="three")
        migrate(store, copy, lambda *_: None)
        assert (copy.read_image(digest), copy.stored_bytes("default")) == (photo, store.stored_bytes("default"))
        session.delete()
        client.session("two").rewind(1)
        assert list(client.session("three").messages()) == messages
        client.session("three").clear()
        assert store.read_image(digest) == photo
        client.session("two").delete()
        eventually(lambda: store.read_image(digest) is None)
        assert store.stored_bytes("default") < 1000


def test_images_count_against_a_sessions_size(serve, seeing):
    session = serve("--max-session-size", "30KiB", model=seeing["qwen3_5"]).client.create_session()
    session.generate("One", images=[CAT], **GREEDY).result()
    with pytest.raises(warmturn.SessionTooLargeError):
        session.generate("Two", images=[CAT, DOG], **GREEDY).result()
    assert session.info().message_count == 2


def test_a_detached_turn_a_retry_and_a_context_keep_their_image(serve, seeing):
    client = serve(*FP32, model=seeing["gemma3"]).client
    session, turn = client.create_session(), {"images": [CAT], "request_id": "r", "context": "Note", **GREEDY}
    reply = session.generate("What?", detach=True, **turn).result()
    assert session.generate("What?", **turn).result().finish.replayed
    with pytest.raises(warmturn.InvalidFieldError, match="different request"):
        session.generate("What?", **turn | {"images": [DOG]}).result()
    expected = client.chat([Message("user", parts=["Note\n\n", CAT, "What?"])], **GREEDY).result()
    np.testing.assert_allclose(logprobs_of(reply), logprobs_of(expected), atol=1e-4)
    assert next(session.messages()).parts == (CAT, "What?")


def test_old_images_are_dropped_with_their_turns(serve, seeing):
    client = serve(*FP32, "--max-context", 330, model=seeing["qwen3_5"]).client
    session = client.create_session(context_policy="drop_oldest")
    for seed in range(6):
        reply = session.generate("Now?", images=[png(seed)], **GREEDY).result()
    omitted = reply.finish.omitted_message_count
    assert omitted > 0
    expected = client.chat(list(session.messages())[omitted:-1], **GREEDY).result()
    np.testing.assert_allclose(logprobs_of(reply), logprobs_of(expected), atol=1e-4)
    with pytest.raises(warmturn.ContextExceededError):
        client.chat([Message("user", parts=[CAT] * 9)]).result()


def test_a_model_that_cannot_see_refuses_by_name_and_keeps_the_session(serve, seeing, tiny_model):
    client = serve("--model", f"blind={tiny_model}", model=seeing["idefics3"]).client
    assert [model.takes_images for model in client.list_models()] == [True, False]
    with pytest.raises(warmturn.InvalidFieldError, match="the model 'blind' cannot see"):
        client.create_session(model="blind").generate("What?", images=[CAT]).result()
    session = client.create_session(messages=[Message("user", parts=[CAT])])
    with pytest.raises(warmturn.InvalidFieldError, match="the model 'blind' cannot see"):
        session.update(model="blind")
    assert session.generate(**GREEDY).result().text
