"""Each contender's mean KL divergence from transformers in fp32, over 384 tokens each of prose and of code."""

import inspect
import json
import subprocess

import gguf
import numpy as np

from tests.bench.contenders import NATIVE_SERVER
from tests.support.llama_cpp import LLAMA_CPP
from tests.support.logits import reference_model
from tests.support.programs import ROOT
from warmturn_server.startup.device_check import compare_logits
from warmturn_server.text.tokenizer import Tokenizer


def gguf_logits(checkpoint, token_ids, kind):
    """With llama.cpp's weights but fp32 arithmetic, so it is spared the rounding of activations."""
    import torch  # only here, since `make test` collects this module without it

    peer = reference_model(checkpoint)
    for name, matrix in peer.named_parameters():
        if matrix.ndim == 2:
            own = gguf.GGMLQuantizationType["Q8_0" if "embed_tokens" in name else kind]
            matrix.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(matrix.numpy(), own), own)))
    return peer(torch.tensor([token_ids])).logits[0].numpy()


def sample_ids(checkpoint, kind):
    prose = kind == "prose"
    text = (ROOT / "tests/support/prose.txt").read_text() if prose else inspect.getsource(json.decoder.JSONObject)
    return Tokenizer.read(checkpoint).encode([text])[:384]


class Quality:
    """Each method gives the figures for prose and for code, as text."""

    def __init__(self, checkpoint):
        import torch

        self._texts = [sample_ids(checkpoint, kind) for kind in ("prose", "code")]
        self._expected = reference_model(checkpoint)(torch.tensor(self._texts)).logits.numpy()

    def of_warmturn(self, contender):
        return self._kl(lambda ids: [np.frombuffer(token.logits, np.float32) for token in contender.client.logits(ids)])

    def of_native_peer(self, weights, scratch, threads):
        libraries, program = NATIVE_SERVER.parent, scratch / "llama_logits"
        flags = [f"-I{LLAMA_CPP}/include", f"-I{LLAMA_CPP}/ggml/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
        subprocess.run(["cc", ROOT / "tests/bench/llama_logits.c", *flags, "-w", "-lllama", "-o", program], check=True)

        def logits(ids):
            ran = subprocess.run([program, weights, *map(str, [threads, *ids])], check=True, capture_output=True)
            return np.frombuffer(ran.stdout, np.float32).reshape(len(ids), -1)

        return self._kl(logits)

    def of_genai(self, contender, scratch):
        def logits(ids):
            contender.ask(token_ids=ids, num_tokens=1, logits_file=str(scratch / "logits.npy"))
            return np.load(scratch / "logits.npy")

        return self._kl(logits)

    def _kl(self, logits_of):
        pairs = zip(self._expected, map(logits_of, self._texts), strict=True)
        return ", ".join(f"{compare_logits(None, expected, np.array(own)).mean_kl:.4f}" for expected, own in pairs)
