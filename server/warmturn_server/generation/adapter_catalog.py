"""The adapters that a server offers: those that its command line names, and whatever is in its folder of adapters."""

import functools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from warmturn_server.errors import StartupError
from warmturn_server.generation.adapter_loader import AdapterFiles
from warmturn_server.models.files import read_json
from warmturn_server.models.formats.lora import ADAPTER_CONFIG

_FOLDER_NAME = re.compile(r"\w[\w.:@-]{0,127}", re.ASCII)  # callers give it, so it must be no path


@dataclass(frozen=True)
class AdapterCatalog:
    """It looks at the folder each time, so an adapter can be used as soon as it is there."""

    named: Mapping[str, Path] = field(default_factory=dict)
    folder: Path | None = None

    def __bool__(self) -> bool:
        return bool(self.named or self.folder)

    def find(self, name: str) -> AdapterFiles | None:
        """Returns the adapter of a name, if there is one."""
        if name in self.named:
            return AdapterFiles(name, self.named[name])
        if self.folder and _FOLDER_NAME.fullmatch(name) and os.path.exists(self.folder / name / ADAPTER_CONFIG):  # noqa: PTH110
            return AdapterFiles(name, self.folder / name)
        return None

    def __iter__(self) -> Iterator[AdapterFiles]:
        inside = []
        with suppress(OSError):  # as while a volume is swapped
            inside = sorted(path.name for path in self.folder.iterdir()) if self.folder else []
        return filter(None, map(self.find, dict.fromkeys([*self.named, *inside])))


def base_name(files: AdapterFiles) -> str:
    """Returns the last part of the name of the model that an adapter was trained on, if its files say."""
    try:
        return _base_name(path := files.folder / ADAPTER_CONFIG, path.stat().st_ctime_ns)
    except (OSError, StartupError):  # whoever uses it is told
        return ""


@functools.lru_cache(4096)
def _base_name(path: Path, changed_at: int) -> str:
    return Path(str(read_json(path).get("base_model_name_or_path") or "")).name
