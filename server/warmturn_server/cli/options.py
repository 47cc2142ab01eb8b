"""Builds the command line's options, each with its variable, and holds those that several commands have."""

from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from warmturn_server.cli.units import parse_duration, parse_size
from warmturn_server.models.compiled_model import Device, Precision
from warmturn_server.models.files import user_path


class DeviceChoice(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"

    @property
    def chosen(self) -> Device | None:
        return None if self is DeviceChoice.AUTO else Device(self)


def option(name: str, help_text: str, **more: Any) -> Any:
    variable = "WARMTURN_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", help=help_text, envvar=variable, case_sensitive=False, **more)


def size_option(name: str, help_text: str, parser: Callable[[str], int] = parse_size) -> Any:
    return option(name, help_text, parser=parser, metavar="SIZE", show_default=False)


def time_option(name: str, help_text: str, parser: Callable[[str], float] = parse_duration) -> Any:
    return option(name, help_text, parser=parser, metavar="TIME", show_default=False)


def path_option(name: str, help_text: str, metavar: str = "FILE") -> Any:
    return option(name, help_text, parser=user_path, metavar=metavar)


ModelOption = Annotated[str, option("model", "A Hub id or a folder: a checkpoint, a compiled model or an ONNX export.")]
OnnxFileOption = Annotated[str | None, option("onnx-file", "Which of the model's ONNX files to run.")]
ChatTemplateOption = Annotated[Path | None, path_option("chat-template", "A Jinja file to use instead of the model's.")]
DeviceOption = Annotated[DeviceChoice, option("device", "auto takes a working GPU, else the CPU.")]
PrecisionOption = Annotated[
    Precision | None,
    option("precision", "Default: int8 on cpu; on cuda, bf16 if checkpoint and card have it, else fp16."),
]
ThreadsOption = Annotated[
    int | None, option("threads", "CPU threads. Default: one per physical core, within the CPU quota.", min=1, max=1024)
]
DataDirOption = Annotated[
    Path | None,
    path_option("data-dir", "Holds compiled models, sessions and caches. Default: ~/.local/share/warmturn.", "DIR"),
]
