"""Runs models over the stand-in runtime, and prints a line of JSON for each: what the device was asked to do.

python -m tests.fake_cuda.probe DATA_DIR PRECISION LAYOUT MODEL...
"""

import ctypes
import json
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort

from tests.support.logits import graph_as_loaded
from warmturn_server.engine.request import Request
from warmturn_server.engine.sampling import Sampler, SamplingParams
from warmturn_server.kv_cache.allocation import open_runner
from warmturn_server.kv_cache.lookup import CacheQuery
from warmturn_server.kv_cache.manager import CacheManager
from warmturn_server.kv_cache.snapshot import Snapshot, SnapshotFormat, chunk_size
from warmturn_server.kv_cache.tiers.stack import Tiers
from warmturn_server.models.compiled_model import CompiledModel, Device, FloatType, Layout, Precision, Target
from warmturn_server.models.sources import ModelChoice, open_source
from warmturn_server.runtime.batch import ScheduledTokens
from warmturn_server.runtime.cuda.runner import GpuOptions
from warmturn_server.runtime.dense.tensors import AppendedTensor
from warmturn_server.runtime.devices import find_gpu
from warmturn_server.runtime.memory import CacheMemory
from warmturn_server.runtime.prompt import Prompt

COUNTERS = (
    "to_device",
    "to_host",
    "on_device",
    "live",
    "peak",
    "launches",
    "synchronizations",
    "allocations",
    "graph_launches",
)
KV_BYTES = 100 << 20
counters = (ctypes.c_long * len(COUNTERS)).in_dll(ctypes.CDLL("libcudart.so.13"), "counters")
report = {}


@contextmanager
def counting(name):
    counters[COUNTERS.index("peak")] = counters[COUNTERS.index("live")]
    before = list(counters)
    yield
    report[name] = {counter: now - then for counter, now, then in zip(COUNTERS, counters, before, strict=True)}


def record_placement(model, layout):
    """With the CPU fallback allowed, so that a node which would fall back shows up."""
    if isinstance(model, CompiledModel):
        graph, options = graph_as_loaded(model, layout)
        source = graph.SerializeToString()
    else:
        source, options = model.export.path, ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = ort.InferenceSession(source, options, ["CUDAExecutionProvider"])
    report["placement"] = {}
    for part in session.get_provider_graph_assignment_info():
        report["placement"].setdefault(part.ep_name, []).extend(node.op_type for node in part.get_nodes())


def record_steps(model, layout):
    with counting("load"):
        runner = open_runner(model, layout, model.default_kv_type(layout), KV_BYTES, threads=1)
    caches = CacheManager(runner, Tiers())
    held = [caches.pin(Request([1] * length, CacheQuery(key))) for key, length in enumerate((300, 40))]

    def step(*counts):
        for cache, count in zip(held, counts, strict=True):
            assert caches.extend(cache, len(cache.token_ids) + count)
        batch = [ScheduledTokens(cache, [1] * count, 1) for cache, count in zip(held, counts, strict=True)]
        runner.run(batch)
        for scheduled in batch:
            scheduled.cache.token_ids += scheduled.token_ids

    step(300, 40)
    step(1, 1)
    with counting("decode"):
        step(1, 1)
    with counting("growth"):
        step(300, 1)
    record_transfers(runner, held[0])
    with counting("release"):
        for key in range(2):
            caches.unpin(key)
            caches.trim(key, Prompt())


def record_sampled_steps(model, captures):
    options = GpuOptions(261, captures)
    runner = open_runner(model, Layout.PAGED, model.default_kv_type(Layout.PAGED), KV_BYTES, 1, options)
    manager = CacheManager(runner, Tiers())
    caches = [manager.pin(Request([1] * 400, CacheQuery(key))) for key in range(4)]

    def step(count, samples=True, fresh=1):
        samplings = [Sampler(SamplingParams()).for_device(()) if samples else None for _ in range(count)]
        runner.run(
            [
                ScheduledTokens(cache, [1] * fresh, 1, sampling=own)
                for cache, own in zip(caches, samplings, strict=False)
            ]
        )
        for cache in caches[:count]:
            cache.token_ids += [1] * fresh

    step(4, fresh=300)
    name = "captured" if captures else "eager"
    step(4)
    with counting(f"{name} prefill"):
        step(2, fresh=9)
    step(3)
    with counting(f"{name} decode"):
        step(3)
    with counting(f"{name} logits"):
        step(4, False)


def record_transfers(runner, cache):
    """Kernels write nothing here, so known bytes are loaded first. Only whole blocks survive as they are."""
    runner.truncate(cache, 0)
    random, group, size = np.random.default_rng(0), runner.group, chunk_size(runner.block_size)
    chunks = random.integers(1, 256, (512 // size, size // runner.block_size, runner.saved_block_bytes), np.uint8)
    snapshot = Snapshot(Prompt([1] * 512), dict(enumerate(chunks)))
    cache.checkpoint_positions = [300]
    keys = sorted(group._wanted(range(513), 512, [300])) if group.pools else []
    snapshot.states = {key: random.integers(1, 256, runner.group.row_bytes, np.uint8) for key in keys}
    with counting("restore"):
        snapshot.write_to(runner, cache, 512)
    with counting("save"):
        (copy := Snapshot(Prompt([1] * 512))).read_from(runner, cache, range(len(cache.blocks)))
    report["snapshot_bytes"] = snapshot.size
    report["snapshot_is_exact"] = encoded(runner, copy) == encoded(runner, snapshot)
    runner.truncate(cache, 300)
    (cut := Snapshot(Prompt([1] * 300))).read_from(runner, cache, range(len(cache.blocks)))
    per_token = runner.saved_block_bytes // runner.block_size
    report["snapshot_holds_no_more"] = int(sum(map(np.count_nonzero, cut.chunks.values()))) == 300 * per_token
    if runner._ort_model.frees_window_blocks:
        num_filled = sum(min(runner.block_size, 301 - key) for key in cut.states)
        num_bytes = sum(map(np.count_nonzero, cut.states.values()))
        report["snapshot_holds_no_more"] &= int(num_bytes) == num_filled * runner.group.row_bytes // runner.block_size


def encoded(runner, snapshot):
    snapshot.states = dict(sorted(snapshot.states.items()))
    return b"".join(SnapshotFormat.of(runner).encode(snapshot))


def record_memory(kv_type):
    model = SimpleNamespace(memory=CacheMemory(Device.CUDA), kv_type=kv_type, reader_outputs=lambda _: [])
    tensor = AppendedTensor(model, "keys", 3, 64)

    def bits():
        """The stand-in's device memory can be read from the host."""
        pointer = ctypes.cast(tensor._buffer.data_ptr(), ctypes.POINTER(ctypes.c_uint16))
        return np.ctypeslib.as_array(pointer, tensor._buffer.shape())

    with counting("allocation"):
        tensor.fit(0, 3000)
    report["fresh_is_zero"] = not bits().any()
    bits()[:] = content = np.random.default_rng(0).integers(1, 60000, bits().shape)
    tensor.fit(700, 2000)
    report["copy_is_exact"] = np.array_equal(bits()[:, :, :700], content[:, :, :700])
    report["rest_is_zero"] = not bits()[:, :, 700:].any()


if __name__ == "__main__":
    data_dir, precision, layout, *folders = sys.argv[1:]
    find_gpu()
    for folder in folders:
        model = open_source(ModelChoice(folder), Path(data_dir)).prepare(
            Target(Device.CUDA, Precision(precision)), Path(data_dir)
        )
        record_placement(model, Layout(layout))
        record_steps(model, Layout(layout))
        if layout == "paged":
            for captures in (False, True):
                record_sampled_steps(model, captures)
        record_memory(FloatType.BF16 if precision == "bf16" else FloatType.FP16)
        print(json.dumps(report))
