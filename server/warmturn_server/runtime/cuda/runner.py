"""The paged layout on a GPU. A step is queued as a whole, so that the host can work while the device runs it."""

import functools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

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
from warmturn_server.runtime.cuda.sampler import DeviceSampler
from warmturn_server.runtime.cuda.streams import compute_stream
from warmturn_server.runtime.layer_group import LayerGroup
from warmturn_server.runtime.memory import StagedInputs
from warmturn_server.runtime.ort_model import Inputs, OrtModel
from warmturn_server.runtime.paged import PagedRunner
from warmturn_server.runtime.prompt import Prompt
from warmturn_server.runtime.providers import NO_GRAPH

# A CUDA graph serves every length up to a power of two, from this one on.
_SHORTEST_GRAPH_LENGTH = 512
_WIDEST_FLASH_HEAD = 256


@dataclass(frozen=True)
class GpuOptions:
    """How `GpuRunner` runs. Tests also give them to a CPU model, which then uses the same buffers and graphs."""

    num_token_ids: int
    cuda_graphs: bool = False
    max_batch: int = 64
    # Without flash attention, a step with a prompt makes a dense copy of every sequence's cache at the longest length.
    runs_prompts_apart: bool = False


class GpuRunner(PagedRunner):
    """Queues a step's inputs, model, sampler and outputs on one stream, behind those of the step before."""

    is_asynchronous = True

    def __init__(self, ort_model: OrtModel, kv_bytes: int, group: LayerGroup, options: GpuOptions) -> None:
        super().__init__(ort_model, kv_bytes, group)
        memory, widths = ort_model.memory, self.output_widths
        self._options = options
        is_too_wide = any(ort_model.input_shapes[name][-1] > _WIDEST_FLASH_HEAD for name in ort_model.cache_names)
        self._runs_prompts_apart = options.runs_prompts_apart or is_too_wide
        self._stream = compute_stream(ort_model.device)
        self._max_rows = max(options.max_batch, MAX_ROWS_WITH_DRAFTS, max_rows_per_request(widths[Output.LOGITS]))
        self._outputs = {name: memory.zeros([self._max_rows, width], FloatType.FP32) for name, width in widths.items()}
        self._host_outputs = {
            name: self._stream.pinned(tensor.tensor_size_in_bytes()).view(np.float32).reshape(tensor.shape())
            for name, tensor in self._outputs.items()
        }
        self._sampler = DeviceSampler(memory, self._outputs[Output.LOGITS], options.num_token_ids, options.max_batch)
        self._eager_inputs, self._eager_binding = StagedInputs(memory), self._new_binding()
        # A replay ignores new pointers, so this buffer starts as large as any decode step needs.
        widest_table = _graph_length(self.context_length) // self.block_size
        self._graph_inputs = StagedInputs(memory, 4096 + options.max_batch * (1024 + 8 * widest_table))
        self._graphs: dict[tuple[int, int], tuple[int, ort.IOBinding]] = {}  # by batch size and length
        self._uncollected: deque[Collect] = deque()
        self._has_rows_out, self._idle_since = False, 0.0

    def run(self, batch: Sequence[ScheduledTokens]) -> Sequence[Rows]:
        return [output.rows for output in self.launch(batch)().outputs if output.rows is not None]

    def launch(self, batch: Sequence[ScheduledTokens]) -> Collect:
        groups = list(self._split(batch))
        if len(groups) == 1:
            return self._launch_group(batch)
        launched = [self._launch_group([batch[index] for index in group]) for group in groups]

        def collect() -> StepResult:
            results = [collect_group() for collect_group in launched]
            outputs = dict(zip(chain(*groups), chain(*(result.outputs for result in results)), strict=True))
            return StepResult([outputs[at] for at in range(len(batch))], sum(result.seconds for result in results))

        return collect

    def warm_up(self, prefill_chunk: int, max_length: int) -> None:
        """Runs the largest step that the scheduler can make.

        ONNX Runtime's arena never merges its regions, so steps of growing sizes would each keep memory of their own.
        """
        self._sampler.warm_up()
        max_length = min(max_length, self.context_length)
        states = self.group if self._ort_model.model.shape.state_size else None
        num_sequences = min(self._options.max_batch, (states.num_rows - 1) // 2 if states else self.num_blocks)
        num_tokens = prefill_chunk + self._options.max_batch
        if states:  # their slots are few, and exist only for tokens that were run
            num_tokens = min(num_tokens, self.capacity)
        # Prompts are shorter than the chunk only in a model with a short context. The rest of the batch decodes.
        counts: list[int] = []
        while len(counts) < num_sequences and (left := num_tokens - sum(counts)) > 0:
            counts.append(min(max_length, max(1, left - (num_sequences - len(counts) - 1))))
        batch, spare_rows = [], self._max_rows - len(counts)
        for count in counts:
            past = 0 if states else max_length - count if count > 1 else 0
            cache = SequenceCache(Prompt([0] * past), [0] * self.blocks_for(past + count))  # all in one block
            batch.append(ScheduledTokens(cache, [0] * count, num_rows := min(count, 1 + spare_rows)))
            spare_rows -= num_rows - 1
        self._is_trial = True
        self.run(batch)
        self._is_trial = False
        for scheduled in batch:
            self.truncate(scheduled.cache, 0)

    def _split(self, batch: Sequence[ScheduledTokens]) -> Iterator[Sequence[int]]:
        """Yields the indices of the sequences that can run together, which nearly always is all of them."""
        options = self._options
        fits = len(batch) <= options.max_batch and sum([item.num_rows for item in batch]) <= self._max_rows
        if fits and not self._runs_prompts_apart:
            yield range(len(batch))
            return
        group: list[int] = []
        num_rows = 0
        for index, scheduled in enumerate(batch):
            if self._runs_prompts_apart and len(scheduled.token_ids) > 1:
                yield [index]
                continue
            if len(group) == options.max_batch or num_rows + scheduled.num_rows > self._max_rows:
                yield group
                group, num_rows = [], 0
            group.append(index)
            num_rows += scheduled.num_rows
        if group:
            yield group

    def _launch_group(self, batch: Sequence[ScheduledTokens]) -> Collect:
        # Pinned inputs have room for two runs, and pinned rows for one.
        while len(self._uncollected) > (0 if self._has_rows_out else 1):
            self._uncollected.popleft()()
        launched_at = time.monotonic()
        try:
            starts = self._launch_model(batch)
            samplings = {row: item.sampling for item, row in zip(batch, starts, strict=True) if item.sampling}
            sampled = self._sampler.launch(samplings)
            on_host = {
                row: item for item, row in zip(batch, starts, strict=True) if item.num_rows and not item.sampling
            }
            for row, scheduled in on_host.items():
                rows = self._host_rows(scheduled, row)
                source = self._outputs[scheduled.output].data_ptr() + row * rows[0].nbytes
                self._stream.copy(rows.ctypes.data, source, rows.nbytes)
            wait = self._stream.mark()
        except Exception:
            self.wait()
            raise
        self._ort_model.run_seconds += time.monotonic() - launched_at

        @functools.cache
        def collect() -> StepResult:
            asked_at = time.monotonic()
            wait()
            began_at, self._idle_since = max(launched_at, self._idle_since), time.monotonic()
            self._ort_model.run_seconds += self._idle_since - asked_at
            tokens = sampled()
            outputs = [
                StepOutput(None, tokens.get(row)) if item.sampling else StepOutput(self._host_rows(item, row).copy())
                for item, row in zip(batch, starts, strict=True)
            ]
            return StepResult(outputs, self._idle_since - began_at)

        self._uncollected.append(collect)
        self._has_rows_out = bool(on_host)
        return collect

    def _host_rows(self, scheduled: ScheduledTokens, first: int) -> Rows:
        return self._host_outputs[scheduled.output][first : first + scheduled.num_rows]

    def _upload(
        self, staged: StagedInputs, inputs: Inputs, batch: Sequence[ScheduledTokens], binding: ort.IOBinding | None
    ) -> None:
        """Queues the copy of a run's inputs, and fills in the tokens that are still on the device."""
        token_ids = inputs["input_ids"]
        if places := [item.sampling.place for item in batch if item.sampling and item.token_ids[0] == IN_FLIGHT]:
            token_ids[token_ids == IN_FLIGHT] -= places
        address = staged.upload(inputs, binding)["input_ids"]
        if places:
            self._sampler.feed(address, len(token_ids))

    def _launch_model(self, batch: Sequence[ScheduledTokens]) -> Sequence[int]:
        """Returns the first output row of each sequence."""
        if self._options.cuda_graphs and all(len(item.token_ids) == item.num_rows == 1 for item in batch):
            self._launch_graph(batch)
            return range(len(batch))
        inputs, spans = self._inputs(batch)
        counts = np.diff(inputs["cumulative_sequence_length"])
        longest = (counts + inputs["past_seqlens"]).max()
        self._upload(self._eager_inputs, inputs, batch, self._eager_binding)
        self._bind_rest(self._eager_binding, len(inputs["logit_rows"]), [counts.max(), longest, longest])
        self._ort_model.launch(self._eager_binding, NO_GRAPH)
        return [span.start for span in spans]

    def _launch_graph(self, batch: Sequence[ScheduledTokens]) -> None:
        """Replays the CUDA graph for a decode step of this size, capturing it the first time."""
        past = [item.cache.length for item in batch]
        size, length = min(_graph_size(len(batch)), self._options.max_batch), _graph_length(max(past) + 1)
        # Padding repeats the shortest sequence, which writes the same values to the same place in its cache.
        shortest = past.index(min(past))
        padded = [*batch, *[batch[shortest]] * (size - len(batch))]
        inputs: Inputs = {
            **self._token_inputs(padded, length // self.block_size),
            "logit_rows": np.arange(size, dtype=np.int64),
            "cumulative_sequence_length": np.arange(size + 1, dtype=np.int32),
            "past_seqlens": np.array(past + [past[shortest]] * (size - len(batch)), np.int32),
            "block_table": self._block_table(padded, length // self.block_size),
        }
        if (size, length) in self._graphs:
            self._upload(self._graph_inputs, inputs, padded, None)
        else:
            self._upload(self._graph_inputs, inputs, padded, binding := self._new_binding())
            # A replay cannot change them, so these bounds hold for every step that this graph serves.
            self._bind_rest(binding, size, [1, length, 1 if length == _SHORTEST_GRAPH_LENGTH else length // 2 + 1])
            self._graphs[size, length] = len(self._graphs) + 1, binding
        graph_id, binding = self._graphs[size, length]
        self._ort_model.launch(binding, graph_id)

    def _bind_rest(self, binding: ort.IOBinding, num_rows: int, bounds: Sequence[int]) -> None:
        """`bounds` are the most new tokens of a sequence, and an upper and a lower bound on the longest length."""
        if shape := self._ort_model.input_shapes.get(METADATA_INPUT):  # folders before format 3 take only two
            binding.bind_cpu_input(METADATA_INPUT, np.array(bounds[: shape[0]], np.int32))
        for name, tensor in self._outputs.items():
            self._ort_model.memory.bind(binding, tensor, as_output=name.value, shape=[num_rows, tensor.shape()[1]])


def _graph_size(count: int) -> int:
    """Rounds a batch size up: to a power of two up to 16, and then to a multiple of 16, or of 32 beyond 64."""
    step = 32 if count > 64 else 16
    return -(-count // step) * step if count > 16 else 1 << (count - 1).bit_length()


def _graph_length(length: int) -> int:
    return max(_SHORTEST_GRAPH_LENGTH, 1 << (length - 1).bit_length())
