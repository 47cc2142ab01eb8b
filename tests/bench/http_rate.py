"""Eight streams over HTTP beside the same over gRPC, on one server, taking turns."""

import http.client
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from urllib.parse import urlsplit

from tests.bench.speed import race
from tests.support.server import HTTP, Server

FLOOR = 0.9
NUM_TOKENS = 128
SETTINGS = {"temperature": 0, "ignore_eos": True}


def post(server, path, **request):
    """Returns a stream's last event, having parsed them all."""
    with closing(http.client.HTTPConnection(urlsplit(server.base_url).netloc, timeout=900)) as connection:
        connection.request("POST", f"/v1/{path}", json.dumps({"model": "m", "stream": True, **SETTINGS, **request}))
        return [json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {")][-1]


def grpc_chat(server, messages):
    return len(server.client.chat(messages, max_tokens=NUM_TOKENS, **SETTINGS).result().ids)


def http_chat(server, messages):
    options = {"max_tokens": NUM_TOKENS, "stream_options": {"include_usage": True}}
    return post(server, "chat/completions", messages=messages, **options)["usage"]["completion_tokens"]


def http_response(server, messages):
    return post(server, "responses", input=messages, max_output_tokens=NUM_TOKENS)["response"]["usage"]["output_tokens"]


def eight(stream, _):
    chats = [[{"role": "user", "content": f"Tell a long story about the number {number}."}] for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        start = time.perf_counter()
        if (counts := list(pool.map(stream, chats))) != [NUM_TOKENS] * 8:
            raise RuntimeError(f"a reply had the wrong length: {counts}")
        return {"rate": 8 * NUM_TOKENS / (time.perf_counter() - start)}


def measure(checkpoint, scratch, options):
    """Prints a table, and returns whether HTTP keeps the floor's share of gRPC's rate."""
    streams = {"gRPC Chat": grpc_chat, "Chat Completions": http_chat, "Responses, stored": http_response}
    with Server(checkpoint, scratch, "--threads", options.threads, *HTTP) as server:
        field = {name: partial(stream, server) for name, stream in streams.items()}
        race(eight, field, 1)  # so that all find the prompts cached
        samples = race(eight, field, 3 * options.rounds, drops_slow=False)["rate"]
    print(f"\n| Eight streams | Tokens a second | Share of gRPC's, round by round (floor {FLOOR}) |\n|---|---|---|")
    shares = []
    for name, rates in samples.items():
        by_round = [own / other for own, other in zip(rates, samples["gRPC Chat"], strict=True)]
        shares.append(statistics.median(by_round))
        print(
            f"| {name} | {statistics.median(rates):.0f} | {shares[-1]:.2f} ({min(by_round):.2f}-{max(by_round):.2f}) |"
        )
    return min(shares) >= FLOOR
