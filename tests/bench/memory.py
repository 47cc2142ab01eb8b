"""The server's peak resident memory, from a first start with its compile until the KV pool has overflowed."""

from concurrent.futures import ThreadPoolExecutor

from tests.support import processes
from tests.support.server import Server
from warmturn_server.startup.device_check import SAMPLE_TEXT

LIMIT_MB = 900


def measure(checkpoint, scratch, options):
    """Prints the figure, and returns whether it is under the limit."""
    with Server(checkpoint, scratch / "memory", "--kv-memory", "256MiB", "--threads", options.threads) as server:

        def converse(number):
            session = server.client.create_session(system_prompt=f"Reader {number}. " + SAMPLE_TEXT * 8)
            usage = session.generate("Go on.", max_tokens=64, ignore_eos=True).result().finish.usage
            return usage.prompt_token_count + usage.generated_token_count

        with ThreadPoolExecutor(16) as pool:
            tokens = sum(pool.map(converse, range(16)))
        capacity = server.client.get_model().kv_capacity_tokens
        peak_mb = processes.peak_mb(server)
    if tokens <= capacity:
        raise RuntimeError(f"{tokens} tokens did not fill a pool of {capacity}")
    print(f"\nPeak resident memory: {peak_mb:.0f} MB (limit {LIMIT_MB}), for {tokens} tokens in a pool of {capacity}")
    return peak_mb < LIMIT_MB
