"""Chooses a GPU's kernels, and whether to use CUDA graphs, by trying them at a model's first start on that GPU."""

import atexit
import hashlib
import importlib.metadata
import importlib.util
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from pathlib import Path

import msgspec

from warmturn_server.errors import StartupError
from warmturn_server.models.compiled_model import CompiledModel, FloatType, Layout, Model, Precision
from warmturn_server.models.image_format import WholeImageLayers
from warmturn_server.runtime import cuda
from warmturn_server.runtime.cpu.kernels import why_unavailable
from warmturn_server.runtime.cuda.kernels import Kernel, Kernels
from warmturn_server.runtime.devices import GpuInfo
from warmturn_server.startup.device_check import DeviceCheck, Setup
from warmturn_server.startup.gpu_trial import Trial, Verdict

log = logging.getLogger(__name__)

_ATTENTIONS = Kernels({Kernel.ATTENTION, Kernel.CUDNN_ATTENTION})


class KernelWish(StrEnum):
    """The value of `--kernels`."""

    AUTO = "auto"
    OWN = "own"
    RUNTIME = "runtime"


class Choice(msgspec.Struct):
    """What runs, and a line on each alternative that does not."""

    cuda_graphs: bool
    kernels: Kernels
    faults: list[str] = msgspec.field(default_factory=list)
    slower: list[str] = msgspec.field(default_factory=list)


def own_kernels(model: Model, layout: Layout, gpu: GpuInfo) -> tuple[Kernels, str]:
    """Returns those of our kernels that a model has a use for, or none and the reason."""
    if layout is not Layout.PAGED or not isinstance(model, CompiledModel):
        return Kernels(), "they need --kv-cache paged"
    if not model.has_whole_nodes:
        return Kernels(), "an older release compiled this model: compile it again"
    if not gpu.has_flash_attention:
        return Kernels(), f"{gpu.name} is older than compute capability 8.0"
    if not importlib.util.find_spec("triton"):
        return Kernels(), "triton is missing; the `gpu` extra installs it"
    if obstacle := why_unavailable():
        return Kernels(), obstacle
    uses = {Kernel.RECURRENT: model.shape.state_size, Kernel.FP8_MATMUL: model.target.precision is Precision.FP8}
    return Kernels({Kernel.ATTENTION, *(kernel for kernel, is_used in uses.items() if is_used)}), ""


def keep_compiled_kernels_in(data_dir: Path) -> None:
    """Sets where Triton caches kernels, for this process and its children."""
    if "TRITON_CACHE_DIR" in os.environ:
        return
    with suppress(OSError):
        (data_dir / "kernels").mkdir(parents=True, exist_ok=True)
    if not os.access(folder := data_dir / "kernels", os.W_OK):
        atexit.register(shutil.rmtree, folder := Path(tempfile.mkdtemp()), ignore_errors=True)
    os.environ["TRITON_CACHE_DIR"] = str(folder.resolve())


def candidates(model: Model, setup: Setup, gpu: GpuInfo, wish: KernelWish) -> tuple[Kernels, list[Kernel]]:
    """Returns the kernels that must run, and those to try beside them."""
    own, obstacle = own_kernels(model, setup.layout, gpu)
    if setup.kv_type is FloatType.FP8 and (obstacle or wish is KernelWish.RUNTIME):
        raise StartupError(f"--kv-dtype fp8 needs our attention kernel: {obstacle or 'leave out --kernels runtime'}")
    if wish is KernelWish.OWN and obstacle:
        raise StartupError(f"--kernels own cannot be used: {obstacle}")
    if wish is not KernelWish.AUTO:
        return own if wish is KernelWish.OWN else Kernels(), []
    if gpu.is_exclusive:  # a trial that crashed would end this process
        own, obstacle = Kernels(), "no child process can try them on an exclusive GPU; --kernels own tries them here"
    if obstacle:
        log.info("our GPU kernels are not used: %s", obstacle)
    if setup.kv_type is FloatType.FP8:
        return Kernels({Kernel.ATTENTION}), [kernel for kernel in Kernel if kernel in own - _ATTENTIONS]
    # ONNX Runtime has cuDNN's attention from Hopper on, for layers without windows or sinks.
    has_cudnn = (
        own
        and gpu.capability >= (9, 0)
        and importlib.util.find_spec("nvidia")
        and importlib.util.find_spec("nvidia.cudnn")
    )
    return Kernels(), [*[Kernel.CUDNN_ATTENTION] * bool(has_cudnn), *(kernel for kernel in Kernel if kernel in own)]


def choose(
    check: DeviceCheck, setup: Setup, gpu: GpuInfo, data_dir: Path, wish: KernelWish, cuda_graphs: bool | None
) -> Choice:
    """Returns what to run, from trials or as remembered, and logs what was turned down. Raises if nothing is right."""
    required, optional = candidates(check.model, setup, gpu, wish)
    graph_choices = (
        [bool(cuda_graphs)] if cuda_graphs is not None or setup.layout is not Layout.PAGED else [True, False]
    )
    key = check.model.fingerprint, setup[:2], gpu, sorted(required), optional, graph_choices, _code_version()
    memo = data_dir / "checks" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"
    if not (choice := _remembered(memo)):
        log.info("first start of this model on %s: checking its kernels against the CPU, and timing them", gpu.name)
        with tempfile.TemporaryDirectory() as folder:
            trial = Trial(check, Path(folder))

            def verdict_of(graphs: bool, kernels: Kernels) -> Verdict:
                options = setup.gpu_options and replace(setup.gpu_options, cuda_graphs=graphs, kernels=kernels)
                return (trial.run if gpu.is_exclusive else trial.in_child)(setup._replace(gpu_options=options))

            choice = fastest_right(verdict_of, graph_choices, required, optional, gpu.name, _needed_to_see(check.model))
        try:
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_bytes(msgspec.json.encode(choice))
        except OSError as error:
            log.warning("the next start will check again, since --data-dir cannot be written: %s", error)
    for line in choice.slower:
        log.info("%s", line)
    for line in choice.faults:
        log.warning("%s. To check again, delete %s", line, memo)
    return choice


def fastest_right(
    verdict_of: Callable[[bool, Kernels], Verdict],
    graph_choices: Sequence[bool],
    required: Kernels,
    optional: Sequence[Kernel],
    gpu_name: str,
    needed: Kernels = frozenset(),
) -> Choice:
    """Adds each optional kernel to those chosen so far, and keeps it if it is right, and `needed` or no slower."""
    faults: list[str] = []
    for cuda_graphs in graph_choices:
        choice, best = Choice(cuda_graphs, required, list(faults)), verdict_of(cuda_graphs, required)
        if not best.is_checked:
            return Choice(False, required, [f"serving without a comparison: {best.problem}"])
        # Without graphs, cuDNN would build a plan for each new batch shape while streams wait.
        for kernel in (own for own in optional if cuda_graphs or own is not Kernel.CUDNN_ATTENTION):
            kernels = (choice.kernels - _ATTENTIONS if kernel in _ATTENTIONS else choice.kernels) | {kernel}
            if (verdict := verdict_of(cuda_graphs, kernels)).problem:
                choice.faults.append(f"not using {kernel}, which failed its check: {verdict.problem}")
            elif best.problem or kernel in needed or verdict.seconds <= best.seconds:
                choice.kernels, best = kernels, verdict
            else:
                choice.slower.append(
                    f"not using {kernel}: a layer took {verdict.seconds / best.seconds:.2f} times as long"
                )
        if not best.problem:
            return choice
        faults = [f"not using CUDA graphs, which failed their check: {best.problem}"]
    raise StartupError(
        f"{gpu_name} does not compute this model correctly: {best.problem}. Run `warmturn-server check --device cuda` "
        "to compare both layouts, and try another --kv-cache, --kv-dtype or --precision"
    )


def _needed_to_see(model: Model) -> Kernels:
    """Returns our attention if the model's images need it. ONNX Runtime's is always causal."""
    images = model.shape.images
    return Kernels({Kernel.ATTENTION} if images and images.whole_image_layers is not WholeImageLayers.NONE else ())


def _remembered(memo: Path) -> Choice | None:
    try:
        return msgspec.json.decode(memo.read_bytes(), type=Choice)
    except (OSError, msgspec.DecodeError):
        return None


def _code_version() -> str:
    """Returns a digest of the GPU's code, and of Triton's version."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(cuda.__file__).parent.rglob("*.py"))))
    with suppress(importlib.metadata.PackageNotFoundError):
        digest.update(importlib.metadata.version("triton").encode())
    return digest.hexdigest()
