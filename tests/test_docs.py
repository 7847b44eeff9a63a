"""Runs the docs' snippets and the examples on a simulated model, which checks that they work and nothing more."""

import os
import re
import subprocess
import sys
from pathlib import Path

import dspy
import pytest

from servers import Server
from simulated import model

ROOT = Path(__file__).parents[1]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ANSWERS = {"code": "def double(n):\n    return 2 * n", "sql": "SELECT 1", "grade": "3"}


def obliging(call):
    """Fills in whatever outputs are asked for."""
    names = re.findall(r"^\{(\w+)\}", call.turns[-1].rpartition("Output format")[2], re.MULTILINE)
    return "".join(f"<{name}>{ANSWERS.get(name, '4')}</{name}>" for name in names)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SNIPPET.search(page.read_text())], ids=lambda page: page.name
)
def test_a_pages_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "snippets"}
    with dspy.context(lm=model(obliging)):
        for snippet in SNIPPET.findall(page.read_text()):
            exec(compile(snippet, str(page), "exec"), namespace)
    assert len(namespace) > 2


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path):
    with Server(obliging) as server:
        environment = {**os.environ, "HOSTED_VLLM_API_BASE": server.url + "/v1"}
        command = [sys.executable, example, "hosted_vllm/tiny"]
        run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    assert "held-out problems" in run.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
