"""Runs models on the GPU's path, and saves their logits: python -m ... DATA_DIR OUTPUT SETUP MODEL...

SETUP is `PRECISION,KV_TYPE,own|runtime,graphs|eager`.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

from tests.support.logits import compile_model, runner_for
from tests.support.models import NUM_TOKENS
from warmturn_server.runtime.cuda.kernels import Kernel, Kernels
from warmturn_server.runtime.cuda.runner import GpuOptions
from warmturn_server.runtime.devices import find_gpu
from warmturn_server.startup.device_check import run_side_by_side

# Whole and partial tiles, a block's edge, split caches, and the same graph at other lengths and batch sizes.
STEP_ENDS = [(300, 510, 511, 512, 513, 520, 521), (30, 31, 32, 35, 36), (1, 2, 3)]
SEQUENCES = [np.random.default_rng(seed).integers(0, 256, ends[-1]).tolist() for seed, ends in enumerate(STEP_ENDS)]

if __name__ == "__main__":
    data_dir, output, setup, *folders = sys.argv[1:]
    precision, kv_type, whose, graphs = setup.split(",")
    find_gpu()
    kernels = Kernels(Kernel) - {Kernel.CUDNN_ATTENTION} if whose == "own" else Kernels()
    options, results = GpuOptions(NUM_TOKENS, graphs == "graphs", max_batch=4, kernels=kernels), []
    for folder in folders:
        model = compile_model(folder, Path(data_dir), precision, "cuda")
        runner = runner_for(model, kv_tokens=8192, kv_type=kv_type, gpu_options=options)
        results.append(np.concatenate(run_side_by_side(runner, SEQUENCES, STEP_ENDS)))
    Path(output).write_bytes(pickle.dumps(results))
