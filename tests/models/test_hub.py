"""Downloads, from a small Hub of the test's own on loopback."""

import hashlib
import http.server
import json
import os
import resource
import shutil
import socket
import subprocess
import threading
import time

import pexpect
import pytest

from tests.support.models import write_tiny_model
from tests.support.server import SERVER, run_server_command
from warmturn_server.models.compiler import manifest

pytestmark = pytest.mark.integration

COMMIT, LATER_COMMIT = "a" * 40, "b" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the folders under `server.root` as the models of the owner `tests`. NAME@COMMIT is another revision."""

    commit = COMMIT

    def do_GET(self):
        parts = self.path.split("?")[0].removeprefix("/api/models").split("/")
        folder = self.server.root / parts[2]
        if statuses := self.server.errors.get((self.command, parts[-1])):
            return self.reply(statuses.pop(0), b"", {"Retry-After": 0})
        if folder.name == "gated":
            return self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        if not folder.exists():
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        revision = parts[4] if len(parts) > 4 else "main"
        self.commit = self.server.branches.get(revision, revision)
        folder = folder if self.commit == COMMIT else folder.with_name(f"{folder.name}@{self.commit}")
        if not folder.exists():
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        if "resolve" not in parts:
            info = {"id": f"tests/{parts[2]}", "sha": self.commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(info).encode())
        if (name := "/".join(parts[5:])) not in files or name in self.server.failing:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        self.server.requested.add(name)
        return self.reply(200, files[name], {"ETag": f'"{digest(files[name])}"'})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": self.commit, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.requested = tmp_path / "hub", set()
        server.branches, server.failing = {"main": COMMIT}, set()
        server.errors = {}  # the statuses that come first, by the method and the path's last part
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "home/hub"),
            "HF_TOKEN": "",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_only_needed_files_come_and_then_no_network_is_needed(hub, serve):
    (write_tiny_model(hub.root / "tiny") / "pytorch_model.bin").write_text("a pickle")
    online = serve(model="tests/tiny", env=hub.env)
    assert online.client.get_model().name == "tests/tiny"
    assert "downloading model.safetensors" in online.log
    assert hub.requested == {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}

    for broken_hub in (lambda connection, *_: connection.close(), lambda *_: time.sleep(60)):
        hub.RequestHandlerClass = broken_hub
        offline = serve(model="tests/tiny", env=hub.env)
        assert offline.client.get_model() == online.client.get_model()
        assert "using the cached copy" in offline.log


def test_a_busy_hub_is_asked_again_at_a_first_start_but_not_for_ever(hub, tmp_path):
    write_tiny_model(hub.root / "tiny")
    arguments = "compile", "--model", "tests/tiny", "--data-dir", tmp_path, "--output", tmp_path / "out"
    hub.errors = {("GET", "tiny"): [503] * 7}
    assert "downloading it from the Hub failed" in run_server_command(*arguments, env=hub.env).stderr
    assert hub.errors == {("GET", "tiny"): [503]}

    hub.errors = {("GET", "tiny"): [429, 502], ("HEAD", "config.json"): [500], ("GET", "model.safetensors"): [429]}
    result = run_server_command(*arguments, env=hub.env)
    assert result.returncode == 0, result.stderr
    assert "the Hub answered 429: trying again in 0 s" in result.stderr
    assert not any(hub.errors.values())

    # A first start that was cut off has left no copy to use.
    (tmp_path / f"home/hub/models--tests--tiny/snapshots/{COMMIT}/model.safetensors").unlink()
    hub.errors = {("GET", "tiny"): [429, 429]}
    assert run_server_command(*arguments, env=hub.env).returncode == 0


def test_a_revision_is_pinned_and_a_failed_download_leaves_the_earlier_one(hub, serve, tmp_path):
    write_tiny_model(hub.root / "tiny")
    write_tiny_model(hub.root / f"tiny@{LATER_COMMIT}", seed=1)
    first, offline = serve(model="tests/tiny", env=hub.env), {**hub.env, "HF_HUB_OFFLINE": "1"}
    assert first.client.get_model().revision == COMMIT
    assert f"tests/tiny is at commit {COMMIT}" in first.log

    hub.branches, hub.failing = {"main": LATER_COMMIT, "v1": COMMIT}, {"model.safetensors"}
    arguments = "compile", "--model", "tests/tiny", "--data-dir", tmp_path, "--output", tmp_path / "out"
    assert "downloading it from the Hub failed" in run_server_command(*arguments, env=hub.env).stderr
    again = serve(model="tests/tiny", env=offline)
    assert again.client.get_model() == first.client.get_model()
    assert f"using the cached copy of tests/tiny at {COMMIT}" in again.log

    hub.failing = set()
    for options, env, commit in [
        ((), hub.env, LATER_COMMIT),
        (("--revision", "v1"), hub.env, COMMIT),
        (("--revision", "v1"), offline, COMMIT),
    ]:
        assert run_server_command(*arguments, *options, env=env).returncode == 0
        assert manifest.read(tmp_path / "out")[1] == ("tests/tiny", commit)
    assert "no branch, tag or commit 'v2'" in run_server_command(*arguments, "--revision", "v2", env=hub.env).stderr
    (tmp_path / f"home/hub/models--tests--tiny/snapshots/{LATER_COMMIT}/model.safetensors").unlink()
    assert "the cached copy of tests/tiny is incomplete" in run_server_command(*arguments, env=offline).stderr


def test_only_the_chosen_gguf_file_comes_with_all_its_parts_and_its_projector(hub, tmp_path):
    parts = {f"Q4_K_M/model-Q4_K_M-0000{number}-of-00002.gguf" for number in (1, 2)}
    (hub.root / "quants/Q4_K_M").mkdir(parents=True)
    for name in (*parts, "model-Q8_0.gguf", "mmproj-Q4_K_M.gguf"):
        (hub.root / "quants" / name).write_text(name)
    arguments = "check", "--model", "tests/quants", "--gguf-file", "q4_k_m", "--data-dir", tmp_path
    assert "00001-of-00002.gguf is not a GGUF file" in run_server_command(*arguments, env=hub.env).stderr
    assert hub.requested == {*parts, "mmproj-Q4_K_M.gguf"}


def test_one_export_of_several_comes_with_its_data(hub, serve, exports):
    folder = shutil.copytree(exports("genai"), hub.root / "several")
    (folder / "onnx").mkdir()
    (folder / "model.onnx").rename(folder / "onnx/model_fp32.onnx")
    (folder / "model.onnx.data").rename(folder / "onnx/model.onnx.data")
    for unwanted in ("onnx/model_q4.onnx", "model.safetensors"):
        (folder / unwanted).write_text("not wanted")
    for env in (hub.env, {**hub.env, "HF_HUB_OFFLINE": "1"}):
        client = serve("--onnx-file", "model_fp32.onnx", model="tests/several", env=env).client
        assert client.create_session().generate("Hi", max_tokens=3, ignore_eos=True).result().ids
    assert {name for name in hub.requested if "model" in name} == {"onnx/model_fp32.onnx", "onnx/model.onnx.data"}


def test_an_export_in_a_subfolder_and_a_compiled_folder(hub, serve, exports, tiny_model, tmp_path):
    shutil.copytree(exports("genai"), hub.root / "nested/cpu/fp32")
    run_server_command("compile", "--model", tiny_model, "--data-dir", tmp_path, "--output", hub.root / "compiled")
    assert serve(model="tests/nested", env=hub.env).client.get_model().kv_layout == "dense"
    assert serve(model="tests/compiled", env=hub.env).client.get_model().kv_layout == "paged"


def test_no_network_and_no_cache(hub, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        env = {**hub.env, "HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        result = run_server_command("check", "--model", "tests/tiny", "--data-dir", tmp_path, env=env)
    assert result.returncode == 1
    assert "downloading it from the Hub failed" in result.stderr
    assert "Connection refused" in result.stderr


def test_a_download_that_does_not_fit_says_so_and_can_be_resumed(hub, tmp_path):
    write_tiny_model(hub.root / "tiny")
    arguments = ["check", "--model", "tests/tiny", "--data-dir", str(tmp_path)]
    result = subprocess.run(
        [*SERVER, *arguments],
        env=os.environ | hub.env,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "cannot store tests/tiny in" in result.stderr
    offline = run_server_command(*arguments, env={**hub.env, "HF_HUB_OFFLINE": "1"})
    assert "downloading it from the Hub failed" in offline.stderr
    assert run_server_command(*arguments, env=hub.env).returncode == 0


def test_a_terminal_shows_progress(hub, tmp_path):
    write_tiny_model(hub.root / "tiny")
    arguments = ["check", "--device", "cpu", "--model", "tests/tiny", "--data-dir", str(tmp_path)]
    process = pexpect.spawn(SERVER[0], SERVER[1:] + arguments, env=os.environ | hub.env | {"TERM": "xterm"}, timeout=60)
    process.expect(r"model.safetensors: +100%")
    process.expect("Compiling for cpu, int8")
    process.expect(pexpect.EOF)
    assert process.wait() == 0


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("missing", "neither a folder nor a Hub model"),
        ("gated", "is gated"),
        ("mamba", "model_type 'mamba'"),
        ("pickled", "only pickled weights"),
    ],
)
def test_refusals_come_before_any_weights(hub, tmp_path, name, cause):
    write_tiny_model(hub.root / "mamba", model_type="mamba")
    pickled = write_tiny_model(hub.root / "pickled")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    result = run_server_command("check", "--model", f"tests/{name}", "--data-dir", tmp_path, env=hub.env)
    assert result.returncode == 1
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
    assert not hub.requested & {"model.safetensors", "pytorch_model.bin"}
