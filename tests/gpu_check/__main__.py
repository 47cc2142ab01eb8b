"""Checks a GPU against the CPU and measures it, on random-weight models. Exits 1 if anything fails."""

import argparse
import multiprocessing
import os
import platform
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from tests.gpu_check import IMPORT_PATHS, ROOT, models, sessions
from tests.gpu_check.processes import run_module
from tests.gpu_check.report import Report
from tests.gpu_check.speed import Benchmark
from warmturn_server.runtime.cpu import kernels
from warmturn_server.runtime.cpu.kernels.build import SOURCES, build
from warmturn_server.runtime.cuda.streams import free_gpu_memory
from warmturn_server.runtime.devices import NoGpuError, default_threads, find_gpu

PACKAGES = ("onnxruntime-gpu", "nvidia-cublas", "nvidia-cudnn-cu13", "grpcio", "torch", "transformers")
# Attention is split over the GPU only for long caches, and matmuls change kernels with the batch.
WIDE_CASES = {"long caches": (2700, 2690, 600), "a batch of 24": tuple(range(20, 44))}
_GIB = 1 << 30


class GpuCheck:
    def __init__(self, report, gpu, scratch, is_quick):
        self._report = report
        self._scratch = scratch
        self._data_dir = scratch / "data"
        self._is_quick = is_quick
        self._float_precision = "bf16" if gpu.has_bf16 else "fp16"
        self._precisions = ["fp16"] if is_quick else [*["bf16"] * gpu.has_bf16, "fp16", "int8", "int4"]
        self._timed_precisions = [self._float_precision, *([] if is_quick else ["int8", "int4"])]
        self._families = ["llama"] if is_quick else list(models.SMALL_FAMILIES)
        if not gpu.has_flash_attention:  # the server refuses experts there
            self._families = [family for family in self._families if family not in models.WITH_EXPERTS]
        if not gpu.has_bf16:  # and Gemma
            self._families = [family for family in self._families if not family.startswith("gemma")]
        self._free_bytes = free_gpu_memory()
        self._shape = "tiny" if is_quick else "8B" if self._free_bytes > 38 * _GIB else "1B"

    def run(self):
        # The benchmark's models take a while to compile, so that goes on beside the checks, and ends before it.
        with ThreadPoolExecutor(1) as background:
            self._report.write("\n## Against the CPU\n")
            background.submit(self._report.step, f"compile the {self._shape} shape", self._compile_timed_models)
            self._compare_with_cpu()
        self._measure()

    def _compare_with_cpu(self):
        scratch, shape = self._scratch, models.SHAPES[self._shape]
        # Each process holds a CUDA context and a model, which take up to 4 GiB.
        with ThreadPoolExecutor(max(1, min(default_threads(), 8, self._free_bytes // (4 * _GIB)))) as pool:

            def submit(name, work, *arguments):
                pool.submit(self._report.step, name, work, *arguments)

            wide = shape | {"num_hidden_layers": 2, "vocab_size": 1024, "tie_word_embeddings": False}
            models.write_llama(scratch / "wide", wide)
            for precision in self._timed_precisions:
                for case, lengths in WIDE_CASES.items():
                    arguments = "tests.gpu_check.logits", scratch / "wide", self._data_dir, precision, *lengths
                    submit(f"{self._shape} widths in {precision}, {case}", run_module, *arguments)
            for family in self._families:
                if self._report.step(f"write a small {family}", self._write_small_model, family):
                    for precision in self._precisions:
                        submit(f"{family} in {precision}", self._run_check_command, family, precision)
            models.write_llama(scratch / "vocabulary", models.SHAPES["tiny"] | {"vocab_size": shape["vocab_size"]})
            on_gpu = "--device", "cuda", "--precision", "fp16", "--threads", 1
            for options in ([], ["--cuda-graphs"]):
                arguments = scratch / "vocabulary", self._data_dir, *on_gpu, *options
                submit(" ".join(["sampling", *options]), sessions.sampling_matches_the_cpu, *arguments)
            for family in sessions.TIER_MIB.keys() & self._families:
                precision = "bf16" if family == "gemma4" else "fp16"  # the server refuses Gemma in fp16
                on_gpu = "--device", "cuda", "--precision", precision, "--threads", 1
                for options in (["paged"], ["dense"], ["paged", "--cuda-graphs"]):
                    arguments = scratch / family, self._data_dir, *on_gpu, "--kv-cache", *options
                    submit(" ".join([f"warm equals cold, {family}", *options]), sessions.warm_equals_cold, *arguments)

    def _write_small_model(self, family):
        models.write_small_model(self._scratch / family, family)

    def _run_check_command(self, family, precision):
        options = "--device", "cuda", "--precision", precision, "--threads", 2, "--data-dir", self._data_dir
        return run_module("warmturn_server", "check", "--model", self._scratch / family, *options)

    def _compile_timed_models(self):
        config = models.SHAPES[self._shape]
        one_layer = models.write_llama(self._scratch / "one-layer", config | {"num_hidden_layers": 1})
        with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
            compiles = [
                pool.submit(models.compile_at_full_depth, one_layer, config, precision, self._scratch / precision)
                for precision in self._timed_precisions
            ]
            for future in compiles:
                future.result()

    def _measure(self):
        report, benchmark = self._report, Benchmark(self._report, self._shape, self._data_dir)
        report.write(f"\n## Speed, with the {self._shape} shape\n")
        report.step("transformers and the GPU's limits", benchmark.measure_peer, self._float_precision)
        options = ["--kv-memory", "64MiB"] if self._is_quick else []
        for precision in self._timed_precisions:
            benchmark.measure_server(precision, self._scratch / precision, *options, "--cuda-graphs")
        model = self._scratch / self._float_precision
        benchmark.measure_server(f"{self._float_precision}, no graphs", model, *options, "--no-cuda-graphs")
        report.write(f"\n{benchmark.table()}")


def describe_software():
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    with suppress(OSError, subprocess.CalledProcessError):
        commit = subprocess.check_output(
            ["git", "describe", "--always", "--dirty"], cwd=ROOT, stderr=subprocess.DEVNULL
        )
        versions.append(f"warmturn {commit.decode().strip()}")
    return f"{', '.join(versions)}; {default_threads()} cores"


def build_c_library():
    """A bare checkout lacks it, and the server would sample in numpy."""
    if kernels.why_unavailable():
        build(SOURCES)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_check", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("build/gpu-check.md"), help="Default: %(default)s.")
    parser.add_argument("--minutes", type=float, default=7.5, help="No step starts later. Default: %(default)s.")
    parser.add_argument("--quick", action="store_true", help="Runs each kind of step once, on tiny models.")
    options = parser.parse_args()
    # The user's own server settings must not reach the servers under test.
    for variable in [name for name in os.environ if name.startswith("WARMTURN_")]:
        del os.environ[variable]
    os.environ["PYTHONPATH"] = os.pathsep.join([*IMPORT_PATHS, *filter(None, [os.environ.get("PYTHONPATH")])])
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    report = Report(options.report, options.minutes * 60)
    report.write(f"# warmturn GPU check\n\n{describe_software()}\n")
    try:
        gpu = find_gpu()
    except NoGpuError as error:
        report.write(f"FAILED: no GPU can be used: {error}")
        return 1
    report.write(
        f"{gpu.name}, compute capability {'.'.join(map(str, gpu.capability))}, "
        f"{free_gpu_memory() / _GIB:.1f} GiB free, driver for CUDA {gpu.driver_version / 1000:.1f}\n"
    )
    report.step("build the C library", build_c_library)
    with tempfile.TemporaryDirectory() as scratch:
        GpuCheck(report, gpu, Path(scratch), options.quick).run()
    counts = ", ".join(f"{report.counts[outcome]} {outcome.lower()}" for outcome in ("ok", "FAILED", "skipped"))
    report.write(f"\nFinished in {report.elapsed:.0f} s: {counts}.")
    print(f"The report is in {options.report}.")
    return int(report.counts["FAILED"] > 0)


if __name__ == "__main__":
    sys.exit(main())
