"""What windows, recurrent states and experts give, on random weights in the shapes of real models."""

import json
import statistics
import time

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.bench.resuming import first_token_seconds, forget_pages
from tests.support.metrics import metric
from tests.support.models import IM_END, REAL_TEMPLATES, TEMPLATE, letters_only, write_text_files
from tests.support.programs import eventually, free_port
from tests.support.server import Server
from warmturn import Message
from warmturn_server.startup.device_check import SAMPLE_TEXT

MOST_WINDOW_SHARE, LEAST_RESUME_GAIN, LEAST_EXPERT_SPEED = 1 / 3, 10, 0.7
GEMMA_3_1B = {
    "model_type": "gemma3_text",
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "sliding_window": 512,
    "max_position_embeddings": 32_768,
}
QWEN_3_5_08B = {
    "model_type": "qwen3_5_text",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "vocab_size": 248_320,
    "tie_word_embeddings": True,
}
# Four of Qwen3-30B-A3B's 48 layers. A whole head beside so few would hide what the experts cost.
_QWEN_3 = {
    "num_attention_heads": 32,
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 12_672,
}
SPARSE = _QWEN_3 | {"model_type": "qwen3_moe", "norm_topk_prob": True}
DENSE = _QWEN_3 | {"model_type": "qwen3", "intermediate_size": 8 * 768}


def write_random_model(folder, config, template=TEMPLATE, more_shapes=lambda shapes: {}):
    """In bf16, with a shard for each tensor so that writing it takes little memory."""
    import torch
    import transformers

    write_text_files(folder, config | {"eos_token_id": IM_END}, template)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    noise, shards = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16), {}
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    for index, (name, shape) in enumerate((shapes | more_shapes(shapes)).items()):
        values = np.resize(np.roll(noise, 7919 * index), shape)
        shards[name] = f"{index}.safetensors"
        save_file({name: np.ones_like(values) if values.ndim == 1 else values}, folder / shards[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return folder


def text_of(num_tokens, start=""):
    """These models have a token for each byte."""
    return (start + SAMPLE_TEXT * 50)[:num_tokens]


def measure_windows(scratch, threads):
    model, address = write_random_model(scratch / "gemma", GEMMA_3_1B), f"127.0.0.1:{free_port()}"
    with Server(model, scratch, "--threads", threads, "--metrics-listen", address) as server:
        history = [Message(role, text_of(780, str(n))) for n in range(10) for role in ("user", "assistant")]
        session = server.client.create_session(system_prompt=text_of(200), messages=history[:-2])
        session.generate(text_of(1400), **letters_only(200)).result()
        usage = session.generate("And?", **letters_only(50)).result().finish.usage
        held = metric(address, "kv_used_bytes", tier="device")
    num_tokens = usage.prompt_token_count + 50
    whole = num_tokens * 26 * 2 * 256 * 2
    print(
        f"\nGemma 3 1B at {num_tokens} tokens: {held / 2**20:.0f} MiB of KV, {held / whole:.0%} of {whole / 2**20:.0f}"
    )
    return held / whole < MOST_WINDOW_SHARE


def measure_states(scratch, threads, rounds):
    template = (REAL_TEMPLATES / "qwen3_5_nothink.jinja").read_text()
    model, folder = write_random_model(scratch / "qwen", QWEN_3_5_08B, template), scratch / "states"
    # Room for one conversation, so that the next one sends it to the disk.
    options = ["--threads", threads, "--kv-memory", "230MiB", "--kv-dir", folder, "--no-prefix-sharing"]
    options += ["--store", f"sqlite:{scratch / 'states.db'}"]
    seconds, recomputed = {"cold": [], "from disk": [], "after a restart": []}, []
    for number in range(rounds):
        with Server(model, scratch, *options) as server:
            session = server.client.create_session(session_id="s")
            session.generate(text_of(3950, f"{number}."), **letters_only(20)).result()
            twin = server.client.import_session(session.export(), session_id="twin")
            seconds["cold"].append(first_token_seconds(twin, text_of(20), "none"))
            twin.delete()
            eventually(lambda: len(list(folder.glob("*/*.kv"))) == 1)
            forget_pages(folder)
            seconds["from disk"].append(first_token_seconds(session, text_of(20), "disk"))
        with Server(model, scratch, *options) as server:
            forget_pages(folder)
            seconds["after a restart"].append(
                first_token_seconds(session := server.client.session("s"), text_of(20), "disk")
            )
            session.rewind(4)
            usage = session.generate(text_of(20, "No. "), max_tokens=1).result().finish.usage
            recomputed.append(usage.prompt_token_count - usage.cached_token_count)
            turn_tokens = 2 + len(server.client.tokenize_chat([Message("user", text_of(20))]))  # and the end before it
            session.delete()
    cold = statistics.median(seconds["cold"])
    print("\nQwen3.5-0.8B's first token, in ms: median (range)\n\n| Cache | Time | Times sooner |\n|---|---|---|")
    for name, row in seconds.items():
        mid = statistics.median(row)
        print(f"| {name} | {mid * 1e3:.0f} ({min(row) * 1e3:.0f}-{max(row) * 1e3:.0f}) | {cold / mid:.1f} |")
    print(f"\nAfter a rewind of one turn it computed {recomputed} tokens, for a new turn of {turn_tokens}")
    slowest = max(statistics.median(row) for name, row in seconds.items() if name != "cold")
    return cold / slowest >= LEAST_RESUME_GAIN and max(recomputed) <= turn_tokens


def decode_rate(client, seed):
    """Sampled evenly from letters, since a greedy random model repeats a token, and so its choice of experts."""
    turn = client.complete("Hi", **letters_only(129, temperature=5, seed=seed))
    next(turn)
    started_at = time.perf_counter()
    turn.result()
    return 128 / (time.perf_counter() - started_at)


def measure_experts(scratch, threads, rounds):
    models = [write_random_model(scratch / config["model_type"], config) for config in (SPARSE, DENSE)]
    print("\nDecode, in tokens a second\n\n| Precision | Experts | Dense | Ratio (range) |\n|---|---|---|---|")
    met = True
    for precision in ("int8", "int4"):
        options = "--threads", threads, "--precision", precision
        with Server(models[0], scratch, *options) as sparse, Server(models[1], scratch, *options) as dense:
            rates = np.array([[decode_rate(s.client, seed) for s in (sparse, dense)] for seed in range(rounds + 1)][1:])
        ratios = rates[:, 0] / rates[:, 1]
        figures = " | ".join(f"{rate:.1f}" for rate in np.median(rates, axis=0))
        print(
            f"| {precision} | {figures} | {np.median(ratios):.2f} ({ratios.min():.2f}-{ratios.max():.2f}) |", flush=True
        )
        met &= np.median(ratios) >= LEAST_EXPERT_SPEED
    return met


def measure(_, scratch, options):
    threads, rounds = options.threads, options.rounds
    met = measure_windows(scratch, threads) & measure_states(scratch, threads, rounds)
    return met & measure_experts(scratch, threads, max(5, rounds))
