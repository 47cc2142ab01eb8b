"""Compiled models are cached, whole or absent, and safe to build from two processes."""

import json
import os
import re
import resource
import subprocess
import time

import pytest

from tests.support.logits import compile_model
from tests.support.models import write_tiny_model
from tests.support.server import SERVER, Server, run_server_command
from warmturn_server.errors import StartupError


def test_a_second_compile_reuses_the_first(tiny_model, tmp_path, capsys):
    first = compile_model(tiny_model, tmp_path)
    assert "Compiling" in capsys.readouterr().err
    assert compile_model(tiny_model, tmp_path) == first
    assert capsys.readouterr().err == ""


def test_the_fingerprint_follows_content_and_options(tiny_model, tmp_path):
    def fingerprint(folder, precision="fp32"):
        return compile_model(folder, tmp_path, precision).fingerprint

    copy, original = write_tiny_model(tmp_path / "copy"), fingerprint(tiny_model)
    assert fingerprint(copy) == original
    assert fingerprint(copy, "int8") != original
    assert fingerprint(write_tiny_model(tmp_path / "theta", rope_theta=7.0)) != original

    # Other weights of the same size, under the same name and modification time.
    weights = copy / "model.safetensors"
    before = weights.stat()
    weights.write_bytes((write_tiny_model(tmp_path / "other", seed=1) / weights.name).read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fingerprint(copy) != original


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_is_the_same_model(tiny_model, tmp_path, serve, encoding):
    folder = write_tiny_model(tmp_path / "model")
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding=encoding, newline="\r\n")
    clients = [serve(model=model).client for model in (tiny_model, folder)]
    assert len({client.get_model().fingerprint for client in clients}) == 1
    assert len({client.create_session().generate("Hi", max_tokens=9).result().ids for client in clients}) == 1


@pytest.mark.parametrize("name", ["weights.bin", "layers.onnx", "warmturn.json"])
def test_a_cut_file_is_rebuilt(tiny_model, tmp_path, name):
    path = compile_model(tiny_model, tmp_path).folder / name
    whole = path.read_bytes()
    path.write_bytes(whole[:-10])
    compile_model(tiny_model, tmp_path)
    assert len(path.read_bytes()) == len(whole)


def test_a_failed_write_names_the_cause_and_leaves_nothing(tiny_model, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(StartupError, match=r"cannot write the compiled model.*File too large"):
            compile_model(tiny_model, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.suffix for path in (tmp_path / "models").iterdir() if path.suffix != ".lock"] == []


def test_two_servers_compile_once_after_a_killed_compile(real_model, tmp_path):
    killed = subprocess.Popen([*SERVER, "check", "--device", "cpu", "--model", real_model, "--data-dir", tmp_path])
    while not list(tmp_path.glob("models/*.partial/weights.bin")):
        assert killed.poll() is None
        time.sleep(0.005)
    killed.kill()
    killed.wait()
    assert {path.suffix for path in (tmp_path / "models").iterdir()} == {".partial", ".lock"}

    starting = [Server(real_model, tmp_path) for _ in range(2)]
    with starting[0] as first, starting[1] as second:
        replies = [s.client.create_session().generate("Hello", max_tokens=5).result().text for s in (first, second)]
    assert replies[0] == replies[1] != ""
    assert (first.log + second.log).count("Compiling") == 1
    assert not list(tmp_path.glob("models/*.partial"))


def test_models_are_listed_and_pruned_unless_they_are_in_use_or_recent(tiny_model, tmp_path):
    def models(*arguments):
        result = run_server_command("models", *arguments, "--data-dir", tmp_path)
        assert result.returncode == 0, result.stderr
        return result.stdout

    old, recent = (compile_model(tiny_model, tmp_path, precision).folder for precision in ("int4", "fp32"))
    (partial := tmp_path / f"models/{'0' * 32}.partial").mkdir()
    (foreign := tmp_path / "models/mine").mkdir()
    for folder in (old, partial):
        os.utime(folder, (0, 0))
    with Server(tiny_model, tmp_path) as server:
        running = tmp_path / "models" / server.client.get_model().fingerprint
        assert re.search(rf"tiny +cpu int8 +[\d.]+ MB +in use +{running.name}", models("list"))
        assert f"Removed tiny ({old.name})" in models("prune", "--unused-for", "30d")
        assert (old.exists(), partial.exists(), recent.exists()) == (False, False, True)
        models("prune")
        assert {path for path in (tmp_path / "models").iterdir() if path.is_dir()} == {running, foreign}
    models("prune")
    assert not running.exists()
