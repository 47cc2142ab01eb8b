"""Finds a model's folder, downloading it from the Hugging Face Hub if need be."""

import logging
import os
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from warmturn_server.compiler import architectures
from warmturn_server.compiler.checkpoint import SHARD_INDEX, SINGLE_FILE, no_safetensors, shard_names
from warmturn_server.compiler.config import Config
from warmturn_server.errors import StartupError, quoted
from warmturn_server.model_files import read_json

log = logging.getLogger(__name__)

_CONFIG = "config.json"
_SMALL_FILES = {
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    SHARD_INDEX,
}
_PATIENCE_SECONDS = 10


def local_folder(model: str) -> Path | None:
    path = Path(os.path.expanduser(model))  # noqa: PTH111  (pathlib's raises for an unknown user)
    if path.is_file():
        raise StartupError(f"--model {model} is a file: give the folder that holds config.json and the safetensors")
    return path if model and path.is_dir() else None


def locate(model: str) -> Path:
    try:
        return local_folder(model) or _download(model)
    except StartupError:
        raise
    except hub_errors.HFValidationError as error:
        raise StartupError(f"--model {quoted(model)} is neither a folder nor a Hub id such as owner/name") from error
    except hub_errors.GatedRepoError as error:
        raise StartupError(f"{model} is gated: accept its terms on the Hub, then set HF_TOKEN") from error
    except hub_errors.RepositoryNotFoundError as error:
        raise StartupError(f"{model} is neither a folder nor a Hub model (for a private one, set HF_TOKEN)") from error
    except Exception as error:  # the library lets its HTTP client's own exceptions through
        raise StartupError(f"{model} is not a folder, and downloading it from the Hub failed: {error}") from error


def _download(model: str) -> Path:
    """Small files come first, so that an unsupported model is refused before its weights are fetched."""
    cached_config = huggingface_hub.try_to_load_from_cache(model, _CONFIG)
    try:
        info = huggingface_hub.model_info(model, timeout=_PATIENCE_SECONDS if cached_config else 6 * _PATIENCE_SECONDS)
    except Exception as error:
        if not isinstance(cached_config, str):
            raise
        log.warning("using the cached copy of %s, since the Hub gave no answer about it: %s", model, error)
        return Path(cached_config).parent
    offered = {file.rfilename for file in info.siblings or ()}
    folder = Path(huggingface_hub.hf_hub_download(model, _CONFIG)).parent
    architectures.for_config(Config(read_json(folder / _CONFIG)))
    if not offered & {SINGLE_FILE, SHARD_INDEX}:
        raise no_safetensors(model, sorted(offered))

    def fetch(names: list[str]) -> None:
        for name in names:
            if not (folder / name).exists():
                log.info("downloading %s of %s", name, model)
                huggingface_hub.hf_hub_download(model, name, revision=folder.name)

    fetch(sorted(offered & _SMALL_FILES))
    fetch(shard_names(folder / SHARD_INDEX) if SHARD_INDEX in offered else [SINGLE_FILE])
    return folder
