"""The tier that replicas share, on a real S3 server and on a folder."""

import asyncio
import os
import random
import secrets
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from obstore.store import LocalStore

from tests.support.heavy import connect, write_keys
from tests.support.metrics import metric
from tests.support.models import letters_only, write_tiny_model
from tests.support.programs import eventually, free_port
from tests.support.s3 import KEYS, S3
from tests.support.server import run_server_command
from warmturn_server.kv_cache.snapshot import SnapshotFormat
from warmturn_server.kv_cache.tiers.bucket import Bucket
from warmturn_server.kv_cache.tiers.manifest import Manifest
from warmturn_server.runtime.prompt import Prompt

SYSTEM = "Mind the rules. " * 20
GREEDY = letters_only(9, temperature=0)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as server:
        yield server


class Replicas:
    def __init__(self, serve, folder, s3=None):
        self._serve, self._folder, name = serve, folder, secrets.token_hex(4)
        self._url, self._env = (f"s3://caches/{name}", s3.env) if s3 else (f"file://{folder}/shared", None)
        self.objects = s3.store(name) if s3 else LocalStore(folder / "shared", mkdir=True)

    def start(self, *options, **more):
        shared = "--store", f"sqlite:{self._folder}/s.db", "--kv-shared", self._url, "--precision", "fp32"
        return self._serve(*shared, *options, env=self._env, **more)

    def sizes(self, folder=None):
        return {item["path"]: item["size"] for item in self.objects.list(folder).collect()}

    def after_writing(self, call):
        """Returns a call's result once the cache that it left is written."""
        before, result = self.sizes("sessions"), call()

        def is_written():
            paths = self.sizes("sessions")
            is_settled = len(paths) == len({path.split("/")[1] for path in paths})
            return is_settled and paths.keys() - before and not any(path.endswith(".new") for path in paths)

        eventually(is_written)
        return result

    def create(self, client, name, text=SYSTEM):
        return self.after_writing(lambda: client.create_session(session_id=name, system_prompt=text, **GREEDY))

    def turn(self, client, name, text="Go on"):
        return self.after_writing(client.session(name).generate(text).result)


@pytest.fixture(params=["folder", "s3"])
def replicas(request, serve, tmp_path):
    return Replicas(serve, tmp_path, request.getfixturevalue("s3") if request.param == "s3" else None)


@pytest.fixture
def on_a_folder(serve, tmp_path):
    return Replicas(serve, tmp_path)


@pytest.mark.parametrize(
    ("family", "layout"), [("llama", "paged"), ("llama", "dense"), ("gemma3", "paged"), ("qwen3_5", "paged")]
)
def test_turns_on_either_replica_are_warm_and_equal_one_servers(on_a_folder, serve, families, family, layout):
    clients = [on_a_folder.start("--kv-cache", layout, model=families[family]).client for _ in range(2)]
    alone = serve("--precision", "fp32", model=families[family]).client.create_session(system_prompt=SYSTEM, **GREEDY)
    on_a_folder.create(clients[0], "s")
    dice, place, length = random.Random(0), 0, len(SYSTEM)
    for moves in (True, True, False, True, True, False, True):
        place ^= moves
        reply = on_a_folder.turn(clients[place], "s", question := "Why? " * dice.randint(1, 30))
        assert (reply.ids, reply.finish.cache_source) == (
            alone.generate(question).result().ids,
            "remote" if moves else "device",
        )
        assert reply.finish.usage.cached_token_count >= length
        length = reply.finish.usage.prompt_token_count
    clients[0].session("s").fork("fork")
    assert clients[1 - place].session("fork").generate("And?").result().ids == alone.generate("And?").result().ids


def test_a_prefix_is_stored_once_a_turn_adds_little_and_a_delete_outlives_the_writer(replicas):
    writer, other = replicas.start(), replicas.start()
    replicas.create(writer.client, "kept", SYSTEM * 3)
    before = replicas.sizes("chunks")
    replicas.create(writer.client, "gone", SYSTEM * 3)
    for client, source in ((writer.client, "device"), (other.client, "remote"), (writer.client, "remote")):
        old = replicas.sizes("chunks")
        assert replicas.turn(client, "gone").finish.cache_source == source
        assert len(replicas.sizes("chunks").keys() - old.keys()) <= 2
    assert sum(replicas.sizes("chunks").values()) < 1.25 * sum(before.values())
    writer.kill()
    other.client.session("gone").delete()
    eventually(lambda: replicas.sizes("chunks") == before)
    other.client.session("kept").clear(include_system_prompt=True)
    eventually(lambda: not replicas.sizes())
    assert "Traceback" not in writer.log + other.log


def test_a_deletion_that_no_replica_saw_is_made_up_for_and_other_files_stay(on_a_folder, serve, tmp_path):
    on_a_folder.create((server := on_a_folder.start()).client, "s")
    server.kill()
    serve("--store", f"sqlite:{tmp_path}/s.db").client.session("s").delete()
    others = {"chunks/" + "0" * 32, "sessions/notes/today.txt", "refs/heads/main"}
    for path in (*others, f"chunks/{'0' * 32}.chunk"):
        on_a_folder.objects.put(path, b"stray")
    on_a_folder.start()
    eventually(lambda: on_a_folder.sizes().keys() == others)


@pytest.mark.parametrize("num_written", range(4))
def test_a_writer_that_dies_at_any_piece_leaves_nothing_that_a_delete_misses(tmp_path, num_written):
    bucket, allowed = Bucket(f"file://{tmp_path}"), iter(range(2 + num_written))
    saved_as = SnapshotFormat("model", 16, 8, any)

    async def parts_of(piece):
        if next(allowed, None) is None:
            await asyncio.sleep(0.05)
            raise InterruptedError
        return [np.zeros(piece.size, np.uint8)]

    async def main():
        await bucket.write("key", first := Manifest.of(saved_as, "0" * 32, Prompt([*range(100)]), ()), parts_of)
        with pytest.raises(InterruptedError):
            await bucket.write("key", Manifest.of(saved_as, "0" * 32, Prompt([*range(300)]), ()), parts_of)
        whole, unfinished = await bucket.stamps("key")
        assert (await bucket.manifest("key", whole), unfinished.endswith(".new")) == (first, True)
        await bucket.remove("key")

    asyncio.run(main())
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_dead_writers_staging_files_go(tmp_path):
    """A kill between obstore's write of a file and its rename leaves one, which its listings hide."""
    stamp, name = f"{'0' * 20}-{'0' * 8}", "0" * 32
    paths = f"sessions/gone/{stamp}#1", f"sessions/dead/{stamp}.new#1", f"chunks/{name}.chunk#2"
    others = f"sessions/live/{stamp}#1", "chunks/notes#1"
    for path in (*paths, *others):
        (file := tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(b"1,2,3")
        os.utime(file, None if "live" in path or "gone" in path else (0, 0))
    bucket = Bucket(f"file://{tmp_path}")
    asyncio.run(bucket.remove("gone"))
    assert asyncio.run(bucket.survey()).keys == {"live"}
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*#*")} == set(others)


def test_it_deletes_from_an_s3_server_that_has_no_bulk_delete(monkeypatch):
    deleted = []

    class PlainS3(BaseHTTPRequestHandler):  # it answers a POST with 501
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"<ListBucketResult></ListBucketResult>")

        def do_DELETE(self):
            deleted.append(self.path)
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), PlainS3) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name, value in (KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}"}).items():
            monkeypatch.setenv(name, value)
        try:
            asyncio.run(Bucket("s3://caches/p").remove("key", damaged=["0" * 32]))
        finally:
            server.shutdown()
    assert deleted == [f"/caches/p/chunks/{'0' * 32}.chunk"]


def test_chunks_cross_neither_tenants_nor_models(on_a_folder, tmp_path):
    keys = "--api-keys", write_keys(tmp_path / "keys.toml", {"a": {}, "b": {}})
    server, other_weights = (
        on_a_folder.start(*keys),
        on_a_folder.start(*keys, model=write_tiny_model(tmp_path / "model", seed=1)),
    )
    on_a_folder.create(connect(server, "a"), "s")
    count = len(on_a_folder.sizes("chunks"))
    on_a_folder.create(connect(server, "b"), "s")
    assert len(on_a_folder.sizes("chunks")) == 2 * count
    finish = on_a_folder.turn(connect(other_weights, "a"), "s").finish
    assert (finish.cache_source, finish.cache_miss) == ("none", "foreign")


def test_damage_costs_a_recompute_and_is_mended(on_a_folder, client):
    first, second, objects = on_a_folder.start(), on_a_folder.start(), on_a_folder.objects
    for name, index, num_cached, miss in [("a", 0, 0, "corrupt"), ("b", 3, 192, "absent"), ("c", None, 0, "corrupt")]:
        before = on_a_folder.sizes("sessions")
        on_a_folder.create(first.client, name, name * 400)
        (path,) = on_a_folder.sizes("sessions").keys() - before.keys()
        if index is not None:
            path = f"chunks/{Manifest.decode(bytes(objects.get(path).bytes())).pieces[index].name}.chunk"
        objects.put(path, bytes(objects.get(path).bytes()).replace(b"\0", b"\1", 1)[:-1] + b"?")
        reply, cold = on_a_folder.turn(second.client, name), client.create_session(system_prompt=name * 400, **GREEDY)
        assert (reply.finish.usage.cached_token_count, reply.finish.cache_miss) == (num_cached, miss)
        assert reply.ids == cold.generate("Go on").result().ids
        assert on_a_folder.turn(first.client, name).finish.cache_source == "remote"
    assert "Traceback" not in first.log + second.log


def test_it_keeps_to_its_budget_by_dropping_the_oldest(on_a_folder):
    options = "--kv-shared-size", "1MB", "--metrics-listen", (metrics := f"127.0.0.1:{free_port()}")
    first, second = on_a_folder.start(*options), on_a_folder.start()
    for name in "abcdefghijkl":  # each takes 0.2 MB
        on_a_folder.create(first.client, name, name * 400)
        eventually(lambda: sum(on_a_folder.sizes().values()) <= 10**6)
    sources = [second.client.session(name).generate("Hi").result().finish.cache_source for name in "la"]
    assert (sources, metric(metrics, "kv_evictions_total", tier="remote") >= 7) == (["remote", "none"], True)


def test_turns_go_on_while_it_is_frozen_and_deletes_catch_up(serve, tmp_path, s3):
    replicas = Replicas(serve, tmp_path, s3)
    first, second = replicas.start(), replicas.start()
    for name in "ab":
        replicas.create(first.client, name, name * 400)
    os.kill(s3.process.pid, signal.SIGSTOP)
    try:
        assert second.client.session("a").generate("Hi").result().finish.cache_miss == "absent"
        second.client.session("b").delete()
        assert first.client.session("a").generate("Hi").result().text
    finally:
        os.kill(s3.process.pid, signal.SIGCONT)
    eventually(lambda: len(replicas.sizes("sessions")) == 1 and "works again" in second.log, 60)
    assert ("failing or slow" in second.log, "Traceback" in first.log + second.log) == (True, False)


def test_a_shutdown_writes_the_last_turn_first(replicas):
    first, second = replicas.start(), replicas.start()
    reply = first.client.create_session(session_id="s", system_prompt=SYSTEM * 9, **GREEDY).generate("Hi").result()
    first.stop()
    assert (first.process.returncode, "Traceback" in first.log) == (0, False)
    assert (
        second.client.session("s").generate("And?").result().finish.usage.cached_token_count
        >= reply.finish.usage.prompt_token_count
    )


@pytest.mark.parametrize(
    "url", ["caches", "ftp://127.0.0.1/caches", "s3://user:cret@caches", "file:///dev/null/caches"]
)
def test_a_url_that_cannot_work_is_refused_at_start(tiny_model, url):
    result = run_server_command("serve", "--model", tiny_model, "--listen", "127.0.0.1:0", "--kv-shared", url)
    assert (result.returncode, "--kv-shared" in result.stderr, "cret" in result.stderr) == (1, True, False)
