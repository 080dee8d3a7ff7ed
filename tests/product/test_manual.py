"""The manual's tables are the code's, its examples run, and its links lead somewhere."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GENERATOR = runpy.run_path(str(ROOT / "docs/generate.py"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), flags=re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_is_up_to_date_and_its_links_work(page):
    text = page.read_text()
    assert GENERATOR["regenerated"](text) == text, "run: python docs/generate.py"
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        if heading:
            assert f"# {heading.replace('-', ' ')}\n" in linked.read_text().lower()


def test_the_commands_in_the_guides_run(command, monkeypatch):
    assert command("demo", "--out", "demo").status == 0
    lines = [
        line
        for page in ("training", "methods", "privacy", "anomalies")
        for block in blocks(f"docs/{page}.md", "sh")
        for line in block.splitlines()
    ]
    assert len(lines) > 8
    for line in lines:
        done = command(*shlex.split(line, comments=True)[1:])
        assert done.status == 0, (line, done.err)
    monkeypatch.syspath_prepend(ROOT / "examples")
    own = command(
        "train", "demo/data/warm-hall.csv", "--label", "failure", "--method", "nesterov:Nesterov", "--json"
    ).json
    assert own["metrics"]["f1"] > 0.6


@pytest.mark.parametrize(
    "page", ["README.md", "docs/training.md", "docs/cryptography.md", "docs/simulation.md"]
)
def test_the_python_examples_run(page, capsys):
    for block in blocks(page, "python"):
        exec(block, {})
    assert capsys.readouterr().out
