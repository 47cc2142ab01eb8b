"""Logits from our runners, and from transformers."""

import numpy as np

from warmturn_server.compiled_model import Device, FloatType, Layout, Precision, Target
from warmturn_server.compiler.checkpoint import Checkpoint
from warmturn_server.compiler.store import compile_cached
from warmturn_server.runtime.layouts import open_runner
from warmturn_server.runtime.runner import Feed, KvCache


def compile_model(folder, data_dir, precision="fp32", device="cpu"):
    return compile_cached(Checkpoint(folder), Target(Device(device), Precision(precision)), data_dir)


def runner_for(model, layout="paged", *, kv_tokens=4096, kv_type=None):
    kv_type = FloatType(kv_type or model.target.kv_types(Layout(layout))[0])
    return open_runner(model, Layout(layout), kv_type, kv_tokens * model.shape.kv_bytes_per_token(kv_type), threads=2)


def logits_after_chunks(runner, token_ids, chunk_sizes):
    """Feeds one sequence from an empty cache. Returns the logits after each chunk."""
    cache, rows = KvCache(), []
    for size in chunk_sizes:
        chunk = token_ids[len(cache.token_ids) :][:size]
        cache.blocks = list(range(runner.blocks_for(len(cache.token_ids) + size)))
        rows.append(runner.run([Feed(cache, chunk, wants_logits=True)])[0])
        cache.token_ids += chunk
    cache.blocks = []
    runner.shrink(cache)
    return np.array(rows)


def reference_model(folder):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def reference_logits(folder, token_ids):
    import torch

    return reference_model(folder)(torch.tensor([token_ids])).logits[0].numpy()


def reference_tokenizer(folder):
    """Not AutoTokenizer, which may rebuild a tokenizer from its class and drop steps that tokenizer.json has."""
    import transformers

    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
