"""The report, in a real browser."""

import os
import re
import shutil
import subprocess

import polars as pl
import pytest

import tierfed

HOSTILE = "<img src=x onerror=\"document.title='pwned'\">"


@pytest.fixture
def rendered(tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on the PATH")
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND", *quiet]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)

    def render(page):
        words = [browser, *flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", page.as_uri()]
        return subprocess.run(words, capture_output=True, text=True, check=True, timeout=120).stdout

    return render


def test_a_classifiers_report_has_every_part_and_keeps_text_as_text(machines, tmp_path, rendered):
    table = pl.read_csv(machines).with_columns(pl.col("state").replace("broken", HOSTILE))
    summary = tierfed.train(table, label="state", ignore="wear", rounds=6, out=tmp_path / "run").summary
    page = rendered(tmp_path / "run/report.html")
    assert "<img" not in page and "<script" not in page and "&lt;img src=x" in page
    assert not re.search(r"(src|href)=\"(?!data:)|url\(", page)
    for score in (summary["metrics"]["accuracy"], summary["baseline"]["accuracy"]):
        assert f"{score:.2%}" in page
    assert len(re.findall(r"constant guess \d", page)) == 4
    cells = [int(cell) for cell in re.findall(r'--share: [\d.]+">(\d+)<', page)]
    assert cells == [count for row in summary["details"]["confusion"][:2] for count in row]
    assert page.count("<svg") == 4
    assert all(f'"row">{tier}<' in page for tier in ("Devices", "Edges", "Cloud"))


def test_a_regressions_report_shows_residuals(machines, tmp_path, rendered):
    tierfed.train(machines, label="wear", ignore="state", rounds=1, out=tmp_path / "run")
    page = rendered(tmp_path / "run/report.html")
    assert "Residuals" in page and "Confusion" not in page
    assert not re.search(r'points="[^"]*(nan|inf)', page)
