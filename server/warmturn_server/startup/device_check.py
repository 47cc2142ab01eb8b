"""Compares a model's logits on its device with those that the CPU computes from the same weights."""

import gc
import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmturn_server.engine.sampling import Sampler, SamplingParams
from warmturn_server.errors import StartupError
from warmturn_server.kv_cache.allocation import open_runner
from warmturn_server.kv_cache.groups.recurrent_states import FEWEST_STATES
from warmturn_server.models.compiled_model import Device, ExportedModel, FloatType, Layout, Model
from warmturn_server.runtime.batch import IN_FLIGHT, Logits, ScheduledTokens, SequenceCache
from warmturn_server.runtime.cuda.runner import GpuOptions
from warmturn_server.runtime.cuda.sampler import DeviceSampler
from warmturn_server.runtime.cuda.streams import compute_stream
from warmturn_server.runtime.dense.runner import DenseRunner
from warmturn_server.runtime.devices import GpuInfo
from warmturn_server.runtime.memory import CacheMemory
from warmturn_server.runtime.runner import Runner

log = logging.getLogger(__name__)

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
_ADJUSTMENTS: list[dict[str, Any]] = [{}, {}, {"token_bias": {1: 9.0}, "repeat_penalty": 1.7}]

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
    has_graphs: bool = False
    samples_correctly: bool = True  # the device's sampler chooses the tokens that the host's does

    @property
    def passed(self) -> bool:
        """Whether both errors are within their limits, and sampling is right."""
        return self.samples_correctly and self.mean_kl <= MAX_MEAN_KL and self.logit_error <= MAX_LOGIT_ERROR

    def __str__(self) -> str:
        return (
            f"{self.layout}{' with CUDA graphs' if self.has_graphs else ''}: {'ok' if self.passed else 'MISMATCH'}; "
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
                samples = _samples_like_the_host(self.model.target.device, options.num_token_ids)
                comparison = replace(comparison, has_graphs=options.cuda_graphs, samples_correctly=samples)
            comparisons.append(comparison)
        return comparisons

    def require_once(self, setup: Setup, gpu: GpuInfo, data_dir: Path) -> None:
        """Runs a short comparison and raises on a mismatch, unless this setup has passed on this GPU before."""
        marker = self._marker(setup, gpu, data_dir)
        if marker.exists():
            return
        log.info("first run of this model on %s: comparing its logits with the CPU's", gpu.name)
        try:
            (comparison,) = self.compare([setup], SHORT_LENGTHS)
        except NoReferenceError as error:
            log.warning("serving without a comparison: %s", error)
            return
        if not comparison.passed:
            raise StartupError(
                f"{gpu.name} does not compute this model correctly ({comparison}). Run `warmturn-server check "
                "--device cuda` to compare both layouts, and try another --kv-cache, --kv-dtype or --precision"
            )
        log.info("%s", comparison)
        try:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
        except OSError as error:
            log.warning("the next start will compare again, since --data-dir cannot be written: %s", error)

    def passes_with_graphs(self, setup: Setup, gpu: GpuInfo, data_dir: Path) -> bool:
        """Returns whether a setup with CUDA graphs passes `require_once`, and warns if not.

        A failure is remembered, since a failed capture can leave CUDA unusable until the next start.
        """
        passed = self._marker(setup, gpu, data_dir)
        failed = data_dir / "failed-checks" / passed.name
        if failed.exists() and not passed.exists():
            log.warning("running without CUDA graphs, which failed their check before; --cuda-graphs checks again")
            return False
        try:
            self.require_once(setup, gpu, data_dir)
        except StartupError as error:
            log.warning("running without CUDA graphs, which failed their check: %s", error)
            with suppress(OSError):
                failed.parent.mkdir(parents=True, exist_ok=True)
                failed.touch()
            return False
        return True

    def _marker(self, setup: Setup, gpu: GpuInfo, data_dir: Path) -> Path:
        return data_dir / "checks" / hashlib.sha256(f"{self.model.fingerprint} {setup} {gpu}".encode()).hexdigest()[:32]

    def _logits(self, setup: Setup, sequences: list[list[int]], *, is_reference: bool = False) -> Logits:
        """Returns the logits at the end of each step of each sequence."""
        model, (layout, kv_type, options) = self.model, setup
        gc.collect()  # frees the weights of the setup before
        # Room for whole blocks, and for dense caches to double.
        tokens = sum(2 * len(sequence) + 256 for sequence in sequences)
        kv_bytes = (
            2 * tokens * model.bytes_per_token(kv_type)
            + 4 * len(sequences) * FEWEST_STATES * model.shape.most_state_bytes
        )
        runner = open_runner(model, layout, kv_type, kv_bytes, self.threads, options, is_reference=is_reference)
        try:
            return _run_whole(runner, sequences) if is_reference else _run_side_by_side(runner, sequences)
        except Exception as error:  # the runtime's exceptions share no narrower base
            where = "cpu, as the reference" if is_reference else f"{model.target.device} with {layout}"
            raise StartupError(f"the model does not run on {where}: {error}") from error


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


def _samples_like_the_host(device: Device, num_token_ids: int) -> bool:
    """Samples made-up logits in every way, on the device and on the host. They have many ties, as bf16 logits do."""
    random, memory = np.random.default_rng(0), CacheMemory(device)
    cases = [
        SamplingParams(**settings, **adjustments, seed=seed)
        for settings in _SAMPLING_CASES
        for seed, adjustments in enumerate(_ADJUSTMENTS)
    ]
    logits = (random.normal(0, 3, (len(cases), num_token_ids)) * 16).round().astype(np.float32) / 16
    histories = np.argsort(logits)[:, -5:].tolist()
    rows = {row: own for row, case in enumerate(cases) if (own := Sampler(case).for_device(histories[row]))}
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
        host.random = min(max(host.random + shift, 0), 1 - 1e-9)
        return host.sample(logits[row].copy(), histories[row])

    # Tokens are drawn in order of id, so rounding can move the result only as far as a slightly other number would.
    tokens = results()
    is_fed = memory.read(fed, 0, 8 * len(cases)).view(np.int64).tolist() == [tokens.get(row) for row in rows]
    return is_fed and all(on_host(row, -1e-3) <= tokens[row] <= on_host(row, 1e-3) for row in rows)


def _run_side_by_side(runner: Runner, sequences: list[list[int]]) -> Logits:
    free_blocks = list(range(runner.num_blocks))
    rows: dict[SequenceCache, list[Logits]] = {SequenceCache(): [] for _ in sequences}
    for ends in zip_longest(*(_step_ends(len(sequence)) for sequence in sequences)):
        batch = []
        for cache, sequence, end in zip(rows, sequences, ends, strict=True):
            if end:
                cache.blocks += [free_blocks.pop() for _ in range(runner.blocks_for(end) - len(cache.blocks))]
                batch.append(ScheduledTokens(cache, sequence[len(cache.token_ids) : end], num_rows=1))
        for scheduled, row in zip(batch, runner.run(batch), strict=True):
            scheduled.cache.token_ids += scheduled.token_ids
            rows[scheduled.cache].append(row[0])
    return np.concatenate(list(rows.values()))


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
