"""One server with two chat models, adapters, an embedding model and a reranker."""

import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import requests

import warmturn
from tests.support.adapters import write_random_adapter
from tests.support.encoders import TEXTS, write_bert
from tests.support.heavy import connect, key_of, write_keys
from tests.support.metrics import metric
from tests.support.models import letters_only, write_tiny_model
from tests.support.programs import eventually, free_port
from tests.support.refusals import refused_field
from tests.support.server import HTTP, Server, run_server_command
from warmturn import Message
from warmturn_server.engine.device_turns import DeviceTurns

HI = [{"role": "user", "content": "Hi"}]
EXACT = letters_only(3, top_logprobs=1)


@pytest.fixture(scope="module")
def files(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("several")
    for index, name in enumerate(["x", "y", "z"]):
        write_random_adapter(root / "adapters" / name, index)
    write_random_adapter(root / "named", 9, base_model_name_or_path="owner/other")
    sources = [f"embed={write_bert(root / 'bert')}", f"a={tiny_model}", f"b={write_tiny_model(root / 'other', seed=1)}"]
    sources += [f"rank={write_bert(root / 'ranker', is_reranker=True)}"]
    options = [*(f"--model={own}" for own in sources[1:]), "--adapter", f"tuned={root / 'named'}", "--threads", 1]
    options += ["--adapter-dir", root / "adapters", "--adapter-ranks", 8, "--kv-memory", "1MiB"]
    return SimpleNamespace(root=root, first=sources[0], options=options)


@pytest.fixture(scope="module")
def server(files, data_dir):
    tenants = {"all": {}, "few": {"models": ["b", "x"]}, "slow": {"tokens_per_minute": 100}}
    keys, metrics = write_keys(files.root / "keys.toml", tenants), f"127.0.0.1:{free_port()}"
    with Server(
        files.first, data_dir, *files.options, *HTTP, "--api-keys", keys, "--metrics-listen", metrics
    ) as server:
        server.metrics = metrics
        yield server
    assert "Traceback" not in server.log


@pytest.fixture
def client(server):
    with connect(server, "all") as client:
        yield client


def post(server, path, tenant="all", **body):
    return requests.post(f"{server.base_url}/{path}", json=body, headers={"x-api-key": key_of(tenant)})


def logprobs(reply):
    return [(step.chosen.id, step.chosen.logprob) for step in reply.logprobs]


def test_each_name_is_its_own_model_within_one_budget(server, client):
    listed = {own.name: (own.kind, own.base_model) for own in client.list_models()}
    assert list(listed.items()) == [
        *[
            ("embed", ("embedding", "")),
            ("a", ("generation", "")),
            ("b", ("generation", "")),
            ("rank", ("reranking", "")),
        ],
        *[("tuned", ("generation", "b")), *((name, ("generation", "a")) for name in "xyz")],
    ]
    names = ["a", "b", "x", "y", "z", "tuned"]
    alone = {name: client.chat_once(HI, model=name, **EXACT) for name in names}
    assert len({tuple(logprobs(reply)) for reply in alone.values()}) == len(names)
    with ThreadPoolExecutor(18) as pool:  # there is room for two adapters
        together = pool.map(lambda name: logprobs(client.chat_once(HI, model=name, **EXACT)), names * 3)
        assert list(together) == [logprobs(alone[name]) for name in names * 3]
    assert (client.get_model().name, logprobs(client.chat_once(HI, **EXACT))) == ("a", logprobs(alone["a"]))
    assert metric(server.metrics, "kv_budget_bytes", tier="device") <= 1 << 20
    assert [metric(server.metrics, "tokens_total", model=name, kind="generated") for name in "bx"] == [12, 12]
    for path, field in (("chat/completions", "messages"), ("responses", "input"), ("messages", "messages")):
        assert post(server, path, model="y", **{field: HI}, logit_bias={258: 99}).json()["model"] == "y"
        assert [post(server, path, model=name, **{field: HI}).status_code for name in ("gpt-4", "embed")] == [404, 400]


def test_a_tenant_sees_only_its_own_names(server):
    with connect(server, "few") as client:
        assert [own.name for own in client.list_models()] == ["b", "x"]
        assert (client.create_session().info().model, client.chat_once(HI, model="x", max_tokens=1).finish.model) == (
            "b",
            "x",
        )
        for name in ("a", "y", "../adapters/x", "missing"):
            with pytest.raises(warmturn.ModelNotFoundError) as refusal:
                client.create_session(model=name)
            assert refusal.value.metadata["models"] == "b, x"
    assert post(server, "embeddings", "few", model="embed", input="Hi").status_code == 404


def test_a_folder_of_adapters_may_change_and_a_bad_one_harms_no_other(server, client, files):
    folder, session = files.root / "adapters/new", client.create_session(model="x", **EXACT)
    try:
        write_random_adapter(folder, 5)
        first = logprobs(client.chat_once(HI, model="new", **EXACT))
        write_random_adapter(folder, 0)  # as x
        assert (
            first
            != logprobs(client.chat_once(HI, model="new", **EXACT))
            == logprobs(client.chat_once(HI, model="x", **EXACT))
        )
        (folder / "chat_template.jinja").write_text("{{ messages }}")
        assert "another chat template" in post(server, "completions", model="new", prompt="Hi").text
        (weights := folder / "adapter_model.safetensors").write_bytes(weights.read_bytes()[:-9])
        with pytest.raises(
            warmturn.AdapterUnusableError, match=r"'new' cannot be used: adapter_model.safetensors is cut short"
        ):
            session.update(model="new", system_prompt="Hi")
        assert session.generate("Hi").result().finish.model == "x"
    finally:
        shutil.rmtree(folder)
    assert post(server, "completions", model="new", prompt="Hi").status_code == 404


def test_a_chain_of_responses_may_change_its_model(server):
    common = {"input": "Hi", "max_output_tokens": 2, "top_logprobs": 1, "logit_bias": {97: 99}}
    first = post(server, "responses", model="a", **common).json()
    second = post(server, "responses", model="b", previous_response_id=first["id"], **common).json()
    whole = post(
        server, "responses", model="b", **common | {"input": [*HI, {"role": "assistant", "content": "aa"}, *HI]}
    ).json()
    assert (second["model"], second["output"][0]["content"]) == ("b", whole["output"][0]["content"])


def test_embedding_and_reranking(server, client):
    vectors = client.embed_many(TEXTS, normalize=True)
    assert vectors == [client.embed(text, model="embed", normalize=True) for text in TEXTS]
    assert len(client.embed_tokens("[SEP]")) == len("[sep]") + 2
    cut = post(server, "embeddings", model="embed", input=TEXTS, dimensions=8).json()
    expected = np.array(vectors)[:, :8] / np.linalg.norm(np.array(vectors)[:, :8], axis=1, keepdims=True)
    np.testing.assert_allclose([own["embedding"] for own in cut["data"]], expected, atol=1e-6)
    for long in ("a " * 189, "a " * 10**6, "a" + " " * 10**6 + "b"):
        with pytest.raises(warmturn.ContextExceededError, match=r"texts\[1\] has .* set truncate"):
            client.embed_many(["a", long])
    assert client.embed("a " * 10**6, truncate=True) == client.embed("a " * 188)
    for field, value in {"dimensions": 65, "prompt_name": "query", "model": "rank"}.items():
        assert refused_field(client.embed, "a", **{field: value}) == field

    ranked = client.rerank("dogs", TEXTS)
    assert sorted(ranked, key=lambda own: -own.relevance_score) == ranked
    assert (sorted(own.index for own in ranked), client.rerank("dogs", [])) == ([*range(len(TEXTS))], [])
    best = post(
        server, "rerank", query="dogs", documents=[{"text": own} for own in TEXTS], top_n=2, return_documents=True
    ).json()
    assert best["results"] == [
        {
            "index": own.index,
            "relevance_score": pytest.approx(own.relevance_score),
            "document": {"text": TEXTS[own.index]},
        }
        for own in ranked[:2]
    ]
    statuses = [
        post(server, "rerank", query="a " * 99, documents=TEXTS, truncate=cuts).status_code for cuts in (False, True)
    ]
    assert statuses == [400, 200]
    assert [post(server, "rerank", "slow", query="a", documents=TEXTS[4:5]).status_code for _ in "12"] == [200, 429]


@pytest.mark.integration
def test_warm_equals_cold_over_changes_of_model_and_kills(serve, files, tmp_path):
    options = (
        *files.options,
        "--store",
        f"sqlite:{tmp_path}/s.db",
        "--kv-dir",
        tmp_path / "kv",
        "--no-prefix-sharing",
        "--lease",
        "500ms",
    )
    server, rng, sources = serve(*options, model=files.first), random.Random(0), set()
    models = {
        name: "a" for name in "pqrs" if server.client.create_session(session_id=name, system_prompt="Rule. " * 60)
    }
    for number in range(60):
        if number in (20, 40):
            server.kill() if number == 20 else server.stop()
            server = serve(*options, model=files.first)
        session = server.client.session(name := rng.choice("pqrs"))
        if rng.random() < 0.3:
            models[name] = rng.choice(["a", "b", "x", "y", "tuned"])
            assert session.update(model=models[name]).model == models[name]
        if rng.random() < 0.2:
            session.rewind(max(0, session.info().message_count - 2))
        history = [Message("system", "Rule. " * 60), *session.messages(), Message("user", f"Turn {number}")]
        warm = session.generate(history[-1].text, **EXACT).result()
        assert logprobs(warm) == logprobs(server.client.chat_once(history, model=models[name], **EXACT))
        sources.add((warm.finish.model in "ab", warm.finish.cache_source))
    assert sources >= {(is_base, source) for is_base in (True, False) for source in ("device", "disk")}
    server.stop()

    # A server that lacks their models can still read, export, move and delete them, with every model's caches.
    client = serve("--store", f"sqlite:{tmp_path}/s.db", "--kv-dir", tmp_path / "kv").client
    session = client.session("p")
    with pytest.raises(warmturn.ModelNotFoundError, match=f"no model '{models['p']}'; its models are: tiny"):
        session.generate("Hi").result()
    assert list(client.import_session(session.export(), session_id="copy").messages()) == list(session.messages()) != []
    session.update(ttl=3600)
    session.rewind(2)
    assert session.update(model="tiny").model == session.generate("Hi", max_tokens=1).result().finish.model == "tiny"
    for name in "pqrs":
        client.session(name).delete()
    eventually(lambda: not list((tmp_path / "kv").rglob("*.chunk")))


def test_a_server_may_have_only_encoders(serve, files, data_dir, tmp_path):
    arguments = (
        "compile",
        "--model",
        files.root / "bert",
        "--device",
        "cpu",
        "--data-dir",
        data_dir,
        "--output",
        tmp_path / "out",
    )
    assert run_server_command(*arguments).returncode == 0
    client = serve(model=tmp_path / "out").client
    assert (client.get_model().name, client.get_model().context_length, len(client.embed("Hi"))) == ("bert", 190, 64)
    assert refused_field(client.create_session) == "model"


def test_names_must_differ_and_the_variable_has_a_model_on_each_line(files, data_dir):
    env = {
        "WARMTURN_MODEL": f"{files.root}/bert\nbert={files.root}/ranker\n",
        "WARMTURN_STORE": f"sqlite:{files.root}/s.db",
    }
    assert (
        "2 models are called 'bert'"
        in run_server_command("serve", "--data-dir", data_dir, "--listen", "127.0.0.1:0", env=env).stderr
    )


def test_a_model_with_long_steps_gets_no_more_time_than_one_with_short_steps():
    turns, order = DeviceTurns(), []

    def steps(name, seconds):
        while order.count("long") < 4:
            with turns.hold(name):
                order.append(name)
                time.sleep(seconds)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(steps, ["short", "long"], [0.002, 0.1]))
    assert order.count("short") > 12  # in plain turns it would have had 4
