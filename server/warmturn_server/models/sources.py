"""The three kinds of model that --model can name: a checkpoint, a compiled folder, and an ONNX export."""

import logging
from dataclasses import dataclass
from pathlib import Path

from warmturn_server.models import architectures, hub
from warmturn_server.models.compiled_model import Device, ExportedModel, Model, ModelShape, Precision, Target
from warmturn_server.models.compiler import manifest
from warmturn_server.models.compiler.compile_cache import compile_cached
from warmturn_server.models.compiler.fingerprint import fingerprint
from warmturn_server.models.formats.checkpoint import Checkpoint
from warmturn_server.models.onnx_import import Export

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """A model that has been found but not yet compiled or loaded."""

    name: str
    folder: Path  # that of the tokenizer and the configuration
    shape: ModelShape
    weights: Checkpoint | Export | Model
    # What the files have settled already, if they have.
    device: Device | None = None
    precision: Precision | None = None

    @property
    def is_bf16(self) -> bool:
        """Whether it is a checkpoint with bfloat16 weights."""
        return isinstance(self.weights, Checkpoint) and self.weights.is_bf16

    @property
    def export(self) -> Export | None:
        """The ONNX export, if it is one."""
        return self.weights if isinstance(self.weights, Export) else None

    def prepare(self, target: Target, data_dir: Path) -> Model:
        """Returns the model for the runtime to load, compiling a checkpoint unless that is cached."""
        match self.weights:
            case Checkpoint() as checkpoint:
                return compile_cached(checkpoint, target, data_dir)
            case Export() as export:
                files = [export.graph.path, *(export.graph.path.parent / name for name in sorted(export.data_files))]
                return ExportedModel(export.graph, target, self.shape, fingerprint(files, "export", target, data_dir))
            case model:
                return model


def open_source(model: str, onnx_file: str | None = None) -> Source:
    """Finds the model that `--model` names, and reads its shape."""
    location = hub.locate(model, onnx_file)
    folder, local = location.folder, hub.local_folder(model)
    name = local.resolve().name if local else model
    if export := location.export:
        return Source(name, folder, export.shape, export, Device.CPU if export.is_for_cpu else None, export.precision)
    if location.is_compiled:
        compiled, name = manifest.read(folder)
        return Source(name, folder, compiled.shape, compiled, compiled.target.device, compiled.target.precision)
    checkpoint = Checkpoint(folder)
    shape = architectures.for_config(checkpoint.config).shape
    if architectures.is_wrapped(checkpoint.config):
        log.info("%s is loaded as a text model, without its vision and audio parts", name)
    if shape.context_length < checkpoint.config.count("max_position_embeddings", 1):
        advice = "for all of it, set short_factor to long_factor in config.json"
        log.warning("with longrope, the context is the original %d tokens: %s", shape.context_length, advice)
    return Source(name, folder, shape, checkpoint)
