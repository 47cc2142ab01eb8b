"""Logits from our runners, and from transformers."""

import os
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime as ort

from tests.support.models import NUM_TOKENS, auto_class
from warmturn_server.engine.draft_model import DraftModelProposer
from warmturn_server.engine.draft_policy import NO_TIME, DraftPolicy, StepTimes
from warmturn_server.engine.speculation import PromptLookup
from warmturn_server.kv_cache.allocation import open_runner
from warmturn_server.models.compiled_model import Device, FloatType, Layout, Precision, Target
from warmturn_server.models.compiler.compile_cache import compile_cached
from warmturn_server.models.sources import ModelChoice, open_source
from warmturn_server.runtime.batch import ScheduledTokens, SequenceCache
from warmturn_server.runtime.ort_model import new_backend
from warmturn_server.startup.device_check import compare_logits


def compile_model(folder, data_dir, precision="fp32", device="cpu", **choice):
    source = open_source(ModelChoice(str(folder), **choice), data_dir)
    return compile_cached(source.weights, Target(Device(device), Precision(precision)), data_dir, source.identity)


def runner_for(model, layout="paged", *, kv_tokens=4096, kv_type=None, gpu_options=None, threads=None):
    kv_type = FloatType(kv_type or model.default_kv_type(Layout(layout)))
    threads = threads or int(os.environ.get("WARMTURN_THREADS", "2"))
    return open_runner(model, Layout(layout), kv_type, kv_tokens * model.bytes_per_token(kv_type), threads, gpu_options)


def graph_as_loaded(model, layout="paged"):
    """Returns the graph that a compiled model's backend gives to ONNX Runtime, and the session's options."""
    layout, options = Layout(layout), ort.SessionOptions()
    kv_type = model.default_kv_type(layout)
    return new_backend(model.target, layout, kv_type, options).load(model.graph(layout, kv_type)), options


def draft_policy(most_draft_tokens, row_cost=0.001):
    """With step times that are given and not measured, so that the drafts are the same in every run."""
    return DraftPolicy(StepTimes([1, 2], [1, 1 + row_cost]), StepTimes([1, 2], [0.01, 0.011]), most_draft_tokens, 24)


def draft_model_for(runner, most_draft_tokens, prefill_chunk=256, row_cost=0.001):
    return DraftModelProposer(runner, draft_policy(most_draft_tokens, row_cost), NUM_TOKENS, prefill_chunk)


def lookup(most_draft_tokens, num_token_ids=NUM_TOKENS, row_cost=0.001):
    """Returns an engine's proposers."""
    policy = replace(draft_policy(most_draft_tokens, row_cost), draft=NO_TIME)
    return [PromptLookup(policy, num_token_ids)] if most_draft_tokens else []


def record_logits(sampler, rows):
    """Has a sampler append to `rows` the tokens before each one that it samples, with the logits."""
    sample = sampler.sample
    sampler.sample = lambda logits, history: rows.append((tuple(history), logits.copy())) or sample(logits, history)


def logits_after_chunks(runner, token_ids, chunk_sizes):
    """Feeds one sequence from an empty cache. Returns the logits after each chunk."""
    cache, rows = SequenceCache(), []
    for size in chunk_sizes:
        chunk = token_ids[len(cache.token_ids) :][:size]
        cache.blocks = list(range(runner.blocks_for(len(cache.token_ids) + size)))
        rows.append(runner.run([ScheduledTokens(cache, chunk, num_rows=1)])[0][0])
        cache.token_ids += chunk
    runner.truncate(cache, 0)
    cache.blocks = []
    runner.shrink(cache)
    return np.array(rows)


def reference_model(folder):
    import torch

    return auto_class(Path(folder)).from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def reference_logits(folder, token_ids):
    import torch

    return reference_model(folder)(torch.tensor([token_ids])).logits[0].numpy()


def reference_tokenizer(folder):
    """Not AutoTokenizer, which may rebuild a tokenizer from its class and drop steps that tokenizer.json has."""
    import transformers

    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def logits_side_by_side(runner, sequences, chunk_sizes):
    """Feeds all sequences in the same runs, each in chunks of its own size. Returns {(sequence, position): logits}."""
    free_blocks, caches, rows = list(range(runner.num_blocks)), [SequenceCache() for _ in sequences], {}
    while batch := {
        index: ScheduledTokens(cache, chunk, num_rows=1)
        for index, cache in enumerate(caches)
        if (chunk := sequences[index][len(cache.token_ids) :][: chunk_sizes[index]])
    }:
        for scheduled in batch.values():
            missing = runner.blocks_for(scheduled.positions.stop) - len(scheduled.cache.blocks)
            scheduled.cache.blocks += [free_blocks.pop() for _ in range(missing)]
        for (index, scheduled), row in zip(batch.items(), runner.run(list(batch.values())), strict=True):
            rows[index, scheduled.positions[-1]] = row[0]
            scheduled.cache.token_ids += scheduled.token_ids
    return rows


def assert_matches_in_every_order(runner, folder, atol=1e-4):
    """Against transformers: in one piece, in chunks, token by token, and beside other sequences."""
    sequences = [np.random.default_rng(seed).integers(0, 256, 150 - 40 * seed).tolist() for seed in range(3)]
    expected = [reference_logits(folder, sequence) for sequence in sequences]
    for chunks in ([150], [70, 1, 57, 1, 1, 20], [1] * 150):
        actual = logits_after_chunks(runner, sequences[0], chunks)
        np.testing.assert_allclose(actual, expected[0][np.cumsum(chunks) - 1], atol=atol)
    for (index, position), actual in logits_side_by_side(runner, sequences, [33, 7, 1]).items():
        np.testing.assert_allclose(actual, expected[index][position], atol=atol)


_loading = threading.Lock()  # transformers patches torch while it loads


def assert_reads_like_transformers(client, folder, token_ids, *, embeds=True, atol=1e-3):
    """Score, its logits and every kind of Embed. Returns the largest differences."""
    import torch

    with _loading:
        output = reference_model(folder)(torch.tensor([token_ids]), output_hidden_states=True)
    logits, hidden = output.logits[0], output.hidden_states[-1][0].numpy()
    logprobs = logits.log_softmax(1)[range(len(token_ids) - 1), token_ids[1:]].numpy()
    score, tokens = client.score(token_ids), list(client.logits(token_ids))
    assert list(score.token_ids) == [token.id for token in tokens] == token_ids
    assert tokens[0].logprob is None
    pairs = {
        "logprobs": (score.logprobs, logprobs),
        "streamed logprobs": ([token.logprob for token in tokens[1:]], logprobs),
        "log perplexity": (np.log(score.perplexity), -logprobs.mean()),
        "logits": ([np.frombuffer(token.logits, np.float32) for token in tokens], logits.numpy()),
    }
    if embeds:
        pairs["per token"] = client.embed_tokens(token_ids), hidden
        pairs["mean"] = client.embed(token_ids), hidden.mean(axis=0)
        pairs["last"] = client.embed(token_ids, pooling="last"), hidden[-1]
    for name, (actual, expected) in pairs.items():
        np.testing.assert_allclose(actual, expected, atol=atol, rtol=0, err_msg=name)
    return {name: float(np.abs(np.subtract(*pair)).max()) for name, pair in pairs.items()}


def error_of_kept_weights(model, data_dir, expected_folder=None):
    """Returns the logit error of a quantized model's compiled weights, in fp32, against its dequantized ones.

    It also checks both layouts, which round activations to int8, and compares with transformers on `expected_folder`.
    """
    token_ids, chunks = np.random.default_rng(0).integers(0, 256, 60).tolist(), [40, 1, 7, 12]
    expected = logits_after_chunks(runner_for(compile_model(model, data_dir)), token_ids, chunks)
    if expected_folder:
        np.testing.assert_allclose(expected, reference_logits(expected_folder, token_ids)[[39, 40, 47, 59]], atol=2e-4)
    compiled = compile_model(model, data_dir, "int8")
    exact = open_runner(compiled, Layout.DENSE, FloatType.FP32, 1 << 24, 1, is_reference=True)
    errors = [
        compare_logits(None, expected, logits_after_chunks(runner, token_ids, chunks)).logit_error
        for runner in (exact, runner_for(compiled), runner_for(compiled, "dense"))
    ]
    assert max(errors[1:]) < 0.05, errors
    return errors[0]
