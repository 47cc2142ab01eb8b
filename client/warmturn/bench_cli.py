"""The `warmturn bench` command: its options, its table and its chart."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import StrEnum
from html import escape
from pathlib import Path
from typing import Annotated

import typer

from warmturn import bench, terminal
from warmturn._command import Address, connect, credentials, fail
from warmturn._link import DEFAULT_ADDRESS

Summaries = Mapping[str, Mapping[str, float | None]]  # by server

_CHARTED = {
    "tokens_per_second": "Tokens a second (more is better)",
    "first_token_ms_median": "First token in ms, median",
    "first_token_ms_p99": "First token in ms, 99th percentile",
    "per_token_ms_median": "Each later token in ms, median",
    "per_token_ms_p99": "Each later token in ms, 99th percentile",
}
_COLOURS = "#2b6cb0", "#dd6b20", "#38a169", "#718096"
_LINE_PIXELS, _BAR_PIXELS, _BAR_CHARACTERS = 18, 360, 30


class WorkloadName(StrEnum):
    CHAT = "chat"
    AGENT = "agent"


def run_bench(
    context: typer.Context,
    address: Address = DEFAULT_ADDRESS,
    url: Annotated[
        list[str] | None,
        typer.Option(
            help="An OpenAI-compatible base URL to load in place of gRPC, or after it with --address. Repeatable."
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The model to ask a URL for. Default: the first that it lists.")
    ] = None,
    workload: Annotated[
        WorkloadName, typer.Option(help="Short chats, or coding agents whose context grows to 80,000 tokens.")
    ] = WorkloadName.CHAT,
    sessions: Annotated[int | None, typer.Option(min=1, help="Conversations in all.")] = None,
    turns: Annotated[int | None, typer.Option(min=1, help="In each.")] = None,
    concurrency: Annotated[int | None, typer.Option(min=1, help="Conversations at once.")] = None,
    system_words: Annotated[
        int | None, typer.Option(min=0, max=10**6, help="In the system prompt, which all share.")
    ] = None,
    prompt_words: Annotated[int | None, typer.Option(min=1, max=10**6, help="In each message.")] = None,
    reply_tokens: Annotated[int | None, typer.Option(min=1, help="In each reply.")] = None,
    pause_seconds: Annotated[float | None, typer.Option(min=0, max=3600, help="Between turns.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Draw the results in this SVG file.", dir_okay=False)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Loads servers in turn with multi-turn conversations, and reports their speed. Exits 1 if any conversation fails.

    The sizes default to the workload's. A URL gets the key in WARMTURN_BENCH_API_KEY.
    """
    sizes = {name: value for name, value in context.params.items() if name in bench.Workload.__annotations__}
    chosen = replace(bench.WORKLOADS[workload], **{name: value for name, value in sizes.items() if value is not None})
    servers: list[bench.Grpc | bench.OpenAi] = [
        bench.OpenAi(own, model, os.environ.get("WARMTURN_BENCH_API_KEY")) for own in dict.fromkeys(url or ())
    ]
    if not servers or getattr(context.get_parameter_source("address"), "name", "") == "COMMANDLINE":
        servers.insert(0, bench.Grpc(address, credentials()))
    with connect(address):  # for its handling of errors
        try:
            for server in servers:  # so that a wrong address shows before a long run
                bench.run(server, replace(chosen, sessions=0))
            results = {server.name: bench.run(server, chosen) for server in servers}
        except bench.BenchError as error:
            fail(str(error))
        summaries = {name: own.summary() for name, own in results.items()}
        as_data = summaries if len(servers) > 1 else summaries[servers[0].name]
        terminal.write((json.dumps(as_data) if as_json else "\n".join(_as_text(summaries))) + "\n")
    if chart:
        try:
            chart.write_text(_as_svg(summaries), encoding="utf-8")
        except OSError as error:
            fail(f"cannot write {chart}: {error.strerror}")
    for own in results.values():
        if own.failures:
            fail(f"{len(own.failures)} of {chosen.sessions} sessions failed. The first: {own.failures[0]}")


def _as_text(summaries: Summaries) -> Iterator[str]:
    """Yields a table, and for several servers a chart of bars."""
    width = max(map(len, summaries)) + 2
    if len(summaries) > 1:
        yield " " * 26 + "".join(f"{name:{width}}" for name in summaries).rstrip()
    for key in next(iter(summaries.values())):
        cells = ["" if (value := own[key]) is None else f"{round(value, 2):g}" for own in summaries.values()]
        if any(cells):
            yield f"{key.replace('_', ' '):26}" + "".join(f"{cell:{width}}" for cell in cells).rstrip()
    for title, bars in _bars(summaries) if len(summaries) > 1 else ():
        yield f"\n{title}"
        yield from (
            f"  {name:{width}}{'#' * round(share * _BAR_CHARACTERS)} {value:,.1f}" for name, value, share in bars
        )


def _as_svg(summaries: Summaries) -> str:
    lines: list[str] = []
    for title, bars in _bars(summaries):
        lines.append(f'<text x="10" font-weight="bold">{title}</text>')
        for index, (name, value, share) in enumerate(bars):
            length, colour = round(share * _BAR_PIXELS), _COLOURS[index % len(_COLOURS)]
            bar = f'<rect x="10" y="-12" width="{length}" height="14" fill="{colour}"/>'
            lines.append(f'{bar}<text x="{16 + length}">{value:,.1f}, {escape(name)}</text>')
        lines.append("")
    placed = (f'<g transform="translate(0 {_LINE_PIXELS * row})">{line}</g>' for row, line in enumerate(lines, 1))
    size = f'width="{_BAR_PIXELS + 320}" height="{_LINE_PIXELS * len(lines)}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([start, '<rect width="100%" height="100%" fill="white"/>', *placed, "</svg>\n"])


def _bars(summaries: Summaries) -> Iterator[tuple[str, list[tuple[str, float, float]]]]:
    """Yields each chart's title, and each server's name, value and share of the largest value."""
    for key, title in _CHARTED.items():
        values = {name: own[key] or 0 for name, own in summaries.items()}
        if largest := max(values.values()):
            yield title, [(name, value, value / largest) for name, value in values.items()]
