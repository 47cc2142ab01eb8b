"""Runs adapters and their base in one batch on CUDA: python -m ... DATA_DIR OUTPUT PRECISION MODEL ADAPTER..."""

import sys
from pathlib import Path

import numpy as np

from tests.support.adapters import logits_in_one_batch, runner_with
from tests.support.logits import compile_model
from tests.support.models import NUM_TOKENS
from warmturn_server.runtime.cuda.kernels import Kernel, Kernels
from warmturn_server.runtime.cuda.runner import GpuOptions
from warmturn_server.runtime.devices import find_gpu

if __name__ == "__main__":
    data_dir, output, precision, model, *folders = sys.argv[1:]
    find_gpu()
    options = GpuOptions(NUM_TOKENS, True, max_batch=4, kernels=Kernels(Kernel) - {Kernel.CUDNN_ATTENTION})
    runner = runner_with(
        compile_model(model, Path(data_dir), precision, "cuda"), map(Path, folders), gpu_options=options
    )
    np.save(output, logits_in_one_batch(runner, ["", *(Path(own).name for own in folders)], [41, 7, 1, 1]))
