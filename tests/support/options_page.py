"""Writes docs/options.md from the options of `serve`. Run `python -m tests.support.options_page` after changing one."""

import typer

from tests.support.programs import ROOT
from warmturn_server.cli.commands import app

PAGE = ROOT / "docs/options.md"
HEAD = """# Options

<!-- Generated from the code by `python -m tests.support.options_page`. -->

These are the options of `warmturn-server serve`. Each is also an environment variable: `--kv-memory` is
`WARMTURN_KV_MEMORY`. Sizes take units such as `512MiB`, `2Gi` or `500MB`, and times `500ms`, `10s`, `1h30m` or `30d`.
Only `--model` and `--adapter` may be repeated, and their variables have one on each line.

| Option | Meaning | Default |
|---|---|---|
"""


def row(option):
    meaning, _, default = option.help.partition("Default: ")
    if not default:
        default = "off" if option.default is False else "none" if option.default in (None, "") else option.default
    names = ", ".join(f"`{name}`" for name in (*option.opts, *option.secondary_opts))
    return f"| {names} | {meaning.strip().removesuffix('.')} | {str(default).removesuffix('.')} |\n"


def page():
    return HEAD + "".join(map(row, typer.main.get_command(app).commands["serve"].params))


if __name__ == "__main__":
    PAGE.write_text(page())
