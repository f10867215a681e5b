"""The recipes and worked examples in agents/ and envs/."""

import json
import subprocess
import sys
import tomllib

import pytest
from helpers import ROOT


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("agents/*.toml")), ids=lambda path: path.name)
def test_a_recipe_trains_with_its_settings(train, recipe):
    run = train("CartPole-v1", config=recipe, steps=210)
    saved = tomllib.loads((run.run_dir / "config.toml").read_text())
    assert tomllib.loads(recipe.read_text(encoding="utf-8")).items() <= saved.items()


@pytest.mark.slow
def test_the_example_env_is_solved(tmp_path):
    command = ["train.py", "--env", "envs.corridor:Corridor-v0", "--steps", "3000", "--run-dir", tmp_path]
    subprocess.run([sys.executable, *command], cwd=ROOT, check=True)
    assert json.loads((tmp_path / "summary.json").read_text())["eval_return"] == 1


@pytest.mark.slow
def test_the_example_hypothesis_class_learns(tmp_path):
    output = subprocess.check_output([sys.executable, ROOT / "agents/linear_q.py"], cwd=tmp_path, text=True)
    assert output.endswith("return 0.99\n")
