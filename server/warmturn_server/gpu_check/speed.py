"""Tokens a second through a server with default options, as a client counts them."""

from dataclasses import replace

from warmturn import Client, bench
from warmturn_server.gpu_check.processes import serving
from warmturn_server.gpu_check.report import CheckFailedError, Report

_TOKENS = 128  # in and out


def measure(report: Report, name: str, *options: object, is_quick: bool) -> None:
    """Starts a server, and reports its rates for several numbers of streams, and for prompts alone."""
    with serving("--kv-disk", 0, *options) as address:
        with Client(address) as client:
            tokens_per_word = len(client.tokenize(bench.text_of(1000))) / 1000

        def rate(streams: int, prompt_tokens: int, reply_tokens: int) -> str:
            words = round(prompt_tokens / tokens_per_word)
            workload = bench.Workload(2 * streams, 1, streams, 0, words, reply_tokens)
            if is_quick:
                workload = replace(workload, sessions=2, reply_tokens=min(4, reply_tokens))
            if (results := bench.run(bench.Grpc(address, {}), workload)).failures:
                raise CheckFailedError(results.failures[0])
            counted = results.counts["prompt" if reply_tokens == 1 else "generated"]
            return f"{counted / results.seconds:,.0f} tokens a second"

        for streams in (1, 64, 256):
            report.step(f"{name}: {streams} at once, {_TOKENS} tokens in and out", rate, streams, _TOKENS, _TOKENS)
        report.step(f"{name}: prompts of 2,048", rate, 8, 2048, 1)
