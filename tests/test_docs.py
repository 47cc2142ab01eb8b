"""The manual's examples run, its links lead somewhere, and its page of options is current."""

import re
import subprocess
import sys
from pathlib import Path

from tests.support import options_page
from tests.support.models import REAL_TEMPLATES
from tests.support.server import HTTP

ROOT = Path(__file__).parents[1]


# What each page's examples print, in order. The model's own words are held only where they are certain.
PRINTED = {
    "README.md": [r".*\bblue\b.*"],
    "getting-started.md": [r".+ device\n", r".*\bParis\b.*"],
    "connect.md": [r".*\bParis\b.*"],
    "openai.md": [r".+\nTrue\n"],
    "chat-products.md": [
        r"Rivers \| Name a river\.\n\w{16} 20[^\n]* user None\n\w{16} 20[^\n]* assistant max_tokens\n1\n",
        r".*\bSpokes.*\nWhat is the shop called\?\n\[\('source', 'About us'\), \('vote', 'up'\)\]\n",
        r"\['What is the capital of France\?', 'The capital of France is Paris\.'\]\n three, four.*",
        r"Tell a story\.\n200 2\n",
        r"device\n",
    ],
    "clients.md": [r"[^\n]*Ada.*\n \w+ Usage\(prompt_token_count=\d+, .*\)\n.+", r".*\b(Nile|Amazon|River)\b.*"],
    "generation.md": [
        r"\{'city': '.+', 'is_capital': (True|False)\}\n(Yes|No)\n\d{4}\n",
        r"Candidate\([^\n]*' Paris'[^\n]*\[' Paris', [^\n]*\]\n(Candidate[^\n]*\n){2}",
        r"2 of 4\n",
    ],
    "sessions.md": [r"\w.*\n.+\n\w+\(cached_token_count=[1-9]\d+, cache_miss=None\)\n"],
    "stateless.md": [r"\w.* four, five[^\n]*\nHello \d\d\n\d\d?\.\d+\n\d{3,}\.\d+\n\d+ None \S+\n(\d+ -\S+ \S+\n){2}"],
    "retrieval.md": [r"\[0\.[12], 0\.[345]\]\nYou can return a bicycle within 30 days for a full refund\.\n"],
    "tools.md": [r"tool_calls \(ToolCall\(name='get_weather', arguments=\{'city': .*\)\n.+", r".*\d.*"],
}


def test_the_python_examples_print_what_they_should(serve, real_model):
    encoders = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
    plain = serve(*HTTP, *(f"--model={name}" for name in encoders), model=real_model)
    # SmolLM2's own template has neither tools nor reasoning.
    with_tools = serve("--chat-template", REAL_TEMPLATES / "qwen3.jinja", model=real_model).address
    wrong = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
        for code, pattern in zip(examples, PRINTED.get(page.name, []), strict=True):
            code = code.replace("localhost:50051", with_tools if page.name == "tools.md" else plain.address)
            code = code.replace("http://localhost:8000", plain.base_url.removesuffix("/v1"))
            output = subprocess.check_output([sys.executable, "-c", code], text=True)
            if not (output.strip() and re.fullmatch(pattern, output, re.DOTALL)):
                wrong.append(f"{page.name} printed {output!r}")
    assert not wrong, "\n".join(wrong)


def test_links_lead_to_files_and_headings_that_exist():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_page_of_options_is_current():
    assert options_page.PAGE.read_text() == options_page.page(), "run python -m tests.support.options_page"
