"""What the host costs a GPU in a chat on stored sessions, beside the latest release.

The GPU is the stand-in, which computes nothing and takes 8 ms for each run. The model has one narrow layer and a
vocabulary of 152,000, so that all other time is the server's own. Its client shares the machine.
"""

import os
import statistics
import string
from contextlib import ExitStack

from tests.fake_cuda.build import stand_in_environment
from tests.support.models import CONFIG, write_large_vocabulary
from tests.support.releases import RELEASES, install_release
from tests.support.server import Server
from warmturn import bench

RUN_SECONDS = 0.008
MOST_IDLE, LEAST_RATIO = 0.05, 3  # at 64 sessions, and at 256
SETTINGS = {"temperature": 0.8, "top_p": 0.95, "token_bias": dict.fromkeys(map(ord, string.ascii_letters), 100)}
_OPTIONS = ["--device", "cuda", "--precision", "fp16", "--skip-device-check", "--cuda-graphs", "--threads", 1]
_OPTIONS += ["--max-batch", 256, "--kv-memory", "2GiB", "--kv-disk", 0]


def chat(server, idle_file, sessions, turns=5):
    """Returns the tokens a second, and the device's idle share.

    Sessions share a system prompt of 1,000 tokens, and each turn has 100 in and 64 to 192 out.
    """
    idle_file.write_text("")
    results = bench.run(
        bench.Grpc(server.address, {}, SETTINGS), bench.Workload(sessions, turns, sessions, 160, 16, 128, spread=0.5)
    )
    assert not results.failures, results.failures[0]
    num_runs = len(idle_file.read_text().split())
    return results.counts["generated"] / results.seconds, 1 - num_runs * RUN_SECONDS / results.seconds


def start_servers(stack, scratch, names):
    """Returns each one's server, and the file that gets a line for each of its runs."""
    model = write_large_vocabulary(scratch / "vocabulary", CONFIG | {"vocab_size": 152_000, "num_hidden_layers": 1})
    stand_in, servers = stand_in_environment(scratch) | {"FAKE_CUDA_GIB": "80"}, {}
    for name in names:
        idle_file, own = scratch / f"{name}.idle", ["--kernels", "own"] * (name not in RELEASES)
        env = stand_in | {"FAKE_CUDA_RUN_US": str(round(1e6 * RUN_SECONDS)), "FAKE_CUDA_IDLE": str(idle_file)}
        if name in RELEASES:
            env["PYTHONPATH"] = os.pathsep.join(
                [install_release(name, scratch / name)["PYTHONPATH"], env["PYTHONPATH"]]
            )
        servers[name] = stack.enter_context(Server(model, scratch, *_OPTIONS, *own, env=env)), idle_file
        chat(*servers[name], 256, turns=1)  # a release captures its graphs as it goes
    return servers


def measure(checkpoint, scratch, options):
    """Prints a table, and returns whether the targets are met."""
    names, samples = ["warmturn", RELEASES[-1]], {}
    with ExitStack() as stack:
        servers = start_servers(stack, scratch, names)
        for number in range(options.rounds):
            for sessions in (64, 256):
                for name in names[:: -1 if number % 2 else 1]:
                    samples.setdefault((sessions, name), []).append(chat(*servers[name], sessions))
    rates, idle = ({key: statistics.median(own[at] for own in runs) for key, runs in samples.items()} for at in (0, 1))
    print(f"\n| Sessions | Tokens a second | {names[1]} | Ratio | Device idle | {names[1]} |\n{'|---' * 6}|")
    for sessions in (64, 256):
        ours, theirs = ((sessions, name) for name in names)
        figures = f"{rates[ours]:,.0f} | {rates[theirs]:,.0f} | {rates[ours] / rates[theirs]:.2f}"
        print(f"| {sessions} | {figures} | {idle[ours]:.0%} | {idle[theirs]:.0%} |", flush=True)
    return idle[64, names[0]] < MOST_IDLE and rates[256, names[0]] >= LEAST_RATIO * rates[256, names[1]]
