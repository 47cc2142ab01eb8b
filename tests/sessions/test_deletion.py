"""Text that was removed, or never stored, is in no store and no tier. The tiny model's tokens are bytes."""

import random
import string
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import openai
import psycopg
import pytest
import valkey
from PIL.PngImagePlugin import PngInfo

import warmturn
from tests.support.models import letters_only
from tests.support.openai_api import LETTERS, connect
from tests.support.programs import eventually
from tests.support.server import HTTP
from tests.support.vision import file_of, picture, write_seeing
from warmturn import Message
from warmturn_server.kv_cache.tiers.manifest import Manifest

PADDING = "." * 70  # over a chunk, below which a call without a session is never saved


def files_under(*folders):
    found = {}
    for path in (path for folder in folders for path in folder.glob("*") if path.is_file()):
        with suppress(FileNotFoundError):
            found[path] = path.read_bytes()
    inner = [path for folder in folders for path in folder.glob("*/")]
    return found | (files_under(*inner) if inner else {})


def contents_of(store_url):
    """Returns the bytes of SQLite's files, of PostgreSQL's rows, or of Valkey's keys and values."""
    if store_url.startswith("sqlite"):
        return b"".join(files_under(Path(store_url.partition(":")[2]).parent).values())
    if store_url.startswith("postgresql"):
        with psycopg.connect(store_url) as sql:
            tables = sql.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'warmturn'").fetchall()
            sql.execute("SET bytea_output = escape")
            rows = [sql.execute(f"SELECT own::text FROM warmturn.{name} AS own").fetchall() for (name,) in tables]
            return repr(rows).encode()
    with closing(valkey.Valkey.from_url(store_url)) as store:
        script = """local readers = {string = {'GET'}, hash = {'HGETALL'}, set = {'SMEMBERS'},
            list = {'LRANGE', 0, -1}, zset = {'ZRANGE', 0, -1}}
        local all = {}
        for _, key in ipairs(redis.call('KEYS', '*')) do
            local reader = readers[redis.call('TYPE', key).ok]
            table.insert(all, {key, redis.call(reader[1], key, unpack(reader, 2))})
        end
        return all"""
        return repr(store.eval(script, 0)).encode()


def found_in(data, texts):
    """Returns the texts that `data` has, as they are or as token ids."""
    return {text for text in texts if text.encode() in data or ",".join(map(str, text.encode())).encode() in data}


def strays(files):
    """Returns the files that are unfinished, or are chunks that no manifest names, and so could hold anything."""
    manifests = (data for path, data in files.items() if path.suffix == ".kv" or path.parts[-3] == "sessions")
    unfinished = [path for path in files if "#" in path.name or path.suffix == ".partial"]
    named = () if unfinished else {piece.name for data in manifests for piece in Manifest.decode(data).pieces}
    return unfinished or [path for path in files if path.suffix == ".chunk" and path.stem not in named]


class Replicas:
    """Two servers with every tier, whose devices hold only a session or two, and the secrets that they were told."""

    def __init__(self, serve, store_url, folder, dice):
        self._serve, self._store_url, self.dice = serve, store_url, dice
        self._model = write_seeing(folder / "model", "idefics3", do_image_splitting=False)
        self._disks, self._shared = [folder / "kv0", folder / "kv1"], folder / "shared"
        self._servers, self._apis = [None, None], [None, None]
        self.kept, self.gone, self.seen = set(), set(), {}
        self.kills_next_removal = False
        for place in range(2):
            self._start(place)
        self.move()

    def move(self):
        self._place = self.dice.randrange(2)

    @property
    def client(self):
        return self._servers[self._place].client

    @property
    def api(self):
        return self._apis[self._place]

    def secret(self, fate):
        fate.add(text := "".join(self.dice.choices(string.ascii_uppercase, k=12)))
        return text

    def settings(self, max_tokens=12):
        return letters_only(max_tokens, temperature=1, seed=self.dice.getrandbits(32))

    def session(self, **options):
        """Returns the id of a session that has a turn to keep."""
        session = self.client.create_session(**options)
        session.generate(self.secret(self.kept) + PADDING, **self.settings()).result()
        return session.id

    def turn(self, name, **options):
        """Returns the secrets of a new turn: its question and its reply."""
        question, session = self.secret(self.kept), self.client.session(name)
        self.kept.add(reply := session.generate(question, **self.settings(), **options).result().text)
        return question, reply

    def respond(self, text, max_output_tokens=12, **options):
        body = LETTERS | {"seed": self.dice.getrandbits(32)}
        return self.api.responses.create(
            model="m",
            input=text + PADDING,
            max_output_tokens=max_output_tokens,
            temperature=1,
            extra_body=body,
            **options,
        )

    def remove(self, texts, call):
        """Makes a call that removes `texts`. Its server may be killed meanwhile, and then the call is made again."""
        for place, found in self.search(texts).items():
            self.seen.setdefault(place, set()).update(found)
        assert set(texts) <= self.seen["store"]
        self.kept -= set(texts)
        self.gone |= set(texts)
        if not self.kills_next_removal:
            call()
            return
        self.kills_next_removal = False
        with ThreadPoolExecutor(1) as pool:
            pool.submit(call)
            time.sleep(self.dice.uniform(0, 0.04))
            self._servers[self._place].kill()
        self._start(self._place)
        eventually(lambda: self.is_done(call))

    def stop(self):
        for server in self._servers:
            server.stop()
            assert "Traceback" not in server.log

    def search(self, texts):
        """Returns which of the texts each place has."""
        tiers = {"disk": files_under(*self._disks), "shared": files_under(self._shared)}
        places = {"store": contents_of(self._store_url)} | {name: b"".join(own.values()) for name, own in tiers.items()}
        return {place: found_in(data, texts) for place, data in places.items()}

    def assert_nothing_is_left(self, seconds):
        deadline = time.monotonic() + seconds
        while True:
            left = {place: found for place, found in self.search(self.gone).items() if found}
            files = [path for folder in (*self._disks, self._shared) for path in strays(files_under(folder))]
            if not (left or files) or time.monotonic() > deadline:
                break
            time.sleep(0.25)
        assert (left, files) == ({}, [])

    def _start(self, place):
        if dead := self._servers[place]:
            assert "Traceback" not in dead.log
        tiers = "--kv-memory", "250KiB", "--kv-host-memory", "150KiB", "--kv-dir", self._disks[place]
        shared = "--store", self._store_url, "--kv-shared", f"file://{self._shared}", "--lease", "3s"
        self._servers[place] = server = self._serve(*HTTP, "--precision", "fp32", *tiers, *shared, model=self._model)
        self._apis[place] = connect(server.base_url)

    @staticmethod
    def is_done(call):
        with suppress(warmturn.SessionBusyError, openai.ConflictError):  # the dead server's lease has not run out
            with suppress(warmturn.SessionNotFoundError, openai.NotFoundError):
                call()
            return True
        return False


# Each route plants secrets and removes some. At each `yield` other routes run, and it may go on on the other replica.


def delete(replicas):
    name = replicas.client.create_session(system_prompt=(system := replicas.secret(replicas.kept)) + PADDING).id
    texts = replicas.turn(name, request_id="r")
    yield
    replicas.remove([system, *texts], lambda: replicas.client.session(name).delete())


def delete_by_label(replicas):
    labels = {"user": replicas.secret(replicas.kept)}
    texts = replicas.turn(replicas.client.create_session(labels=labels, system_prompt=PADDING).id, detach=True)
    yield
    replicas.remove([labels["user"], *texts], lambda: replicas.client.delete_sessions(labels))


def clear(replicas):
    name = replicas.client.create_session(system_prompt=replicas.secret(replicas.kept) + PADDING).id
    texts = replicas.turn(name)
    yield
    replicas.remove(texts, lambda: replicas.client.session(name).clear())
    yield
    replicas.turn(name)


def rewind(replicas):
    texts = replicas.turn(name := replicas.session())
    yield
    texts += replicas.turn(name)
    yield
    replicas.remove(texts, lambda: replicas.client.session(name).rewind(2))


def edit(replicas):
    texts = replicas.turn(name := replicas.session())
    yield
    options = replicas.settings() | {"keep_message_count": 2, "detach": replicas.dice.random() < 0.5}
    replicas.remove(texts, lambda: replicas.client.session(name).generate("Edited", **options).result())


def new_system_prompt(replicas):
    name = replicas.session(system_prompt=(system := replicas.secret(replicas.kept)))
    yield
    replicas.remove([system], lambda: replicas.client.session(name).update(system_prompt="New", keep_history=True))


def deleted_item(replicas):
    items = [{"role": "user", "content": replicas.secret(replicas.kept)} for _ in range(3)]
    name = replicas.api.conversations.create(items=items).id
    replicas.respond(replicas.secret(replicas.kept), conversation=name)
    item = replicas.api.conversations.items.list(name, order="asc").data[1]
    yield
    replicas.remove(
        [items[1]["content"]], lambda: replicas.api.conversations.items.delete(item.id, conversation_id=name)
    )


def deleted_responses(replicas):
    texts, responses = [], []
    for index in (None, 0, 1, 1):  # the last is a branch
        own = replicas.secret(replicas.kept), replicas.secret(replicas.kept)
        after = {} if index is None else {"previous_response_id": responses[index].id}
        responses.append(response := replicas.respond(own[0], instructions=own[1], **after))
        texts.append([*own, response.output_text])
    for index in replicas.dice.sample(range(4), 3):
        yield
        replicas.remove(texts[index], lambda response=responses[index]: replicas.api.responses.delete(response.id))


def deleted_response_of_a_conversation(replicas):
    name, instructions = replicas.api.conversations.create().id, replicas.secret(replicas.kept)
    response = replicas.respond(replicas.secret(replicas.kept), conversation=name, instructions=instructions)
    yield
    replicas.remove([instructions], lambda: replicas.api.responses.delete(response.id))


def context(replicas):
    name = replicas.session()
    for detach in (False, True):
        yield
        replicas.turn(name, context=replicas.secret(replicas.gone), detach=detach)


def expiry(replicas):
    texts = replicas.turn(name := replicas.client.create_session(system_prompt=PADDING).id)
    yield
    replicas.remove(texts, lambda: replicas.client.session(name).update(ttl=0.2))


def calls_that_store_nothing(replicas):
    def text():
        return replicas.secret(replicas.gone)

    replicas.client.chat_once([Message("user", text() + PADDING)], max_tokens=2)
    replicas.client.complete(text() + PADDING, max_tokens=2).result()
    replicas.client.score(text() + PADDING)
    yield
    replicas.api.chat.completions.create(
        model="m", messages=[{"role": "user", "content": text() + PADDING}], max_tokens=2
    )
    stored = replicas.respond(replicas.secret(replicas.kept))
    for after in ({}, {"previous_response_id": stored.id}):
        replicas.respond(text(), store=False, **after)
    name = replicas.api.conversations.create().id
    replicas.respond(replicas.secret(replicas.kept), store=False, conversation=name, instructions=text())


def images(replicas):
    """An image goes with the last message that has it. Its secret is in its file."""

    def ask(name):
        (notes := PngInfo()).add_text("Comment", secret := replicas.secret(replicas.kept))
        file = file_of(picture(size=(8, 8)), pnginfo=notes)
        replicas.client.session(name).generate("?", images=[file], **replicas.settings()).result()
        return [secret]

    first = ask(name := replicas.session())
    yield
    fork, second = replicas.client.session(name).fork().id, ask(name)
    yield
    replicas.remove(second, lambda: replicas.client.session(name).rewind(2))
    yield
    replicas.remove(first, lambda: replicas.client.session(fork).rewind(2))


def dropped_turn(replicas):
    name = replicas.session()
    yield
    with replicas.client.session(name).generate(replicas.secret(replicas.gone), **replicas.settings(300)) as turn:
        next(turn)
    # It may have been quicker than its cancellation.
    eventually(lambda: replicas.is_done(lambda: replicas.client.session(name).rewind(2)))


ROUTES = [
    *(delete, delete_by_label, clear, rewind, edit, new_system_prompt, deleted_item, deleted_responses),
    *(deleted_response_of_a_conversation, context, expiry, calls_that_store_nothing, dropped_turn, images),
]


@pytest.mark.parametrize("kind", ["sqlite", "valkey", "postgresql"])
def test_no_route_of_removal_leaves_a_secret_anywhere(serve, new_store, tmp_path_factory, request, kind):
    num_rounds, num_kills = (6, 12) if request.config.getoption("--full") else (1, 2)
    replicas = Replicas(serve, new_store(kind), tmp_path_factory.mktemp("tiers"), dice := random.Random(kind))
    for _ in range(num_rounds):
        running, kills = [route(replicas) for route in ROUTES], dice.sample(range(10, 24), num_kills // num_rounds)
        step = 0
        while running:
            replicas.move()
            replicas.kills_next_removal |= step in kills
            if next(route := dice.choice(running), "ended"):
                running.remove(route)
            step += 1
        replicas.assert_nothing_is_left(seconds=20)
    replicas.stop()  # which saves every cache
    replicas.assert_nothing_is_left(seconds=0)

    # The search is not blind: it found removed secrets in each place while they were there, and finds all others.
    found = replicas.search(replicas.kept)
    assert (found["store"], bool(found["disk"]), bool(found["shared"])) == (replicas.kept, True, True)
    assert all(replicas.seen.values()), replicas.seen
    print(f"\n{len(replicas.gone)} secrets are gone, and {len(replicas.kept)} are kept")


@pytest.mark.parametrize("family", ["llama", "gemma3", "lfm2"])
def test_saved_chunks_owe_nothing_to_a_turns_context(serve, families, tmp_path, family):
    """A block's keys and values would give its tokens away, also past the end that its manifest names."""
    server = serve("--kv-dir", tmp_path, "--no-prefix-sharing", "--precision", "fp32", model=families[family])
    for text in ("SECRET", "HIDDEN"):
        session = server.client.create_session(system_prompt="Be brief.", **letters_only(3, temperature=0))
        session.generate("One more!").result()
        session.generate("Two", context=text).result()
    server.stop()
    first, second = (Manifest.decode(path.read_bytes()) for path in tmp_path.glob("0/*.kv"))
    assert first.prompt == second.prompt
    assert len(first.prompt.token_ids) % 16 == 2  # so the context begins in the last block
    for ours, theirs in zip(first.pieces, second.pieces, strict=True):
        data = [(tmp_path / f"0/{piece.name}.chunk").read_bytes()[: piece.size] for piece in (ours, theirs)]
        assert data[0] == data[1]


@pytest.mark.integration
def test_a_kill_before_a_chains_first_turn_leaves_no_session(serve, tmp_path):
    options = *HTTP, "--store", f"sqlite:{tmp_path}/s.db", "--max-sessions", 3
    create = connect((server := serve(*options)).base_url).responses.create
    root = create(model="m", input="Root", max_output_tokens=1)
    create(model="m", input="Next", max_output_tokens=1, previous_response_id=root.id)
    streams = [
        create(model="m", input="Go", stream=True, extra_body=LETTERS, **after)
        for after in ({}, {"previous_response_id": root.id})
    ]
    for stream in streams:
        next(stream)
    server.kill()
    client = serve(*options).client
    eventually(lambda: [own.message_count for own in client.list_sessions()] == [4])


def test_a_stopped_servers_folder_is_swept_by_another(serve, tmp_path):
    options = "--store", f"sqlite:{tmp_path}/s.db", "--kv-dir", (folder := tmp_path / "kv")
    stopped, running = serve(*options), serve(*options)
    for name in ("KEPT", "GONE"):
        stopped.client.create_session(session_id=name, system_prompt=name + PADDING)
    stopped.stop()
    assert found_in(b"".join(files_under(folder).values()), ["KEPT", "GONE"]) == {"KEPT", "GONE"}
    running.client.session("GONE").clear(include_system_prompt=True)
    eventually(lambda: found_in(b"".join(files_under(folder).values()), ["KEPT", "GONE"]) == {"KEPT"})
    eventually(lambda: not strays(files_under(folder)))
