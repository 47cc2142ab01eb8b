"""Times a model's steps beside the card's limit for each: python -m ... DATA_DIR MODEL PRECISION [quick]"""

import logging
import sys
from math import prod
from pathlib import Path

import onnx

from warmturn_server.errors import StartupError
from warmturn_server.models.compiled_model import LAYERS_GRAPH, CompiledModel, Device, FloatType, Precision
from warmturn_server.models.compiler import nodes
from warmturn_server.models.sources import ModelChoice
from warmturn_server.runtime.cuda.card_limits import CardLimits
from warmturn_server.runtime.cuda.runner import GpuRunner, TimedStep
from warmturn_server.startup.kv_budgets import KvMemory
from warmturn_server.startup.loading import EngineOptions, ModelLoader, ModelOptions

STEPS = {
    "1 stream at 128": TimedStep((1,), 128),
    "1 stream at 12,000": TimedStep((1,), 12_000),
    "64 streams at 1,024": TimedStep((1,) * 64, 1024),
    "256 streams at 256": TimedStep((1,) * 256, 256),
    "63 streams at 1,024, and a prompt of 80": TimedStep((1,) * 63 + (80,), 1024),
    "a prompt of 2,048": TimedStep((2048,), 0),
    "a prompt of 2,048 after 12,000": TimedStep((2048,), 12_000),
}


def read_graph(model: CompiledModel) -> onnx.GraphProto:
    """Returns a model's whole nodes, without their weights."""
    return onnx.load(model.folder / LAYERS_GRAPH, load_external_data=False).graph


def least_seconds(graph: onnx.GraphProto, kv_type: FloatType, step: TimedStep, card: CardLimits) -> float:
    """Returns the time to read each layer's weights and cache, or to do its arithmetic where that takes longer."""
    sizes = {
        own.name: prod(own.dims) * onnx.helper.tensor_dtype_to_np_dtype(own.data_type).itemsize
        for own in graph.initializer
    }
    num_rows, seconds = sum(step.counts), 0.0

    def multiply(matrix: nodes.Matrix, rows: int, share: float = 1) -> float:
        num_bytes = share * sum(sizes.get(name, 0) for name in (matrix.weight, matrix.scales, matrix.offsets))
        flops = card.flops * (2 if matrix.fp8_group else 1)
        return max(num_bytes / card.bytes_per_second, 2 * rows * matrix.width * matrix.columns / flops)

    for stored in graph.node:
        if "logit_rows" in stored.input:  # from here on, only each sequence's last token is computed
            num_rows = len(step.counts)
        match nodes.read(stored):
            case nodes.Linear(matrix=matrix):
                seconds += multiply(matrix, num_rows)
            case nodes.Mixture(experts=experts, up=up, down=down):
                chosen = 1 - (1 - experts.top_k / experts.count) ** num_rows
                seconds += sum(multiply(matrix, num_rows * experts.top_k, chosen) for matrix in (up, down))
            case nodes.Attention(heads=heads, window=window):
                cached = sum(min(step.past, window or step.past) + count for count in step.counts)
                pairs = sum(count * min(step.past + (count + 1) / 2, window or sys.maxsize) for count in step.counts)
                num_bytes = 2 * cached * heads.kv_width * kv_type.dtype.itemsize
                seconds += max(num_bytes / card.bytes_per_second, 4 * pairs * heads.q_width / card.flops)
            case nodes.DeltaNet(state_shape=shape) | nodes.Mamba(state_shape=shape):  # read and written, in fp32
                seconds += 8 * len(step.counts) * prod(shape) / card.bytes_per_second
    return seconds


def _main(data_dir: str, model: str, precision: str, quick: str = "") -> None:
    logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")
    loader = ModelLoader(ModelOptions(ModelChoice(model), Path(data_dir), Device.CUDA, Precision(precision)))
    card = CardLimits.measure(256 if quick else 8192)
    print(f"a copy moves {card.bytes_per_second / 1e9:,.0f} GB/s, and a matmul does {card.flops / 1e12:,.0f} TFLOP/s")
    options = EngineOptions(None, None, KvMemory(), None, bool(quick), None, None, 0, 0)
    loaded = loader.load_weights(options).allocate(options.kv_memory)
    runner, compiled = loaded.runner, loaded.served.compiled
    if not (isinstance(runner, GpuRunner) and isinstance(compiled, CompiledModel) and compiled.has_whole_nodes):
        raise StartupError("only a checkpoint, or a folder that this release compiled, can be timed")
    graph = read_graph(compiled)
    for name, step in STEPS.items():
        fits = len(step.counts) <= loaded.batch_limits.max_batch and step.past + max(step.counts) <= runner.max_length
        if fits and len(step.counts) * step.past + sum(step.counts) <= runner.capacity:
            seconds = loaded.thread.submit(runner.time_step, step).result()
            least = least_seconds(graph, runner.kv_type, step, card)
            print(f"{name}: {1e3 * seconds:.2f} ms; the card's limit is {1e3 * least:.2f} ({least / seconds:.0%})")


if __name__ == "__main__":
    _main(*sys.argv[1:])
