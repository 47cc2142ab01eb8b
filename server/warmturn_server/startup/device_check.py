"""Compares a model's logits on its device with those that the CPU computes from the same weights."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice, zip_longest
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from warmturn_server.errors import StartupError
from warmturn_server.models.compiled_model import ExportedModel, Layout, Model, Output
from warmturn_server.runtime.batch import Logits, Rows, ScheduledTokens, SequenceCache
from warmturn_server.runtime.dense import DenseRunner
from warmturn_server.runtime.devices import GpuInfo
from warmturn_server.runtime.gpu_options import GpuOptions
from warmturn_server.runtime.layouts import open_runner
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


@dataclass(frozen=True)
class Comparison:
    """How far a device's logits are from the CPU reference's, in one layout."""

    layout: Layout
    mean_kl: float
    logit_error: float  # of the worst position, relative to the spread of its logits
    same_top_token: float
    has_graphs: bool = False

    @property
    def passed(self) -> bool:
        """Whether both errors are within their limits."""
        return self.mean_kl <= MAX_MEAN_KL and self.logit_error <= MAX_LOGIT_ERROR  # False for NaN

    def __str__(self) -> str:
        return (
            f"{self.layout}{' with CUDA graphs' if self.has_graphs else ''}: {'ok' if self.passed else 'MISMATCH'}; "
            f"mean KL {self.mean_kl:.5f} (limit {MAX_MEAN_KL}), "
            f"worst logit error {self.logit_error:.3f} (limit {MAX_LOGIT_ERROR}), "
            f"same top token {self.same_top_token:.0%}"
        )


@dataclass(frozen=True)
class DeviceCheck:
    """Runs `sample_ids` through a model on its device and on the CPU."""

    model: Model
    sample_ids: Sequence[int]
    threads: int

    def compare(self, setups: Sequence[tuple[Layout, GpuOptions]], lengths: Sequence[int]) -> list[Comparison]:
        """Returns a comparison for each setup, with sequences of these lengths in one batch."""
        tokens = cycle(token for token in self.sample_ids if token < self.model.shape.vocab_size)
        sequences = [list(islice(tokens, min(length, self.model.shape.context_length))) for length in lengths]
        try:
            expected = self._logits(Layout.DENSE, GpuOptions(), sequences, is_reference=True)
        except StartupError as error:
            if isinstance(self.model, ExportedModel):
                raise NoReferenceError(
                    f"this export does not run on the CPU, so it cannot be checked: {error}"
                ) from error
            raise
        return [
            replace(
                compare_logits(layout, expected, self._logits(layout, gpu_options, sequences)),
                has_graphs=gpu_options.cuda_graphs,
            )
            for layout, gpu_options in setups
        ]

    def require_once(self, layout: Layout, gpu_options: GpuOptions, gpu: GpuInfo, data_dir: Path) -> None:
        """Runs a short comparison and raises on a mismatch, unless this setup has passed on this GPU before."""
        key = hashlib.sha256(f"{self.model.fingerprint} {layout} {gpu_options} {gpu}".encode()).hexdigest()[:32]
        marker = data_dir / "checks" / key
        if marker.exists():
            return
        log.info("first run of this model on %s: comparing its logits with the CPU's", gpu.name)
        try:
            (comparison,) = self.compare([(layout, gpu_options)], SHORT_LENGTHS)
        except NoReferenceError as error:
            log.warning("serving without a comparison: %s", error)
            return
        if not comparison.passed:
            raise StartupError(
                f"{gpu.name} does not compute this model correctly ({comparison}). Run `warmturn-server check "
                "--device cuda` to compare both layouts, and try the other --kv-cache or --precision"
            )
        log.info("%s", comparison)
        try:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
        except OSError as error:
            log.warning("the next start will compare again, since --data-dir cannot be written: %s", error)

    def _logits(
        self, layout: Layout, gpu_options: GpuOptions, sequences: list[list[int]], *, is_reference: bool = False
    ) -> Logits:
        """Returns the logits at the end of each step of each sequence."""
        model = self.model
        kv_type = model.reference_kv_type if is_reference else model.default_kv_type(layout)
        # Room for whole blocks, and for dense caches to double.
        tokens = sum(2 * len(sequence) + 256 for sequence in sequences)
        kv_bytes = 2 * tokens * model.bytes_per_token(kv_type)
        runner = open_runner(model, layout, kv_type, kv_bytes, self.threads, gpu_options, is_reference=is_reference)
        try:
            return _run_whole(runner, sequences) if is_reference else _run_side_by_side(runner, sequences, gpu_options)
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


def _with_candidates_checked(runner: Runner, batch: list[ScheduledTokens], num_token_ids: int) -> list[Rows]:
    """Logits become NaN where the device's candidates are not the highest of them."""
    results = runner.run(batch)
    if Output.CANDIDATES in runner.output_widths:
        reduced = runner.run([scheduled._replace(output=Output.CANDIDATES) for scheduled in batch])
        for (row,), (values, ids) in zip(results, (rows.reshape(2, -1) for rows in reduced), strict=True):
            is_valid = np.isin(ids, np.arange(num_token_ids)).all() and len(set(ids)) == len(ids)
            pairs = (
                [(values, row[ids.astype(int)]), (np.sort(values), np.sort(row[:num_token_ids])[-len(ids) :])]
                if is_valid
                else []
            )
            if not (is_valid and all(np.allclose(*pair, rtol=0.02, atol=0.02) for pair in pairs)):
                row[:] = np.nan
    return results


def _run_side_by_side(runner: Runner, sequences: list[list[int]], gpu_options: GpuOptions) -> Logits:
    free_blocks = list(range(runner.num_blocks))
    rows: dict[SequenceCache, list[Logits]] = {SequenceCache(): [] for _ in sequences}
    for ends in zip_longest(*(_step_ends(len(sequence)) for sequence in sequences)):
        batch = []
        for cache, sequence, end in zip(rows, sequences, ends, strict=True):
            if end:
                cache.blocks += [free_blocks.pop() for _ in range(runner.blocks_for(end) - len(cache.blocks))]
                batch.append(ScheduledTokens(cache, sequence[len(cache.token_ids) : end], num_rows=1))
        for scheduled, row in zip(
            batch, _with_candidates_checked(runner, batch, gpu_options.num_token_ids), strict=True
        ):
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
