"""Caches that leave the device and come back, and prefixes that are shared."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import letters_only, write_tiny_model
from tests.support.programs import eventually
from warmturn import Message
from warmturn_server.generation.cache_plan import CachePlan
from warmturn_server.kv_cache.lookup import CacheHit
from warmturn_server.kv_cache.tiers.manifest import Manifest

SMALL = ["--precision", "fp32", "--kv-memory", "200KiB"]  # 400 tokens


def start(client, name):
    session = client.create_session(session_id=name, system_prompt=name * 200, **letters_only(9))
    session.generate("Hi").result()
    return session


def resume(session):
    reply = session.generate("And?").result()
    return reply.finish.cache_source, reply.finish.cache_miss, reply.ids


def cold_ids(client, session):
    messages = [Message("system", session.info().system_prompt), *list(session.messages())[:-1]]
    return client.chat_once(messages, **letters_only(9)).ids


def test_each_tier_has_a_budget_and_finish_names_it(serve, client, tmp_path):
    options = ["--kv-host-memory", "280KiB", "--kv-disk", "280KiB", "--kv-dir", tmp_path]
    server = serve(*SMALL, *options)
    # The device holds one of these sessions beside a reply, host memory two, and the disk two.
    for age, expected in enumerate([("device", None), None, ("host", None), ("disk", None), None, ("none", "absent")]):
        if expected:
            sessions = [start(server.client, name) for name in "abcdef"]
            *found, ids = resume(session := sessions[-1 - age])
            assert (tuple(found), ids) == (expected, cold_ids(client, session))
            for session in sessions:
                session.delete()
            eventually(lambda: not list(tmp_path.glob("*/*")))


@pytest.mark.parametrize(("family", "layout"), [("llama", "dense"), ("lfm2", "paged")])
def test_a_clean_shutdown_saves_caches(serve, families, tmp_path, family, layout):
    options = ["--precision", "fp32", "--kv-cache", layout, "--store", f"sqlite:{tmp_path}/s.db", "--kv-dir", tmp_path]
    server = serve(*options, model=families[family])
    twin = start(server.client, "a").fork()
    start(server.client, "b").fork("c")
    expected = resume(twin)[2]
    server.stop()
    (tmp_path / "0/unreadable.kv").mkdir()  # it must not cost the others
    client = serve(*options, model=families[family]).client
    assert resume(client.session("a")) == ("disk", None, expected)
    assert resume(client.session("a"))[:2] == ("device", None)
    assert resume(client.session("c"))[:2] == ("disk", None)  # its parent's


def test_the_order_of_use_outlasts_a_shutdown_and_a_budget_of_nothing_empties_the_folder(serve, tmp_path):
    options = ["--precision", "fp32", "--store", f"sqlite:{tmp_path}/s.db", "--kv-dir", tmp_path]
    server = serve(*options)
    for name in "abcd":
        start(server.client, name)
    server.stop()
    server = serve(*options, "--kv-disk", "280KiB")
    assert [resume(server.client.session(name))[1] for name in "abcd"] == ["absent", "absent", None, None]
    server.stop()
    serve(*options, "--kv-disk", 0)
    assert not list(tmp_path.glob("0/*"))


def test_a_bad_cache_file_costs_a_recompute(serve, client, tmp_path):
    options = ["--precision", "fp32", "--store", f"sqlite:{tmp_path}/s.db", "--kv-dir", tmp_path]
    server = serve(*options)
    for name in "abcdefghi":
        start(server.client, name)
    server.stop()
    files = {
        name: path
        for path in tmp_path.glob("0/*.kv")
        for name in "abcdefghi"
        if b"%d," % ord(name) * 99 in path.read_bytes()
    }
    pieces = {
        name: path.with_name(f"{Manifest.decode(path.read_bytes()).pieces[1].name}.chunk")
        for name, path in files.items()
    }
    pieces["a"].write_bytes(pieces["a"].read_bytes()[:-5000])
    pieces["b"].write_bytes((data := pieces["b"].read_bytes())[:9000] + bytes([data[9000] ^ 1]) + data[9001:])
    pieces["h"].write_bytes(pieces["g"].read_bytes())
    pieces["i"].unlink()
    files["c"].write_bytes(b"")
    files["d"].write_bytes(files["g"].read_bytes())
    files["e"].write_bytes(files["e"].read_bytes().replace(b"cache 3", b"cache 2"))
    (orphan := files["g"].with_stem("of-a-deleted-session")).write_bytes(data)
    (stray := pieces["g"].with_stem("0" * 32)).write_bytes(data)
    server = serve(*options)
    files["f"].unlink()
    misses = ["corrupt", "corrupt", "corrupt", "prompt_changed", "foreign", "absent", "corrupt", "absent"]
    for name, expected in zip("abcdefhi", misses, strict=True):
        _, miss, ids = resume(session := server.client.session(name))
        assert (miss, ids) == (expected, cold_ids(client, session))
    eventually(lambda: not orphan.exists() and not stray.exists())
    server.stop()
    other_weights = serve(*options, model=write_tiny_model(tmp_path / "model", seed=1))
    assert resume(other_weights.client.session("g"))[:2] == ("none", "foreign")


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_the_disk_has_a_prefix_once_gets_only_what_is_new_and_if_asked_serves_calls_without_a_session(
    serve, families, tmp_path, family
):
    def files():
        return {path.name: path.stat() for path in tmp_path.glob("*/*.chunk")}

    options = [
        "--precision",
        "fp32",
        "--store",
        f"sqlite:{tmp_path}/s.db",
        "--kv-dir",
        tmp_path,
        "--kv-disk-sessionless",
    ]
    server, system = serve(*options, model=families[family]), "Mind the rules. " * 60
    for number in range(20):
        server.client.create_session(session_id=str(number), system_prompt=system, **letters_only(5)).generate(
            str(number)
        ).result()
    chat = [Message("user", "No session. " * 40)]
    chat += Message("assistant", server.client.chat_once(chat, **letters_only(5)).text), Message("user", "And?")
    expected = server.client.chat_once(chat, **letters_only(5)).ids
    server.stop()
    before = files()
    assert len(before) < 20 * 1000 / 64 / 3

    server = serve(*options, model=families[family])
    again, fresh = (
        server.client.chat_once(chat, **letters_only(5)),
        server.client.chat_once([Message("system", system), chat[2]], max_tokens=1),
    )
    assert (again.ids, again.finish.cache_source, fresh.finish.cache_source) == (expected, "disk", "disk")
    assert again.finish.usage.cached_token_count > 480
    assert fresh.finish.usage.cached_token_count > 900
    assert resume(server.client.session("0"))[1] is None
    server.stop()
    assert (
        0
        < sum(name not in before or status.st_mtime_ns != before[name].st_mtime_ns for name, status in files().items())
        < 10
    )


@pytest.mark.parametrize(("family", "layout"), [("llama", "paged"), ("llama", "dense"), ("lfm2", "paged")])
def test_sessions_and_calls_with_one_system_prompt_compute_it_once(serve, families, family, layout):
    client = serve("--precision", "fp32", "--kv-cache", layout, model=families[family]).client
    system = "Mind the rules. " * 100

    def ask(number):
        return client.chat_once([Message("system", system), Message("user", str(number))], max_tokens=3).finish

    with ThreadPoolExecutor(12) as pool:
        finishes = sorted(pool.map(ask, range(12)), key=lambda finish: finish.usage.cached_token_count)
    assert [(finish.cache_source, finish.cache_miss) for finish in finishes] == [("none", "new")] + [
        ("shared", None)
    ] * 11
    assert finishes[1].usage.cached_token_count >= len(system) - 64
    turn = client.create_session(system_prompt=system).generate("Hi", max_tokens=1).result()
    assert turn.finish.usage.cached_token_count > len(system)


def test_a_new_prompt_is_warm_only_if_half_of_it_is_cached():
    def miss(num_cached):
        return CachePlan("tenant", "").miss(CacheHit(num_cached), prompt_length=389)

    assert [miss(count) for count in (0, 25, 193, 194, 388)] == ["new"] * 3 + [None] * 2


def test_a_hundred_sessions_on_one_prompt_fit_where_twenty_copies_would_not(serve):
    client = serve("--precision", "fp32", "--kv-memory", 20_000 * 512, "--kv-disk", 0).client
    sessions = [client.create_session(system_prompt="x" * 1000, **letters_only(9)) for _ in range(100)]
    for number, session in enumerate(sessions):
        session.generate(f"Reader {number}").result()
    assert {resume(session)[:2] for session in sessions} == {("device", None)}
