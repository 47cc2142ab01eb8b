"""Tokens a second through gRPC, beside transformers and the GPU's own limits."""

import asyncio
import json
import math
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial

import warmturn
from tests.gpu_check.models import SHAPES
from tests.gpu_check.processes import run_module, serving
from tests.gpu_check.report import CheckFailedError, SkippedError
from tests.gpu_check.workloads import ROUNDS, WORKLOADS, shrunk
from tests.support.metrics import metric
from tests.support.models import weight_shapes
from tests.support.programs import free_port

# One Python process cannot read tokens as fast as a GPU makes them.
_CLIENT_PROCESSES = 4
_BLOCK_TOKENS = 256
_barrier = None  # in a client process: starts a round in all of them at once


class Benchmark:
    def __init__(self, report, shape, data_dir):
        self._report = report
        self._shape = shape
        self._data_dir = data_dir
        self._workloads = [shrunk(workload) if shape == "tiny" else workload for workload in WORKLOADS]
        self._peer = {"rates": {}}
        self._rates = {}  # by setup and workload

    def measure_peer(self, precision):
        self._peer = peer = json.loads(run_module("tests.gpu_check.peer", self._shape, precision).splitlines()[-1])
        if not peer["rates"]:
            raise SkippedError("this build of PyTorch has no CUDA")
        weight_bytes = 2 * sum(map(math.prod, weight_shapes(SHAPES[self._shape]).values()))
        return (
            f"on {peer['device']}, a copy moves {peer['bytes_per_second'] / 1e9:,.0f} GB/s and a {precision} matmul "
            f"does {peer['flops'] / 1e12:,.0f} TFLOP/s; that bandwidth allows one stream "
            f"{peer['bytes_per_second'] / weight_bytes:,.0f} tokens a second in {precision}"
        )

    def measure_server(self, setup, model, *options):
        metrics = f"127.0.0.1:{free_port()}"
        with ExitStack() as stack:
            context = multiprocessing.get_context("spawn")
            barrier = context.Barrier(_CLIENT_PROCESSES)
            clients = stack.enter_context(ProcessPoolExecutor(_CLIENT_PROCESSES, context, _set_barrier, [barrier]))
            servers = []

            def start():
                all_options = ["--device", "cuda", "--kv-disk", 0, "--metrics-listen", metrics, *options]
                servers.append(stack.enter_context(serving(model, self._data_dir, *all_options)))
                return f"room for {servers[0].client.get_model().kv_capacity_tokens:,} tokens"

            if self._report.step(f"{setup}: start", start):
                for workload in self._workloads:
                    arguments = setup, workload, servers[0], clients, metrics
                    self._report.step(f"{setup}: {workload.name}", self._measure, *arguments)

    def table(self):
        """Returns the medians in Markdown, each with its ratio to transformers where that ran the row."""
        rows = [["Tokens a second", "transformers", *self._rates], ["---"] * (len(self._rates) + 2)]
        for name in (workload.name for workload in self._workloads):
            peer = self._peer["rates"].get(name)
            cells = [_cell(rates.get(name), peer) for rates in self._rates.values()]
            rows.append([name, _cell(peer, None), *cells])
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)

    def _measure(self, setup, workload, server, clients, metrics):
        tokens_each = math.ceil((workload.prompt_tokens + workload.reply_tokens) / _BLOCK_TOKENS) * _BLOCK_TOKENS
        if workload.streams * tokens_each > server.client.get_model().kv_capacity_tokens:
            raise SkippedError("its KV caches do not fit on this GPU")

        def run(number):
            prompts = workload.prompts(number)
            shares = [prompts[index::_CLIENT_PROCESSES] for index in range(_CLIENT_PROCESSES)]
            spans = list(clients.map(partial(_stream, server.address, workload, number > 0), shares))[: len(prompts)]
            return workload.counted_tokens / (max(end for _, end in spans) - min(start for start, _ in spans))

        def step_seconds():
            return [metric(metrics, f"{name}_seconds_total") for name in ("engine", "runtime")]

        run(0)  # caches the prompts, captures graphs and starts the clients
        before, rates = step_seconds(), [run(number + 1) for number in range(ROUNDS)]
        in_steps, in_runtime = (now - then for now, then in zip(step_seconds(), before, strict=True))
        self._rates.setdefault(setup, {})[workload.name] = median = statistics.median(rates)
        return (
            f"{median:,.0f} tokens a second ({min(rates):,.0f} to {max(rates):,.0f}), "
            f"with {in_runtime / in_steps:.0%} of a step inside ONNX Runtime"
        )


def _cell(rate, peer_rate):
    return "" if rate is None else f"{rate:,.0f}" + (f" ({rate / peer_rate:.2f}x)" if peer_rate else "")


def _set_barrier(barrier):
    global _barrier
    _barrier = barrier


def _stream(address, workload, is_timed, prompts):
    """Streams a reply to each prompt. Returns the times of the first request and the last token."""
    settings = {"temperature": 0, "max_tokens": workload.reply_tokens, "ignore_eos": True, **workload.sampling}

    async def stream_all():
        async with warmturn.AsyncClient(address, timeout=120, retry_seconds=0) as client:
            await client.get_model()
            _barrier.wait(timeout=60)
            start = time.monotonic()
            replies = await asyncio.gather(*(client.complete(prompt, **settings).result() for prompt in prompts))
            return start, time.monotonic(), replies

    start, end, replies = asyncio.run(stream_all())
    for usage in (reply.finish.usage for reply in replies):
        is_cached = usage.cached_token_count >= workload.prompt_tokens - 1
        if usage.generated_token_count != workload.reply_tokens or (is_timed and is_cached == workload.is_prefill):
            raise CheckFailedError(f"a reply was not what the row times: {usage}")
    return start, end
