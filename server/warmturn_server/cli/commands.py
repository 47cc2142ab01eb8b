"""The `serve`, `compile` and `check` commands: their options, and how they wire the server together."""

import asyncio
import logging
import re
import shlex
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from warmturn._command import new_app
from warmturn_server.cli import check_gpu, migrate, models
from warmturn_server.cli.options import (
    DEFAULT_MODEL,
    AdapterOption,
    ChatTemplateOption,
    DataDirOption,
    DeviceChoice,
    DeviceOption,
    GgufFileOption,
    ModelOption,
    OnnxFileOption,
    PrecisionOption,
    RevisionOption,
    ThreadsOption,
    data_dir_or_default,
    model_choice,
    named_sources,
    option,
    parse_kv_memory,
    parse_message_size,
    parse_wait,
    path_option,
    size_option,
    sources_option,
    time_option,
)
from warmturn_server.engine.scheduler import BatchLimits
from warmturn_server.frontend import server
from warmturn_server.frontend.address import Address
from warmturn_server.frontend.grpc.health_service import health_port
from warmturn_server.frontend.http.origins import BrowserPolicy
from warmturn_server.frontend.operations import Operations
from warmturn_server.frontend.tenant_limiter import TenantLimiter
from warmturn_server.frontend.tls import watch_certificate
from warmturn_server.generation.limits import ROOM_FOR_IMAGES, Limits
from warmturn_server.generation.model_defaults import read_overrides
from warmturn_server.models.compiled_model import FloatType, Layout
from warmturn_server.models.compiler import output
from warmturn_server.models.files import user_path
from warmturn_server.models.sources import ModelChoice
from warmturn_server.sessions.store.opening import open_store
from warmturn_server.startup.device_check import FULL_LENGTHS
from warmturn_server.startup.engine_process import EngineSetup, fork_engine
from warmturn_server.startup.kernel_choice import KernelWish
from warmturn_server.startup.kv_budgets import KvMemory, TierOptions
from warmturn_server.startup.loading import EngineOptions, ModelLoader, ModelOptions, compile_into
from warmturn_server.telemetry.logs import LogFormat, start_logging

log = logging.getLogger(__name__)

_LENGTHS = ",".join(map(str, FULL_LENGTHS))

app = new_app("Serves language models as stateful chat sessions over gRPC.")
app.add_typer(models.app, name="models")
app.command("check-gpu")(check_gpu.check_gpu)
app.command()(migrate.migrate)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"warmturn-server {version('warmturn')}")
        raise typer.Exit


@app.callback()
def start(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Starts the log, before any command."""
    start_logging(LogFormat.TEXT)


@app.command()
def serve(
    model: Annotated[
        list[str] | None,
        sources_option(
            "model",
            f"A Hub id, a folder or a GGUF file. Repeat it for more. Default: the adapter's base, or {DEFAULT_MODEL}.",
        ),
    ] = None,
    gguf_file: GgufFileOption = None,
    revision: RevisionOption = None,
    adapter: Annotated[
        list[str] | None,
        sources_option("adapter", "A PEFT LoRA adapter. Requests choose among named ones; an unnamed one is merged."),
    ] = None,
    adapter_dir: Annotated[
        Path | None, path_option("adapter-dir", "A folder of adapters, which may change while the server runs.", "DIR")
    ] = None,
    adapter_ranks: Annotated[
        int, option("adapter-ranks", "The sum of the ranks of the adapters that are in memory.", min=1, max=65_536)
    ] = 256,
    onnx_file: OnnxFileOption = None,
    chat_template: ChatTemplateOption = None,
    max_context: Annotated[
        int | None, option("max-context", "Tokens in a prompt and its reply. Default: the model's context.", min=2)
    ] = None,
    default_sampling: Annotated[
        str,
        option("default-sampling", 'Overrides the model\'s settings, as in {"temperature": 0.6}.', metavar="JSON"),
    ] = "",
    listen: Annotated[str, option("listen", "HOST:PORT. Port 0 takes a free one.")] = "127.0.0.1:50051",
    http_listen: Annotated[
        str | None, option("http-listen", "HOST:PORT for OpenAI's and Anthropic's APIs. Default: off.")
    ] = None,
    http_origins: Annotated[
        str, option("http-origins", "Web pages that may call it, with commas between.", metavar="URLS")
    ] = "",
    allow_unauthenticated: Annotated[
        bool,
        option("allow-unauthenticated", "Listen beyond loopback with no keys, so that any caller has every session."),
    ] = False,
    api_keys: Annotated[Path | None, path_option("api-keys", "A TOML file of tenants, with keys and quotas.")] = None,
    tls_cert: Annotated[Path | None, path_option("tls-cert", "A PEM certificate chain. Turns TLS on.")] = None,
    tls_key: Annotated[Path | None, path_option("tls-key", "The private key of --tls-cert.")] = None,
    tls_client_ca: Annotated[
        Path | None, path_option("tls-client-ca", "Demands client certificates from this CA.")
    ] = None,
    health_listen: Annotated[str | None, option("health-listen", "HOST:PORT for plaintext gRPC health alone.")] = None,
    metrics_listen: Annotated[str | None, option("metrics-listen", "HOST:PORT for /metrics and /ready.")] = None,
    log_format: Annotated[
        LogFormat, option("log-format", "text, or json, which also has a line for each call.")
    ] = LogFormat.TEXT,
    otlp_endpoint: Annotated[
        str | None, option("otlp-endpoint", "Sends traces here, over gRPC.", metavar="URL")
    ] = None,
    drain: Annotated[
        float, time_option("drain", "For open calls and detached turns to finish at a shutdown. Default: 10s.")
    ] = 10,
    stuck_after: Annotated[
        float, time_option("stuck-after", "A longer step fails liveness. Default: 5m.", parse_wait)
    ] = 300,
    device: DeviceOption = DeviceChoice.AUTO,
    precision: PrecisionOption = None,
    kv_cache: Annotated[
        Layout | None, option("kv-cache", "The KV layout. Default: paged, or dense without our C library.")
    ] = None,
    kv_memory: Annotated[
        KvMemory | None,
        size_option(
            "kv-memory",
            "For KV caches on the device: a size, or a share such as 80%. Default: what a GPU has free; 2GiB on cpu.",
            parse_kv_memory,
        ),
    ] = None,
    kv_dtype: Annotated[
        FloatType | None,
        option(
            "kv-dtype",
            "The KV cache's float type. Default: 16 bits, or fp32 on cpu if the weights or a dense layout are.",
        ),
    ] = None,
    kv_host_memory: Annotated[
        int | None,
        size_option("kv-host-memory", "Host memory for evicted caches. Default: as --kv-memory on cuda, 0 on cpu."),
    ] = None,
    kv_disk: Annotated[int, size_option("kv-disk", "Disk for evicted caches; 0 saves none. Default: 8GiB.")] = 8 << 30,
    kv_dir: Annotated[
        Path | None, path_option("kv-dir", "The folder of --kv-disk. Default: kv in --data-dir.", "DIR")
    ] = None,
    kv_disk_sessionless: Annotated[
        bool, option("kv-disk-sessionless", "Also save the caches of calls without a session, with their tokens.")
    ] = False,
    kv_shared: Annotated[
        str | None, option("kv-shared", "Caches for all replicas: s3://, gs://, az:// or file://.", metavar="URL")
    ] = None,
    kv_shared_size: Annotated[int, size_option("kv-shared-size", "The budget of --kv-shared. Default: 100GiB.")] = 100
    << 30,
    no_prefix_sharing: Annotated[
        bool, option("no-prefix-sharing", "Share cached tokens only between a session and its forks.")
    ] = False,
    store: Annotated[
        str | None,
        option("store", "postgresql://, valkey:// or sqlite:FILE. Default: SQLite in --data-dir.", metavar="URL"),
    ] = None,
    store_password: Annotated[
        str | None, option("store-password", "For a --store URL that has none. Prefer the variable.", metavar="TEXT")
    ] = None,
    store_wait: Annotated[float, time_option("store-wait", "How long to wait for the store at start. Default: 0.")] = 0,
    allow_data_loss: migrate.AllowDataLossOption = False,
    lease: Annotated[
        float, time_option("lease", "How long a dead replica keeps a session busy. Default: 10s.", parse_wait)
    ] = 10,
    default_ttl: Annotated[float, time_option("default-ttl", "For new sessions with no ttl. Default: forever.")] = 0,
    response_ttl: Annotated[
        float, time_option("response-ttl", "For a chain of stored responses; 0 is forever. Default: 30d.")
    ] = 30 * 86400,
    prefill_chunk: Annotated[
        int | None,
        option(
            "prefill-chunk", "Prompt tokens in one step. Default: 256, or 2048 on cuda; fewer beside replies.", min=1
        ),
    ] = None,
    threads: ThreadsOption = None,
    data_dir: DataDirOption = None,
    skip_device_check: Annotated[bool, option("skip-device-check", "Trust a GPU on a model's first run.")] = False,
    speculate: Annotated[
        int | None,
        option(
            "speculate", "The most draft tokens of a reply in a step. 0 turns drafting off. Default: 15.", min=0, max=23
        ),
    ] = None,
    draft_model: Annotated[
        str | None,
        option("draft-model", "A small model of the same vocabulary, an EAGLE-3 head or a Gemma 4 assistant."),
    ] = None,
    draft_gguf_file: Annotated[str | None, option("draft-gguf-file", "As --gguf-file, for the draft model.")] = None,
    draft_revision: Annotated[str | None, option("draft-revision", "As --revision, for the draft model.")] = None,
    cuda_graphs: Annotated[
        bool | None,
        option("cuda-graphs/--no-cuda-graphs", "Replay steps as CUDA graphs. Default: if they pass the check."),
    ] = None,
    kernels: Annotated[
        KernelWish,
        option("kernels", "Whose kernels a GPU runs: our own, ONNX Runtime's, or whichever are right and faster."),
    ] = KernelWish.AUTO,
    max_batch: Annotated[
        int | None, option("max-batch", "Requests that run at once. Default: 64, or up to 256 on a GPU.", min=1)
    ] = None,
    max_queue: Annotated[int, option("max-queue", "Requests that may wait.", min=0)] = BatchLimits.max_queue,
    max_sessions: Annotated[int, option("max-sessions", "Sessions in the store.", min=1)] = Limits.max_sessions,
    max_message_size: Annotated[
        int | None,
        size_option(
            "max-message-size", "The largest request. Default: 4MiB, or 32MiB with images.", parse_message_size
        ),
    ] = None,
    max_stop_strings: Annotated[
        int, option("max-stop-strings", "Stop strings in one request.", min=0)
    ] = Limits.max_stop_strings,
    max_stop_length: Annotated[
        int, option("max-stop-length", "Characters in a stop string.", min=1)
    ] = Limits.max_stop_length,
    max_bias_entries: Annotated[
        int, option("max-bias-entries", "Token biases in one request.", min=0)
    ] = Limits.max_bias_entries,
    max_grammar_size: Annotated[
        int, size_option("max-grammar-size", "The largest schema, regex, or set of choices or tools. Default: 256KiB.")
    ] = Limits.max_grammar_size,
    max_session_size: Annotated[
        int, size_option("max-session-size", "The largest session in the store. Default: 256MiB.")
    ] = Limits.max_session_size,
    max_import_size: Annotated[
        int | None, size_option("max-import-size", "The largest imported transcript. Default: whatever can be stored.")
    ] = None,
    max_bytes_in_flight: Annotated[
        int, size_option("max-bytes-in-flight", "Open requests and unread responses, of all tenants. Default: 64MiB.")
    ] = Limits.max_bytes_in_flight,
) -> None:
    """Runs the server until SIGTERM or Ctrl-C."""
    start_logging(log_format)
    if (draft_gguf_file or draft_revision) and not draft_model:
        raise typer.BadParameter("--draft-gguf-file and --draft-revision need --draft-model")
    may_be_public = bool(allow_unauthenticated or api_keys or tls_client_ca)
    address, http_address = Address.parse(listen, allow_unauthenticated=may_be_public), None
    address.require_free()
    if http_listen:
        http_address = Address.parse(http_listen, allow_unauthenticated=may_be_public, flag="--http-listen")
        http_address.require_free()
    browsers = BrowserPolicy.parse(http_origins, has_keys=bool(api_keys), is_local_only=not may_be_public)
    limiter, tls = TenantLimiter(api_keys), watch_certificate(tls_cert, tls_key, tls_client_ca)
    if api_keys and not tls and not (address.is_loopback and (http_address or address).is_loopback):
        log.warning("without --tls-cert, API keys and prompts cross the network unencrypted")
    data_dir = data_dir_or_default(data_dir)
    limits = Limits(
        max_message_size=max_message_size or Limits.max_message_size,
        room_for_images=0 if max_message_size else ROOM_FOR_IMAGES,
        max_sessions=max_sessions,
        max_stop_strings=max_stop_strings,
        max_stop_length=max_stop_length,
        max_bias_entries=max_bias_entries,
        max_grammar_size=max_grammar_size,
        # Whoever allows larger imports means to store them.
        max_session_size=max(max_session_size, max_import_size or 0),
        max_import_size=max_import_size,
        max_bytes_in_flight=max_bytes_in_flight,
        max_sessions_of=lambda name: limiter.tenant(name).max_sessions,
        max_stored_bytes_of=lambda name: limiter.tenant(name).max_stored_bytes,
        models_of=lambda name: limiter.tenant(name).models,
    )
    sources, adapters = named_sources(model, "WARMTURN_MODEL"), named_sources(adapter, "WARMTURN_ADAPTER")
    if len(by_name := dict(adapters)) < len(adapters):
        raise typer.BadParameter("--adapter is given more than once with one name, or with none")
    merged = by_name.pop("", None)
    if (by_name or adapter_dir) and not (sources or merged):
        raise typer.BadParameter("named adapters need --model, for their base")
    (name, source), others = sources[0] if sources else ("", None), sources[1:]
    choice = model_choice(source, onnx_file, gguf_file, revision, merged)
    defaults = read_overrides(default_sampling) if default_sampling else None
    first = ModelOptions(
        choice, data_dir, device.chosen, precision, threads, chat_template, max_context, defaults, name
    )
    setup = EngineSetup(
        [first, *(replace(first, choice=ModelChoice(source), name=name) for name, source in others)],
        EngineOptions(
            layout=kv_cache,
            kv_type=kv_dtype,
            kv_memory=kv_memory or KvMemory(),
            cuda_graphs=cuda_graphs,
            skip_device_check=skip_device_check,
            prefill_chunk=prefill_chunk,
            max_batch=max_batch,
            max_queue=max_queue,
            max_draft=speculate,
            kernels=kernels,
            adapter_ranks=adapter_ranks if by_name or adapter_dir else 0,
            draft=model_choice(draft_model, None, draft_gguf_file, draft_revision, None) if draft_model else None,
        ),
        TierOptions(kv_host_memory, kv_disk, kv_dir or data_dir / "kv", kv_disk_sessionless, kv_shared, kv_shared_size),
        by_name,
        adapter_dir,
    )
    options = server.ServerOptions(
        address=address,
        http_address=http_address,
        browsers=browsers,
        tls=tls,
        limiter=limiter,
        limits=limits,
        lease_seconds=lease,
        default_ttl_seconds=default_ttl,
        response_ttl_seconds=response_ttl,
        drain_seconds=drain,
        shares_prefixes=not no_prefix_sharing,
    )
    with (
        fork_engine(len(setup.models)) as process,
        health_port(health_listen, (operations := Operations(stuck_after, otlp_endpoint)).health),
        operations.metrics_port(metrics_listen),
        closing(
            open_store(
                store,
                data_dir,
                password=store_password,
                wait_seconds=store_wait,
                allows_data_loss=allow_data_loss,
                migrates=False,
            )
        ) as sessions,
    ):
        asyncio.run(server.serve(process, setup, sessions, operations, options))


@app.command("compile")
def compile_model(
    folder: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="The folder to write.", envvar="WARMTURN_OUTPUT", parser=user_path, metavar="DIR"
        ),
    ],
    model: ModelOption = None,
    gguf_file: GgufFileOption = None,
    revision: RevisionOption = None,
    adapter: AdapterOption = None,
    chat_template: ChatTemplateOption = None,
    device: DeviceOption = DeviceChoice.AUTO,
    precision: PrecisionOption = None,
    data_dir: DataDirOption = None,
) -> None:
    """Writes a folder that `serve --model` loads offline. --device cuda needs no GPU here."""
    output.check_usable(folder)
    choice = model_choice(model, None, gguf_file, revision, adapter)
    options = ModelOptions(choice, data_dir_or_default(data_dir), device.chosen, precision, chat_template=chat_template)
    target, size = compile_into(options, folder)
    typer.echo(f"Wrote {size / 1e6:,.1f} MB, in {target.precision} for {target.device}. To serve it:")
    typer.echo(f"warmturn-server serve --model {shlex.quote(str(folder))}")


@app.command()
def check(
    model: ModelOption = None,
    gguf_file: GgufFileOption = None,
    revision: RevisionOption = None,
    adapter: AdapterOption = None,
    onnx_file: OnnxFileOption = None,
    device: DeviceOption = DeviceChoice.AUTO,
    precision: PrecisionOption = None,
    threads: ThreadsOption = None,
    data_dir: DataDirOption = None,
    lengths: Annotated[str, typer.Option(help="The tokens of each sequence in the batch, with commas.")] = _LENGTHS,
) -> None:
    """Compares the device's logits with fp32 on the CPU, in both KV layouts. Exits 1 on a mismatch."""
    if not re.fullmatch(r"[1-9][0-9]*(, *[1-9][0-9]*){0,63}", lengths):
        raise typer.BadParameter("must be up to 64 positive numbers, such as 2700,600", param_hint="--lengths")
    choice = model_choice(model, onnx_file, gguf_file, revision, adapter)
    loader = ModelLoader(ModelOptions(choice, data_dir_or_default(data_dir), device.chosen, precision, threads))
    comparisons = loader.check([int(length) for length in lengths.split(",")])
    typer.echo(f"{loader.target.precision} on {loader.target.device}, against {loader.reference} on cpu")
    for comparison in comparisons:
        typer.echo(comparison)
    raise typer.Exit(0 if all(comparison.passed for comparison in comparisons) else 1)
