"""What the host costs a GPU at 256 streams, beside the latest release. The GPU is the stand-in, which computes nothing.

The model has one narrow layer and a vocabulary of 152,000, so that all of the time is the server's own.
"""

import asyncio
import os
import statistics
import time
from contextlib import ExitStack

import grpc

from tests.bench.release import FLOOR
from tests.fake_cuda.build import stand_in_environment
from tests.gpu_check.models import SHAPES, write_llama
from tests.support.releases import RELEASES, install_release
from tests.support.server import Server
from warmturn.v1 import model_service_pb2 as pb
from warmturn.v1.model_service_pb2_grpc import ModelServiceStub

STREAMS, VOCABULARY = 256, 152_000
GREEDY, SAMPLED = {"temperature": 0}, {"temperature": 0.8, "top_p": 0.95, "repeat_penalty": 1.1}
RUN_MICROSECONDS = 15_000  # about what a step of 256 takes an 8B model on an H100, by its bandwidth
_OPTIONS = ["--device", "cuda", "--precision", "fp16", "--skip-device-check", "--cuda-graphs", "--threads", 1]
_OPTIONS += ["--max-batch", STREAMS, "--kv-memory", "256MiB", "--kv-disk", 0]


def stream_all(server, settings, num_tokens):
    """Returns the tokens a second that all streams got together."""

    async def stream(stub, index):
        request = pb.CompleteRequest(
            token_ids=[300 + index] * 16, settings={**settings, "max_tokens": num_tokens, "ignore_eos": True}
        )
        assert sum([len(response.token.ids) async for response in stub.Complete(request)]) == num_tokens

    async def run():
        async with grpc.aio.insecure_channel(server.address) as channel:
            await channel.channel_ready()
            start = time.perf_counter()
            await asyncio.gather(*(stream(ModelServiceStub(channel), index) for index in range(STREAMS)))
            return STREAMS * num_tokens / (time.perf_counter() - start)

    return asyncio.run(run())


def idle_milliseconds(server, idle_file, settings):
    """Returns the mean time from the end of one run to the start of the next, while all streams are decoding."""
    idle_file.write_text("")
    stream_all(server, settings, length := 160)
    gaps = list(map(int, idle_file.read_text().split()))
    if len(gaps) >= 2 * (length - 5):
        raise RuntimeError(f"the streams never all ran together, in {len(gaps)} runs:\n{server.log[-2000:]}")
    # The last stream starts `length` runs before the end, and the first ends `length` runs after the start.
    return statistics.mean(gaps[len(gaps) - length + 5 : length - 5]) / 1000


def measure(checkpoint, scratch, options):
    """Prints a table, and returns whether the targets are met."""
    release, model = RELEASES[-1], scratch / "vocabulary"
    write_llama(model, SHAPES["tiny"] | {"vocab_size": VOCABULARY, "num_hidden_layers": 1})
    stand_in = stand_in_environment(scratch) | {"FAKE_CUDA_GIB": "80"}
    old_path = os.pathsep.join([install_release(release, scratch / release)["PYTHONPATH"], stand_in["PYTHONPATH"]])
    envs = {"warmturn": stand_in, release: stand_in | {"PYTHONPATH": old_path}}
    samples = {}
    with ExitStack() as stack:
        instant, timed = {}, {}
        for name, env in envs.items():
            timing = {"FAKE_CUDA_RUN_US": str(RUN_MICROSECONDS), "FAKE_CUDA_IDLE": str(scratch / f"{name}.idle")}
            instant[name] = stack.enter_context(Server(model, scratch, *_OPTIONS, env=env))
            timed[name] = stack.enter_context(Server(model, scratch, *_OPTIONS, env=env | timing))

        def idle(name, settings):
            return idle_milliseconds(timed[name], scratch / f"{name}.idle", settings)

        rows = {
            "Host ms between runs, greedy": lambda name: idle(name, GREEDY),
            "Host ms between runs, top-p and penalty": lambda name: idle(name, SAMPLED),
            "Tokens a second, runs take no time": lambda name: stream_all(instant[name], GREEDY, 300),
            "Tokens a second, runs take 15 ms": lambda name: stream_all(timed[name], GREEDY, 300),
        }
        for server in (*instant.values(), *timed.values()):
            stream_all(server, GREEDY, 20)
        for number in range(options.rounds):
            for row, work in rows.items():
                for name in list(envs)[:: -1 if number % 2 else 1]:
                    samples.setdefault(row, {}).setdefault(name, []).append(work(name))
    print(f"\n| 256 streams over the stand-in | warmturn | {release} | Ratio |\n{'|---' * 4}|")
    medians = [[statistics.median(by_name[name]) for name in envs] for by_name in samples.values()]
    for row, (ours, theirs) in zip(rows, medians, strict=True):
        print(f"| {row} | {ours:,.2f} | {theirs:,.2f} | {ours / theirs:.2f} |", flush=True)
    greedy, sampled, rate, _ = medians
    return greedy[0] <= greedy[1] / 3 and sampled[0] <= sampled[1] / 3 and rate[0] >= FLOOR * rate[1]
