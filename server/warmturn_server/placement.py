"""Chooses the device, precision, KV layout and cache type, and says why."""

import logging

from warmturn_server.compiled_model import PRECISIONS, Device, FloatType, Layout, Precision, Target
from warmturn_server.errors import StartupError
from warmturn_server.runtime import cpu_operator
from warmturn_server.runtime.devices import Card, NoGpuError, find_card

log = logging.getLogger(__name__)


def choose_card(device: Device | None, precision: Precision | None) -> Card | None:
    """None, as a device, is `auto`; as the result, it is the CPU."""
    if device is Device.CPU:
        return None
    if device is None and precision and precision not in PRECISIONS[Device.CUDA]:
        log.info("--device auto chose cpu: --precision %s runs only there", precision)
        return None
    try:
        card = find_card()
    except NoGpuError as error:
        if device is Device.CUDA:
            raise StartupError(f"--device cuda cannot be used: {error}") from error
        log.info("--device auto chose cpu: %s", error)
        return None
    if device is None:
        log.info("--device auto chose cuda: found %s", card.name)
    return card


def choose_target(card: Card | None, precision: Precision | None, *, checkpoint_is_bf16: bool) -> Target:
    device = Device.CUDA if card else Device.CPU
    if precision is None and card is None:
        precision = Precision.INT8
    elif precision is None:
        precision = Precision.BF16 if checkpoint_is_bf16 and card and card.has_bf16 else Precision.FP16
    if precision not in PRECISIONS[device]:
        raise StartupError(f"--precision {precision} does not run on {device}: use {' or '.join(PRECISIONS[device])}")
    if precision is Precision.BF16 and card and not card.has_bf16:
        raise StartupError(f"{card.name} has no bf16: use --precision fp16")
    return Target(device, precision)


def choose_layout(device: Device, layout: Layout | None) -> Layout:
    obstacle = cpu_operator.why_unavailable() if device is Device.CPU and layout is not Layout.DENSE else None
    if obstacle and layout is Layout.PAGED:
        raise StartupError(f"--kv-cache paged cannot be used: {obstacle}")
    if obstacle:
        log.warning("using --kv-cache dense, which does not batch: %s", obstacle)
        return Layout.DENSE
    return layout or Layout.PAGED


def choose_kv_type(target: Target, layout: Layout, kv_type: FloatType | None) -> FloatType:
    possible = target.kv_types(layout)
    if kv_type and kv_type not in possible:
        raise StartupError(
            f"--kv-dtype {kv_type} does not go with --kv-cache {layout} and --precision {target.precision} "
            f"on {target.device}: use {' or '.join(possible)}"
        )
    return kv_type or possible[0]
