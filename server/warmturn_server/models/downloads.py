"""Gives the files of a folder or of a Hugging Face Hub repository, downloading only those that are asked for."""

import errno
import logging
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.file_download import repo_folder_name

from warmturn_server.errors import StartupError, quoted

log = logging.getLogger(__name__)

Found = TypeVar("Found")

DEEPEST_FOLDER = 3  # in which a GGUF or ONNX file is looked for
_PATIENCE_SECONDS = 10
_RETRY_SECONDS = (1, 2, 4, 8, 16)
_LONGEST_RETRY_AFTER = 300  # the Hub counts requests in windows of five minutes


@dataclass(frozen=True)
class Repository:
    """The files that a model or an adapter offers. They are under `root` once `fetch` has been given their names."""

    name: str  # as the user gave it
    root: Path
    names: Collection[str]
    fetch: Callable[[Iterable[str]], None] = lambda _: None
    commit: str = ""


def list_files(root: Path, deepest: int) -> set[str]:
    """Returns the paths in a folder and its subfolders down to a depth, without hidden ones."""
    patterns = ("*/" * depth + "*" for depth in range(deepest + 1))
    paths = (path.relative_to(root) for pattern in patterns for path in root.glob(pattern))
    return {path.as_posix() for path in paths if not any(part.startswith(".") for part in path.parts)}


def from_hub(name: str, revision: str | None, take: Callable[[Repository], Found]) -> Found:
    """Has `take` fetch what it needs of a repository at one commit. If the Hub is silent, it gets the cached copy."""
    try:
        return _download(name, revision, take)
    except StartupError:
        raise
    except hub_errors.HFValidationError as error:
        raise StartupError(f"{quoted(name)} is neither a folder nor a Hub id such as owner/name") from error
    except hub_errors.GatedRepoError as error:
        raise StartupError(f"{name} is gated: accept its terms on the Hub, then set HF_TOKEN") from error
    except hub_errors.RepositoryNotFoundError as error:
        raise StartupError(f"{name} is neither a folder nor a Hub model (for a private one, set HF_TOKEN)") from error
    except hub_errors.RevisionNotFoundError as error:
        raise StartupError(f"{name} has no branch, tag or commit {quoted(revision)}") from error
    except Exception as error:  # the library lets its HTTP client's own exceptions through
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
            cache = huggingface_hub.constants.HF_HUB_CACHE
            raise StartupError(f"cannot store {name} in {cache} (see HF_HOME): {error.strerror}") from error
        raise StartupError(f"{name} is not a folder, and downloading it from the Hub failed: {error}") from error


def _download(name: str, revision: str | None, take: Callable[[Repository], Found]) -> Found:
    if revision and (revision.startswith("/") or ".." in revision):  # it becomes a path in the cache
        raise StartupError(f"{quoted(revision)} is not a branch, a tag or a commit")
    cached = _cached_snapshot(name, revision)
    ask = partial(huggingface_hub.model_info, name, revision=revision, timeout=6 * _PATIENCE_SECONDS)
    try:
        info = ask(timeout=_PATIENCE_SECONDS) if cached else _with_retries(ask)
    except Exception as error:
        if not cached:
            raise
        log.warning("using the cached copy of %s at %s, since the Hub gave no answer: %s", name, cached.name, error)
        try:
            return take(Repository(name, cached, list_files(cached, DEEPEST_FOLDER), commit=cached.name))
        except StartupError as lack:
            if _busy_response(error) is None:
                problem = f"the Hub gave no answer, and the cached copy of {name} is incomplete: {lack}"
                raise StartupError(problem) from error
        info = _with_retries(ask)
    storage = Path(huggingface_hub.constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
    commit, offered = str(info.sha), {file.rfilename for file in info.siblings or ()}
    root = storage / "snapshots" / commit

    def fetch(files: Iterable[str]) -> None:
        for file in files:
            if file in offered and not (root / file).exists():
                log.info("downloading %s of %s", file, name)
                _with_retries(partial(huggingface_hub.hf_hub_download, name, file, revision=commit))

    found = take(Repository(name, root, offered, fetch, commit))
    # Only now does the branch move in the cache, so that a failed download leaves the earlier copy in use.
    if revision != commit and cached != root:
        _with_retries(partial(huggingface_hub.resolve_revision, name, revision=revision))
    return found


def _with_retries(request: Callable[[], Found]) -> Found:
    """Makes a request again while the Hub answers 429 or 5xx. Its library does so for only some requests."""
    for seconds in _RETRY_SECONDS:
        try:
            return request()
        except (hub_errors.HfHubHTTPError, hub_errors.LocalEntryNotFoundError) as error:
            if (response := _busy_response(error)) is None:
                raise
            asked = response.headers.get("retry-after", "")
            delay = min(int(asked), _LONGEST_RETRY_AFTER) if asked.isdecimal() else seconds
            log.warning("the Hub answered %d: trying again in %d s", response.status_code, delay)
            time.sleep(delay)
    return request()


def _busy_response(error: Exception) -> Any:
    """Returns the answer of 429 or 5xx that is behind an error, or None."""
    response = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
    return response if response is not None and (response.status_code == 429 or response.status_code >= 500) else None


def _cached_snapshot(name: str, revision: str | None) -> Path | None:
    try:
        return Path(
            huggingface_hub.snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=[])
        )
    except hub_errors.LocalEntryNotFoundError:
        return None
