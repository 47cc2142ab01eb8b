"""The paged layout on a GPU. A step is queued, so that the host can work while the device runs it."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

from warmturn_server.models.compiled_model import FloatType, Output
from warmturn_server.runtime.batch import (
    IN_FLIGHT,
    MAX_ROWS_WITH_DRAFTS,
    Collect,
    Rows,
    ScheduledTokens,
    SequenceCache,
    StepOutput,
    StepResult,
    max_rows_per_request,
)
from warmturn_server.runtime.cuda.backend import METADATA_INPUT
from warmturn_server.runtime.cuda.kernels import Kernels
from warmturn_server.runtime.cuda.sampler import DeviceSampler
from warmturn_server.runtime.cuda.step_inputs import GraphShape, StepInputs
from warmturn_server.runtime.cuda.streams import compute_stream
from warmturn_server.runtime.layer_group import LayerGroup
from warmturn_server.runtime.memory import StagedInputs
from warmturn_server.runtime.ort_model import OrtModel
from warmturn_server.runtime.paged import PagedRunner
from warmturn_server.runtime.prompt import Prompt
from warmturn_server.runtime.providers import NO_GRAPH

_WIDEST_FLASH_HEAD = 256


@dataclass(frozen=True)
class GpuOptions:
    """How `GpuRunner` runs. Tests also give them to a CPU model, which then uses the same buffers and graphs."""

    num_token_ids: int
    cuda_graphs: bool = False
    max_batch: int = 64
    # Without flash attention, a step with a prompt makes a dense copy of every sequence's cache at the longest length.
    runs_prompts_apart: bool = False
    kernels: Kernels = frozenset()

    def __str__(self) -> str:
        """Returns what it adds to the name of a layout."""
        names = [*["CUDA graphs"] * self.cuda_graphs, *sorted(self.kernels)]
        return f" with {', '.join(names)}" if names else ""


class TimedStep(NamedTuple):
    """A made-up step: sequences that have `past` tokens, and get `counts` more."""

    counts: tuple[int, ...]
    past: int


class GpuRunner(PagedRunner):
    """Queues a step's inputs, model, sampler and outputs on one stream, behind those of the step before.

    ONNX Runtime keeps CUDA graphs by thread, so one thread must both capture and launch.
    """

    is_asynchronous = True

    def __init__(self, ort_model: OrtModel, kv_bytes: int, group: LayerGroup, options: GpuOptions) -> None:
        super().__init__(ort_model, kv_bytes, group)
        memory, widths = ort_model.memory, self.output_widths
        self._options, max_sampled_rows = options, options.max_batch + MAX_ROWS_WITH_DRAFTS
        self._step_inputs = StepInputs(ort_model, options.max_batch, max_sampled_rows, self.max_length)
        keys = [name for name in ort_model.cache_names if name.endswith(".key")]
        is_too_wide = any(ort_model.input_shapes[name][-1] > _WIDEST_FLASH_HEAD for name in keys)
        self._runs_prompts_apart = (
            options.runs_prompts_apart or is_too_wide
        ) and not self._step_inputs.has_own_attention
        self._stream = compute_stream(ort_model.device)
        self._max_rows = max(max_sampled_rows, max_rows_per_request(widths[Output.LOGITS]))
        self._outputs = {name: memory.zeros([self._max_rows, width], FloatType.FP32) for name, width in widths.items()}
        self._host_outputs = {
            name: self._stream.pinned(tensor.tensor_size_in_bytes()).view(np.float32).reshape(tensor.shape())
            for name, tensor in self._outputs.items()
        }
        self._sampler = DeviceSampler(memory, self._outputs[Output.LOGITS], options.num_token_ids, max_sampled_rows)
        self.output_widths = widths | {Output.LOGPROBS: self._sampler.logprobs_width}
        self._eager_inputs, self._eager_binding = StagedInputs(memory), self._new_binding()
        self._graph_inputs = StagedInputs(memory, self._step_inputs.most_graph_bytes, can_grow=False)
        self._graphs: dict[GraphShape, tuple[int, ort.IOBinding]] = {}
        # Of the latest run: what queues its outputs, and what waits for the one whose outputs were queued last.
        self._queue_outputs: Callable[[], object] = lambda: None
        self._collect_queued: Callable[[], object] = lambda: None
        self._idle_since = 0.0

    def run(self, batch: Sequence[ScheduledTokens]) -> Sequence[Rows]:
        return [output.rows for output in self.launch(batch)().outputs if output.rows is not None]

    def launch(self, batch: Sequence[ScheduledTokens]) -> Collect:
        if sum([item.num_rows for item in batch]) <= self._max_rows:
            return self._launch_rows(batch)
        parts = [(part, self._launch_rows([batch[index] for index in part])) for part in self._split_by_rows(batch)]

        def collect() -> StepResult:
            outputs = {index: own for part, result in parts for index, own in zip(part, result().outputs, strict=True)}
            return StepResult([outputs[at] for at in range(len(batch))], sum(result().seconds for _, result in parts))

        return collect

    def sample(self) -> None:
        self._queue_outputs()

    def warm_up(self, prefill_chunk: int, max_length: int) -> None:
        """Runs the largest step that the scheduler can make.

        ONNX Runtime's arena never merges its regions, so steps of growing sizes would each keep memory of their own.
        """
        self._sampler.warm_up()
        max_length, max_batch = min(max_length, self.context_length), self._options.max_batch
        num_tokens, counts = prefill_chunk + max_batch, list[int]()
        # Prompts are shorter than the chunk only in a model with a short context. The rest of the batch decodes.
        while len(counts) < max_batch and (left := num_tokens - sum(counts)) > 0:
            counts.append(min(max_length, max(1, left - (max_batch - len(counts) - 1))))
        batch, spare_rows = [], self._max_rows - len(counts)
        for count in counts:
            batch.append(
                self._made_up(max_length - count if count > 1 else 0, count, num_rows := min(count, 1 + spare_rows))
            )
            spare_rows -= num_rows - 1
        self._is_trial = True
        self.run(batch)
        self._is_trial = False

    def capture_graphs(self) -> None:
        """Captures every CUDA graph, if the options ask for them. No cache may hold tokens yet."""
        self._is_trial = True
        for shape in self._step_inputs.graph_shapes if self._options.cuda_graphs else ():
            self._graphs[shape] = len(self._graphs) + 1, self._new_binding()
            self._launch_model([self._made_up(0, 1, 1)], shape, 0, binds=True)
            self._stream.wait()
        self._is_trial = False

    def time_step(self, step: TimedStep, rounds: int = 10) -> float:
        """Returns the device's seconds for the model's part of a step. No cache may hold tokens yet."""
        batch = [self._made_up(step.past, count, 1) for count in step.counts]
        blocks = itertools.cycle(range(self.num_blocks))
        for scheduled in batch:  # of their own, or they would be read from the GPU's cache
            scheduled.cache.blocks = list(itertools.islice(blocks, len(scheduled.cache.blocks)))
        shape, self._is_trial = self._graph_for(batch), True
        self._launch_model(batch, shape, 0)
        graph_id, binding = self._graphs[shape] if shape else (NO_GRAPH, self._eager_binding)
        self._is_trial = False
        return self._stream.time(lambda: self._ort_model.launch(binding, graph_id), rounds)

    def _made_up(self, past: int, count: int, num_rows: int) -> ScheduledTokens:
        cache = SequenceCache(Prompt([0] * past), [0] * self.blocks_for(past + count))  # all in one block
        return ScheduledTokens(cache, [0] * count, num_rows)

    def _split_by_rows(self, batch: Sequence[ScheduledTokens]) -> Iterator[list[int]]:
        """Yields the indices of sequences whose rows fit the outputs together. All that are sampled come last."""
        part: list[int] = []
        for index in (index for index, item in enumerate(batch) if not item.sampling):
            if sum(batch[own].num_rows for own in (*part, index)) > self._max_rows:
                yield part
                part = []
            part.append(index)
        yield from filter(None, (part, [index for index, item in enumerate(batch) if item.sampling]))

    def _launch_rows(self, batch: Sequence[ScheduledTokens]) -> Collect:
        """Queues the model for sequences whose rows fit the outputs. `sample` queues the rest of their step."""
        self.sample()  # before the last run's logits are overwritten
        launched_at = time.monotonic()
        try:
            starts = self._launch_runs(batch)
        except Exception:
            self.wait()
            raise
        self._ort_model.run_seconds += time.monotonic() - launched_at

        @functools.cache
        def queue_outputs() -> Callable[[], list[StepOutput]] | Exception:
            try:
                self._collect_queued()  # the host's buffers hold one step
                self._collect_queued = collect_quietly
                return self._copy_out(batch, starts)
            except Exception as error:  # it is this step's to report
                self.wait()
                return error

        @functools.cache
        def result() -> StepResult | Exception:
            if isinstance(read := queue_outputs(), Exception):
                return read
            asked_at = time.monotonic()
            try:
                outputs = read()
            except Exception as error:
                return error
            began_at, self._idle_since = max(launched_at, self._idle_since), time.monotonic()
            self._ort_model.run_seconds += self._idle_since - asked_at
            return StepResult(outputs, self._idle_since - began_at)

        def collect() -> StepResult:
            if isinstance(own := result(), Exception):
                raise own
            return own

        self._queue_outputs, collect_quietly = queue_outputs, result
        return collect

    def _copy_out(self, batch: Sequence[ScheduledTokens], starts: Sequence[int]) -> Callable[[], list[StepOutput]]:
        """Queues the sampler and the copies to the host. Returns a function that waits for them."""
        placed = list(zip(batch, starts, strict=True))
        sampled = self._sampler.launch({first: item.sampling for item, first in placed if item.sampling})
        unsampled = [(item, first) for item, first in placed if item.num_rows and not item.sampling]
        logprobs = self._sampler.score({first: item.scored_ids for item, first in unsampled if item.scored_ids})
        hosts = self._host_outputs | {Output.LOGPROBS: logprobs}
        for item, first in unsampled:
            if item.output in self._outputs:
                rows = hosts[item.output][first : first + item.num_rows]
                source = self._outputs[item.output].data_ptr() + first * rows[0].nbytes
                self._stream.copy(rows.ctypes.data, source, rows.nbytes)
        wait = self._stream.mark()

        def read() -> list[StepOutput]:
            wait()
            outputs, none = sampled(), StepOutput()
            return [
                outputs.get(first, none)
                if item.sampling
                else StepOutput(hosts[item.output][first : first + item.num_rows].copy())
                for item, first in placed
            ]

        return read

    def _launch_runs(self, batch: Sequence[ScheduledTokens]) -> Sequence[int]:
        """Queues the model, which nearly always takes the batch in one run. Returns each sequence's first row."""
        if not self._runs_prompts_apart:
            return self._launch_model(batch, self._graph_for(batch), 0)
        decoding = [index for index, item in enumerate(batch) if len(item.token_ids) == 1]
        prompts = [[index] for index, item in enumerate(batch) if len(item.token_ids) > 1]
        starts, first_row = dict[int, int](), 0
        # Those with no rows go first, since a run writes at least one.
        for run in sorted(filter(None, [decoding, *prompts]), key=lambda run: any(batch[at].num_rows for at in run)):
            if starts:  # pinned inputs have room for one run of each step
                self._stream.wait()
            own = [batch[index] for index in run]
            starts |= zip(
                run, self._launch_model(own, None if first_row else self._graph_for(own), first_row), strict=True
            )
            first_row += sum(item.num_rows for item in own)
        return [starts[index] for index in range(len(batch))]

    def _graph_for(self, batch: Sequence[ScheduledTokens]) -> GraphShape | None:
        return self._step_inputs.shape_for(batch) if self._graphs else None

    def _launch_model(
        self, batch: Sequence[ScheduledTokens], shape: GraphShape | None, first_row: int, *, binds: bool = False
    ) -> Sequence[int]:
        """Queues one run: the CUDA graph of `shape`, which `binds` captures, or else kernel by kernel."""
        padded = batch
        if shape and not self._step_inputs.skips_padding:
            # The shortest sequence is repeated, which writes the same values to the same place in its cache.
            shortest = min(batch, key=lambda item: item.cache.length)._replace(num_rows=0)
            padded = [*batch, *[shortest] * (shape.num_tokens - len(batch))]
        given, spans = self._inputs(padded, shape.length // self.block_size if shape else 0)
        if places := [item.sampling.place for item in padded if item.sampling and item.token_ids[0] == IN_FLIGHT]:
            given["input_ids"][given["input_ids"] == IN_FLIGHT] -= places
        inputs = self._step_inputs.translate(given, shape)
        graph_id, binding = self._graphs[shape] if shape else (NO_GRAPH, self._eager_binding)
        binds |= not shape
        addresses = (self._graph_inputs if shape else self._eager_inputs).upload(inputs, binding if binds else None)
        if places:
            self._sampler.feed(addresses["input_ids"], len(inputs["input_ids"]))
        if binds:
            counts = np.diff(given["cumulative_sequence_length"])
            longest = (counts + given["past_seqlens"]).max()
            bounds = shape.bounds if shape else [counts.max(), longest, longest]
            self._bind_rest(binding, range(first_row, first_row + len(inputs["logit_rows"])), bounds)
        self._ort_model.launch(binding, graph_id)
        return [first_row + span.start for span in spans[: len(batch)]]

    def _bind_rest(self, binding: ort.IOBinding, rows: range, bounds: Sequence[int]) -> None:
        if shape := self._ort_model.input_shapes.get(METADATA_INPUT):  # folders before format 3 take only two
            binding.bind_cpu_input(METADATA_INPUT, np.array(bounds[: shape[0]], np.int32))
        for name, tensor in self._outputs.items():
            width = tensor.shape()[1]
            place = self._ort_model.device.value, 0, np.float32, [len(rows), width]
            binding.bind_output(name.value, *place, tensor.data_ptr() + 4 * width * rows.start)
