"""The Dockerfile's steps, run in an empty folder. No image is built: steps that change the system are left out."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import ROOT
from tests.support.server import Server

pytestmark = pytest.mark.integration


def instructions(target):
    """Of the stage, after those of the stages that it starts from or copies from."""
    stages, steps = {}, None
    for word, rest in re.findall(r"^([A-Z]+) (.*)", (ROOT / "deploy/Dockerfile").read_text(), re.MULTILINE):
        if word == "FROM":
            base, _, name = rest.split()
            steps = stages[name] = list(stages.get(base, ()))
        elif source := re.match(r"--from=(\S+) (\S+) \2$", rest):
            steps += stages[source[1]]
        elif steps is not None:
            steps.append((word, rest))
    return stages[target]


@pytest.mark.full
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_the_steps_install_a_server(target, tiny_model, tmp_path):
    def moved(text):
        return re.sub(r"(?<![\w/])/(src|opt|data)\b", lambda match: f"{tmp_path}{match[0]}", text)

    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").symlink_to(Path(sys.executable).resolve())
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    env |= {"PATH": f"{tmp_path}/bin:{os.defpath}"}
    allowed, steps = (ROOT / "deploy/Dockerfile.dockerignore").read_text().split(), instructions(target)
    for word, rest in steps:
        if word == "ENV":
            env |= dict(pair.split("=", 1) for pair in moved(rest).replace("$PATH", env["PATH"]).split())
        elif word == "COPY":
            *sources, place = shlex.split(moved(rest))
            for source in sources:
                assert f"!{source}" in allowed
                if (ROOT / source).is_dir():
                    shutil.copytree(ROOT / source, place, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
                else:
                    Path(place).mkdir(exist_ok=True)
                    shutil.copy(ROOT / source, place)
        elif word == "RUN" and not rest.startswith(("apt-get", "useradd")):
            result = subprocess.run(["sh", "-c", moved(rest)], env=env, cwd=tmp_path, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
    shutil.rmtree(tmp_path / "src")

    assert (dict(steps)["USER"], env["WARMTURN_DEVICE"]) == ("10001:10001", target)
    env |= {"WARMTURN_DEVICE": "cpu", "PYTHONPATH": ""}
    with Server(tiny_model, tmp_path / "data", env=env, command=["warmturn-server"]) as server:
        assert server.client.get_model().kv_layout == "paged"
        assert server.client.create_session().generate("Hi", max_tokens=3, ignore_eos=True).result().ids
    (site,) = tmp_path.glob("opt/warmturn/lib/*/site-packages")
    assert (site / "opentelemetry/sdk").exists()
    assert bool(list(site.glob("nvidia/*/lib/libcudart.so.13"))) == (target == "cuda")
    shutil.rmtree(tmp_path / "opt")
