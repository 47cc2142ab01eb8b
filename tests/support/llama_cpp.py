"""Makes GGUF files with llama.cpp's own converter. As a script, it takes the converter's command lines as JSON."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

from tests.support.programs import MISSING_PROGRAM, ROOT

LLAMA_CPP = ROOT / "build/llama.cpp"
TOOLS = ROOT / "build/llama-quantize/bin"


def convert(*jobs):
    """A job is a checkpoint or an adapter, the file to write, and options. They share one slow import of torch."""
    lines = [[str(folder), "--outfile", str(file), *options] for folder, file, *options in jobs]
    done = subprocess.run([sys.executable, "-m", __name__, json.dumps(lines)], capture_output=True, text=True)
    assert not done.returncode, done.stderr[-3000:]


def quantize(source, file, kind):
    _run("llama-quantize", source, file, kind)
    return file


def embed(file, text, *options):
    """Returns llama.cpp's own embedding of a text, pooled as the file says, at unit length."""
    exact = "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"
    output = _run("llama-embedding", "-m", file, "-p", text, "--embd-output-format", "array", *exact, *options)
    return json.loads(output)[0]


def _run(tool, *arguments):
    if not (TOOLS / tool).exists():
        import pytest

        pytest.skip(f"{MISSING_PROGRAM}{tool}")
    done = subprocess.run([TOOLS / tool, *arguments], capture_output=True, text=True, errors="replace")
    assert not done.returncode, done.stderr[-3000:]
    return done.stdout


def _run_converter(lines):
    sys.path[:0] = [str(LLAMA_CPP), str(LLAMA_CPP / "gguf-py")]
    import convert_hf_to_gguf
    from conversion.base import TextModel

    write_metadata = TextModel.prepare_metadata

    def prepare_metadata(model, **options):
        tokenizer = Path(model.dir_model, "tokenizer.json").read_text()
        if len(tokenizer) < 100_000:  # it knows only some real models' tokenizers
            model.set_vocab, model.get_vocab_base_pre = model._set_vocab_gpt2, lambda _: "gpt-2"
        elif '"##s"' in tokenizer:
            model.get_vocab_base_pre = lambda _: "bert-bge"
        write_metadata(model, **options)

    TextModel.prepare_metadata = prepare_metadata
    for sys.argv[1:] in lines:
        if Path(sys.argv[1], "adapter_config.json").exists():
            runpy.run_path(str(LLAMA_CPP / "convert_lora_to_gguf.py"), run_name="__main__")
        else:
            convert_hf_to_gguf.main()


if __name__ == "__main__":
    _run_converter(json.loads(sys.argv[1]))
