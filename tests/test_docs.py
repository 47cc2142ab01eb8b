"""The manual's examples run, and its tables know every option."""

import re
import subprocess
import sys
from pathlib import Path

import typer

from warmturn_server.cli import app

ROOT = Path(__file__).parents[1]


def test_the_python_examples_run(serve, real_model):
    address = serve(model=real_model).address
    pages = "".join(path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    examples = re.findall(r"```python\n(.*?)```", pages, re.DOTALL)
    assert examples
    for example in examples:
        assert subprocess.check_output([sys.executable, "-c", example.replace("localhost:50051", address)]).strip()


def test_every_server_option_is_documented():
    options = {name for parameter in typer.main.get_command(app).commands["serve"].params for name in parameter.opts}
    assert set(re.findall(r"^\| `(--[a-z-]+)` \|", (ROOT / "docs/server.md").read_text(), re.MULTILINE)) == options
