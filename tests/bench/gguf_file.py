"""The peers' GGUF files, which llama.cpp's own tools make once."""

from tests.support import llama_cpp
from tests.support.programs import ROOT


def of(checkpoint, size, kind):
    file = ROOT / f"build/SmolLM2-{size}-Instruct-{kind}.gguf"
    if not file.exists():
        whole = file.with_suffix(".bf16")
        llama_cpp.convert((checkpoint, whole, "--outtype", "bf16"))
        llama_cpp.quantize(whole, file.with_suffix(".partial"), kind).rename(file)
        whole.unlink()
    return file
