"""Opens what --model names: a checkpoint in any format, perhaps with an adapter; a compiled folder; or an export."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from warmturn_server.errors import StartupError
from warmturn_server.models import architectures, hub, vision
from warmturn_server.models.compiled_model import Device, ExportedModel, Model, ModelShape, Precision, Target
from warmturn_server.models.compiler import manifest
from warmturn_server.models.compiler.compile_cache import compile_cached, mark_in_use
from warmturn_server.models.compiler.fingerprint import fingerprint
from warmturn_server.models.compiler.manifest import Identity
from warmturn_server.models.embedding import EmbeddingConfig
from warmturn_server.models.files import TEMPLATE_FILE, TOOL_TEMPLATE_FILE, keep_text_files, read_json, read_text_files
from warmturn_server.models.formats.checkpoint import Checkpoint
from warmturn_server.models.formats.gguf.checkpoint import read_gguf
from warmturn_server.models.formats.gguf.lora import GgufAdapter
from warmturn_server.models.formats.lora import Adapter
from warmturn_server.models.formats.safetensors_files import read_checkpoint
from warmturn_server.models.onnx_import import Export

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelChoice:
    """The options that say which model to open."""

    model: str
    onnx_file: str | None = None
    gguf_file: str | None = None
    revision: str | None = None
    adapter: str | None = None


@dataclass(frozen=True)
class Source:
    """A model that has been found but not yet compiled or loaded."""

    identity: Identity
    folder: Path  # that of the tokenizer and the configuration
    shape: ModelShape
    weights: Checkpoint | Export | Model
    # What the files have settled already, if they have.
    device: Device | None = None
    precision: Precision | None = None

    @property
    def name(self) -> str:
        """The Hub id, or the name of the folder or file."""
        return self.identity.name

    @property
    def is_quantized(self) -> bool:
        """Whether it is a checkpoint with quantized weights."""
        return isinstance(self.weights, Checkpoint) and bool(self.weights.quantization)

    @property
    def is_bf16(self) -> bool:
        """Whether it is a checkpoint with bfloat16 weights."""
        return isinstance(self.weights, Checkpoint) and self.weights.is_bf16

    @property
    def is_fp8(self) -> bool:
        """Whether it is a checkpoint with fp8 weights."""
        return isinstance(self.weights, Checkpoint) and self.weights.is_fp8

    @property
    def overflows_fp16(self) -> bool:
        """Whether our graphs of it can have activations past fp16's range. An export's types are its exporter's."""
        model_type = read_json(self.folder / "config.json", optional=True).get("model_type")
        return not self.export and str(model_type).startswith("gemma")

    @property
    def export(self) -> Export | None:
        """The ONNX export, if it is one."""
        return self.weights if isinstance(self.weights, Export) else None

    def prepare(self, target: Target, data_dir: Path) -> Model:
        """Returns the model for the runtime to load, compiling a checkpoint unless that is cached."""
        if self.shape.is_encoder:
            embedding = EmbeddingConfig.of_encoder(self.folder, is_reranker=bool(self.shape.num_scores))
        else:
            embedding = EmbeddingConfig.of_decoder(self.folder)
        if embedding.problem:
            log.warning("%s will refuse to give its own embeddings: %s", self.name, embedding.problem)
        return replace(self._loadable(target, data_dir), embedding=embedding)

    def _loadable(self, target: Target, data_dir: Path) -> Model:
        match self.weights:
            case Checkpoint() as checkpoint:
                compiled = compile_cached(checkpoint, target, data_dir, self.identity)
                mark_in_use(compiled.folder)
                return compiled
            case Export() as export:
                files = [export.graph.path, *(export.graph.path.parent / name for name in sorted(export.data_files))]
                return ExportedModel(export.graph, target, self.shape, fingerprint(files, "export", target, data_dir))
            case model:
                return model


def locate(choice: ModelChoice) -> hub.Location:
    """Finds a model's files, and downloads them."""
    return hub.locate(choice.model, choice.onnx_file, gguf_file=choice.gguf_file, revision=choice.revision)


def open_source(choice: ModelChoice, data_dir: Path, location: hub.Location | None = None) -> Source:
    """Finds a model, unless its `location` is known, and reads its shape."""
    adapter = hub.locate_adapter(choice.adapter) if choice.adapter else None
    if (location := location or locate(choice)).is_head:
        raise StartupError(f"{choice.model} is a draft head: give it as --draft-model, beside the model that it is for")
    folder, local = location.folder, hub.local_path(choice.model)
    name = choice.model if not local else local.name if location.gguf == local else local.resolve().name
    identity = Identity(name, location.commit)
    if location.commit:
        log.info("%s is at commit %s", name, location.commit)
    if adapter and (location.export or location.is_compiled):
        raise StartupError(f"--adapter needs a checkpoint or a GGUF file, and {choice.model} is in ONNX already")
    if export := location.export:
        device = Device.CPU if export.is_for_cpu else None
        return Source(identity, folder, export.shape, export, device, export.precision)
    if location.is_compiled:
        compiled, identity = manifest.read(folder)
        identity = identity._replace(revision=location.commit or identity.revision)
        return Source(identity, folder, compiled.shape, compiled, compiled.target.device, compiled.target.precision)
    checkpoint = _read_weights(location, data_dir)
    if isinstance(adapter, GgufAdapter):
        log.info("merging the adapter %s", adapter.path)
        checkpoint = adapter.merge_into(checkpoint)
    elif adapter and not (location.adapter and location.adapter.folder.samefile(adapter.folder)):
        checkpoint = _with_adapter(checkpoint, adapter, data_dir)
    if checkpoint.quantization:
        log.info("%s has weights that are quantized as %s", name, checkpoint.quantization)
    shape = architectures.for_config(checkpoint.config).shape
    if isinstance(tower := vision.find(checkpoint), str):
        log.warning("%s is loaded as a text model, and will refuse images: %s", name, tower)
    elif tower:
        shape = replace(shape, images=tower.format)
    if not shape.is_encoder and shape.context_length < checkpoint.config.count("max_position_embeddings", 1):
        advice = "for all of it, set short_factor to long_factor in config.json"
        log.warning("with longrope, the context is the original %d tokens: %s", shape.context_length, advice)
    return Source(identity, checkpoint.folder, shape, checkpoint)


def _read_weights(location: hub.Location, data_dir: Path) -> Checkpoint:
    if location.gguf:
        return read_gguf(location.gguf, data_dir, location.projector)
    if not (adapter := location.adapter):
        return read_checkpoint(location.folder)
    if not location.lacks_base:
        return _with_adapter(read_checkpoint(location.folder), adapter, data_dir)
    name, revision = adapter.base
    try:
        base = hub.locate(name, revision=revision)
        if base.lacks_base or base.export or base.is_compiled:
            raise StartupError(f"{name} is not a checkpoint")
    except StartupError as error:
        raise StartupError(f"cannot use the adapter's base model, so give --model and --adapter: {error}") from error
    log.info("the adapter's base model is %s%s", name, base.commit and f", at commit {base.commit}")
    return _with_adapter(_read_weights(base, data_dir), adapter, data_dir)


def _with_adapter(base: Checkpoint, adapter: Adapter, data_dir: Path) -> Checkpoint:
    """Merges an adapter. A tokenizer or a template that was saved with it replaces the base model's."""
    log.info("merging the adapter in %s", adapter.folder)
    merged, own = adapter.merge_into(base), read_text_files(adapter.folder)
    files = read_text_files(base.folder)
    if TEMPLATE_FILE in own or read_json(adapter.folder / "tokenizer_config.json", optional=True).get("chat_template"):
        files = {name: content for name, content in files.items() if name not in (TEMPLATE_FILE, TOOL_TEMPLATE_FILE)}
    return replace(merged, folder=keep_text_files(files | own, data_dir)) if own else merged
