"""Time and memory at ten times the usual history and session count, on a random model with a long context."""

import statistics

from tests.support.models import letters_only, write_tiny_model
from tests.support.processes import resident_mb
from tests.support.server import Server

SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
KV_BYTES_PER_TOKEN = 4 * 2 * 2 * 64 * 2


def costs(model, scratch, threads, num_sessions, length):
    """Milliseconds for a token and for a turn's first, and the bytes of memory for each cached token."""
    with Server(model, scratch, "--threads", threads, "--no-prefix-sharing") as server:
        client = server.client
        client.create_session(system_prompt="x" * 600).generate("Hi", **letters_only(9)).result()
        before = 1e6 * resident_mb(server)
        sessions = [client.create_session(system_prompt="x" * length) for _ in range(num_sessions)]
        memory = (1e6 * resident_mb(server) - before) / (num_sessions * length)
        finishes = [session.generate("Hi", **letters_only(32)).result().finish for session in (sessions * 9)[:9]]
    per_token = statistics.median(1e3 / finish.tokens_per_second for finish in finishes)
    return per_token, statistics.median(1e3 * (f.timings.queue + f.timings.prefill) for f in finishes), memory


def measure(checkpoint, scratch, options):
    model, rows = write_tiny_model(scratch / f"long-{checkpoint.name}", **SHAPE), {}
    print(
        f"\n| Sessions | History | ms a token | To the first | Bytes a token of {KV_BYTES_PER_TOKEN} |\n{'|---' * 5}|"
    )
    for size in [(32, 2000), (320, 2000), (4, 20_000)]:
        rows[size] = per_token, first, memory = costs(model, scratch, options.threads, *size)
        print(f"| {size[0]} | {size[1]} | {per_token:.2f} | {first:.1f} | {memory:.0f} |", flush=True)
    usual, crowded, long = rows.values()
    # Attention reads ten times as much for the long history, and no more for other sessions.
    is_quick = all(crowded[i] < 1.5 * usual[i] and long[i] < 10 * usual[i] for i in range(2))
    return is_quick and all(row[2] < 1.25 * KV_BYTES_PER_TOKEN for row in rows.values())
