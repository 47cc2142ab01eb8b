"""`warmturn-server compile`, and serving what it writes."""

import json
import math
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.models import CONFIG, letters_only, weight_shapes, write_text_files, write_tiny_model
from tests.support.server import SERVER, run_server_command
from warmturn import NoHiddenStatesError
from warmturn_server.errors import StartupError
from warmturn_server.models.sources import ModelChoice, open_source

STORED = Path(__file__).parents[1] / "models/stored"
# A child's peak memory starts at its parent's, so a small process starts the compile and reports on it.
REPORT_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def compile_to(output, model, *options):
    arguments = ["--model", model, "--output", output, "--data-dir", output.parent / "data"]
    return run_server_command("compile", *arguments, *options, env={"WARMTURN_DEVICE": "cpu"})


def reply_ids(server):
    return server.client.create_session().generate("Hi", **letters_only(12)).result().ids


@pytest.fixture(scope="module")
def compiled(tiny_model, tmp_path_factory):
    output = tmp_path_factory.mktemp("compiled") / "out"
    assert compile_to(output, tiny_model).returncode == 0
    return output


@pytest.mark.parametrize(
    ("family", "precision"), [("lfm2", "int4"), pytest.param("gpt2", "fp32", marks=pytest.mark.full)]
)
def test_the_folder_needs_nothing_else(families, serve, tmp_path, family, precision):
    checkpoint = shutil.copytree(families[family], tmp_path / family)
    result = compile_to(tmp_path / "an output", checkpoint, "--precision", precision)
    assert result.returncode == 0, result.stderr
    assert f"Compiling for cpu, {precision}" in result.stderr
    assert f"serve --model '{tmp_path}/an output'" in result.stdout
    shutil.rmtree(checkpoint)
    moved = (tmp_path / "an output").rename(tmp_path / "moved")
    assert not [path for path in moved.iterdir() if path.is_symlink() or str(tmp_path).encode() in path.read_bytes()]
    for layout in ("paged", "dense"):
        server = serve("--kv-cache", layout, model=moved, env={"HF_HUB_OFFLINE": "1", "WARMTURN_DEVICE": "auto"})
        original = serve("--kv-cache", layout, "--precision", precision, model=families[family])
        assert server.client.get_model() == original.client.get_model()
        assert reply_ids(server) == reply_ids(original)
        assert "Compiling" not in server.log


def test_a_template_is_compiled_in(serve, tmp_path):
    (tmp_path / "template.jinja").write_text("é{{ messages[-1].content }}:")
    checkpoint = write_tiny_model(tmp_path / "model", template=None)
    assert compile_to(tmp_path / "out", checkpoint, "--chat-template", tmp_path / "template.jinja").returncode == 0
    session = serve(model=tmp_path / "out").client.create_session()
    assert session.generate("Hi", max_tokens=1).result().finish.usage.prompt_token_count == len("éHi:".encode())


def test_only_an_earlier_compile_is_overwritten(compiled, tmp_path):
    checkpoint = write_tiny_model(tmp_path / "model", template=None)
    (checkpoint / "warmturn.json").write_text('{"my": "settings"}')
    before = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
    assert "is not empty, and is not a compiled model" in compile_to(checkpoint, checkpoint).stderr
    assert "Not a directory" in compile_to(checkpoint / "config.json", checkpoint).stderr
    assert {path.name: path.read_bytes() for path in checkpoint.iterdir()} == before

    output = shutil.copytree(compiled, tmp_path / "out")
    (output / "notes.txt").write_text("mine")
    assert compile_to(output, checkpoint, "--device", "cuda", "--precision", "bf16").returncode == 0
    graphs = {"layers.onnx", "reference.onnx", "weights.bin", "warmturn.json"}
    assert {path.name for path in output.iterdir()} == {"notes.txt", *graphs, *before} - {"model.safetensors"}


def test_a_full_disk_leaves_the_earlier_model(compiled, tiny_model, tmp_path):
    output = shutil.copytree(compiled, tmp_path / "out")
    result = subprocess.run(
        [*SERVER, "compile", "--model", tiny_model, "--output", output, "--data-dir", tmp_path, "--precision", "fp32"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "cannot write the compiled model to" in result.stderr
    assert {path.name for path in output.iterdir()} == {path.name for path in compiled.iterdir()}
    assert open_source(ModelChoice(str(output)), tmp_path).precision == "int8"


def manifest(**changes):
    def edit(folder):
        path = folder / "warmturn.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


FAULTS = {
    "in format 4, and this server reads up to 3": manifest(format_version=4, shape="of the future"),
    "compiled model that lacks warmturn.json": lambda folder: (folder / "warmturn.json").unlink(),
    "warmturn.json is damaged": manifest(precision="int3"),
    "weights.bin has 5 bytes instead of": lambda folder: os.truncate(folder / "weights.bin", 5),
    "cannot read .*layers.onnx": lambda folder: (folder / "layers.onnx").unlink(),
    "Git LFS pointer": lambda folder: (folder / "weights.bin").write_text("version https://git-lfs.github.com/spec/v1"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_folder(compiled, tmp_path, cause):
    FAULTS[cause](shutil.copytree(compiled, tmp_path / "out"))
    with pytest.raises(StartupError, match=cause):
        open_source(ModelChoice(str(tmp_path / "out")), tmp_path)


def test_a_folder_above_compiled_ones_names_them(compiled, tmp_path):
    with pytest.raises(StartupError, match=r"holds compiled ones: out$"):
        open_source(ModelChoice(str(compiled.parent)), tmp_path)


def test_another_precision_than_the_folder_has_is_refused(compiled, tmp_path):
    result = run_server_command("check", "--model", compiled, "--precision", "int4", "--data-dir", tmp_path)
    assert "--precision int4 cannot be used: tiny was built for int8" in result.stderr


@pytest.mark.parametrize("layout", ["paged", "dense"])
def test_a_folder_of_format_1_still_serves(serve, layout):
    """Never write this folder again. The expected text is transformers' from the checkpoint behind it."""
    client = serve("--kv-cache", layout, model=STORED / "format-1").client
    session = client.create_session(system_prompt="Be brief.")
    assert session.generate("Hi", **letters_only(16)).result().text == "kjxjvxamdtwrwcaw"
    assert len(client.score("Hello").logprobs) == 4
    with pytest.raises(NoHiddenStatesError, match="compile that again"):
        client.embed("Hello")


@pytest.mark.parametrize("layout", ["paged", "dense"])
@pytest.mark.parametrize(("family", "text"), [("gpt_oss", "uffff"), ("qwen3_5", "nbfki")])
@pytest.mark.parametrize("version", [2, 3])
def test_a_folder_of_a_later_format_still_serves(serve, layout, family, text, version):
    """Never write these again either. They have windows, sinks, experts and recurrent states."""
    server = serve("--kv-cache", layout, model=STORED / f"format-{version}" / family)
    session = server.client.create_session(system_prompt="Be brief.")
    assert session.generate("Hi", **letters_only(5)).result().text == text
    assert ("compile the model again" in server.log) == (version == 2)


def write_large_model(folder, **sizes):
    """In bf16, with a shard for each tensor so that writing it takes little memory. Returns the tensors' sizes."""
    config = {**CONFIG, "tie_word_embeddings": True, "max_position_embeddings": 32768, "head_dim": 128, **sizes}
    write_text_files(folder, config)
    noise, shards = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16), {}
    for index, (name, shape) in enumerate(weight_shapes(config).items()):
        shards[f"{name}.weight"] = shard = f"{index}.safetensors"
        save_file({f"{name}.weight": np.resize(np.roll(noise, index), shape)}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return [math.prod(shape) for shape in weight_shapes(config).values()]


SMALL = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 20, "num_attention_heads": 8}
LARGE = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12}


@pytest.mark.integration
@pytest.mark.parametrize(
    ("sizes", "precision"),
    [
        pytest.param(SMALL, "int8", id="0.3B-int8"),
        *(
            pytest.param({**LARGE, "vocab_size": 151936}, precision, marks=pytest.mark.full, id=f"1.5B-{precision}")
            for precision in ("fp32", "int8", "int4")
        ),
    ],
)
def test_peak_memory_of_a_large_compile(serve, tmp_path, sizes, precision):
    counts, output = write_large_model(tmp_path / "model", **sizes), tmp_path / "out"
    try:
        command = [*SERVER, "compile", "--model", tmp_path / "model", "--output", output, "--data-dir", tmp_path]
        report = subprocess.check_output([sys.executable, "-c", REPORT_PEAK, *command, "--precision", precision])
        peak, size = int(report.split()[-1]), sum(path.stat().st_size for path in output.iterdir())
        limit = size + 3 * 4 * max(counts) + 500e6
        print(
            f"{sum(counts) / 1e9:.2f}B, {precision}: {size / 1e6:.0f} MB, peak {peak / 1e6:.0f} MB of {limit / 1e6:.0f}"
        )
        assert peak < limit
        # No second copy of the tied embedding. A block of 32 has a scale in fp32, and in int4 an offset too.
        assert size < sum(counts) * {"fp32": 4, "int8": 1.125, "int4": 0.75}[precision] + max(counts) / 2 + 30e6
        assert len(reply_ids(serve("--kv-memory", "64MiB", model=output))) == 12
    finally:
        shutil.rmtree(tmp_path)
