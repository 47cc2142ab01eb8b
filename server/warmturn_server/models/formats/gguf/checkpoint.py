"""Opens a GGUF file as a checkpoint."""

import json
import logging
from collections import Counter
from functools import partial
from math import prod
from pathlib import Path

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.config import Config
from warmturn_server.models.files import keep_text_files
from warmturn_server.models.formats.checkpoint import Checkpoint
from warmturn_server.models.formats.gguf import blocks, encoders, header, layout, projector, settings
from warmturn_server.models.formats.gguf.text_files import text_files

log = logging.getLogger(__name__)


def read_gguf(path: Path, data_dir: Path, projector_path: Path | None = None) -> Checkpoint:
    """Opens a file, or a split one by any of its parts. Its tokenizer and settings are unpacked under `data_dir`."""
    paths = [path.with_name(name) for name in header.part_names(path.name)]
    values, stored = header.read_files(paths)
    metadata = Config(values, str(paths[0]))
    if (kind := metadata.get("general.type", "model")) != "model":
        advice = ": give it as --adapter, and its base as --model" if kind == "adapter" else ""
        raise StartupError(f"{path} is not a model, but of type {quoted(kind)}{advice}")
    opened = {name: blocks.open_tensor(tensor) for name, tensor in stored.items()}
    if str(metadata.get("general.architecture")) in encoders.ARCHITECTURES:
        config = encoders.read_config(metadata, stored)
        tensors, files = encoders.restore(opened, config), encoders.tokenizer_files(metadata)
    else:
        config = settings.read_config(metadata, stored)
        tensors, files = layout.restore(opened, config), text_files(metadata)
    if projector_path:
        try:
            for_images, more = projector.read(projector_path, config)
            config, tensors = Config({**config.values, **for_images}, config.file), tensors | more
            paths.append(projector_path)
            log.info("its vision encoder is in %s", projector_path.name)
        except StartupError as error:
            log.warning("%s is loaded as a text model, and will refuse images: %s", path.name, error)
    contents = {"config.json": config.values, **files}
    folder = keep_text_files({name: json.dumps(content).encode() for name, content in contents.items()}, data_dir)
    counts: Counter[str] = Counter()
    for tensor in stored.values():
        counts[tensor.kind.name] += prod(tensor.shape)
    quantized = [kind for kind, _ in counts.most_common() if kind not in blocks.FLOAT_TYPES]
    if unpacked := [kind for kind in quantized if kind not in blocks.TYPES]:
        log.warning("%s: weights in %s are unpacked and quantized again, which takes more memory", path, unpacked[0])
    openers = {name: partial(tensors.__getitem__, name) for name in tensors}
    return Checkpoint(folder, config, openers, paths, counts.total(), "F16" not in counts, ", ".join(quantized))
