"""What all commands do with their options."""

import pytest
from typer.testing import CliRunner

from tests.support.server import run_server_command
from warmturn import cli
from warmturn_server.cli import commands


@pytest.mark.parametrize(
    ("app", "line", "option"),
    [
        (commands.app, "serve --adapter a --adapter b", "--adapter"),
        (commands.app, "serve --revision=a --listen 127.0.0.1:0 --revision b", "--revision"),
        (commands.app, "serve --cuda-graphs --no-cuda-graphs", "--cuda-graphs"),
        (commands.app, "compile --output a --output b", "--output"),
        (commands.app, "models list --data-dir a --data-dir b", "--data-dir"),
        (cli.app, "generate Hi --system a --system b", "--system"),
        (cli.app, "sessions list --address a --address b", "--address"),
    ],
)
def test_no_repeated_option_is_dropped(app, line, option):
    result = CliRunner().invoke(app, line.split())
    assert (result.exit_code, f"{option} is given more than once" in result.output) == (2, True)


def test_an_option_may_repeat_its_value(tmp_path):
    assert run_server_command("models", "list", "--data-dir", tmp_path, f"--data-dir={tmp_path}").returncode == 0
