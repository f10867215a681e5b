"""`make`, with stand-ins for Python so that nothing is installed."""

import shutil
import subprocess

import pytest
from helpers import ROOT

# It passes the check of its version if its name is `new`, and makes a .venv that has a copy of it.
PYTHON = """#!/bin/sh
case "$*" in
    *venv*) rm -rf .venv; mkdir -p .venv/bin; cp "$0" .venv/bin/python ;;
    -c*) test {name} = new ;;
    *) echo "{name} runs $*" ;;
esac
"""


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_too_old_a_python_is_named_and_the_venv_that_one_left_is_replaced(tmp_path):
    def make(python):
        command = ["make", "train", f"PYTHON=./{python}"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("old", "new"):
        (tmp_path / name).write_text(PYTHON.format(name=name))
        (tmp_path / name).chmod(0o755)
    assert "is not Python 3.11 or later" in make("old").stderr and not (tmp_path / ".venv").exists()
    subprocess.run(["./old", "-m", "venv"], cwd=tmp_path, check=True)
    assert "new runs train.py" in make("new").stdout
