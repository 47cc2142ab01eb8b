"""Downloads, from a small Hub of the test's own on loopback."""

import hashlib
import http.server
import json
import os
import threading
import time

import pexpect
import pytest

from tests.support.models import write_tiny_model
from tests.support.server import SERVER, run_server_command

COMMIT = "a" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the folders under `server.root` as the models of the owner `tests`."""

    def do_GET(self):
        parts = self.path.split("?")[0].removeprefix("/api/models").split("/")
        folder = self.server.root / parts[2]
        if folder.name == "gated":
            return self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        if not folder.exists():
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        if "resolve" not in parts:
            info = {"id": f"tests/{folder.name}", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(info).encode())
        if parts[-1] not in files:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        self.server.requested.add(parts[-1])
        return self.reply(200, files[parts[-1]], {"ETag": f'"{digest(files[parts[-1]])}"'})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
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
