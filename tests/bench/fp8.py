"""What fp8 costs in quality.

transformers runs in fp32 on the CPU, with the rounding that our compiler and kernels do: of the weights, of each
matmul's input, and of keys and values as they enter the cache. The text is that of quality.py.
"""

import ml_dtypes
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tests.bench.quality import sample_ids
from tests.support.logits import reference_model
from warmturn_server.models import hub
from warmturn_server.models.compiler.quantize import to_fp8
from warmturn_server.runtime.cuda.operators import FP8_DEPTH
from warmturn_server.startup.device_check import compare_logits

MODELS = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "ibm-granite/granite-4.0-350m"
MAX_MEAN_KL = 0.02


def rounded(x, group):
    return torch.from_numpy(to_fp8(x.reshape(-1, group).numpy()).floats()).reshape(x.shape)


def as_cached(x):
    scales = x.abs().amax(-1, keepdim=True).bfloat16().float() / 15.5
    return torch.from_numpy((x / scales).numpy().astype(ml_dtypes.float8_e3m4).astype("f4")) * scales


def attention_over_fp8(module, query, key, value, *arguments, **more):
    return sdpa_attention_forward(module, query, as_cached(key), as_cached(value), *arguments, **more)


def mean_kls(name):
    folder = hub.locate(name).folder
    model, token_ids = reference_model(folder), [sample_ids(folder, kind) for kind in ("prose", "code")]

    def logits():
        return torch.cat([model(torch.tensor([own])).logits[0] for own in token_ids]).numpy()

    expected = logits()

    def mean_kl(attention):
        model.config._attn_implementation = attention
        return compare_logits(None, expected, logits()).mean_kl

    transformers.AttentionInterface.register("fp8", attention_over_fp8)
    cache = mean_kl("fp8")
    for path, module in model.model.layers.named_modules():
        if isinstance(module, torch.nn.Linear) and not path.endswith(("q_proj", "k_proj", "v_proj")):
            module.weight.copy_(rounded(module.weight, module.in_features))
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], FP8_DEPTH))
    return mean_kl("sdpa"), cache, mean_kl("fp8")


def measure(checkpoint, scratch, options):
    """Prints a table, and returns whether both models are within the limit."""
    results = {name: mean_kls(name) for name in MODELS}
    print("\n| Mean KL from fp32 | `--precision fp8` | `--kv-dtype fp8` | Both |\n|---|---|---|---|")
    for name, figures in results.items():
        print(f"| {name} | {' | '.join(f'{figure:.4f}' for figure in figures)} |")
    return all(both < MAX_MEAN_KL for *_, both in results.values())
