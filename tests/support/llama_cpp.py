"""Makes GGUF files with llama.cpp's own converter. As a script, it takes the converter's command lines as JSON."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.programs import MISSING_PROGRAM, ROOT

LLAMA_CPP = ROOT / "build/llama.cpp"
TOOLS = ROOT / "build/llama-quantize/bin"


def convert(*jobs):
    """A job is a checkpoint, the file to write, and options. They share a process, since importing torch is slow."""
    lines = [[str(folder), "--outfile", str(file), *options] for folder, file, *options in jobs]
    done = subprocess.run([sys.executable, "-m", __name__, json.dumps(lines)], capture_output=True, text=True)
    assert not done.returncode, done.stderr[-3000:]


def quantize(source, file, kind):
    if not (TOOLS / "llama-quantize").exists():
        import pytest

        pytest.skip(f"{MISSING_PROGRAM}llama-quantize")
    subprocess.run([TOOLS / "llama-quantize", source, file, kind], check=True, capture_output=True)
    return file


def _run_converter(lines):
    sys.path[:0] = [str(LLAMA_CPP), str(LLAMA_CPP / "gguf-py")]
    import convert_hf_to_gguf
    from conversion.base import TextModel

    write_metadata = TextModel.prepare_metadata

    def prepare_metadata(model, **options):
        if Path(model.dir_model, "tokenizer.json").stat().st_size < 100_000:  # it knows only real models' tokenizers
            model.set_vocab, model.get_vocab_base_pre = model._set_vocab_gpt2, lambda _: "gpt-2"
        write_metadata(model, **options)

    TextModel.prepare_metadata = prepare_metadata
    for sys.argv[1:] in lines:
        convert_hf_to_gguf.main()


if __name__ == "__main__":
    _run_converter(json.loads(sys.argv[1]))
