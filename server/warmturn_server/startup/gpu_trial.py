"""Tries one way of running a model on the GPU, in a child process, since a faulty kernel ruins a whole process."""

import pickle
import signal
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from warmturn_server.errors import StartupError
from warmturn_server.kv_cache.allocation import open_runner
from warmturn_server.models.compiled_model import CompiledModel, FloatType, Layout
from warmturn_server.models.compiler import excerpt, nodes
from warmturn_server.runtime.batch import Logits
from warmturn_server.runtime.cuda.kernels import Kernel
from warmturn_server.runtime.cuda.runner import GpuRunner, TimedStep
from warmturn_server.runtime.devices import find_gpu
from warmturn_server.startup import device_check
from warmturn_server.startup.device_check import DeviceCheck, NoReferenceError, Setup

_LONGEST_SECONDS = 300  # after which a kernel is taken to hang
# Where the steps of three sequences end. Together they reach every tile size, split caches and long windows, in CUDA
# graphs and without.
STEP_ENDS = (260, 520, 780, 1040, 1080, 1081, 1082), (254, 255, 256, 257, 262, 263, 264), (20, 21, 22, 23, 24, 25)
# Of a step's outputs, relative to their size. Rounding costs a fifth of these, and a wrong kernel about 1.
_MAX_ERROR, _MAX_FP8_ERROR = 0.05, 0.25
# With how often each occurs in a chat.
_TIMED_STEPS = {
    TimedStep((1,), 8192): 8,
    TimedStep((1,) * 32, 2048): 16,
    TimedStep((1,) * 31 + (128,), 2048): 4,
    TimedStep((2048,), 0): 1,
}


class Verdict(NamedTuple):
    """What is wrong with a setup, if anything, and otherwise its time for a mix of steps."""

    problem: str = ""
    seconds: float = 0
    is_checked: bool = True  # false if the CPU cannot run the model


@dataclass(frozen=True)
class Trial:
    """Checks and times setups on a model's excerpt. Exports and older folders have none, and are checked whole."""

    check: DeviceCheck
    folder: Path  # for its files, which later setups reuse

    def in_child(self, setup: Setup) -> Verdict:
        """Returns the verdict of a child process, or how it died."""
        verdict_file = self.folder / "verdict"
        verdict_file.unlink(missing_ok=True)
        try:
            child = subprocess.run(
                [sys.executable, "-P", "-m", __name__],
                input=pickle.dumps((self, setup, verdict_file)),
                capture_output=True,
                timeout=_LONGEST_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return Verdict(f"it did not end within {_LONGEST_SECONDS} s")
        if verdict_file.exists():
            return Verdict(*pickle.loads(verdict_file.read_bytes()))
        cause = (
            signal.strsignal(-child.returncode)
            if child.returncode < 0
            else child.stderr[-300:].decode(errors="replace")
        )
        return Verdict(f"it crashed ({cause})")

    def run(self, setup: Setup) -> Verdict:
        """Returns the verdict, from this process."""
        model = self.check.model
        try:
            if isinstance(model, CompiledModel) and model.has_whole_nodes:
                return self._run_excerpt(model, setup)
            (comparison,) = self.check.compare([setup], device_check.SHORT_LENGTHS)
            return Verdict("" if comparison.passed else str(comparison))
        except NoReferenceError as error:
            return Verdict(str(error), is_checked=False)
        except Exception as error:  # neither the runtime's exceptions nor Triton's share a narrower base
            return Verdict(f"{'' if isinstance(error, StartupError) else 'it does not run: '}{error!s:.600}")

    def _run_excerpt(self, whole: CompiledModel, setup: Setup) -> Verdict:
        (model, parts), expected = self._reference(whole)
        layout, kv_type, options = setup
        lengths = [len(sequence) for sequence in _sequences(model)]
        kv_bytes = device_check.kv_bytes_for(model, kv_type, lengths)
        kv_bytes += max(len(step.counts) * (step.past + 256) for step in _TIMED_STEPS) * model.bytes_per_token(kv_type)
        # Our graphs need room for all rows of a prompt. The runtime's have no prompts, and cuDNN's are slow to build.
        max_batch = 256 if options and Kernel.ATTENTION in options.kernels else 32
        own = options and replace(options, num_token_ids=model.shape.vocab_size, max_batch=max_batch)
        runner = open_runner(model, layout, kv_type, kv_bytes, self.check.threads, own)
        actual = device_check.run_side_by_side(runner, _sequences(model), _step_ends(model), wants_all=True)
        errors = np.max([_errors(*pair) for pair in zip(expected, actual, strict=True)], axis=0)
        for node, error in zip(parts, errors, strict=True):
            is_fp8 = (
                node.matrix.fp8_group
                if isinstance(node, nodes.Linear)
                else isinstance(node, nodes.Attention) and kv_type is FloatType.FP8
            )
            if not error <= (limit := _MAX_FP8_ERROR if is_fp8 else _MAX_ERROR):
                return Verdict(f"the output of {type(node).__name__} is off by {error:.2f} of its size (limit {limit})")
        if not (options and isinstance(runner, GpuRunner)):
            return Verdict()
        if not device_check.samples_like_the_host(model.target.device, options.num_token_ids):
            return Verdict("the device samples wrong tokens")
        seconds = 0.0
        for (counts, past), frequency in _TIMED_STEPS.items():
            fitting = tuple(min(count, runner.max_length) for count in counts)
            seconds += frequency * runner.time_step(TimedStep(fitting, min(past, runner.max_length - max(fitting))))
        return Verdict(seconds=seconds)

    def _reference(self, whole: CompiledModel) -> tuple[excerpt.Excerpt, list[Logits]]:
        """Returns the excerpt, and the CPU's outputs for each step of each sequence."""
        if not (saved := self.folder / "reference").exists():
            (self.folder / "excerpt").mkdir(exist_ok=True)
            model = (written := excerpt.write(whole, self.folder / "excerpt")).model
            sequences = _sequences(model)
            kv_bytes = device_check.kv_bytes_for(model, FloatType.FP32, list(map(len, sequences)))
            runner = open_runner(model, Layout.DENSE, FloatType.FP32, kv_bytes, self.check.threads, is_reference=True)
            in_one_step = device_check.run_side_by_side(
                runner, sequences, [[len(own)] for own in sequences], wants_all=True
            )
            steps = [np.split(rows, ends[:-1]) for rows, ends in zip(in_one_step, _step_ends(model), strict=True)]
            saved.write_bytes(pickle.dumps((written, [rows for own in steps for rows in own])))
        reference: tuple[excerpt.Excerpt, list[Logits]] = pickle.loads(saved.read_bytes())
        return reference


def _step_ends(model: CompiledModel) -> list[list[int]]:
    return [sorted({min(end, model.shape.context_length) for end in ends}) for ends in STEP_ENDS]


def _sequences(model: CompiledModel) -> list[list[int]]:
    random = np.random.default_rng(0)
    return [random.integers(0, excerpt.NUM_TOKEN_IDS, ends[-1]).tolist() for ends in _step_ends(model)]


def _errors(expected: Logits, actual: Logits) -> Logits:
    """Returns each node's root-mean-square error, relative to its output."""
    with np.errstate(all="ignore"):  # a broken device may return anything
        wrong, whole = (
            np.square(rows, dtype=np.float64).reshape(len(rows), -1, excerpt.NUM_PROJECTIONS).sum(axis=(0, 2))
            for rows in (actual - expected, expected)
        )
        return np.asarray(np.sqrt(wrong / np.maximum(whole, 1e-30)), np.float32)


def _main() -> None:
    trial, setup, verdict_file = pickle.load(sys.stdin.buffer)
    find_gpu()  # which loads CUDA's libraries
    verdict_file.write_bytes(pickle.dumps(tuple(trial.run(setup))))


if __name__ == "__main__":
    _main()
