"""The manual's examples run, and its tables know every option."""

import re
import subprocess
import sys
from pathlib import Path

import typer

from tests.support.models import REAL_TEMPLATES
from warmturn_server.cli.commands import app

ROOT = Path(__file__).parents[1]


def test_the_python_examples_run(serve, real_model):
    plain = serve(model=real_model).address
    # SmolLM2's own template has neither tools nor reasoning.
    with_tools = serve("--chat-template", REAL_TEMPLATES / "qwen3.jinja", model=real_model).address
    pages = (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    examples = [
        (page, code) for page in pages for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    ]
    assert examples
    for page, code in examples:
        code = code.replace("localhost:50051", with_tools if page.name == "tools.md" else plain)
        print(output := subprocess.check_output([sys.executable, "-c", code], text=True))
        assert output.strip()


def test_every_server_option_is_documented():
    options = {name for parameter in typer.main.get_command(app).commands["serve"].params for name in parameter.opts}
    assert set(re.findall(r"^\| `(--[a-z-]+)` \|", (ROOT / "docs/server.md").read_text(), re.MULTILINE)) == options
