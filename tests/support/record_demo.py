"""Draws the README's picture from a real run of two turns and a restart: `python -m tests.support.record_demo`."""

import shlex
import subprocess
import sys
import tempfile
import textwrap
from html import escape
from pathlib import Path

from tests.support.programs import ROOT
from tests.support.server import Server

MODEL = "ibm-granite/granite-4.0-350m"
QUESTIONS = "I am Ada, and I live in Lisbon. Which river is near me?", "What is my name, and where do I live?"
COLUMNS, LINE_HEIGHT = 108, 20
COMMAND, REPLY, REMARK = "#7ee787", "#e6edf3", "#9198a1"


def take_turn(question, folder):
    """Starts a server, asks it one question and stops it. Returns the lines that a terminal shows, with colours."""
    command = ["warmturn", "generate", "--session", "demo", "--stats", question]
    with Server(MODEL, folder, "--store", f"sqlite:{folder}/sessions.db", "--kv-dir", f"{folder}/kv") as server:
        program = Path(sys.executable).with_name(command[0])
        output = subprocess.run(
            [program, *command[1:], "--address", server.address], capture_output=True, text=True, check=True
        )
    texts = (f"$ {shlex.join(command)}", COMMAND), (output.stdout, REPLY), (output.stderr, REMARK)
    return [(line, colour) for text, colour in texts for line in textwrap.wrap(text, COLUMNS)]


def draw(lines):
    rows = [
        f'<text x="16" y="{LINE_HEIGHT * number + 10}" fill="{colour}">{escape(line)}</text>'
        for number, (line, colour) in enumerate(lines, 1)
    ]
    size = f'width="{COLUMNS * 8 + 16}" height="{LINE_HEIGHT * len(lines) + 28}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="13">'
    return "\n".join([start, '<rect width="100%" height="100%" rx="8" fill="#0d1117"/>', *rows, "</svg>\n"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        before, after = (take_turn(question, scratch) for question in QUESTIONS)
    restart = [("", REMARK), ("# The server is stopped, and started again.", REMARK), ("", REMARK)]
    (ROOT / "docs/demo.svg").write_text(draw(before + restart + after))
