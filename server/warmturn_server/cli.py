"""The server's options, and its wiring."""

import asyncio
import logging
import os
import shlex
from collections.abc import Callable
from contextlib import closing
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
from warmturn_server.store.opening import open_store
from warmturn_server.units import parse_duration, parse_lease, parse_message_size, parse_size

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


class DeviceChoice(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"

    @property
    def chosen(self) -> Device | None:
        return None if self is DeviceChoice.AUTO else Device(self)


def _option(name: str, help_text: str, **more: Any) -> Any:
    variable = "WARMTURN_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", help=help_text, envvar=variable, case_sensitive=False, **more)


def _size_option(name: str, help_text: str, parser: Callable[[str], int] = parse_size) -> Any:
    return _option(name, help_text, parser=parser, metavar="SIZE", show_default=False)


def _time_option(name: str, help_text: str, parser: Callable[[str], float] = parse_duration) -> Any:
    return _option(name, help_text, parser=parser, metavar="TIME", show_default=False)


def _path_option(name: str, help_text: str, metavar: str = "FILE") -> Any:
    return _option(name, help_text, parser=user_path, metavar=metavar)


ModelOption = Annotated[
    str, _option("model", "A Hub id or a folder: a checkpoint, a compiled model or an ONNX export.")
]
OnnxFileOption = Annotated[str | None, _option("onnx-file", "Which of the model's ONNX files to run.")]
ChatTemplateOption = Annotated[
    Path | None, _path_option("chat-template", "A Jinja file to use instead of the model's.")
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
    _path_option("data-dir", "Holds compiled models, sessions and caches. Default: ~/.local/share/warmturn.", "DIR"),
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
    kv_host_memory: Annotated[
        int | None, _size_option("kv-host-memory", "For evicted caches. Default: 4GiB on cuda, 0 on cpu.")
    ] = None,
    kv_disk: Annotated[int, _size_option("kv-disk", "For evicted caches; 0 saves none. Default: 8GiB.")] = 8 << 30,
    kv_dir: Annotated[Path | None, _path_option("kv-dir", "Holds them. Default: kv in --data-dir.", "DIR")] = None,
    no_prefix_sharing: Annotated[
        bool, _option("no-prefix-sharing", "Share cached tokens only between a session and its forks.")
    ] = False,
    store: Annotated[
        str | None, _option("store", "valkey://HOST:PORT or sqlite:FILE. Default: SQLite in --data-dir.", metavar="URL")
    ] = None,
    store_password: Annotated[
        str | None, _option("store-password", "If the URL has none. Prefer the variable.", metavar="TEXT")
    ] = None,
    store_wait: Annotated[
        float, _time_option("store-wait", "How long to wait for the store at start. Default: 0.")
    ] = 0,
    lease: Annotated[
        float, _time_option("lease", "How long a dead replica keeps a session busy. Default: 10s.", parse_lease)
    ] = 10,
    default_ttl: Annotated[float, _time_option("default-ttl", "For new sessions with no ttl. Default: forever.")] = 0,
    prefill_chunk: Annotated[
        int | None,
        _option("prefill-chunk", "Prompt tokens in one step. Default: 256; 2048 for our graphs on cuda.", min=1),
    ] = None,
    threads: ThreadsOption = None,
    data_dir: DataDirOption = None,
    skip_device_check: Annotated[bool, _option("skip-device-check", "Trust a GPU on a model's first run.")] = False,
    max_batch: Annotated[int, _option("max-batch", "Requests that run at once.", min=1)] = BatchLimits.max_batch,
    max_queue: Annotated[int, _option("max-queue", "Requests that may wait.", min=0)] = BatchLimits.max_queue,
    max_sessions: Annotated[int, _option("max-sessions", "Sessions in the store.", min=1)] = Limits.max_sessions,
    max_message_size: Annotated[
        int, _size_option("max-message-size", "Of one gRPC request. Default: 4MiB.", parse_message_size)
    ] = Limits.max_message_size,
    max_stop_strings: Annotated[int, _option("max-stop-strings", "In one Settings.", min=0)] = Limits.max_stop_strings,
    max_stop_length: Annotated[int, _option("max-stop-length", "In characters.", min=1)] = Limits.max_stop_length,
    max_bias_entries: Annotated[int, _option("max-bias-entries", "In one Settings.", min=0)] = Limits.max_bias_entries,
    max_grammar_size: Annotated[
        int, _size_option("max-grammar-size", "Of a schema, a regex, all choices or all tools. Default: 256KiB.")
    ] = Limits.max_grammar_size,
    max_import_size: Annotated[
        int, _size_option("max-import-size", "Of an imported transcript. Default: 64MiB.")
    ] = Limits.max_import_size,
) -> None:
    """Runs the server until SIGTERM or Ctrl-C."""
    address = Address.parse(listen, allow_unauthenticated=allow_unauthenticated)
    address.require_free()
    data_dir = _data_dir(data_dir)
    limits = Limits(
        max_message_size=max_message_size,
        max_sessions=max_sessions,
        max_stop_strings=max_stop_strings,
        max_stop_length=max_stop_length,
        max_bias_entries=max_bias_entries,
        max_grammar_size=max_grammar_size,
        max_import_size=max_import_size,
    )
    with closing(open_store(store, data_dir, password=store_password, wait_seconds=store_wait)) as sessions:
        loader = ModelLoader(ModelOptions(model, data_dir, device.chosen, precision, threads, onnx_file, chat_template))
        served = loader.load(kv_cache, kv_dtype, kv_memory, skip_device_check=skip_device_check)
        tiers = served.open_tiers(kv_host_memory, kv_disk, kv_dir or data_dir / "kv")
        batch_limits = BatchLimits(prefill_chunk or served.usual_prefill_chunk, max_batch, max_queue)
        options = server.ServerOptions(address, limits, batch_limits, lease, default_ttl, not no_prefix_sharing)
        asyncio.run(server.serve(served, sessions, tiers, options))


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
