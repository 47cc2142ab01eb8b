"""Loads the model that the command line's options name, ready to serve."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from warmturn_server.engine.scheduler import BatchLimits
from warmturn_server.errors import StartupError
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.models.compiled_model import (
    CompiledModel,
    Device,
    FloatType,
    Layout,
    Model,
    Precision,
)
from warmturn_server.models.compiler import output
from warmturn_server.models.compiler.fingerprint import fingerprint
from warmturn_server.models.formats.checkpoint import Checkpoint
from warmturn_server.models.sources import open_source
from warmturn_server.runtime.batch import ScheduledTokens, SequenceCache
from warmturn_server.runtime.devices import default_threads, usable_memory
from warmturn_server.runtime.gpu_options import GpuOptions
from warmturn_server.runtime.layouts import open_runner
from warmturn_server.runtime.runner import Runner
from warmturn_server.startup import device_check, kv_budgets, placement

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelOptions:
    """Which model to load, and how. None leaves a choice to the server."""

    model: str
    data_dir: Path
    device: Device | None = None
    precision: Precision | None = None
    threads: int | None = None
    onnx_file: str | None = None
    chat_template: Path | None = None


@dataclass(frozen=True)
class ServedModel:
    """A loaded model, with its tokenizer, template and runner."""

    name: str
    chat: ChatModel
    compiled: Model
    layout: Layout
    kv_type: FloatType
    runner: Runner

    @property
    def usual_prefill_chunk(self) -> int:
        """The default of `--prefill-chunk`. It is small for an export, which gives logits for every token."""
        return 2048 if self.compiled.target.device is Device.CUDA and isinstance(self.compiled, CompiledModel) else 256

    def batch_limits(self, prefill_chunk: int | None, max_batch: int, max_queue: int, max_draft: int) -> BatchLimits:
        """Returns the scheduler's limits. Chunks shrink beside replies unless `prefill_chunk` is given."""
        return BatchLimits(
            prefill_chunk or self.usual_prefill_chunk, max_batch, max_queue, not prefill_chunk, max_draft
        )


class ModelLoader:
    """Loads, checks or compiles a model. Quick checks come first, so that mistakes show before a compile."""

    def __init__(self, options: ModelOptions, *, runs_here: bool = True) -> None:
        """Without `runs_here`, the model is only compiled, which needs no GPU."""
        self._options = options
        self._threads = options.threads or default_threads()
        self._gpu = placement.require_gpu() if options.device is Device.CUDA and runs_here else None
        self._source = source = open_source(options.model, options.onnx_file)
        self._chat = ChatModel(source.folder, source.shape, options.chat_template)
        if options.device is None:
            self._gpu = placement.choose_gpu(source, options.precision)
        device = options.device or (Device.CUDA if self._gpu else Device.CPU)
        self.target = placement.choose_target(source, device, options.precision, self._gpu)
        self.reference = "the same graph" if source.export else "fp32"

    def check_can_speculate(self) -> None:
        """Raises if `--speculate` cannot work with this model."""
        if self._source.shape.state_size:
            raise StartupError(
                "--speculate needs a model without convolutions, whose state cannot undo a rejected draft token"
            )
        if self._source.export and self._source.export.graph.is_stepwise:
            raise StartupError("--speculate needs a graph that takes several tokens at once, and this export does not")

    def load(
        self,
        layout: Layout | None,
        kv_type: FloatType | None,
        kv_bytes: int | None,
        *,
        skip_device_check: bool = False,
        cuda_graphs: bool = False,
    ) -> ServedModel:
        """Compiles the model if need be, checks it on a new GPU, allocates its KV cache and warms it up."""
        layout = self._choose_layout(layout)
        if cuda_graphs and not self._gpu:
            raise StartupError("--cuda-graphs needs a GPU, and this model runs on the CPU")
        gpu_options = self._gpu_options(cuda_graphs)
        kv_type = placement.choose_kv_type(self._source, self.target, layout, kv_type)
        if not self._gpu and kv_bytes and kv_bytes > (memory := usable_memory()):
            log.warning("--kv-memory is more than this machine's %.1f GiB, so a full cache would crash", memory / 2**30)
        model = self._source.prepare(self.target, self._options.data_dir)
        if self._gpu and skip_device_check:
            log.warning("--skip-device-check: serving without comparing %s with the CPU", self._gpu.name)
        elif self._gpu:
            self._device_check(model).require_once(layout, gpu_options, self._gpu, self._options.data_dir)
        elif self._source.export and kv_type is not FloatType.FP32:
            log.warning("this %s export was built for a GPU: the CPU may be slow, or lack its operators", kv_type)
        if kv_bytes is None:
            kv_bytes = kv_budgets.default_device_bytes(self.target.device, model.graph(layout, kv_type))
        runner = open_runner(model, layout, kv_type, kv_bytes, self._threads, gpu_options)
        _warm_up(runner)
        log.info(
            "%s on %s in %s, %d threads; %s KV cache in %s, with room for %d tokens (context: %d)",
            *(self._source.name, self._gpu.name if self._gpu else "cpu", self.target.precision, self._threads),
            *(layout, kv_type, runner.capacity, self._chat.context_length),
        )
        if not self._chat.template_source:
            log.warning("this model has no chat template, so it serves only raw sessions; see --chat-template")
        return ServedModel(self._source.name, self._chat, model, layout, kv_type, runner)

    def check(self, lengths: Sequence[int] = device_check.FULL_LENGTHS) -> list[device_check.Comparison]:
        """Compares the device with the CPU reference in every layout, on sequences of these lengths."""
        # Where the paged layout cannot run, `choose_layout` says so and gives dense.
        layouts = list(dict.fromkeys([self._choose_layout(None), Layout.DENSE]))
        model = self._source.prepare(self.target, self._options.data_dir)
        setups = [(layout, self._gpu_options(cuda_graphs=False)) for layout in layouts]
        if self._gpu and Layout.PAGED in layouts and not model.shape.state_size:
            setups.append((Layout.PAGED, self._gpu_options(cuda_graphs=True)))
        return self._device_check(model).compare(setups, lengths)

    def compile_into(self, folder: Path) -> int:
        """Writes the compiled model to a folder, and returns its size in bytes."""
        checkpoint, options = self._source.weights, self._options
        if not isinstance(checkpoint, Checkpoint):
            raise StartupError(f"{options.model} is in ONNX already: serve it as it is, or compile its checkpoint")
        digest = fingerprint(checkpoint.weight_files, checkpoint.config.values, self.target, options.data_dir)
        return output.write(checkpoint, self.target, digest, self._source.name, self._chat.template_source, folder)

    def _gpu_options(self, cuda_graphs: bool) -> GpuOptions:
        return GpuOptions(self._chat.num_token_ids, cuda_graphs) if self._gpu else GpuOptions()

    def _choose_layout(self, layout: Layout | None) -> Layout:
        return placement.choose_layout(self._source, self.target.device, layout)

    def _device_check(self, model: Model) -> device_check.DeviceCheck:
        return device_check.DeviceCheck(model, self._chat.tokenizer.encode([device_check.SAMPLE_TEXT]), self._threads)


def _warm_up(runner: Runner) -> None:
    """Runs two tokens, so that a model that cannot run stops the server now and does not fail its first caller."""
    cache = SequenceCache(blocks=list(range(runner.blocks_for(2))))
    try:
        for _ in range(2):  # with no past, and with one
            runner.run([ScheduledTokens(cache, [0], num_rows=1)])
            cache.token_ids.append(0)
    except Exception as error:  # the runtime's exceptions share no narrower base
        raise StartupError(f"the model loaded, but does not run: {error}") from error
    runner.truncate(cache, 0)
    cache.blocks.clear()
    runner.shrink(cache)
