"""Compares a model's logits on its device with those that the CPU computes from the same weights."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice, zip_longest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmturn_server.engine.sampling import Sampler, SamplingParams, log_normalizer
from warmturn_server.errors import StartupError
from warmturn_server.kv_cache.allocation import open_runner
from warmturn_server.kv_cache.groups.recurrent_states import FEWEST_STATES
from warmturn_server.models.compiled_model import Device, ExportedModel, FloatType, Layout, Model
from warmturn_server.runtime.batch import IN_FLIGHT, Logits, ScheduledTokens, SequenceCache, StepOutput
from warmturn_server.runtime.cuda.runner import GpuOptions
from warmturn_server.runtime.cuda.sampler import DeviceSampler
from warmturn_server.runtime.cuda.streams import compute_stream
from warmturn_server.runtime.dense.runner import DenseRunner
from warmturn_server.runtime.memory import CacheMemory
from warmturn_server.runtime.runner import Runner

# Sequences that run side by side. Their ends are decoded across the edges of 256-token blocks.
FULL_LENGTHS = (520, 264, 40)
SHORT_LENGTHS = (260, 20)
_DECODED_TOKENS = 12
_CHUNK = 96
# Several times what rounding to bf16 or int8 costs, and far below what a wrong kernel does.
MAX_MEAN_KL = 0.02
MAX_LOGIT_ERROR = 0.25
_SAMPLING_CASES: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 2, "top_k": 20, "top_p": 0.8},
    {"temperature": 1},
    {"temperature": 1.5, "min_p": 0.05},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 3, "top_k": 200, "top_p": 0.5},
]
_ADJUSTMENTS: list[dict[str, Any]] = [{}, {}, {"token_bias": {1: 9.0}, "repeat_penalty": 1.7, "top_logprobs": 3}]

SAMPLE_TEXT = """The ferry left at six, an hour before the bakery opened, so the crew made do with yesterday's bread.
By the time they passed the lighthouse the fog had thinned, and the captain could count 14 fishing boats
lying off the point. She wrote the number in the log, as she did every morning, although nobody had asked
to see the log since the harbour office closed. What would she do with forty years of boat counts?

def busiest_day(log):
    totals = {}
    for day, boats in log:
        totals[day] = totals.get(day, 0) + boats
    return max(totals, key=totals.get)

"""


class NoReferenceError(StartupError):
    """The model cannot run on the CPU, as with an export that uses operators that only CUDA has."""


class Setup(NamedTuple):
    """One way of running a model."""

    layout: Layout
    kv_type: FloatType
    gpu_options: GpuOptions | None = None


@dataclass(frozen=True)
class Comparison:
    """How far a device's logits are from the CPU reference's, in one layout."""

    layout: Layout
    mean_kl: float
    logit_error: float  # of the worst position, relative to the spread of its logits
    same_top_token: float
    gpu_options: GpuOptions | None = None
    samples_correctly: bool = True  # the device's sampler chooses the tokens that the host's does

    @property
    def passed(self) -> bool:
        """Whether both errors are within their limits, and sampling is right."""
        return self.samples_correctly and self.mean_kl <= MAX_MEAN_KL and self.logit_error <= MAX_LOGIT_ERROR

    def __str__(self) -> str:
        return (
            f"{self.layout}{self.gpu_options or ''}: {'ok' if self.passed else 'MISMATCH'}; "
            f"mean KL {self.mean_kl:.5f} (limit {MAX_MEAN_KL}), "
            f"worst logit error {self.logit_error:.3f} (limit {MAX_LOGIT_ERROR}), "
            f"same top token {self.same_top_token:.0%}"
            f"{'' if self.samples_correctly else '; the device samples wrong tokens'}"
        )


@dataclass(frozen=True)
class DeviceCheck:
    """Runs `sample_ids` through a model on its device and on the CPU."""

    model: Model
    sample_ids: Sequence[int]
    threads: int

    def compare(self, setups: Sequence[Setup], lengths: Sequence[int]) -> list[Comparison]:
        """Returns a comparison for each setup, with sequences of these lengths in one batch."""
        tokens = cycle(token for token in self.sample_ids if token < self.model.shape.vocab_size)
        sequences = [list(islice(tokens, min(length, self.model.shape.context_length))) for length in lengths]
        try:
            expected = self._logits(Setup(Layout.DENSE, self.model.reference_kv_type), sequences, is_reference=True)
        except StartupError as error:
            if isinstance(self.model, ExportedModel):
                raise NoReferenceError(
                    f"this export does not run on the CPU, so it cannot be checked: {error}"
                ) from error
            raise
        comparisons = []
        for setup in setups:
            comparison = compare_logits(setup.layout, expected, self._logits(setup, sequences))
            if options := setup.gpu_options:
                samples = samples_like_the_host(self.model.target.device, options.num_token_ids)
                comparison = replace(comparison, gpu_options=options, samples_correctly=samples)
            comparisons.append(comparison)
        return comparisons

    def _logits(self, setup: Setup, sequences: list[list[int]], *, is_reference: bool = False) -> Logits:
        """Returns the logits at the end of each step of each sequence."""
        model, (layout, kv_type, options) = self.model, setup
        gc.collect()  # frees the weights of the setup before
        kv_bytes = kv_bytes_for(model, kv_type, list(map(len, sequences)))
        runner = open_runner(model, layout, kv_type, kv_bytes, self.threads, options, is_reference=is_reference)
        try:
            return (
                _run_whole(runner, sequences)
                if is_reference
                else np.concatenate(run_side_by_side(runner, sequences, list(map(_step_ends, map(len, sequences)))))
            )
        except Exception as error:  # the runtime's exceptions share no narrower base
            where = "cpu, as the reference" if is_reference else f"{model.target.device} with {layout}"
            raise StartupError(f"the model does not run on {where}: {error}") from error


def kv_bytes_for(model: Model, kv_type: FloatType, lengths: Sequence[int]) -> int:
    """Returns a KV budget for sequences of these lengths, with room for whole blocks and for dense caches to double."""
    num_tokens = sum(2 * length + 256 for length in lengths)
    return (
        2 * num_tokens * model.bytes_per_token(kv_type)
        + 4 * len(lengths) * FEWEST_STATES * model.shape.most_state_bytes
    )


def _step_ends(length: int) -> list[int]:
    """Returns where each step ends: chunks, then single tokens, so that a batch mixes prefill and decode."""
    prefilled = max(1, length - _DECODED_TOKENS)
    return [*range(_CHUNK, prefilled, _CHUNK), *range(prefilled, length + 1)]


def _run_whole(runner: Runner, sequences: list[list[int]]) -> Logits:
    """Runs each sequence in one piece, since a run of the reference costs about the same at any length."""
    assert isinstance(runner, DenseRunner)
    rows = []
    for sequence in sequences:
        scheduled = ScheduledTokens(
            SequenceCache(blocks=list(range(runner.blocks_for(len(sequence))))), sequence, num_rows=1
        )
        rows.append(runner.output_at(scheduled, [end - 1 for end in _step_ends(len(sequence))]))
    return np.concatenate(rows)


def samples_like_the_host(device: Device, num_token_ids: int) -> bool:
    """Samples made-up logits in every way, on the device and on the host. They have many ties, as bf16 logits do."""
    random, memory = np.random.default_rng(0), CacheMemory(device)
    cases = [
        SamplingParams(**settings, **adjustments, seed=seed)
        for settings in _SAMPLING_CASES
        for seed, adjustments in enumerate(_ADJUSTMENTS)
    ]
    logits = (random.normal(0, 3, (len(cases), num_token_ids)) * 16).round().astype(np.float32) / 16
    histories, forbidden = np.argsort(logits)[:, -5:].tolist(), random.random(num_token_ids) < 0.5
    rows = {row: Sampler(case).for_device(histories[row]) for row, case in enumerate(cases)}
    for row in range(0, len(cases), 2):
        rows[row].masks = [forbidden]
    try:
        memory.write(tensor := memory.zeros(logits.shape, FloatType.FP32), 0, logits.view(np.uint8))
        sampler = DeviceSampler(memory, tensor, num_token_ids, len(cases))
        results = sampler.launch(rows)
        fed = memory.zeros([2 * len(cases)], FloatType.FP32)  # int64
        memory.write(fed, 0, np.array([IN_FLIGHT - row.place for row in rows.values()], np.int64).view(np.uint8))
        sampler.feed(fed.data_ptr(), len(cases))
        compute_stream(device).wait()
    except Exception as error:  # the runtime's exceptions share no narrower base
        raise StartupError(f"the sampler does not run on {device}: {error}") from error

    def on_host(row: int, shift: float) -> int:
        host = Sampler(cases[row])
        host.randoms[0] = min(max(host.randoms[0] + shift, 0), 1 - 1e-9)
        return host.sample(np.where(forbidden & bool(rows[row].masks), np.float32(-1e30), logits[row]), histories[row])

    def is_right(row: int, output: StepOutput, fed_id: int) -> bool:
        # Tokens are drawn in order of id, so rounding can move the result only as far as a slightly other number would.
        if list(output.token_ids) != [fed_id] or not on_host(row, -1e-3) <= fed_id <= on_host(row, 1e-3):
            return False
        logprob = logits[row, fed_id] - log_normalizer(logits[row])
        return output.logprobs is None or bool(abs(output.logprobs[0, 0] - logprob) < 1e-3)

    fed_ids = memory.read(fed, 0, 8 * len(cases)).view(np.int64).tolist()
    return all(is_right(row, output, fed_ids[row]) for row, output in results().items())


def run_side_by_side(
    runner: Runner, sequences: Sequence[list[int]], step_ends: Sequence[Sequence[int]], *, wants_all: bool = False
) -> list[Logits]:
    """Runs sequences in the same steps. Returns the logits of each one's steps in turn: the last row, or all."""
    free_blocks = list(range(runner.num_blocks))
    rows: dict[SequenceCache, list[Logits]] = {SequenceCache(): [] for _ in sequences}
    for ends in zip_longest(*step_ends):
        batch = []
        for cache, sequence, end in zip(rows, sequences, ends, strict=True):
            if end:
                cache.blocks += [free_blocks.pop() for _ in range(runner.blocks_for(end) - len(cache.blocks))]
                token_ids = sequence[len(cache.token_ids) : end]
                batch.append(ScheduledTokens(cache, token_ids, num_rows=len(token_ids) if wants_all else 1))
        for scheduled, own in zip(batch, runner.run(batch), strict=True):
            scheduled.cache.token_ids += scheduled.token_ids
            rows[scheduled.cache].append(own)
    for cache in rows:
        runner.truncate(cache, 0)
    return [own for steps in rows.values() for own in steps]


def compare_logits(layout: Layout, expected: Logits, actual: Logits) -> Comparison:
    """Measures how far `actual` is from `expected`, row by row."""
    with np.errstate(all="ignore"):  # a broken device may return anything
        log_p, log_q = _log_softmax(expected), _log_softmax(actual)
        return Comparison(
            layout,
            mean_kl=float((np.exp(log_p) * (log_p - log_q)).sum(axis=1).mean()),
            # KL alone would pass a model whose every token is about as likely.
            logit_error=float(((log_p - log_q).std(axis=1) / log_p.std(axis=1)).max()),
            same_top_token=float((expected.argmax(axis=1) == actual.argmax(axis=1)).mean()),
        )


def _log_softmax(logits: Logits) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))
