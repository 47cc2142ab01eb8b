"""The package as users get it, installed outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pexpect
import psutil
import pytest

from tests.support.openai_api import connect
from tests.support.server import Server

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[1]


def run(*command, check=True, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, stdin=subprocess.DEVNULL, **options
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


class Environment:
    def __init__(self, folder):
        venv.create(folder, with_pip=False)
        self.folder, self.bin = folder, folder / "bin"

    def install(self, *requirements, **options):
        pip = [sys.executable, "-m", "pip", "--python", self.bin / "python", "install", "--no-compile"]
        run(*pip, "--constraint", ROOT / "constraints.txt", *requirements, **options)

    def serve_a_turn(self, model):
        with Server(model, self.folder / "data", command=[self.bin / "warmturn-server"]) as server:
            options = ["--address", server.address, "--stop", "."]
            result = run(self.bin / "warmturn", "generate", *options, "What is the capital of France?", cwd=self.folder)
            assert result.stdout == "The capital of France is Paris\n"
            return server.client.get_model().kv_layout, server.log


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a fresh clone would have it."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "--all"], [*identity, "commit", "--message", "Snapshot"]):
        run("git", *command, cwd=folder)
    return folder


def test_a_wheel_is_a_client_and_with_its_extra_a_server(repository, real_model, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, repository)  # by way of the source distribution
    (wheel,) = tmp_path.glob("*.whl")
    assert not wheel.name.endswith("-any.whl")
    environment = Environment(tmp_path / "environment")
    environment.install(wheel)
    (site,) = environment.folder.glob("lib/*/site-packages")
    assert not [*site.glob("onnx*"), *site.glob("numpy*"), *site.glob("tokenizers*")]
    assert "generate" in run(environment.bin / "warmturn", "--help").stdout
    assert "ONNX Runtime is not installed: " in run(environment.bin / "warmturn-server", "serve", check=False).stderr

    environment.install(f"{wheel}[cpu]")
    assert not list(site.glob("torch*"))
    assert environment.serve_a_turn(real_model)[0] == "paged"

    shutil.copytree(*ROOT.glob("build/gpu-wheel/onnxruntime_gpu-*.dist-info"), site / "onnxruntime_gpu-1.dist-info")
    both = run(environment.bin / "warmturn-server", "serve", check=False)
    assert "pip uninstall -y onnxruntime onnxruntime-gpu" in both.stderr


@pytest.mark.full
def test_a_git_url_serves_paged_or_without_a_compiler_dense(repository, real_model, tmp_path):
    environment, requirement = Environment(tmp_path), f"warmturn[cpu] @ git+{repository.as_uri()}"
    environment.install(requirement)
    assert environment.serve_a_turn(real_model)[0] == "paged"

    options = "--force-reinstall", "--no-deps", "--no-cache-dir"  # or pip would reuse the wheel that it just built
    environment.install(*options, requirement, env={**os.environ, "CC": "no-such-compiler"})
    layout, log = environment.serve_a_turn(real_model)
    assert layout == "dense"
    assert "operator was not built" in log
    options = ["--model", real_model, "--kv-cache", "paged", "--device", "cpu"]
    assert "paged cannot be used" in run(environment.bin / "warmturn-server", "serve", *options, check=False).stderr


def test_make_run_in_a_fresh_clone(repository, real_model, shared_server, data_dir, tmp_path):
    run("git", "clone", repository, tmp_path)
    env = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    env |= {"WARMTURN_MODEL": str(real_model), "WARMTURN_DATA_DIR": str(data_dir), "RUNTIME": "cpu"}
    env |= {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    assert "blue" in run("make", "--silent", "run", cwd=tmp_path, env=env).stdout
    taken = run("make", "run", cwd=tmp_path, env=env | {"WARMTURN_LISTEN": shared_server.address}, check=False)
    assert "the port is in use" in taken.stderr
    env["WARMTURN_LISTEN"] = "127.0.0.1:0"

    chat = pexpect.spawn("make run", cwd=tmp_path, env=env, encoding="utf-8", timeout=120)
    chat.expect("you>")
    assert connect(re.search(r"API is at (\S+)", chat.before)[1]).models.list().data
    started = psutil.Process(chat.pid).children(recursive=True)
    chat.send("Write a very long story that starts with the words once upon a time.\r")
    chat.expect("Once upon")
    chat.sendintr()
    chat.expect("(?s)Stopped.*you>")
    chat.send("What is the capital of France?\r")
    chat.expect("(?s)Paris.*you>")
    chat.sendeof()
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0
    assert not [process for process in started if process.is_running()]
