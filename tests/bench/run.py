"""`make bench`. Run it on an idle machine. Exits 1 if a floor or limit is missed."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from tests.bench import (
    adapters,
    agents,
    chart,
    drafts,
    embedding,
    families,
    fp8,
    gguf_speed,
    growth,
    heads,
    host_time,
    http_rate,
    images,
    isolation,
    memory,
    release,
    replicas,
    resuming,
    scale,
    smoothness,
    soak,
    speed,
)
from tests.bench.heavy_callers import CALLERS
from tests.bench.machine_limits import Machine
from warmturn_server.models import hub
from warmturn_server.runtime.cpu import kernels
from warmturn_server.runtime.devices import default_threads

FOR_EACH_MODEL = {"speed": speed, "drafts": drafts, "gguf": gguf_speed}
DEFAULT_PARTS = "speed", "drafts", "memory"
FOR_THE_FIRST_MODEL = {
    "memory": memory,
    "smoothness": smoothness,
    "resuming": resuming,
    "growth": growth,
    "http": http_rate,
    "adapters": adapters,
    "embedding": embedding,
    "images": images,
    "agents": agents,
    "release": release,
    "host-time": host_time,
    "fp8": fp8,
    "isolation": isolation,
    "families": families,
    "heads": heads,
    "replicas": replicas,
    "scale": scale,
    "soak": soak,
}

if __name__ == "__main__":
    parts = FOR_EACH_MODEL | FOR_THE_FIRST_MODEL
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Any of {', '.join(parts)}. Default: {' '.join(DEFAULT_PARTS)}.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--models", nargs="+", default=["135M", speed.LARGE_MODEL], help="Sizes of SmolLM2.")
    parser.add_argument("--peers", nargs="+", choices=["native", "avx2", "openvino"], help="Default: native openvino.")
    workloads = [name for rows in (speed.WORKLOADS, speed.LARGE_WORKLOADS) for names in rows.values() for name in names]
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=sorted({*workloads, *drafts.WORKLOADS}),
        help="Of `speed` and `drafts`. Default: all.",
    )
    parser.add_argument(
        "--callers", nargs="+", choices=CALLERS, help="Of `isolation`. Default: all, and a turn's cost."
    )
    parser.add_argument("--seconds", type=float, default=isolation.SECONDS, help="Of each row of `isolation`.")
    parser.add_argument("--store", help="Of `isolation`: the URL of an empty store. Default: SQLite.")
    parser.add_argument("--chart", type=Path, help="Where to draw the ratios, as SVG.")
    options = parser.parse_args()
    options.peers, options.ratios, met = options.peers or ["native", "openvino"], {}, True
    # Most workloads repeat one text, which drafts would copy. Part `drafts` turns them on again.
    os.environ |= {"WARMTURN_DEVICE": "auto", "WARMTURN_SPECULATE": "0"}
    chosen = options.parts or DEFAULT_PARTS
    with tempfile.TemporaryDirectory() as scratch:
        if FOR_EACH_MODEL.keys() & chosen:  # only their rows are shares of its limits
            options.machine = Machine(options.threads, Path(scratch))
            vectors = os.environ.get("WARMTURN_CPU_VECTORS") or kernels.vector_paths()[0]
            print(f"{options.machine}. The kernels use {vectors}.")
        for index, size in enumerate(options.models):
            options.model, checkpoint = size, hub.locate(f"HuggingFaceTB/SmolLM2-{size}-Instruct").folder
            print(f"\n## SmolLM2-{size}, {options.threads} threads", flush=True)
            for name in (name for name in chosen if name in FOR_EACH_MODEL or not index):
                met &= parts[name].measure(checkpoint, Path(scratch), options)
    if options.chart and options.ratios:
        options.chart.write_text(chart.draw(options.ratios))
    sys.exit(0 if met else 1)
