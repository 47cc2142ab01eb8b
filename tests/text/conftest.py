import json

import pytest
from tokenizers import Tokenizer as Inner
from tokenizers import decoders, models, normalizers, pre_tokenizers

from warmturn_server.text.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def smol(real_model):
    return Tokenizer.read(real_model)


@pytest.fixture(scope="session", params=["metaspace", "prepend"])
def sentencepiece(request):
    """In each of the two forms that Llama 2's tokenizer comes in. Returns the library's and ours."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    inner = Inner(models.BPE({token: i for i, token in enumerate(tokens)}, [("▁", "a")], byte_fallback=True))
    if request.param == "metaspace":
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    inner.decoder = decoders.Sequence(steps)
    inner.add_special_tokens(tokens[:3])
    return inner, Tokenizer(json.loads(inner.to_str()))
