"""Starts an engine as `serve` does, over a stand-in GPU of real size, and prints JSON of what its steps did there.

python -m tests.fake_cuda.real_size MODEL graphs|eager
"""

import ctypes
import itertools
import json
import os
import sys
from collections import Counter
from concurrent.futures import Future
from pathlib import Path

import numpy as np

from warmturn_server.engine.engine import Engine
from warmturn_server.engine.request import GenerationRequest, ScoringRequest
from warmturn_server.engine.sampling import Sampler, SamplingParams
from warmturn_server.kv_cache.lookup import CacheQuery
from warmturn_server.models.compiled_model import Device, Output
from warmturn_server.models.sources import ModelChoice
from warmturn_server.startup.kv_budgets import KvMemory
from warmturn_server.startup.loading import EngineOptions, ModelLoader, ModelOptions

_, TO_HOST, _, LIVE = range(4)
counters = (ctypes.c_long * 4).in_dll(ctypes.CDLL("libcudart.so.13"), "counters")
keys = itertools.count()


class Endless:
    def on_token(self, token_id, logprobs):
        return True


class AnyToken:
    is_active = True

    def forbidden(self):
        (mask := Future()).set_result(np.zeros(served.chat.num_token_ids, bool))
        return mask

    def advance(self, token_id):
        pass


def fail(error):
    assert error is None, error


def start(length, constraint=None, **sampling):
    sampler = Sampler(SamplingParams(**sampling), constraint)
    request = GenerationRequest([7] * length, CacheQuery(next(keys)), sampler=sampler, listener=Endless())
    engine.submit(request, fail)
    return request


def decode(*requests):
    """Prefills, and then returns the kernels of one decode step with their largest grids, and its bytes to the host."""
    lengths = [len(request.token_ids) for request in requests]
    while any(len(request.token_ids) == length for request, length in zip(requests, lengths, strict=True)):
        engine.step()
    trace.read()
    before = counters[TO_HOST]
    engine.step()
    lines = [line.split() for line in trace.read().splitlines()]
    grids = Counter()
    for _, grid, name in (line for line in lines if line[0] == "kernel"):
        grids[name] = max(grids[name], int(grid))
    step = {"kernels": grids, "to_host": counters[TO_HOST] - before, "waits": lines.count(["wait"])}
    for request in requests:
        engine.cancel(request)
    return step


if __name__ == "__main__":
    loader = ModelLoader(ModelOptions(ModelChoice(sys.argv[1]), Path(sys.argv[1]), Device.CUDA, threads=1))
    served = loader.load(EngineOptions(None, None, KvMemory(), sys.argv[2] == "graphs", True, 2048, None, 1024, 0))
    engine, limits = Engine(served.runner, served.batch_limits, served.chat.num_token_ids), served.batch_limits
    after_warm_up, trace = counters[LIVE], open(os.environ["FAKE_CUDA_TRACE"])  # noqa: PTH123, SIM115
    report = {"kv_bytes": engine.stats.load().kv_budget_bytes["device"], "max_batch": limits.max_batch}
    report |= {"kv_type": served.kv_type, "used": after_warm_up, "long": decode(start(12_000))}

    # Steps that grow are the worst case for the arena.
    for size in (1, 3, 9, 17, 40, limits.max_batch - 1):
        decode(*(start(4) for _ in range(size)), start(8 * size))
    for length in (300, 700, 1500, 2048, 9000):
        decode(
            *(start(4, temperature=1, top_p=0.9, top_k=k % 3 * 50, repeat_penalty=2) for k in range(31)), start(length)
        )
    for _ in range(40):
        rows = np.empty((32, engine.output_widths[Output.LOGITS]), np.float32)
        engine.submit(ScoringRequest([7] * 32, CacheQuery(), output=Output.LOGITS, rows=rows), fail)
    decode(start(4))

    nucleus = {"temperature": 1, "top_p": 0.9}
    report["greedy"] = decode(*(start(9) for _ in range(64)))
    report["top-p"] = decode(*(start(9, **nucleus) for _ in range(64)))
    report["all"] = decode(*(start(9, **nucleus, top_k=40, repeat_penalty=1.1, token_bias={1: 2}) for _ in range(64)))
    report["logprobs"] = decode(*(start(9) for _ in range(63)), start(9, top_logprobs=2))
    report["grammar"] = decode(*(start(9) for _ in range(63)), start(9, AnyToken()))
    print(json.dumps(report | {"growth": counters[LIVE] - after_warm_up}))
