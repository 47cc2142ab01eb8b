"""Chooses the size of each KV cache tier, and the batch limit that goes with the device's."""

import gc
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from warmturn_server.kv_cache.allocation import new_runner
from warmturn_server.kv_cache.groups.recurrent_states import FEWEST_STATES
from warmturn_server.kv_cache.snapshot import SnapshotFormat
from warmturn_server.kv_cache.tiers.disk import DiskTier
from warmturn_server.kv_cache.tiers.folder import CacheFolder
from warmturn_server.kv_cache.tiers.host import HostTier
from warmturn_server.kv_cache.tiers.stack import Tiers
from warmturn_server.kv_cache.tiers.tier import Orphans, Tier
from warmturn_server.models.compiled_model import WEIGHTS_FILE, Device
from warmturn_server.runtime.cuda.runner import GpuOptions, GpuRunner
from warmturn_server.runtime.cuda.streams import free_gpu_memory
from warmturn_server.runtime.devices import usable_memory
from warmturn_server.runtime.ort_model import OrtModel
from warmturn_server.runtime.runner import Runner

if TYPE_CHECKING:
    from warmturn_server.kv_cache.tiers.bucket import Bucket

log = logging.getLogger(__name__)

_USUAL_CPU_BYTES = 2 << 30
_USUAL_HOST_BYTES = 4 << 30
_PROCESS_BYTES = 600 << 20  # libraries, a step's activations, and caches on their way to the disk
# Left free on a GPU, for CUDA graphs and for the kernels and library workspaces that load on first use.
_GPU_MARGIN_BYTES, _GPU_MARGIN_SHARE = 1 << 30, 0.02
_SHARED_GPU_SHARE = 0.85  # of what several models' weights leave. Each also needs room for its steps
_TOKENS_PER_STREAM = 1024  # that the default batch limit allows for
_BATCH_LIMITS = (64, 128, 256)


@dataclass(frozen=True)
class KvMemory:
    """The value of `--kv-memory`: bytes, or a share of the memory that is left for caches. Neither is the default."""

    size: int | None = None
    share: float | None = None


@dataclass(frozen=True)
class TierOptions:
    """The options of the tiers below the device."""

    host_bytes: int | None
    disk_bytes: int
    folder: Path
    saves_sessionless: bool
    shared_url: str | None
    shared_bytes: int


def cpu_bytes(wanted: KvMemory, *graphs: Path) -> int:
    """Returns the KV budget on a CPU. The default is half of the memory that is left, up to 2 GiB."""
    if wanted.size is not None:
        if wanted.size > (memory := usable_memory()):
            log.warning("--kv-memory is more than this machine's %.1f GiB, so a full cache would crash", memory / 2**30)
        return wanted.size
    files = [
        path for graph in graphs for path in graph.parent.iterdir() if path.name.startswith((graph.name, WEIGHTS_FILE))
    ]
    weights = sum(path.stat().st_size for path in files if path.is_file())
    left = usable_memory() - _PROCESS_BYTES - weights * 3 // 2  # the runtime repacks weights as it loads them
    return max(0, int(left * wanted.share)) if wanted.share else min(_USUAL_CPU_BYTES, max(left // 2, 64 << 20))


def gpu_part(wanted: KvMemory, index: int, count: int) -> KvMemory:
    """Returns the part of `--kv-memory` for one of `count` models. Those before it have taken theirs by then."""
    if wanted.size is not None:
        return KvMemory(wanted.size // count)
    if wanted.share is None and index == count - 1:
        return wanted
    each = (wanted.share or _SHARED_GPU_SHARE) / count
    return KvMemory(share=each / (1 - index * each))


def dense_gpu_bytes(wanted: KvMemory) -> int:
    """Returns the KV budget of the dense layout on a GPU. An export's attention needs memory that grows with length."""
    return wanted.size if wanted.size is not None else int(free_gpu_memory() * (wanted.share or 0.5))


def paged_gpu_bytes(wanted: KvMemory, ort_model: OrtModel, options: GpuOptions, prefill_chunk: int) -> int:
    """Returns the KV budget of the paged layout on a GPU, from what is free after a trial of the largest step."""
    if wanted.size is not None:
        return wanted.size
    free = free_gpu_memory()
    # One block and a few recurrent states serve all of the trial's sequences.
    size = 1024 * ort_model.bytes_per_token + FEWEST_STATES * ort_model.model.shape.most_state_bytes
    trial = new_runner(ort_model, size, replace(options, cuda_graphs=False))
    assert isinstance(trial, GpuRunner)
    trial.warm_up(prefill_chunk, max(1, free // ort_model.main_bytes_per_token))
    free = free_gpu_memory() + trial.budget_bytes
    del trial
    gc.collect()
    ort_model.memory.return_unused()
    if wanted.share:
        return int(free * wanted.share)
    return max(free // 4, int(free * (1 - _GPU_MARGIN_SHARE)) - _GPU_MARGIN_BYTES)


def gpu_batch_limit(wanted: KvMemory, ort_model: OrtModel) -> int:
    """Returns the default of `--max-batch` on a GPU: as many streams as the budget has about 1,024 tokens for."""
    size = wanted.size if wanted.size is not None else free_gpu_memory() * (wanted.share or 1)
    streams = size / ort_model.bytes_per_token / _TOKENS_PER_STREAM
    if state_bytes := ort_model.model.shape.most_state_bytes:  # half of the budget, and a step holds two of each
        streams = min(streams, size / 4 / state_bytes)
    return max(limit for limit in _BATCH_LIMITS if limit <= max(streams, _BATCH_LIMITS[0]))


def open_tiers(
    options: TierOptions, device: Device, runner: Runner, bucket: "Bucket | None", orphans: Orphans, num_models: int
) -> Tiers:
    """Opens the tiers below a runner's device, with its part of the local budgets. The bucket's counts all models."""
    saved_as = SnapshotFormat.of(runner)
    tiers = _open_local_tiers(
        options, device, runner.num_blocks * runner.block_bytes * num_models, saved_as, num_models
    )
    if bucket:
        from warmturn_server.kv_cache.tiers.remote import RemoteTier  # most servers do not need its library

        tiers.append(RemoteTier(bucket, options.shared_bytes, saved_as, orphans))
    return Tiers(*tiers)


def _open_local_tiers(
    options: TierOptions, device: Device, device_bytes: int, saved_as: SnapshotFormat, num_models: int
) -> list[Tier]:
    """Opens the host and disk tiers. If the folder cannot be used, it warns and goes on without the disk."""
    host_bytes, disk_bytes, folder = options.host_bytes, options.disk_bytes, options.folder
    if host_bytes is None:  # on the CPU, host memory is the device's
        host_bytes = min(max(device_bytes, _USUAL_HOST_BYTES), usable_memory() // 4) if device is Device.CUDA else 0
    host_bytes, disk_bytes = host_bytes // num_models, disk_bytes // num_models
    try:
        if disk_bytes or folder.exists():  # a budget of 0 empties a folder from before
            disk = DiskTier(CacheFolder(folder, disk_bytes, saved_as), saves_sessionless=options.saves_sessionless)
            return [HostTier(host_bytes, disk), disk]
    except OSError as error:
        log.warning("caches will not be saved on disk (see --kv-dir): %s", error)
    return [HostTier(host_bytes)]


def open_bucket(url: str) -> "Bucket":
    """Checks the URL of `--kv-shared`. A store that is down is no error, since caches can be computed."""
    from warmturn_server.kv_cache.tiers.bucket import Bucket  # most servers do not need its library

    return Bucket(url)
