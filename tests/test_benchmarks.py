"""The command behind docs/results.md, and that the docs show what it recorded."""

import importlib
import math
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize("name", ["README.md", "docs/results.md"])
def test_the_tables_are_those_of_the_csv(benchmarks, name):
    page, known = benchmarks("page"), benchmarks("records").read(ROOT / "docs/results.csv")
    text = (ROOT / name).read_text(encoding="utf-8")
    assert page.filled(text, known) == text
    assert page.filled(text, {}) != text


def test_every_table_is_on_the_page(benchmarks):
    text = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    assert [name for name in benchmarks("suites").TABLES if text.count(f"<!-- table {name} -->") != 1] == []


@pytest.mark.parametrize(
    ("figures", "text"),
    [
        ([3_377.1, 2_580.2, 3_199.9], "**3,200** (2,580 to 3,377)"),
        ([-0.001, -80.64, 0.951], "**0** (−80.6 to 0.95)"),
        ([0.0], "**0** (one seed)"),
        ([500, 500], "**500** (every seed)"),
        ([2_000, math.inf, 4_000], "**4,000** (2,000 to 4,000; 2 of 3 solved)"),
        ([math.inf, 2_000, math.inf], "**unsolved** (2,000; 1 of 3 solved)"),
        ([math.inf] * 3, "0 of 3 solved"),
    ],
)
def test_a_cell_hides_no_failed_seed(benchmarks, figures, text):
    assert benchmarks("page").median_and_range(figures) == text


@pytest.mark.slow
def test_the_command_makes_only_the_missing_runs(tmp_path):
    for folder in ("benchmarks", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    cell, csv = "deep-sea: 10: `mex-mf`:", tmp_path / "docs/results.csv"

    def run(only):
        command = [sys.executable, tmp_path / "benchmarks/results.py", "--only", only, "--workers", "1"]
        return subprocess.run(command, capture_output=True, encoding="utf-8")

    csv.unlink()
    assert len(run(f"{cell} seed 502").stdout.splitlines()) == 1
    assert "| 10 | not yet run |" in (tmp_path / "docs/results.md").read_text(encoding="utf-8")
    assert [line.split("seed ")[1][:3] for line in run(cell).stdout.splitlines()] == ["501", "503"]
    assert "| 10 | **" in (tmp_path / "docs/results.md").read_text(encoding="utf-8")

    csv.write_bytes(renamed := csv.read_bytes().replace(b"deep-sea,10", b"deep-sea,11"))
    assert "no table has, deep-sea: 11" in run(cell).stderr
    assert csv.read_bytes() == renamed
