"""1,000 texts of mixed lengths on all-MiniLM-L6-v2, beside sentence-transformers; and a reply's rate meanwhile."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime as ort

from tests.bench.speed import race
from tests.support.server import Server

MODEL, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
TARGETS = {"sentence-transformers on PyTorch": 1.5, "The same steps on ONNX Runtime": 1}
WORDS = (Path(__file__).parents[1] / "support/prose.txt").read_text().split()


def on_onnx_runtime(model, threads):
    """Returns an `encode` that has the library's tokenizer, sorting and batches of 32 around the fp32 export."""
    from huggingface_hub import hf_hub_download

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(hf_hub_download(EXPORT, "onnx/model.onnx"), options)

    def encode(texts):
        ordered, vectors = sorted(texts, key=len), []
        for start in range(0, len(texts), 32):
            inputs = dict(model.tokenizer(ordered[start : start + 32], padding=True, return_tensors="np"))
            sums = np.einsum("btw,bt->bw", session.run(None, inputs)[0], inputs["attention_mask"].astype(np.float32))
            vectors += list(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        return vectors

    return encode


def measure(checkpoint, scratch, options):
    """Prints a table, and returns whether the targets are met."""
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(options.threads)
    rng, model = random.Random(0), SentenceTransformer(MODEL, device="cpu")
    texts = [" ".join(rng.choices(WORDS, k=round(4 * 45 ** rng.random()))) for _ in range(1000)]

    def thousand(encode, _):
        start = time.perf_counter()
        return {"rate": len(encode(texts)) / (time.perf_counter() - start)}

    def reply_rate():
        finish = server.client.complete("Once", max_tokens=96, ignore_eos=True).result().finish
        return 95 / finish.timings.decode

    with Server(checkpoint, scratch, "--model", MODEL, "--threads", options.threads) as server:
        peers = zip(TARGETS, [model.encode, on_onnx_runtime(model, options.threads)], strict=True)
        samples = race(
            thousand, {"warmturn": server.client.embed_many, **dict(peers)}, options.rounds, drops_slow=False
        )["rate"]
        alone = statistics.median(reply_rate() for _ in range(3))
        with ThreadPoolExecutor(1) as pool:
            embedding = pool.submit(server.client.embed_many, texts * 2)
            time.sleep(1)
            beside = reply_rate()
            if embedding.done():
                raise RuntimeError("the embedding ended before the reply")
    medians = {name: statistics.median(rates) for name, rates in samples.items()}
    print("\n| 1,000 texts | Texts a second | warmturn's ratio |\n|---|---|---|")
    for name, rates in samples.items():
        rate = f"{medians[name]:.0f} ({min(rates):.0f}-{max(rates):.0f})"
        print(f"| {name} | {rate} | {medians['warmturn'] / medians[name]:.2f} |")
    print(f"\nBeside them, a reply keeps {beside / alone:.0%} of its {alone:.0f} tokens a second")
    return all(medians["warmturn"] >= target * medians[name] for name, target in TARGETS.items())
