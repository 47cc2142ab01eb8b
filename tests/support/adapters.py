"""Adapters that peft writes or that are random, and runners that have them."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support.logits import compile_model, logits_after_chunks, reference_model, runner_for
from tests.support.models import CONFIG, weight_shapes
from warmturn_server.kv_cache.allocation import load_model, new_runner
from warmturn_server.models.compiled_model import Layout
from warmturn_server.models.formats.lora import Adapter
from warmturn_server.runtime.batch import ScheduledTokens, SequenceCache
from warmturn_server.runtime.prompt import Prompt

TOKENS = list(range(40, 90))


def write_adapter(base, folder, resized_to=None, **options):
    """Returns the adapted model's logits after `TOKENS`."""
    import peft
    import torch

    torch.manual_seed(0)
    model = reference_model(base)
    if resized_to:
        model.resize_token_embeddings(resized_to, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 12, **options})).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
        model.save_pretrained(folder, save_embedding_layers=bool(resized_to))
        return model(torch.tensor([TOKENS])).logits[0, -1].numpy()


def adapted_logits(model, data_dir, **choice):
    return logits_after_chunks(runner_for(compile_model(model, data_dir, **choice)), TOKENS, [len(TOKENS)])[0]


def write_random_adapter(
    folder, seed, *, rank=4, targets=("q_proj", "v_proj", "up_proj", "down_proj"), config=CONFIG, **settings
):
    """An adapter of a Llama, in PEFT's form, without torch."""
    rng, weights, shapes = np.random.default_rng(seed), {}, weight_shapes(config)
    for name, shape in shapes.items():
        if (module := name.removesuffix(".weight")).endswith(tuple(targets)):
            for part, own in (("A", (rank, shape[1])), ("B", (shape[0], rank))):
                values = rng.normal(0, 0.5 / np.sqrt(max(own)), own)
                weights[f"base_model.model.{module}.lora_{part}.weight"] = values.astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 8, **settings})
    )
    return folder


def runner_with(model, folders, layout="paged", gpu_options=None, threads=2):
    """Returns a runner that has each adapter under the name of its folder."""
    kv_type = model.default_kv_type(Layout(layout))
    on_gpu = {"cuda_graphs": gpu_options.cuda_graphs, "kernels": gpu_options.kernels} if gpu_options else {}
    ort_model = load_model(model, Layout(layout), kv_type, threads, adapter_ranks=40, **on_gpu)
    runner = new_runner(ort_model, 4096 * model.bytes_per_token(kv_type), gpu_options)
    if gpu_options:
        runner.capture_graphs()
    for folder in folders:
        runner.adapters.add(folder.name, runner.adapters.prepare(Adapter(folder).low_rank_deltas()))
    return runner


def logits_in_one_batch(runner, names, chunks=None):
    """Returns the logits after `TOKENS` for each adapter. The empty name is the base."""
    count = runner.blocks_for(len(TOKENS))
    caches = [SequenceCache(Prompt([], name), [*range(at * count, (at + 1) * count)]) for at, name in enumerate(names)]
    for size in chunks or [len(TOKENS)]:
        chunk = TOKENS[len(caches[0].token_ids) :][:size]
        rows = runner.run([ScheduledTokens(cache, chunk, num_rows=1) for cache in caches])
        for cache in caches:
            cache.token_ids += chunk
    for cache in caches:
        runner.truncate(cache, 0)
    return np.concatenate(rows)
