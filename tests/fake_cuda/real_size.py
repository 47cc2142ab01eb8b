"""Starts an engine as `serve` does, over a stand-in GPU of real size, and prints JSON of what its steps did there.

python -m tests.fake_cuda.real_size MODEL DATA_DIR own|runtime [TRACE]
"""

import ctypes
import itertools
import json
import os
import sys
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import numpy as np

from tests.support.logits import lookup
from warmturn_server.engine.engine import Engine
from warmturn_server.engine.request import GenerationRequest, ScoringRequest
from warmturn_server.engine.sampling import Sampler, SamplingParams
from warmturn_server.kv_cache.lookup import CacheQuery
from warmturn_server.models.compiled_model import Device, Output
from warmturn_server.models.sources import ModelChoice
from warmturn_server.runtime.prompt import Prompt
from warmturn_server.startup.kernel_choice import KernelWish
from warmturn_server.startup.kv_budgets import KvMemory
from warmturn_server.startup.loading import EngineOptions, ModelLoader, ModelOptions

TO_HOST, LIVE, GRAPH_LAUNCHES, CAPTURES = 1, 3, 8, 9
runtime = ctypes.CDLL("libcudart.so.13")
counters = (ctypes.c_long * 10).in_dll(runtime, "counters")
keys = itertools.count()


class Endless:
    def on_token(self, token_id, logprobs):
        return True


class AnyToken:
    is_active = True

    def forbidden(self):
        (mask := Future()).set_result(np.zeros(loaded.served.chat.num_token_ids, bool))
        return mask

    def forbidden_after(self, draft):
        (masks := Future()).set_result([self.forbidden().result()] * len(draft))
        return masks

    def forced(self, timeout):
        return ()

    def advance(self, token_id):
        pass


def fail(error):
    assert error is None, error


def start(length, constraint=None, **sampling):
    sampler = Sampler(SamplingParams(**sampling), constraint)
    request = GenerationRequest([7] * length, CacheQuery(next(keys)), sampler=sampler, listener=Endless())
    engine.submit(request, fail)
    return request


def measured_step():
    """Returns the kernels of one step with their largest grids, its graph launches and its bytes to the host."""
    trace.read()
    before = list(counters)
    engine.step()
    lines, grids = [line.split() for line in trace.read().splitlines()], Counter()
    for _, grid, name in (line for line in lines if line[0] == "kernel"):
        grids[name] = max(grids[name], int(grid))
    to_host, graphs = (counters[index] - before[index] for index in (TO_HOST, GRAPH_LAUNCHES))
    return {"kernels": grids, "to_host": to_host, "graphs": graphs, "waits": lines.count(["wait"])}


def decode(*requests, skipped=0):
    """Prefills, and then measures a step."""
    lengths = [len(request.token_ids) + skipped for request in requests]
    while any(len(request.token_ids) <= length for request, length in zip(requests, lengths, strict=True)):
        engine.step()
    step = measured_step()
    for request in requests:
        engine.cancel(request)
    engine.step()
    return step


def score(output):
    engine.submit(ScoringRequest([7] * 32, CacheQuery(), output=output, num_rows=32), fail)


def take_steps():
    global engine
    engine = Engine(loaded.runner, limits, loaded.served.chat.num_token_ids)
    report = {"long": decode(start(min(12_000, engine.capacity // 2)))}
    # Steps that grow are the worst case for the arena.
    most = min(limits.max_batch, loaded.runner.num_blocks - 8, (loaded.runner.group.num_rows or sys.maxsize) // 3)
    for size in (1, 3, 9, 17, 40, most - 1):
        decode(*(start(4) for _ in range(min(size, most - 1))), start(8 * size))
    few = min(31, most // 2)
    for length in (300, 700, 1500, 2048, min(9000, engine.capacity // 4)):
        decode(
            *(start(4, temperature=1, top_p=0.9, top_k=k % 3 * 50, repeat_penalty=2) for k in range(few)), start(length)
        )
    for _ in range(40):
        score(Output.LOGITS)
    decode(start(4))
    while engine.step():
        pass

    nucleus, count = {"temperature": 1, "top_p": 0.9}, min(64, most)
    penalties = {"repeat_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 1, "token_bias": {1: 2}}
    for name, settings in {
        "greedy": {},
        "top-p": nucleus,
        "penalties": penalties,
        "logprobs": {"top_logprobs": 20},
    }.items():
        report[name] = decode(*(start(9, **settings) for _ in range(count)))
    report["grammar"] = decode(*(start(9, AnyToken()) for _ in range(count)))
    score(Output.LOGPROBS)
    report["score"] = measured_step()
    prompt = start(80)
    report["prompt"] = measured_step()
    decode(prompt)
    for key in list(engine.caches.idle):  # the next engine could not evict their windows and states
        engine.caches.trim(key, Prompt())
    num_token_ids = loaded.served.chat.num_token_ids
    engine = Engine(loaded.runner, replace(limits, max_draft=7), num_token_ids, proposers=lookup(7, num_token_ids))
    report["drafts"] = decode(start(9, AnyToken(), top_logprobs=20, **penalties), skipped=20)
    return report | {"streams": count, "most": most, "num_draft_tokens": engine.stats.num_draft_tokens}


if __name__ == "__main__":
    model, data_dir, whose, *trace_path = sys.argv[1:]
    loader = ModelLoader(ModelOptions(ModelChoice(model), Path(data_dir), Device.CUDA, threads=1))
    options = EngineOptions(None, None, KvMemory(), whose == "own", True, None, None, 1024, 0, None, KernelWish(whose))
    loaded = loader.load_weights(options).allocate(options.kv_memory)
    limits, at_the_start = replace(loaded.batch_limits, paces_prefill=False), list(counters)
    os.environ["FAKE_CUDA_TRACE"] = trace_path[0] if trace_path else os.devnull
    runtime.open_trace()
    with Path(os.environ["FAKE_CUDA_TRACE"]).open() as trace:
        report = loaded.thread.submit(take_steps).result()
    report |= {"kv_bytes": loaded.runner.budget_bytes, "max_batch": limits.max_batch, "kv_type": loaded.runner.kv_type}
    report |= {"used": at_the_start[LIVE], "growth": counters[LIVE] - at_the_start[LIVE]}
    print(
        json.dumps(
            report | {"captured": at_the_start[CAPTURES], "captured_later": counters[CAPTURES] - at_the_start[CAPTURES]}
        )
    )
