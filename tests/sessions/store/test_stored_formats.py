"""What earlier releases stored must open whole. Never regenerate a folder in stored/: add one for a new format."""

import json
import shutil
from pathlib import Path

import pytest

from tests.sessions.store.stored_sessions import DETACHED, HISTORY, LABELS, MESSAGES, SETTINGS, SETUP, TURN
from tests.support.models import REAL_TEMPLATES

FORMATS = sorted(Path(__file__).with_name("stored").iterdir())
MODEL = Path(__file__).parents[2] / "models/stored/format-1"


def assert_is_whole(session):
    info = session.info()
    assert ({name: getattr(info, name) for name in SETUP}, info.settings) == (SETUP, SETTINGS)
    assert list(session.messages()) == MESSAGES
    assert session.generate("And?").result().text == "aaa"


@pytest.fixture(params=FORMATS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture(params=["sqlite", "valkey"])
def store_url(request, new_store):
    return new_store(request.param)


def load(folder, store_url, request, tmp_path):
    if store_url.startswith("sqlite"):
        shutil.copy(folder / "sessions.db", tmp_path)
    else:
        for line in (folder / "valkey.jsonl").read_text().splitlines():
            request.getfixturevalue("valkey_server").client.execute_command(*json.loads(line))


def test_a_store_and_its_exports(serve, folder, store_url, request, tmp_path):
    load(folder, store_url, request, tmp_path)
    client = serve("--store", store_url, "--chat-template", REAL_TEMPLATES / "qwen3.jinja").client
    listed = [(info.id, info.routing_key, info.raw) for info in client.list_sessions() if info.id != "cut"]
    assert listed == [("chat", "chat", False), ("fork", "chat", False), ("raw", "raw", True)]
    reply = client.session("chat").generate(**TURN).result()
    assert (reply.finish.replayed, reply.ids, len(reply.logprobs)) == (True, (97,) * 3, 3)
    assert_is_whole(client.session("chat"))
    assert list(client.session("fork").messages()) == HISTORY[:1]

    assert_is_whole(client.import_session((folder / "chat.export").read_bytes(), session_id="copy"))


@pytest.mark.parametrize("folder", FORMATS[1:], ids=lambda folder: folder.name)
def test_labels_and_a_detached_turn(serve, folder, store_url, request, tmp_path):
    load(folder, store_url, request, tmp_path)
    client = serve("--store", store_url, "--chat-template", REAL_TEMPLATES / "qwen3.jinja").client
    assert [info.id for info in client.list_sessions(labels=LABELS)] == ["chat", "fork"]
    assert client.import_session((folder / "chat.export").read_bytes(), session_id="copy").info().labels == LABELS
    assert client.session("cut").generate(**DETACHED).result().text == "a" * 400
    assert client.session("cut").info().message_count == 2


def test_an_export_with_its_cache(serve):
    client = serve("--kv-cache", "paged", model=MODEL).client
    raw = client.import_session((FORMATS[0] / "raw.export").read_bytes())
    assert raw.imported.cached_token_count == len("Once upon a time")
    assert raw.generate(max_tokens=5).result().ids == client.complete("Once upon a time", max_tokens=5).result().ids
