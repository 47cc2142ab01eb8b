"""The steps of the GPU check, in order: speed, then sampling and sessions, then logits against the CPU's."""

import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from warmturn_server.gpu_check import sessions, speed, steps
from warmturn_server.gpu_check.processes import run_module
from warmturn_server.gpu_check.random_models import FAMILIES, SHAPES, Settings, compile_model
from warmturn_server.gpu_check.report import Report
from warmturn_server.models.compiled_model import PRECISIONS, Device, Precision, Target
from warmturn_server.runtime.cuda.streams import free_gpu_memory
from warmturn_server.runtime.devices import GpuInfo, default_threads

_PACKAGES = "warmturn", "onnxruntime-gpu", "triton", "nvidia-cublas", "nvidia-cudnn-cu13", "grpcio"
_KINDS_OF_CACHE = "llama", "lfm2", "qwen3_5", "gemma4"
_CACHE_OPTIONS = {"defaults": [], "no graphs": ["--no-cuda-graphs"], "dense": ["--kv-cache", "dense"]}
# Attention is split over the GPU only for long caches, and matmuls change kernels with the batch.
WIDE_CASES = {"long caches": "2700,2690,600", "a batch of 24": ",".join(map(str, range(20, 44)))}
_TWO_LAYERS = {"num_hidden_layers": 2, "vocab_size": 1024}
_GIB = 1 << 30


class GpuCheck:
    """One run of the check. With `is_quick`, it takes each kind of step once, on tiny models."""

    def __init__(self, report: Report, gpu: GpuInfo, scratch: Path, *, is_quick: bool) -> None:
        self._report, self._gpu, self._scratch, self._is_quick = report, gpu, scratch, is_quick
        self._free_bytes, self._data_dir = free_gpu_memory(), scratch / "data"
        self._shape = "tiny" if is_quick else "llama-8b" if self._free_bytes > 20 * _GIB else "llama-1b"
        lacking = {Precision.BF16: not gpu.has_bf16, Precision.FP8: not gpu.has_fp8}
        self._precisions = (
            [Precision.FP16] if is_quick else [own for own in PRECISIONS[Device.CUDA] if not lacking.get(own)]
        )

    def run(self, model: str | None) -> None:
        """Times `model`, which may be the name of a shape, and then checks the GPU's results."""
        gpu, report, versions = self._gpu, self._report, [f"Python {platform.python_version()}"]
        for package in _PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                versions.append(f"{package} {metadata.version(package)}")
        report.write(
            f"# warmturn GPU check\n\n{', '.join(versions)}; {default_threads()} cores\n\n"
            f"{gpu.name}, compute capability {'.'.join(map(str, gpu.capability))}, "
            f"{self._free_bytes / _GIB:.1f} GiB free, driver for CUDA {gpu.driver_version / 1000:.1f}"
        )
        model = model or self._shape
        report.write(f"\n## Speed of {model}\n")
        for precision in (self._precisions[0], *{Precision.FP8} & {*self._precisions}):
            report.step(f"{precision}: all rows", self._measure, model, precision)
        report.write("\n## Against the CPU\n")
        self._compare_with_cpu()
        counts = ", ".join(f"{report.counts[outcome]} {outcome.lower()}" for outcome in ("ok", "FAILED", "skipped"))
        report.write(f"\nFinished in {report.elapsed:.0f} s: {counts}.")

    def _measure(self, model: str, precision: Precision) -> None:
        source = self._compile(model, SHAPES[model], precision) if model in SHAPES else model
        arguments = steps.__name__, self._data_dir, source, precision, *["quick"] * self._is_quick
        self._report.step(f"{precision}: steps", run_module, *arguments)
        options = ["--model", source, "--device", "cuda", "--precision", precision, "--data-dir", self._data_dir]
        speed.measure(
            self._report, precision, *options, *["--skip-device-check"] * self._is_quick, is_quick=self._is_quick
        )

    def _compare_with_cpu(self) -> None:
        families = ["llama"] if self._is_quick else list(FAMILIES)
        if not self._gpu.has_bf16:  # the server refuses these there
            families = [
                name for name in families if not name.startswith("gemma") and not name.endswith(("_moe", "_oss"))
            ]
        # Each process holds a CUDA context and a model, which take up to 4 GiB.
        with ThreadPoolExecutor(max(1, min(default_threads(), 8, self._free_bytes // (4 * _GIB)))) as pool:

            def submit(name: str, work: Callable[..., str], *arguments: object) -> None:
                pool.submit(self._report.step, name, work, *arguments)

            submit("sampling", self._check_sampling)
            for family in (family for family in _KINDS_OF_CACHE if family in families):
                for label in _CACHE_OPTIONS:
                    submit(f"warm equals cold, {family}, {label}", self._check_sessions, family, label)
            for precision in self._precisions:
                for case, lengths in WIDE_CASES.items():
                    name, wide = f"{self._shape} widths in {precision}, {case}", {**SHAPES[self._shape], **_TWO_LAYERS}
                    submit(name, self._check_logits, case, wide, precision, "--lengths", lengths)
                for family in families:
                    if not (family.startswith("gemma") and precision is Precision.FP16):
                        submit(f"{family} in {precision}", self._check_logits, family, FAMILIES[family], precision)

    def _check_logits(self, name: str, settings: Settings, precision: Precision, *options: str) -> str:
        model = self._compile(name, settings, precision)
        return run_module(
            "warmturn_server", "check", "--model", model, "--threads", 2, "--data-dir", self._data_dir, *options
        )

    def _check_sampling(self) -> str:
        settings = {**SHAPES["tiny"], "vocab_size": 128_256}
        reference = compile_model(settings, Target(Device.CPU, Precision.FP32), self._scratch / "vocabulary")
        model = self._compile("vocabulary", settings, Precision.FP16)
        return sessions.sampling_matches_the_cpu(model, reference, "--threads", 1, "--data-dir", self._data_dir)

    def _check_sessions(self, family: str, label: str) -> str:
        precision = Precision.BF16 if family.startswith("gemma") else Precision.FP16
        model = self._compile(f"{family}-{label}", FAMILIES[family], precision)
        options = "--threads", 1, "--data-dir", self._data_dir, *_CACHE_OPTIONS[label]
        return sessions.warm_equals_cold(model, *options, load=sessions.BRIEF if self._is_quick else sessions.FULL)

    def _compile(self, name: str, settings: Settings, precision: Precision) -> Path:
        return compile_model(settings, Target(Device.CUDA, precision), self._scratch / f"{name}-{precision}")
