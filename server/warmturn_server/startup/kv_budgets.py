"""Chooses the default size of each KV cache tier."""

import logging
from pathlib import Path

from warmturn_server.kv_cache.disk import DiskTier
from warmturn_server.kv_cache.snapshot import SnapshotFormat
from warmturn_server.kv_cache.tiers import Tiers
from warmturn_server.models.compiled_model import WEIGHTS_FILE, Device
from warmturn_server.runtime.devices import usable_memory

log = logging.getLogger(__name__)

_USUAL_DEVICE_BYTES = 2 << 30
_USUAL_HOST_BYTES = 4 << 30
_PROCESS_BYTES = 600 << 20  # libraries, a step's activations, and caches on their way to the disk


def default_device_bytes(device: Device, graph: Path) -> int:
    """Returns the default of `--kv-memory`. On the CPU it is at most half of the memory that is left."""
    if device is Device.CUDA:
        return _USUAL_DEVICE_BYTES
    files = [path for path in graph.parent.iterdir() if path.name.startswith((graph.name, WEIGHTS_FILE))]
    weights = sum(path.stat().st_size for path in files if path.is_file())
    left = usable_memory() - _PROCESS_BYTES - weights * 3 // 2  # the runtime repacks weights as it loads them
    return min(_USUAL_DEVICE_BYTES, max(left // 2, 64 << 20))


def open_tiers(
    device: Device, saved_as: SnapshotFormat, host_bytes: int | None, disk_bytes: int, folder: Path
) -> Tiers:
    """Opens the host and disk tiers. If the folder cannot be used, it warns and goes on without the disk."""
    if host_bytes is None:  # on the CPU, host memory is the device's
        host_bytes = min(_USUAL_HOST_BYTES, usable_memory() // 4) if device is Device.CUDA else 0
    try:  # a budget of 0 empties a folder from before
        files = DiskTier(folder, disk_bytes, saved_as) if disk_bytes or folder.exists() else None
    except OSError as error:
        log.warning("caches will not be saved on disk (see --kv-dir): %s", error)
        files = None
    return Tiers(host_bytes, files)
