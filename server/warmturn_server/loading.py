"""From the command line's options to a model that is ready to serve."""

import logging
from dataclasses import dataclass
from pathlib import Path

from warmturn_server import device_check, placement
from warmturn_server.compiled_model import CompiledModel, Device, FloatType, Layout, Precision, Target
from warmturn_server.compiler import architectures, hub
from warmturn_server.compiler.checkpoint import Checkpoint
from warmturn_server.compiler.store import compile_cached
from warmturn_server.errors import StartupError
from warmturn_server.runtime.devices import Card, default_threads, physical_memory
from warmturn_server.runtime.layouts import open_runner
from warmturn_server.runtime.runner import Feed, KvCache, Runner
from warmturn_server.sessions.chat_model import ChatModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelOptions:
    """None leaves a choice to the server."""

    model: str
    data_dir: Path
    device: Device | None = None
    precision: Precision | None = None
    threads: int | None = None


@dataclass(frozen=True)
class ServedModel:
    name: str
    chat: ChatModel
    compiled: CompiledModel
    layout: Layout
    kv_type: FloatType
    runner: Runner


class ModelLoader:
    """Reads and validates everything that is quick first, so that mistakes show before a compile."""

    def __init__(self, options: ModelOptions) -> None:
        self._options = options
        self._threads = options.threads or default_threads()
        self._card: Card | None = placement.choose_card(options.device, options.precision)
        self._checkpoint = Checkpoint(hub.locate(options.model))
        self._chat = ChatModel(self._checkpoint.folder, architectures.for_config(self._checkpoint.config).shape)
        self.target: Target = placement.choose_target(
            self._card, options.precision, checkpoint_is_bf16=self._checkpoint.is_bf16
        )

    def load(
        self, layout: Layout | None, kv_type: FloatType | None, kv_bytes: int, *, skip_device_check: bool = False
    ) -> ServedModel:
        layout = placement.choose_layout(self.target.device, layout)
        kv_type = placement.choose_kv_type(self.target, layout, kv_type)
        if not self._card and kv_bytes > (memory := physical_memory()):
            log.warning("--kv-memory is more than this machine's %.1f GiB, so a full cache would crash", memory / 2**30)
        compiled = self._compile()
        if self._card and skip_device_check:
            log.warning("--skip-device-check: serving without comparing %s with the CPU", self._card.name)
        elif self._card:
            self._device_check(compiled).require_once(layout, self._card)
        runner = open_runner(compiled, layout, kv_type, kv_bytes, self._threads)
        _warm_up(runner)
        name = self._checkpoint.folder.resolve().name if hub.local_folder(self._options.model) else self._options.model
        log.info(
            "%s on %s in %s, %d threads; %s KV cache in %s, with room for %d tokens (context: %d)",
            *(name, self._card.name if self._card else "cpu", self.target.precision, self._threads),
            *(layout, kv_type, runner.num_blocks * runner.block_size, self._chat.context_length),
        )
        return ServedModel(name, self._chat, compiled, layout, kv_type, runner)

    def check(self) -> list[device_check.Comparison]:
        # Where the paged layout cannot run, `choose_layout` says so and gives dense.
        layouts = dict.fromkeys([placement.choose_layout(self.target.device, None), Layout.DENSE])
        return self._device_check(self._compile()).compare(list(layouts), device_check.FULL_LENGTHS)

    def _compile(self) -> CompiledModel:
        return compile_cached(self._checkpoint, self.target, self._options.data_dir)

    def _device_check(self, compiled: CompiledModel) -> device_check.DeviceCheck:
        sample = self._chat.tokenizer.encode([device_check.SAMPLE_TEXT])
        return device_check.DeviceCheck(self._checkpoint, compiled, sample, self._options.data_dir, self._threads)


def _warm_up(runner: Runner) -> None:
    """A model that cannot run should stop the server now, not fail its first caller."""
    cache = KvCache(blocks=[0])
    try:
        runner.run([Feed(cache, [0], wants_logits=True)])
    except Exception as error:  # the runtime's exceptions share no narrower base
        raise StartupError(f"the model loaded, but does not run: {error}") from error
    cache.blocks.clear()
    runner.shrink(cache)
