"""The server's options, and its wiring."""

import asyncio
import logging
import os
import re
import shlex
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from warmturn_server.api import server
from warmturn_server.api.address import Address
from warmturn_server.compiled_model import Device, FloatType, Layout, Precision
from warmturn_server.compiler import output
from warmturn_server.engine.scheduler import BatchLimits
from warmturn_server.loading import ModelLoader, ModelOptions
from warmturn_server.model_files import user_path
from warmturn_server.sessions.limits import Limits

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


class DeviceChoice(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"

    @property
    def chosen(self) -> Device | None:
        return None if self is DeviceChoice.AUTO else Device(self)


def parse_size(text: str | int) -> int:
    """Reads 2GiB, 2Gi, 500MB, 1.5g or a count of bytes. Units with an i are powers of 1,024."""
    match = _SIZE.fullmatch(str(text).strip())
    if not match:
        raise typer.BadParameter(f"{text!r} is not a size such as 512MiB or 2GiB")
    power = " kmgt".index(match[2].lower()) if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def _message_size(text: str | int) -> int:
    if not 1024 <= (size := parse_size(text)) < 1 << 31:
        raise typer.BadParameter("must be at least 1KiB and under 2GiB")
    return size


def _option(name: str, help_text: str, **more: Any) -> Any:
    variable = "WARMTURN_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", help=help_text, envvar=variable, case_sensitive=False, **more)


def _size_option(name: str, help_text: str, parser: Callable[[str], int] = parse_size) -> Any:
    return _option(name, help_text, parser=parser, metavar="SIZE", show_default=False)


ModelOption = Annotated[
    str, _option("model", "A Hub id or a folder: a checkpoint, a compiled model or an ONNX export.")
]
OnnxFileOption = Annotated[str | None, _option("onnx-file", "Which of the model's ONNX files to run.")]
ChatTemplateOption = Annotated[
    Path | None,
    _option("chat-template", "A Jinja file to use instead of the model's.", parser=user_path, metavar="FILE"),
]
DeviceOption = Annotated[DeviceChoice, _option("device", "auto takes a working GPU, else the CPU.")]
PrecisionOption = Annotated[
    Precision | None,
    _option("precision", "Default: int8 on cpu; on cuda, bf16 if checkpoint and card have it, else fp16."),
]
ThreadsOption = Annotated[
    int | None, _option("threads", "CPU threads. Default: one per physical core.", min=1, max=1024)
]
DataDirOption = Annotated[
    Path | None,
    _option("data-dir", "Holds compiled models. Default: ~/.local/share/warmturn.", parser=user_path, metavar="DIR"),
]


@app.callback()
def start_logging() -> None:
    """Serves a language model as stateful chat sessions over gRPC."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S")
    logging.getLogger("warmturn_server").setLevel(logging.INFO)


@app.command()
def serve(
    model: ModelOption = DEFAULT_MODEL,
    onnx_file: OnnxFileOption = None,
    chat_template: ChatTemplateOption = None,
    listen: Annotated[str, _option("listen", "HOST:PORT. Port 0 takes a free one.")] = "127.0.0.1:50051",
    allow_unauthenticated: Annotated[
        bool, _option("allow-unauthenticated", "Permit --listen beyond loopback.")
    ] = False,
    device: DeviceOption = DeviceChoice.AUTO,
    precision: PrecisionOption = None,
    kv_cache: Annotated[
        Layout | None, _option("kv-cache", "Default: paged, or dense without the CPU operator.")
    ] = None,
    kv_memory: Annotated[int, _size_option("kv-memory", "Hard budget for all KV caches. Default: 2GiB.")] = 2 << 30,
    kv_dtype: Annotated[
        FloatType | None, _option("kv-dtype", "Default: fp16 for paged int8, else as computed.")
    ] = None,
    prefill_chunk: Annotated[
        int | None,
        _option("prefill-chunk", "Prompt tokens in one step. Default: 256; 2048 for our graphs on cuda.", min=1),
    ] = None,
    threads: ThreadsOption = None,
    data_dir: DataDirOption = None,
    skip_device_check: Annotated[bool, _option("skip-device-check", "Trust a GPU on a model's first run.")] = False,
    max_batch: Annotated[int, _option("max-batch", "Requests that run at once.", min=1)] = BatchLimits.max_batch,
    max_queue: Annotated[int, _option("max-queue", "Requests that may wait.", min=0)] = BatchLimits.max_queue,
    max_sessions: Annotated[int, _option("max-sessions", "Sessions held at once.", min=1)] = Limits.max_sessions,
    max_message_size: Annotated[
        int, _size_option("max-message-size", "Of one gRPC request. Default: 4MiB.", _message_size)
    ] = Limits.max_message_size,
    max_stop_strings: Annotated[int, _option("max-stop-strings", "In one Settings.", min=0)] = Limits.max_stop_strings,
    max_stop_length: Annotated[int, _option("max-stop-length", "In characters.", min=1)] = Limits.max_stop_length,
    max_bias_entries: Annotated[int, _option("max-bias-entries", "In one Settings.", min=0)] = Limits.max_bias_entries,
    max_grammar_size: Annotated[
        int, _size_option("max-grammar-size", "Of a schema, a regex, all choices or all tools. Default: 256KiB.")
    ] = Limits.max_grammar_size,
) -> None:
    """Runs the server until SIGTERM or Ctrl-C."""
    address = Address.parse(listen, allow_unauthenticated=allow_unauthenticated)
    address.require_free()
    options = ModelOptions(model, _data_dir(data_dir), device.chosen, precision, threads, onnx_file, chat_template)
    served = ModelLoader(options).load(kv_cache, kv_dtype, kv_memory, skip_device_check=skip_device_check)
    limits = Limits(
        max_message_size, max_sessions, max_stop_strings, max_stop_length, max_bias_entries, max_grammar_size
    )
    batch_limits = BatchLimits(prefill_chunk or served.usual_prefill_chunk, max_batch, max_queue)
    asyncio.run(server.serve(served, address, limits, batch_limits))


@app.command("compile")
def compile_model(
    folder: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="The folder to write.", envvar="WARMTURN_OUTPUT", parser=user_path, metavar="DIR"
        ),
    ],
    model: ModelOption = DEFAULT_MODEL,
    chat_template: ChatTemplateOption = None,
    device: DeviceOption = DeviceChoice.AUTO,
    precision: PrecisionOption = None,
    data_dir: DataDirOption = None,
) -> None:
    """Writes a folder that `serve --model` loads offline. --device cuda needs no GPU here."""
    output.check_usable(folder)
    options = ModelOptions(model, _data_dir(data_dir), device.chosen, precision, chat_template=chat_template)
    loader = ModelLoader(options, runs_here=False)
    size = loader.compile_into(folder)
    typer.echo(f"Wrote {size / 1e6:,.1f} MB, in {loader.target.precision} for {loader.target.device}. To serve it:")
    typer.echo(f"warmturn-server serve --model {shlex.quote(str(folder))}")


@app.command()
def check(
    model: ModelOption = DEFAULT_MODEL,
    onnx_file: OnnxFileOption = None,
    device: DeviceOption = DeviceChoice.AUTO,
    precision: PrecisionOption = None,
    threads: ThreadsOption = None,
    data_dir: DataDirOption = None,
) -> None:
    """Compares the device's logits with fp32 on the CPU, in both KV layouts. Exits 1 on a mismatch."""
    loader = ModelLoader(ModelOptions(model, _data_dir(data_dir), device.chosen, precision, threads, onnx_file))
    comparisons = loader.check()
    typer.echo(f"{loader.target.precision} on {loader.target.device}, against {loader.reference} on cpu")
    for comparison in comparisons:
        typer.echo(comparison)
    raise typer.Exit(0 if all(comparison.passed for comparison in comparisons) else 1)


def _data_dir(chosen: Path | None) -> Path:
    return chosen or user_path(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "warmturn"
