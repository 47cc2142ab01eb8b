"""Opens what drafts for the served model: what `--draft-model` names, or the model's own MTP layer."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from warmturn_server.engine.draft_heads import AssistantProposer, HeadProposer
from warmturn_server.engine.draft_model import DraftModelProposer
from warmturn_server.engine.draft_policy import NO_TIME, Acceptance, DraftPolicy, StepTimes
from warmturn_server.engine.scheduler import BatchLimits
from warmturn_server.engine.speculation import PromptLookup, Proposer
from warmturn_server.errors import StartupError
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.kv_cache.allocation import load_model
from warmturn_server.models import architectures, draft_heads
from warmturn_server.models.compiled_model import Device, FloatType, Layout, Output, Precision, Target
from warmturn_server.models.compiler.manifest import Identity
from warmturn_server.models.formats.checkpoint import Checkpoint
from warmturn_server.models.formats.safetensors_files import read_checkpoint
from warmturn_server.models.sources import ModelChoice, Source, locate, open_source
from warmturn_server.runtime.batch import MAX_ROWS_WITH_DRAFTS
from warmturn_server.runtime.cuda.kernels import Kernel, Kernels
from warmturn_server.runtime.cuda.streams import free_gpu_memory
from warmturn_server.runtime.devices import GpuInfo
from warmturn_server.runtime.draft_heads import AssistantRunner, HeadRunner
from warmturn_server.runtime.ort_model import OrtModel
from warmturn_server.runtime.runner import Runner
from warmturn_server.startup import placement
from warmturn_server.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# If a model's weights take more, its head's own copy of the vocabulary would crowd out the caches.
_MOST_OF_A_GPU = 0.6


@dataclass(frozen=True)
class DraftSource:
    """A draft model or a head, and how it runs."""

    source: Source
    target: Target
    layout: Layout
    kv_type: FloatType
    pair: draft_heads.Pair | None = None  # if it is a head

    def load(self, data_dir: Path, threads: int, *, cuda_graphs: bool, kernels: Kernels) -> OrtModel:
        """Compiles it if need be, and loads its weights. A GPU's results are not checked, as they change no reply."""
        with _naming_the_option():
            is_on_runtime = self.target.device is Device.CUDA and Kernel.ATTENTION not in kernels
            if self.pair and self.pair.reads_served_cache and is_on_runtime:
                raise StartupError("an assistant needs our own attention kernel: pass --kernels own")
            return load_model(
                *(self.source.prepare(self.target, data_dir), self.layout, self.kv_type, threads),
                cuda_graphs=cuda_graphs and self.layout is Layout.PAGED and not self.pair,
                kernels=kernels if self.pair else Kernels(),
                shares_cores=True,
            )


@dataclass(frozen=True)
class DraftFinder:
    """Finds what drafts for a model that runs with these settings."""

    served: Source
    chat: ChatModel
    target: Target
    layout: Layout
    kv_type: FloatType
    gpu: GpuInfo | None
    data_dir: Path

    def named(self, choice: ModelChoice) -> DraftSource:
        """Returns a head, which runs as the served model does, or a model, which gets its device's defaults."""
        with _naming_the_option():
            if (location := locate(choice)).is_head:
                pair = draft_heads.attach(self._checkpoint(), read_checkpoint(location.folder))
                return self._head(Identity(Path(choice.model).name, location.commit), pair)
            source, device = open_source(choice, self.data_dir, location), self.target.device
            if source.export and source.export.graph.is_stepwise:
                raise StartupError("its graph must take several tokens at once, and this export does not")
            _check_vocabulary(Tokenizer.read(source.folder), source.shape.vocab_size, self.chat)
            target, layout = (
                placement.choose_target(source, device, None, self.gpu),
                placement.choose_layout(source, device, None),
            )
            return DraftSource(source, target, layout, placement.choose_kv_type(source, target, layout, None, self.gpu))

    def built_in(self) -> DraftSource | None:
        """Returns the served model's own head, compiled. Nobody asked for it, so an unusable one is left out."""
        weights, name = self.served.weights, f"the MTP layer of {self.served.name}"
        if not (pair := isinstance(weights, Checkpoint) and draft_heads.built_in(weights)):
            return None
        try:
            self._checkpoint()
            head = self._head(self.served.identity._replace(name=name), pair)
            if self.gpu and self._weight_bytes(pair.served) > _MOST_OF_A_GPU * free_gpu_memory():
                raise StartupError("it would take too much of the GPU's memory that is left for caches")
            head.source.prepare(self.target, self.data_dir)
        except StartupError as error:
            log.warning("%s will not draft: %s", name, error)
            return None
        return head

    def _weight_bytes(self, checkpoint: Checkpoint) -> float:
        bits = 8 if self.target.precision is Precision.FP8 else self.target.precision.bits or 16
        return checkpoint.num_weights * bits / 8

    def _checkpoint(self) -> Checkpoint:
        if not isinstance(self.served.weights, Checkpoint):
            raise StartupError("a head needs the served model's checkpoint or GGUF file, not ONNX")
        if self.layout is not Layout.PAGED or self.kv_type is FloatType.FP8:
            raise StartupError("a head needs --kv-cache paged, in 16 bits or more")
        return self.served.weights

    def _head(self, identity: Identity, pair: draft_heads.Pair) -> DraftSource:
        source = Source(identity, self.served.folder, architectures.for_config(pair.head.config).shape, pair.head)
        return DraftSource(source, self.target, self.layout, self.kv_type, pair)


def new_proposers(
    runner: Runner, draft_runner: Runner | None, draft: DraftSource | None, limits: BatchLimits, num_token_ids: int
) -> list[Proposer]:
    """Times the models' steps, which decide how long drafts are."""
    if not (most := min(limits.max_draft, runner.group.most_draft_tokens, runner.max_length - 1)):
        if limits.max_draft:
            log.info("nothing is drafted: only our own kernels, with --kv-cache paged, take this model's states back")
        return []
    most_rows = max(MAX_ROWS_WITH_DRAFTS, limits.max_batch if runner.is_asynchronous and draft else 0)
    policy = DraftPolicy(StepTimes.measure(runner, most_rows), NO_TIME, most, most_rows)
    if not (draft and draft_runner):
        return [PromptLookup(policy, num_token_ids)]
    own = StepTimes.measure(draft_runner, most_rows, Output.DRAFT if draft.pair else Output.LOGITS)
    log.info("%s drafts up to %d tokens, in %s", draft.source.name, most, draft.target.precision)
    log.info(
        "its step takes %.1f ms, and the served model's %.1f", 1e3 * own.seconds[0], 1e3 * policy.target.seconds[0]
    )
    if not (with_model := replace(policy, draft=own)).may_pay:
        log.warning("it is too slow beside the served model to save time here, so it will stay idle")
    lookup = PromptLookup(policy, num_token_ids, Acceptance().chance() * with_model.may_pay)
    if isinstance(draft_runner, AssistantRunner):
        return [lookup, AssistantProposer(draft_runner, with_model, num_token_ids)]
    kind = HeadProposer if isinstance(draft_runner, HeadRunner) else DraftModelProposer
    return [lookup, kind(draft_runner, with_model, num_token_ids, limits.prefill_chunk)]


@contextmanager
def _naming_the_option() -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        message = str(error).replace("--gguf-file", "--draft-gguf-file").replace("--revision", "--draft-revision")
        raise StartupError(f"--draft-model cannot be used: {message}") from error


def _check_vocabulary(own: Tokenizer, vocab_size: int, served: ChatModel) -> None:
    """Control tokens may differ, since models of one family give their spare ids to different ones."""
    if vocab_size < served.num_token_ids:
        raise StartupError(f"it has {vocab_size} tokens, and the served model {served.num_token_ids}")
    controls = own.control_spellings.keys() | served.tokenizer.control_spellings.keys()
    pairs = zip(own.vocabulary.token_bytes, served.tokenizer.vocabulary.token_bytes, strict=False)
    for token_id, (mine, theirs) in enumerate(pairs):
        if mine != theirs and token_id not in controls:
            raise StartupError(
                f"its vocabulary is not the served model's: token {token_id} is {mine!r} instead of {theirs!r}"
            )
