"""Each contender's mean KL divergence from transformers in fp32, over 384 tokens of prose."""

import subprocess

import gguf
import numpy as np
import torch

from tests.bench.contenders import NATIVE_SERVER
from tests.support.logits import reference_logits, reference_model
from tests.support.programs import ROOT
from warmturn_server.startup.device_check import compare_logits
from warmturn_server.text.tokenizer import Tokenizer


def gguf_logits(checkpoint, token_ids, kind):
    """With llama.cpp's weights but fp32 arithmetic, so it is spared the rounding of activations."""
    peer = reference_model(checkpoint)
    for name, matrix in peer.named_parameters():
        if matrix.ndim == 2:
            own = gguf.GGMLQuantizationType["Q8_0" if "embed_tokens" in name else kind]
            matrix.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(matrix.numpy(), own), own)))
    return peer(torch.tensor([token_ids])).logits[0].numpy()


class Quality:
    def __init__(self, checkpoint):
        self._checkpoint = checkpoint
        self._token_ids = Tokenizer.read(checkpoint).encode([(ROOT / "tests/support/prose.txt").read_text()])[:384]
        self._expected = reference_logits(checkpoint, self._token_ids)

    def of_warmturn(self, contender):
        return self._kl(
            np.array([np.frombuffer(t.logits, np.float32) for t in contender.client.logits(self._token_ids)])
        )

    def of_gguf_weights(self, kind):
        return self._kl(gguf_logits(self._checkpoint, self._token_ids, kind))

    def of_native_peer(self, weights, scratch):
        libraries, source = NATIVE_SERVER.parent, NATIVE_SERVER.parents[2] / "vendor/llama.cpp"
        flags = [f"-I{source}/include", f"-I{source}/ggml/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
        program = scratch / "llama_logits"
        subprocess.run(["cc", ROOT / "tests/bench/llama_logits.c", *flags, "-w", "-lllama", "-o", program], check=True)
        ran = subprocess.run([program, weights, *map(str, self._token_ids)], check=True, capture_output=True)
        return self._kl(np.frombuffer(ran.stdout, np.float32).reshape(self._expected.shape))

    def of_genai(self, contender, scratch):
        contender.ask(token_ids=self._token_ids, num_tokens=1, logits_file=str(scratch / "logits.npy"))
        return self._kl(np.load(scratch / "logits.npy"))

    def _kl(self, logits):
        return compare_logits(None, self._expected, logits).mean_kl
