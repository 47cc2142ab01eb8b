"""Helpers that declare an option with its environment variable, and the options that several commands share."""

import os
import re
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from warmturn_server.generation.limits import LONGEST_SECONDS
from warmturn_server.models.compiled_model import Device, Precision
from warmturn_server.models.files import user_path
from warmturn_server.models.sources import ModelChoice
from warmturn_server.startup.kv_budgets import KvMemory

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_NAMED = re.compile(r"(\w[\w.:@/-]{0,127})=(.+)", re.ASCII)
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)
_DURATION_PART = r"(\d{1,12}(?:\.\d+)?) *(ms|s|m|h|d|) *"
_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_size(text: str | int) -> int:
    """Reads 2GiB, 2Gi, 500MB, 1.5g or a count of bytes. Units with an i are powers of 1,024."""
    match = _SIZE.fullmatch(str(text).strip())
    if not match:
        raise typer.BadParameter(f"{text!r} is not a size such as 512MiB or 2GiB")
    power = " kmgt".index(match[2].lower()) if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def parse_kv_memory(text: str) -> KvMemory:
    """Reads a size, or a percentage such as 80%."""
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *%", text.strip())):
        return KvMemory(size=parse_size(text))
    if not 0 < float(match[1]) <= 100:
        raise typer.BadParameter("a percentage must be above 0 and at most 100")
    return KvMemory(share=float(match[1]) / 100)


def parse_message_size(text: str | int) -> int:
    """Reads a size that gRPC can take as its message limit."""
    if not 1024 <= (size := parse_size(text)) < 1 << 31:
        raise typer.BadParameter("must be at least 1KiB and under 2GiB")
    return size


def parse_duration(text: str | float) -> float:
    """Reads 500ms, 10s, 1h30m, 30d or a count of seconds."""
    text = str(text).strip().lower()
    parts = re.findall(_DURATION_PART, text)
    if not parts or re.sub(_DURATION_PART, "", text) or (len(parts) > 1 and not all(unit for _, unit in parts)):
        raise typer.BadParameter(f"{text!r} is not a duration such as 10s, 1h30m or 30d")
    if (seconds := sum(float(count) * _SECONDS[unit] for count, unit in parts)) > LONGEST_SECONDS:
        raise typer.BadParameter("must be at most 100 years")
    return seconds


def parse_wait(text: str | float) -> float:
    """Reads a duration that is long enough to serve as a timeout."""
    if (seconds := parse_duration(text)) < 0.5:
        raise typer.BadParameter("must be at least 500ms")
    return seconds


class DeviceChoice(StrEnum):
    """The values of `--device`."""

    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"

    @property
    def chosen(self) -> Device | None:
        """The device, or None for the server to choose."""
        return None if self is DeviceChoice.AUTO else Device(self)


def option(name: str, help_text: str, **more: Any) -> Any:
    """Declares `--name`, which `WARMTURN_NAME` can also set."""
    variable = "WARMTURN_" + name.partition("/")[0].upper().replace("-", "_")
    return typer.Option(f"--{name}", help=help_text, envvar=variable, case_sensitive=False, **more)


def size_option(name: str, help_text: str, parser: Callable[[str], object] = parse_size) -> Any:
    """Declares an option that takes a size in bytes."""
    return option(name, help_text, parser=parser, metavar="SIZE", show_default=False)


def time_option(name: str, help_text: str, parser: Callable[[str], float] = parse_duration) -> Any:
    """Declares an option that takes a duration."""
    return option(name, help_text, parser=parser, metavar="TIME", show_default=False)


def path_option(name: str, help_text: str, metavar: str = "FILE") -> Any:
    """Declares an option that takes a path."""
    return option(name, help_text, parser=user_path, metavar=metavar)


def data_dir_or_default(chosen: Path | None) -> Path:
    """Returns the value of `--data-dir`."""
    return chosen or user_path(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "warmturn"


def model_choice(
    model: str | None, onnx_file: str | None, gguf_file: str | None, revision: str | None, adapter: str | None
) -> ModelChoice:
    """Returns the model that the options name. An adapter without a model finds its own base."""
    if model is None:
        model, adapter = adapter or DEFAULT_MODEL, None
    return ModelChoice(model, onnx_file, gguf_file, revision or None, adapter)


def named_sources(given: Sequence[str] | None, variable: str) -> list[tuple[str, str]]:
    """Returns the name and the source in each `NAME=SOURCE`, or in each line of a variable. A name may be empty."""
    texts = given or filter(None, os.environ.get(variable, "").splitlines())
    found = ((text, None if os.path.exists(text) else _NAMED.fullmatch(text)) for text in texts)  # noqa: PTH110
    return list(dict.fromkeys((named[1], named[2]) if named else ("", text) for text, named in found))


def sources_option(name: str, help_text: str) -> Any:
    """Declares an option that may be repeated. Click would cut its variable at spaces, so `named_sources` reads it."""
    return typer.Option(f"--{name}", help=help_text, metavar="[NAME=]SOURCE")


ModelOption = Annotated[
    str | None, option("model", f"A Hub id, a folder or a GGUF file. Default: the adapter's base, or {DEFAULT_MODEL}.")
]
OnnxFileOption = Annotated[str | None, option("onnx-file", "Which of the model's ONNX files to run.")]
GgufFileOption = Annotated[
    str | None, option("gguf-file", "Which of the model's GGUF files: a name, or a part such as Q4_K_M.")
]
RevisionOption = Annotated[str | None, option("revision", "A branch, tag or commit on the Hub. Default: main.")]
AdapterOption = Annotated[str | None, option("adapter", "A PEFT LoRA adapter to merge: a Hub id or a folder.")]
ChatTemplateOption = Annotated[Path | None, path_option("chat-template", "A Jinja file to use instead of the model's.")]
DeviceOption = Annotated[
    DeviceChoice, option("device", "cpu, cuda, or auto, which takes a working GPU if there is one.")
]
PrecisionOption = Annotated[
    Precision | None,
    option("precision", "Of the weights. Default: int8 on cpu; on cuda, the checkpoint's own if the GPU has it."),
]
ThreadsOption = Annotated[
    int | None, option("threads", "CPU threads. Default: one per physical core, within the CPU quota.", min=1, max=1024)
]
DataDirOption = Annotated[
    Path | None,
    path_option(
        "data-dir",
        "Holds compiled models, sessions and caches. Default: warmturn in $XDG_DATA_HOME or ~/.local/share.",
        "DIR",
    ),
]
