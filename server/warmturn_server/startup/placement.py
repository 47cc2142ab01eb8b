"""Chooses the device, precision, KV layout and cache type, and says why."""

import logging

from warmturn_server.errors import StartupError
from warmturn_server.models.compiled_model import PRECISIONS, Device, FloatType, Layout, Precision, Target
from warmturn_server.models.sources import Source
from warmturn_server.runtime.cpu import kernels
from warmturn_server.runtime.devices import GpuInfo, NoGpuError, find_gpu

log = logging.getLogger(__name__)


def require_gpu(wish: str = "--device cuda") -> GpuInfo:
    """Returns the GPU, or raises an error that says why `wish` cannot be met."""
    try:
        return find_gpu()
    except NoGpuError as error:
        raise StartupError(f"{wish} cannot be used: {error}") from error


def choose_gpu(source: Source, precision: Precision | None) -> GpuInfo | None:
    """Returns the GPU that `--device auto` takes, or None for the CPU, and logs why."""
    if source.device is Device.CUDA:
        return require_gpu(f"{source.name} was built for cuda, which")
    if source.device is Device.CPU:
        log.info("--device auto chose cpu: %s was built for it", source.name)
        return None
    if precision and not source.precision and precision not in PRECISIONS[Device.CUDA]:
        log.info("--device auto chose cpu: --precision %s runs only there", precision)
        return None
    try:
        gpu = find_gpu()
    except NoGpuError as error:
        log.info("--device auto chose cpu: %s", error)
        return None
    log.info("--device auto chose cuda: found %s", gpu.name)
    return gpu


def choose_target(source: Source, device: Device, precision: Precision | None, gpu: GpuInfo | None) -> Target:
    """Settles the precision. `gpu` is None on the CPU, and when compiling for another machine."""
    for flag, wanted, settled in (("device", device, source.device), ("precision", precision, source.precision)):
        if wanted and settled and wanted is not settled:
            raise StartupError(f"--{flag} {wanted} cannot be used: {source.name} was built for {settled}")
    has_bf16, has_fp8 = gpu is None or gpu.has_bf16, gpu is None or gpu.has_fp8
    if source.precision:
        precision = source.precision
    elif precision is None and device is Device.CUDA and source.is_fp8 and has_fp8:
        precision = Precision.FP8
    elif precision is None and (device is Device.CPU or source.is_quantized):
        precision = Precision.INT8
    elif precision is None:
        precision = Precision.BF16 if (source.is_bf16 or source.overflows_fp16) and has_bf16 else Precision.FP16
    elif precision not in PRECISIONS[device]:
        raise StartupError(f"--precision {precision} does not run on {device}: use {' or '.join(PRECISIONS[device])}")
    if gpu and precision is Precision.BF16 and not has_bf16:
        raise StartupError(f"{gpu.name} has no bf16: use --precision fp16, with the model's checkpoint")
    if gpu and precision is Precision.FP8 and not has_fp8:
        raise StartupError(
            f"{gpu.name} has no fp8, which needs compute capability 8.9: "
            "use --precision int8, with the model's checkpoint"
        )
    if gpu and source.shape.num_experts and not gpu.has_flash_attention:
        raise StartupError(
            f"{source.name} is a mixture of experts, which needs a GPU of compute capability 8.0 or more, "
            f"and {gpu.name} is older: use --device cpu"
        )
    return Target(device, precision)


def choose_encoder_target(
    source: Source, device: Device | None, precision: Precision | None, *, runs_here: bool = True
) -> Target:
    """Settles an encoder's device and precision. `--precision` is meant for larger models: only its fp32 applies."""
    if device is Device.CUDA and runs_here:
        require_gpu()
    if (device or (choose_gpu(source, precision) and Device.CUDA)) is Device.CUDA:
        return choose_target(source, Device.CUDA, Precision.FP16, None)
    return choose_target(source, Device.CPU, precision if precision is Precision.FP32 else None, None)


def choose_layout(source: Source, device: Device, layout: Layout | None) -> Layout:
    """Returns the paged layout where it can run, and otherwise dense with a warning."""
    if source.export:
        obstacle: str | None = "an ONNX export has its own attention; its safetensors checkpoint would run paged"
    else:
        obstacle = kernels.why_unavailable() if device is Device.CPU else None
    if obstacle and layout is Layout.PAGED:
        raise StartupError(f"--kv-cache paged cannot be used: {obstacle}")
    if obstacle and layout is None:
        log.warning("using --kv-cache dense, which does not batch: %s", obstacle)
        return Layout.DENSE
    return layout or Layout.PAGED


def choose_kv_type(
    source: Source, target: Target, layout: Layout, kv_type: FloatType | None, gpu: GpuInfo | None
) -> FloatType:
    """Returns the cache's float type: the one asked for if the layout takes it, or else the default."""
    possible = (source.export.graph.kv_type,) if source.export else target.kv_types(layout)
    if gpu and not source.export and target.converts_to_bf16(layout):
        # A model that was trained in bf16 may overflow fp16.
        possible = (FloatType.BF16, FloatType.FP16, FloatType.FP8) if gpu.has_bf16 else (FloatType.FP16,)
    if kv_type and kv_type not in possible:
        raise StartupError(
            f"--kv-dtype {kv_type} does not go with --kv-cache {layout} and --precision {target.precision} "
            f"on {target.device}: use {' or '.join(possible)}"
        )
    return kv_type or possible[0]


def refuse_overflow(source: Source, compute_type: FloatType, gpu: GpuInfo | None) -> None:
    """Raises if a model would be served in fp16 that can overflow it."""
    if gpu and compute_type is FloatType.FP16 and source.overflows_fp16:
        advice = (
            "use --precision bf16, or int8 or int4 with --kv-cache paged and --kv-dtype bf16"
            if gpu.has_bf16
            else f"{gpu.name} has no bf16, so use --device cpu, or a GPU of compute capability 8.0 or more"
        )
        raise StartupError(f"{source.name} is a Gemma model, whose activations can overflow fp16: {advice}")
