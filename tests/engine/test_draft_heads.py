"""A head drafts what its makers' modules do, from any cache, and changes no reply."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.engine.test_engine import Caller, finish, prompt
from tests.support import llama_cpp
from tests.support.cheap_drafts import COMMAND
from tests.support.draft_heads import reference_for, with_mtp, write_eagle, write_pair
from tests.support.logits import draft_policy
from tests.support.metrics import metric
from tests.support.models import NUM_TOKENS
from tests.support.programs import free_port
from tests.support.server import Server, run_server_command
from warmturn_server.engine.engine import Engine
from warmturn_server.kv_cache.tiers.host import HostTier
from warmturn_server.kv_cache.tiers.stack import Tiers
from warmturn_server.models.compiled_model import Device, Output, Precision
from warmturn_server.models.sources import ModelChoice
from warmturn_server.runtime.prompt import Prompt
from warmturn_server.startup.kv_budgets import KvMemory
from warmturn_server.startup.loading import EngineOptions, ModelLoader, ModelOptions

FP32 = "--precision", "fp32"


def load(served, head, data_dir):
    loader = ModelLoader(ModelOptions(ModelChoice(str(served)), data_dir, Device.CPU, Precision.FP32, 1))
    options = EngineOptions(None, None, KvMemory(), None, True, 50, None, 8, 3, head and ModelChoice(str(head)))
    return loader.load_weights(options).allocate(KvMemory(16 << 20))


def record_drafts(proposer):
    """Returns a list that gets each sequence and draft, with the head's logits and its token and uncertainty."""
    records, add_tokens = [], proposer._add_tokens

    def recording(replies):
        rows = proposer.runner.run([proposer._next_run(reply)._replace(output=Output.LOGITS) for reply in replies])
        rows, seconds = [own[0].copy() for own in rows], add_tokens(replies)
        for reply, logits in zip(replies, rows, strict=True):
            token_ids = reply.served.token_ids[:1] + reply.token_ids
            records.append((token_ids, list(reply.draft), logits, reply.uncertainties[-1]))
        return seconds

    proposer._add_tokens = recording
    return records


@pytest.mark.integration
@pytest.mark.parametrize(
    "kind", ["qwen3_5", "qwen3_5_moe", "eagle3", "eagle3 with a norm first", "assistant", "qwen3_5 as GGUF"]
)
def test_logits_across_turns_rewinds_and_restores(families, data_dir, tmp_path, kind, caplog):
    served, head = write_pair(kind.removesuffix(" as GGUF"), families, tmp_path)
    reference = reference_for(kind, served, head)
    if kind.endswith("GGUF"):
        llama_cpp.convert((served, served := tmp_path / "model.gguf", "--outtype", "f32"))
    loaded = load(served, head, data_dir)
    (proposer := loaded.proposers[-1]).policy = draft_policy(3)
    engine = Engine(loaded.runner, loaded.batch_limits, NUM_TOKENS, Tiers(HostTier(1 << 26)), [proposer])
    records = record_drafts(proposer)

    def turn(token_ids):
        records.clear()
        own, _ = (Caller(engine, key, ids, 5) for key, ids in (("a", token_ids), ("b", prompt(5, 9))))
        finish(engine, own, _)
        assert {len(draft) for ids, draft, *_ in records if len(ids) > len(token_ids)} >= {1, 2}
        for ids, (*draft, token_id), logits, uncertainty in records:
            expected = reference(ids, draft)
            np.testing.assert_allclose(logits[expected > -np.inf], expected[expected > -np.inf], atol=5e-4)
            assert token_id == min(expected.argmax() * (2 if "eagle" in kind else 1), NUM_TOKENS - 1)
            assert 1 - uncertainty == pytest.approx(1 / np.exp(expected - expected.max()).sum(), rel=1e-3)
        return own.request.token_ids[:-1], own.request.cache_hit

    first, _ = turn(prompt(0, 170))
    second, hit = turn(first + prompt(1, 40))
    assert hit.num_tokens == len(first)
    engine.trim("a", Prompt(second[:100]))
    third, _ = turn(second[:100] + prompt(2, 7))
    while engine.caches._evict_if_any():
        pass
    proposer.trim("a", Prompt())
    _, hit = turn(third + prompt(3, 3))
    assert (hit.source, hit.num_tokens) == ("host", len(third))
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def converse(server, max_tokens=24):
    session = server.client.create_session(max_tokens=max_tokens, ignore_eos=True)
    turns = [
        session.generate("Go on.", **more).result() for more in ({"temperature": 0}, {"temperature": 1, "seed": 3})
    ]
    return [(reply.ids, reply.finish.usage) for reply in turns]


@pytest.mark.parametrize("kind", ["qwen3_5", "eagle3", pytest.param("assistant", marks=pytest.mark.integration)])
def test_through_a_server_replies_are_unchanged(serve, families, data_dir, tmp_path, kind):
    served, head = write_pair(kind, families, tmp_path)
    options = "--metrics-listen", (address := f"127.0.0.1:{free_port()}"), *(("--draft-model", head) if head else ())
    with Server(served, data_dir, *options, command=COMMAND) as server:
        assert converse(server) == converse(serve("--speculate", 0, model=served))
        assert metric(address, "draft_tokens_total") > 10
    assert "drafts up to" in server.log
    assert "failed" not in server.log


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["qwen3_5", "assistant", pytest.param("eagle3", marks=pytest.mark.full)])
def test_on_the_gpus_path(interpreter, families, tmp_path, kind):
    """The kernels are interpreted. A head must draft the first token that it does on the CPU."""
    served, head = write_pair(kind, families, tmp_path)
    options = "--device", "cuda", "--precision", "bf16", "--skip-device-check", "--cuda-graphs", "--kernels", "own"
    options += "--max-batch", 2, "--prefill-chunk", 32, "--kv-memory", "16MiB", "--speculate", 2
    options += "--metrics-listen", (address := f"127.0.0.1:{free_port()}"), *(("--draft-model", head) if head else ())
    token_ids, reference = prompt(0, 20), reference_for(kind, served, head)
    with Server(served, tmp_path / "data", *options, env=interpreter, command=COMMAND) as server:
        # A bias that the head does not know of makes the second token the one that it should guess.
        guess = min(int(reference([*token_ids, 97], []).argmax()) * (2 if "eagle" in kind else 1), NUM_TOKENS - 1)
        bias = {"token_bias": {97: 90, guess: 60}, "repeat_penalty": 3, "repeat_window": 1}
        reply = server.client.complete(token_ids, max_tokens=3, temperature=0, **bias).result()
        assert list(reply.ids) == [97, guess, 97]
        assert metric(address, "accepted_draft_tokens_total") == 1
    assert "failed" not in server.log


def test_a_damaged_mtp_layer_is_left_out_with_a_warning(serve, families, tmp_path):
    tensors = load_file((served := with_mtp(families["qwen3_5"], tmp_path / "served")) / "model.safetensors")
    save_file({name: own for name, own in tensors.items() if name != "mtp.fc.weight"}, served / "model.safetensors")
    assert converse(server := serve(model=served), 2)
    assert "the MTP layer of served will not draft: " in server.log


def test_a_head_that_does_not_fit_is_refused_by_name(tiny_model, tmp_path):
    head = write_eagle(tmp_path / "head")
    for options, message in [
        (["--model", head], "is a draft head: give it as --draft-model"),
        (["--draft-model", write_eagle(tmp_path / "wide", hidden_size=128)], "it is for a model of width 128"),
        (["--draft-model", head, "--kv-cache", "dense"], "a head needs --kv-cache paged"),
    ]:
        common = (
            "--listen",
            "127.0.0.1:0",
            "--data-dir",
            tmp_path,
            *["--model", tiny_model] * ("--model" not in options),
        )
        result = run_server_command("serve", *common, *options)
        assert result.returncode
        assert message in result.stderr
