"""Finds a model's folder, downloading it from the Hugging Face Hub if need be."""

import logging
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from warmturn_server.compiler import architectures
from warmturn_server.compiler.checkpoint import SHARD_INDEX, SINGLE_FILE, no_safetensors, shard_names
from warmturn_server.compiler.config import Config
from warmturn_server.errors import StartupError, quoted
from warmturn_server.model_files import read_json

log = logging.getLogger(__name__)

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    SHARD_INDEX,
]


def locate(model: str) -> Path:
    folder = Path(model).expanduser()
    if model and folder.is_dir():
        return folder
    if folder.is_file():
        raise StartupError(f"--model {model} is a file: give the folder that holds config.json and the safetensors")
    try:
        return _download(model)
    except hub_errors.HFValidationError as error:
        raise StartupError(f"--model {quoted(model)} is neither a folder nor a Hub id such as owner/name") from error
    except hub_errors.GatedRepoError as error:
        raise StartupError(f"{model} is gated: accept its terms on the Hub, then set HF_TOKEN") from error
    except hub_errors.RepositoryNotFoundError as error:
        raise StartupError(f"{model} is neither a folder nor a Hub model (for a private one, set HF_TOKEN)") from error
    except OSError as error:
        raise StartupError(f"{model} is not a folder, and downloading it from the Hub failed: {error}") from error


def _download(model: str) -> Path:
    """Small files come first, so that an unsupported model is refused before its weights are fetched."""
    folder = Path(huggingface_hub.snapshot_download(model, allow_patterns=_SMALL_FILES))
    architectures.for_config(Config(read_json(folder / "config.json")))
    weights = shard_names(folder / SHARD_INDEX) if (folder / SHARD_INDEX).exists() else [SINGLE_FILE]
    for name in weights:
        if not (folder / name).exists():
            log.info("downloading %s of %s", name, model)
            try:
                huggingface_hub.hf_hub_download(model, name, revision=folder.name)
            except hub_errors.RemoteEntryNotFoundError as error:
                raise no_safetensors(model, huggingface_hub.list_repo_files(model)) from error
    return folder
