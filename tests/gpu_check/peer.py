"""Measures the GPU's limits and transformers with PyTorch, and prints JSON: python -m ... SHAPE PRECISION"""

import json
import statistics
import sys
import time

import torch
import transformers

from tests.gpu_check.models import SHAPES
from tests.gpu_check.workloads import MANY_STREAMS, ONE_STREAM, PREFILL, ROUNDS, shrunk

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Every step of transformers costs about the same, so a short reply gives its rate.
_MOST_STEPS = 32


def median_seconds(work, rounds):
    """Times `work` after one run to warm it up."""
    seconds = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        work()
        getattr(torch, DEVICE).synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def limits(size, dtype):
    """Returns the bytes a second of a copy, counting reads and writes, and the operations a second of a matmul."""
    source = torch.rand(16 * size, size, dtype=dtype, device=DEVICE)
    target, square = torch.empty_like(source), torch.randn(size, size, dtype=dtype, device=DEVICE)
    return {
        "bytes_per_second": 2 * source.nbytes / median_seconds(lambda: target.copy_(source), 9),
        "flops": 2 * size**3 / median_seconds(lambda: square @ square, 9),
    }


@torch.inference_mode()
def tokens_per_second(model, workload):
    """Runs one static batch, greedily. As for warmturn, decode rows start from cached prompts."""
    prompts = torch.tensor(workload.prompts(0), device=DEVICE)
    if workload.is_prefill:
        return workload.counted_tokens / median_seconds(lambda: model(prompts, logits_to_keep=1), ROUNDS)
    output, steps = model(prompts, logits_to_keep=1), min(workload.reply_tokens, _MOST_STEPS)

    def decode():
        step = output
        for _ in range(steps):
            token_ids = step.logits[:, -1:].argmax(-1)
            token_ids.tolist()  # a stream needs each token on the host
            step = model(token_ids, past_key_values=step.past_key_values)
        step.past_key_values.crop(-steps)

    return workload.streams * steps / median_seconds(decode, ROUNDS)


if __name__ == "__main__":
    shape, precision = sys.argv[1:]
    is_tiny, dtype = shape == "tiny", torch.bfloat16 if precision == "bf16" else torch.float16
    results = {"device": DEVICE, "rates": {}}
    if DEVICE == "cuda" or is_tiny:
        results |= limits(64 if is_tiny else 8192, dtype)
        with torch.device(DEVICE):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.LlamaConfig(**SHAPES[shape]), dtype=dtype
            )
        for workload in (ONE_STREAM, MANY_STREAMS, PREFILL):
            results["rates"][workload.name] = tokens_per_second(model.eval(), shrunk(workload) if is_tiny else workload)
    print(json.dumps(results))
