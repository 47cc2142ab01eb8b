"""Writes a checkpoint's graphs and weights into a folder."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from warmturn_server.models import architectures, vision
from warmturn_server.models.compiled_model import (
    LAYERS_GRAPH,
    REFERENCE_GRAPH,
    VISION_GRAPH,
    WEIGHTS_FILE,
    CompiledModel,
    FloatType,
    Target,
)
from warmturn_server.models.compiler import weights
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.formats.checkpoint import Checkpoint
from warmturn_server.models.vision.tower import Tower, target_for
from warmturn_server.util.progress import byte_progress


def build(checkpoint: Checkpoint, target: Target, fingerprint: str, folder: Path) -> CompiledModel:
    """Writes the weight file, and over it the model's graph, its reference, and any vision encoder."""
    architecture, tower = architectures.for_config(checkpoint.config), vision.find(checkpoint)
    shape = replace(architecture.shape, images=tower.format if isinstance(tower, Tower) else None)
    graphs = {LAYERS_GRAPH: target.activations, REFERENCE_GRAPH: FloatType.FP32}
    if architecture.shape.is_encoder:  # it runs only on the runtime's own operators, which no start checks
        del graphs[REFERENCE_GRAPH]
    total = sum(path.stat().st_size for path in checkpoint.weight_files)
    with (
        (folder / WEIGHTS_FILE).open("wb") as file,
        byte_progress(f"Compiling for {target.device}, {target.precision}", total) as advance,
    ):
        weight_file = weights.WeightFile(file, lambda count: advance(count * total // max(1, checkpoint.num_weights)))
        for name, floats in graphs.items():
            layers = Layers(checkpoint, weight_file, target, floats, architecture.cache_specs)
            layers.images = shape.images
            architecture.build(layers)
            (folder / name).write_bytes(layers.graph.serialize())
        if isinstance(tower, Tower):
            layers = Layers(tower.checkpoint, weight_file, target_for(target), target.activations, ())
            tower.build(layers, checkpoint.config.text_model().count("hidden_size"))
            (folder / VISION_GRAPH).write_bytes(layers.graph.serialize())
    return CompiledModel(folder, target, shape, fingerprint)


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """Yields an empty folder and removes it afterwards. With a fixed name, it also clears what a killed run left."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
