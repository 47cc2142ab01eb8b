"""Loads all of a server's models, and divides one KV budget among those that generate."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from warmturn_server.errors import StartupError, quoted
from warmturn_server.generation.adapter_catalog import AdapterCatalog
from warmturn_server.models import hub
from warmturn_server.models.compiled_model import Device
from warmturn_server.models.embedding import EmbeddingConfig
from warmturn_server.models.formats.lora import Adapter
from warmturn_server.models.sources import Source, open_source
from warmturn_server.startup import kv_budgets, placement
from warmturn_server.startup.kv_budgets import KvMemory
from warmturn_server.startup.loading import (
    EngineOptions,
    LoadedEncoder,
    LoadedModel,
    ModelLoader,
    ModelOptions,
    load_encoder,
)


def load_all(models: Sequence[ModelOptions], engine: EngineOptions) -> list[LoadedModel | LoadedEncoder]:
    """Returns the models in their order. The template, sampling, context and draft options are the default's alone."""
    if models[0].device is Device.CUDA:  # before any download
        placement.require_gpu()
    sources = [open_source(options.choice, options.data_dir) for options in models]
    names = Counter(own.name or source.name for own, source in zip(models, sources, strict=True))
    name, count = names.most_common(1)[0]
    if count > 1:
        raise StartupError(f"{count} models are called {quoted(name)}: name each, as in --model NAME=SOURCE")
    decoders = [index for index, source in enumerate(sources) if not source.shape.is_encoder]
    default = min(decoders, key=lambda index: _is_for_embedding(sources[index]), default=None)
    is_shared = len(models) > 1
    if default is None and (models[0] != _plain(models[0]) or engine.draft):
        flags = "--chat-template, --max-context, --default-sampling and --draft-model"
        raise StartupError(f"{flags} are for a model that generates, and this server has none")
    loaders = {i: ModelLoader(models[i] if i == default else _plain(models[i]), sources[i]) for i in decoders}
    loaded: dict[int, LoadedModel | LoadedEncoder] = {
        index: load_encoder(options, sources[index], shares_device=is_shared)
        for index, options in enumerate(models)
        if index not in loaders
    }
    weights = {}
    for index, loader in loaders.items():
        own = engine if index == default else replace(engine, draft=None)
        own = replace(own, adapter_ranks=0) if index != default and _is_for_embedding(sources[index]) else own
        weights[index] = loader.load_weights(own, shares_device=is_shared)
    on_gpu = [index for index in weights if weights[index].is_on_gpu]
    for number, index in enumerate(on_gpu):
        loaded[index] = weights.pop(index).allocate(kv_budgets.gpu_part(engine.kv_memory, number, len(on_gpu)))
    if weights:
        size = kv_budgets.cpu_bytes(engine.kv_memory, *(graph for own in weights.values() for graph in own.graphs))
        loaded |= {index: own.allocate(KvMemory(size // len(weights))) for index, own in weights.items()}
    if engine.adapter_ranks and not any(own.served.takes_adapters for own in loaded.values()):
        raise StartupError("named adapters need a checkpoint or a GGUF file that generates, or a folder compiled anew")
    return [loaded[index] for index in range(len(models))]


def locate_adapters(named: Mapping[str, str], folder: Path | None) -> AdapterCatalog:
    """Finds the adapters that the command line names, and downloads those from the Hub."""
    if folder and not folder.is_dir():
        raise StartupError(f"--adapter-dir {folder} is not a folder")
    folders = {}
    for name, source in named.items():
        if not isinstance(adapter := hub.locate_adapter(source), Adapter):
            raise StartupError(f"the adapter {name} is a GGUF file, which can only be merged: give it no name")
        folders[name] = adapter.folder.absolute()
    return AdapterCatalog(folders, folder and folder.absolute())


def _plain(options: ModelOptions) -> ModelOptions:
    return replace(options, chat_template=None, max_context=None, defaults=None)


def _is_for_embedding(source: Source) -> bool:
    return EmbeddingConfig.of_decoder(source.folder).is_stated
