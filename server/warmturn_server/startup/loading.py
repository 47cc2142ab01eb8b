"""Loads the models that the command line's options name, ready to serve."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from warmturn_server.engine.scheduler import BatchLimits
from warmturn_server.engine.speculation import Proposer
from warmturn_server.errors import StartupError
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.encoder import BATCH_TOKENS
from warmturn_server.generation.served import ServedModel
from warmturn_server.generation.settings import Settings
from warmturn_server.kv_cache.allocation import load_model, new_runner
from warmturn_server.models.compiled_model import (
    CompiledModel,
    Device,
    FloatType,
    Layout,
    Model,
    Output,
    Precision,
    Target,
)
from warmturn_server.models.compiler import fingerprint, output
from warmturn_server.models.files import TEMPLATE_FILE, TOOL_TEMPLATE_FILE, read_text_files
from warmturn_server.models.formats.checkpoint import Checkpoint
from warmturn_server.models.image_format import WholeImageLayers
from warmturn_server.models.sources import ModelChoice, Source, open_source
from warmturn_server.runtime.cuda.kernels import Kernels
from warmturn_server.runtime.cuda.runner import GpuOptions, GpuRunner
from warmturn_server.runtime.devices import default_threads
from warmturn_server.runtime.draft_heads import AssistantRunner, HeadRunner
from warmturn_server.runtime.encoder import EncoderRunner, EncoderText
from warmturn_server.runtime.ort_model import OrtModel
from warmturn_server.runtime.paged import PagedRunner
from warmturn_server.runtime.runner import Runner
from warmturn_server.runtime.vision import VisionRunner
from warmturn_server.startup import device_check, kernel_choice, kv_budgets, placement
from warmturn_server.startup.device_check import Setup
from warmturn_server.startup.draft_source import DraftFinder, DraftSource, new_proposers
from warmturn_server.startup.kernel_choice import Choice, KernelWish
from warmturn_server.startup.kv_budgets import KvMemory
from warmturn_server.text.config import TextConfig

log = logging.getLogger(__name__)

_USUAL_MAX_DRAFT = 15


@dataclass(frozen=True)
class ModelOptions:
    """Which model to load, and how. None leaves a choice to the server."""

    choice: ModelChoice
    data_dir: Path
    device: Device | None = None
    precision: Precision | None = None
    threads: int | None = None
    chat_template: Path | None = None
    max_context: int | None = None
    defaults: Settings | None = None
    name: str = ""  # to serve it under, if not its own


@dataclass(frozen=True)
class EngineOptions:
    """How to run a model. None leaves a choice to the server."""

    layout: Layout | None
    kv_type: FloatType | None
    kv_memory: KvMemory
    cuda_graphs: bool | None
    skip_device_check: bool
    prefill_chunk: int | None
    max_batch: int | None
    max_queue: int
    max_draft: int | None
    draft: ModelChoice | None = None
    kernels: KernelWish = KernelWish.AUTO
    adapter_ranks: int = 0  # 0 if it takes no adapters


class LoadedModel(NamedTuple):
    """A model that is ready to run, in the process that loaded it."""

    served: ServedModel
    runner: Runner
    batch_limits: BatchLimits
    proposers: Sequence[Proposer]
    thread: ThreadPoolExecutor  # that warmed the runners up, and so must run them
    vision: VisionRunner | None = None


class LoadedEncoder(NamedTuple):
    """An encoder that is ready to run."""

    served: ServedModel
    runner: EncoderRunner


class LoadedWeights(NamedTuple):
    """A model that still needs its KV cache, whose size depends on what all the models' weights leave."""

    graphs: list[Path]
    is_on_gpu: bool
    allocate: Callable[[KvMemory], LoadedModel]


def load_encoder(options: ModelOptions, source: Source, *, shares_device: bool) -> LoadedEncoder:
    """Compiles an encoder if need be, and runs its largest batch, so that a GPU has set that memory aside."""
    target, threads = placement.choose_encoder_target(source, options.device, options.precision), options.threads
    model = source.prepare(target, options.data_dir)
    assert isinstance(model, CompiledModel)
    longest = min(model.shape.context_length, model.embedding.max_length or model.shape.context_length)
    model = replace(model, shape=replace(model.shape, context_length=longest))
    length = longest if target.device is Device.CUDA else min(longest, 8)
    try:
        runner = EncoderRunner(model, threads or default_threads(), shares_cores=shares_device)
        runner.run([EncoderText([0] * length)] * max(1, BATCH_TOKENS[target.device] // longest))
    except Exception as error:  # the runtime's exceptions share no narrower base
        raise StartupError(f"ONNX Runtime cannot run {source.name} on {target.device}: {error}") from error
    width = 0 if model.shape.num_scores else runner.width
    served = ServedModel(options.name or source.name, source.identity.revision, model, source.folder, width)
    log.info("%s is for %s, on %s in %s, up to %d tokens", served.name, served.kind, *astuple(target), longest)
    return LoadedEncoder(served, runner)


def compile_into(options: ModelOptions, folder: Path) -> tuple[Target, int]:
    """Writes a compiled model to a folder, which needs no GPU. Returns its target, and its size in bytes."""
    source = open_source(options.choice, options.data_dir)
    if not isinstance(checkpoint := source.weights, Checkpoint):
        raise StartupError(f"{options.choice.model} is in ONNX already: serve it as it is, or compile its checkpoint")
    files = read_text_files(checkpoint.folder)
    if source.shape.is_encoder:
        target = placement.choose_encoder_target(source, options.device, options.precision, runs_here=False)
    else:
        loader = ModelLoader(options, source, runs_here=False)
        target = loader.target
        if options.chat_template:
            files.pop(TOOL_TEMPLATE_FILE, None)
        if template := loader.chat.template_source:
            files[TEMPLATE_FILE] = template.encode()
    digest = fingerprint.of_checkpoint(checkpoint, target, options.data_dir)
    return target, output.write(checkpoint, target, digest, source.identity, files, folder)


class ModelLoader:
    """Loads or checks a model that generates. Quick checks come first, so that mistakes show before a compile."""

    def __init__(self, options: ModelOptions, source: Source | None = None, *, runs_here: bool = True) -> None:
        """Without `runs_here`, the model is only compiled, which needs no GPU."""
        self._options = options
        self._threads = options.threads or default_threads()
        self._gpu = placement.require_gpu() if options.device is Device.CUDA and runs_here else None
        self._source = source = source or open_source(options.choice, options.data_dir)
        if source.shape.is_encoder:
            raise StartupError(f"{source.name} is an encoder, and this needs a model that generates")
        if (context := options.max_context or source.shape.context_length) > source.shape.context_length:
            raise StartupError(f"--max-context is {context}, and this model's own is {source.shape.context_length}")
        shape, config = (
            replace(source.shape, context_length=context),
            TextConfig.read(source.folder, options.chat_template),
        )
        self.chat = ChatModel(source.folder, shape, config, options.defaults)
        if options.device is None:
            self._gpu = placement.choose_gpu(source, options.precision)
        device = options.device or (Device.CUDA if self._gpu else Device.CPU)
        self.target = placement.choose_target(source, device, options.precision, self._gpu)
        if self._gpu:
            kernel_choice.keep_compiled_kernels_in(options.data_dir)
        self.reference = "the same graph" if source.export else "fp32"

    def _max_draft(self, options: EngineOptions) -> int:
        if not (self._source.export and self._source.export.graph.is_stepwise):
            return _USUAL_MAX_DRAFT if options.max_draft is None else options.max_draft
        if options.draft or options.max_draft:
            flag = "--draft-model" if options.draft else "--speculate"
            raise StartupError(f"{flag} needs a graph that takes several tokens at once, and this export does not")
        return 0

    def load_weights(self, options: EngineOptions, *, shares_device: bool = False) -> LoadedWeights:
        """Compiles the model if need be, checks it on a new GPU, and loads it."""
        options, data_dir = replace(options, max_draft=self._max_draft(options)), self._options.data_dir
        if options.draft and not options.max_draft:
            log.warning("--speculate 0 turns drafting off, so --draft-model is not loaded")
        layout = self._choose_layout(options.layout)
        if not self._gpu and (options.cuda_graphs or options.kernels is not KernelWish.AUTO):
            flag = "--cuda-graphs" if options.cuda_graphs else "--kernels"
            raise StartupError(f"{flag} needs a GPU, and this model runs on the CPU")
        if options.cuda_graphs and layout is not Layout.PAGED:
            raise StartupError("--cuda-graphs needs --kv-cache paged")
        kv_type = placement.choose_kv_type(self._source, self.target, layout, options.kv_type, self._gpu)
        placement.refuse_overflow(self._source, self.target.compute_type(kv_type), self._gpu)
        finder = DraftFinder(self._source, self.chat, self.target, layout, kv_type, self._gpu, data_dir)
        draft = None if not options.max_draft else finder.named(options.draft) if options.draft else finder.built_in()
        source = replace(self._source, weights=draft.pair.served) if draft and draft.pair else self._source
        model = source.prepare(self.target, data_dir)
        choice = self._choose_kernels(model, layout, kv_type, options)
        cuda_graphs, kernels = choice.cuda_graphs, choice.kernels
        if not self._gpu and self._source.export and kv_type is not FloatType.FP32:
            log.warning("this %s export was built for a GPU: the CPU may be slow, or lack its operators", kv_type)
        if isinstance(model, CompiledModel) and not model.has_whole_nodes:
            log.warning("an older release compiled %s: compile the model again, and it will run faster", model.folder)
        ort_models = [
            load_model(
                model,
                layout,
                kv_type,
                self._threads,
                cuda_graphs=cuda_graphs,
                kernels=kernels,
                shares_cores=shares_device or bool(draft),
                adapter_ranks=options.adapter_ranks * isinstance(model, CompiledModel),
            )
        ]
        ort_models += [draft.load(data_dir, self._threads, cuda_graphs=cuda_graphs, kernels=kernels)] if draft else []
        graphs = [each.model.graph(each.layout, each.kv_type) for each in ort_models]
        return LoadedWeights(
            graphs,
            bool(self._gpu),
            partial(self._allocate, ort_models, draft, choice, options, self._load_vision(ort_models[0])),
        )

    def _load_vision(self, decoder: OrtModel) -> VisionRunner | str:
        """Returns the model's vision encoder, or why it cannot see."""
        model, problem = decoder.model, self.chat.why_blind
        if not (isinstance(model, CompiledModel) and model.shape.images):
            return problem
        if (
            model.shape.images.whole_image_layers is not WholeImageLayers.NONE
            and "last_visible" not in decoder.input_shapes
        ):
            problem = "only our own attention kernel, with --kv-cache paged, lets its tokens see a whole image"
        if problem:
            log.warning("%s will refuse images: %s", self._source.name, problem)
            return problem
        try:
            return VisionRunner(model, decoder.layout, decoder.kv_type, self._threads)
        except Exception as error:  # the runtime's exceptions share no narrower base
            raise StartupError(f"ONNX Runtime cannot run the vision encoder of {self._source.name}: {error}") from error

    def _allocate(
        self,
        ort_models: Sequence[OrtModel],
        draft: DraftSource | None,
        choice: Choice,
        options: EngineOptions,
        vision: VisionRunner | str,
        kv_memory: KvMemory,
    ) -> LoadedModel:
        model, layout, kv_type = ort_models[0].model, ort_models[0].layout, ort_models[0].kv_type
        cuda_graphs, kernels, options = choice.cuda_graphs, choice.kernels, replace(options, kv_memory=kv_memory)
        name, thread = self._options.name or self._source.name, ThreadPoolExecutor(1, "engine")
        runners, limits = thread.submit(self._open_runners, ort_models, draft, cuda_graphs, options).result()
        runner, draft_runner = runners[0], runners[1] if draft else None
        log.info(
            "%s on %s in %s, %d threads; %s KV cache in %s, with room for %d tokens (context: %d)",
            *(name, self._gpu.name if self._gpu else "cpu", self.target.precision, self._threads),
            *(layout, kv_type, runner.capacity, self.chat.context_length),
        )
        if self._gpu:
            size, graphs = runner.budget_bytes / 2**30, "on" if cuda_graphs else "off"
            log.info("%.1f GiB of KV cache; up to %d requests at once; CUDA graphs %s", size, limits.max_batch, graphs)
            log.info(
                "kernels: %s", ", and otherwise ".join(filter(None, [", ".join(sorted(kernels)), "ONNX Runtime's"]))
            )
        if not self.chat.template_source:
            log.warning("this model has no chat template, so it serves only raw sessions; see --chat-template")
        proposers = thread.submit(new_proposers, runner, draft_runner, draft, limits, self.chat.num_token_ids).result()
        about = name, self._source.identity.revision, model, self._source.folder
        width = runner.output_widths.get(Output.HIDDEN_STATES, 0)
        served = ServedModel(*about, width, self.chat, layout, kv_type, is_named=bool(self._options.name))
        served = replace(served, source_name=self._source.name, takes_adapters=runner.adapters is not None)
        if isinstance(vision, str):
            return LoadedModel(replace(served, why_blind=vision), runner, limits, proposers, thread)
        return LoadedModel(replace(served, why_blind=""), runner, limits, proposers, thread, vision)

    def check(self, lengths: Sequence[int]) -> list[device_check.Comparison]:
        """Compares the device with the CPU reference in every layout, on sequences of these lengths."""
        # Where the paged layout cannot run, `choose_layout` says so and gives dense.
        layouts = list(dict.fromkeys([self._choose_layout(None), Layout.DENSE]))
        model = self._source.prepare(self.target, self._options.data_dir)
        cases = [(layout, False, Kernels()) for layout in layouts]
        if self._gpu and Layout.PAGED in layouts:
            own, _ = kernel_choice.own_kernels(model, Layout.PAGED, self._gpu)
            cases += [(Layout.PAGED, True, kernels) for kernels in dict.fromkeys([Kernels(), own])]
        setups = []
        for layout, cuda_graphs, kernels in cases:
            kv_type = placement.choose_kv_type(self._source, self.target, layout, None, self._gpu)
            options = self._gpu_options(layout, cuda_graphs)
            setups.append(Setup(layout, kv_type, options and replace(options, kernels=kernels)))
        return self._device_check(model).compare(setups, lengths)

    def _choose_kernels(self, model: Model, layout: Layout, kv_type: FloatType, options: EngineOptions) -> Choice:
        if not self._gpu:
            return Choice(False, Kernels())
        setup = Setup(layout, kv_type, self._gpu_options(layout, cuda_graphs=False))
        if options.skip_device_check:
            log.warning("--skip-device-check: serving without comparing %s with the CPU", self._gpu.name)
            return Choice(
                bool(options.cuda_graphs), kernel_choice.candidates(model, setup, self._gpu, options.kernels)[0]
            )
        check, data_dir = self._device_check(model), self._options.data_dir
        return kernel_choice.choose(check, setup, self._gpu, data_dir, options.kernels, options.cuda_graphs)

    def _open_runners(
        self, ort_models: Sequence[OrtModel], draft: DraftSource | None, cuda_graphs: bool, options: EngineOptions
    ) -> tuple[list[Runner], BatchLimits]:
        """Sizes the KV caches and the batch for the memory that the weights have left, and warms up.

        The served model comes first. What drafts for it gets room for as many tokens, out of the same budget.
        """
        served = ort_models[0]
        # An export gives logits for every token of a chunk, which takes much memory.
        are_ours = all(isinstance(ort_model.model, CompiledModel) for ort_model in ort_models)
        chunk = options.prefill_chunk or (2048 if self._gpu and are_ours else 256)
        max_batch, runners = options.max_batch or BatchLimits.max_batch, []
        try:
            if self._gpu_options(served.layout, cuda_graphs) and not options.max_batch:
                max_batch = kv_budgets.gpu_batch_limit(options.kv_memory, served)
            gpu_options = {}
            pair = draft and draft.pair
            for ort_model in ort_models[:1] if pair else ort_models:
                own = self._gpu_options(ort_model.layout, cuda_graphs and ort_model.layout is Layout.PAGED)
                gpu_options[ort_model] = own and replace(own, max_batch=max_batch)
            # Each trial keeps the memory that its model's steps need, so the last one sees what is really left.
            kv_bytes = min(self._kv_bytes(options.kv_memory, *item, chunk) for item in gpu_options.items())
            with_caches = ort_models[:1] if pair and pair.reads_served_cache else ort_models
            token_bytes = sum(ort_model.bytes_per_token for ort_model in with_caches)
            for ort_model, own in gpu_options.items():
                share = kv_bytes * ort_model.bytes_per_token // token_bytes
                runners.append(runner := new_runner(ort_model, share, own))
                if isinstance(runner, GpuRunner):
                    runner.warm_up(chunk, runner.capacity)
                    runner.capture_graphs()
                else:
                    runner.probe(range(runner.num_blocks))
            if pair:
                assert isinstance(runner, PagedRunner)
                head, share = ort_models[1], kv_bytes * ort_models[1].bytes_per_token // token_bytes
                runners.append(
                    AssistantRunner(head, runner) if pair.reads_served_cache else HeadRunner(head, share, runner)
                )
        except StartupError:
            raise
        except Exception as error:  # the runtime's exceptions share no narrower base
            hint = "; if memory ran out, lower --kv-memory, --max-batch or --prefill-chunk" if self._gpu else ""
            raise StartupError(f"the model loaded, but does not run: {error}{hint}") from error
        is_paced = not options.prefill_chunk
        return runners, BatchLimits(
            chunk, max_batch, options.max_queue, is_paced, options.max_draft or 0, shares_time=True
        )

    def _kv_bytes(
        self,
        wanted: KvMemory,
        ort_model: OrtModel,
        gpu_options: GpuOptions | None,
        chunk: int,
    ) -> int:
        if gpu_options:
            return kv_budgets.paged_gpu_bytes(wanted, ort_model, gpu_options, chunk)
        if self._gpu:
            return kv_budgets.dense_gpu_bytes(wanted)
        assert wanted.size is not None
        return wanted.size

    def _gpu_options(self, layout: Layout, cuda_graphs: bool) -> GpuOptions | None:
        if not self._gpu or layout is not Layout.PAGED:
            return None
        return GpuOptions(self.chat.num_token_ids, cuda_graphs, runs_prompts_apart=not self._gpu.has_flash_attention)

    def _choose_layout(self, layout: Layout | None) -> Layout:
        return placement.choose_layout(self._source, self.target.device, layout)

    def _device_check(self, model: Model) -> device_check.DeviceCheck:
        return device_check.DeviceCheck(model, self.chat.tokenizer.encode([device_check.SAMPLE_TEXT]), self._threads)
