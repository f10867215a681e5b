"""Stable-Baselines3's agents in a sweep."""

import json

import gymnasium
import pytest
from helpers import episodes, raw_points
from stable_baselines3 import DQN

from mex_torch import MexError
from mex_torch.settings.seeds import split_seed
from mex_torch.sweep.baselines import train_baseline
from mex_torch.sweep.plan import plan


def run(folder, **given):
    train_baseline(folder, {"agent": "sb3-dqn", "eval_episodes": 2} | given, lambda step: None)
    return json.loads((folder / "summary.json").read_text())


def test_a_baseline_plays_the_episodes_that_the_library_plays_alone(tmp_path):
    summary = run(tmp_path, env="CartPole-v1", steps=600, seed=3, eval_every=200)
    alone = DQN("MlpPolicy", gymnasium.make("CartPole-v1"), seed=split_seed(3).agent).learn(600)
    assert [row["return"] for row in episodes(tmp_path)] == [each["r"] for each in alone.ep_info_buffer]
    assert [step for step, _ in raw_points(tmp_path)["eval/return"]] == [200, 400, 600]
    assert summary["steps"] == 600


@pytest.mark.parametrize(
    ("agent", "env"), [("sb3-dqn", "FrozenLake-v1"), ("sb3-sac", "mex/SwingUp-v0"), ("sb3-ppo", "Acrobot-v1")]
)
def test_more_steps_start_a_baseline_again_and_fewer_are_refused(tmp_path, agent, env):
    run(tmp_path, agent=agent, env=env, steps=50)
    summary = run(tmp_path, agent=agent, env=env, steps=103)
    assert (summary["steps"], summary["episodes"]) == (103, len(episodes(tmp_path)))
    assert [step for step, _ in raw_points(tmp_path)["eval/return"]] == [103]
    with pytest.raises(MexError, match="already taken 103"):
        run(tmp_path, agent=agent, env=env, steps=50)
    assert json.loads((tmp_path / "summary.json").read_text()) == summary


def test_a_baseline_stops_by_bsuites_rule(tmp_path):
    summary = run(tmp_path, env="mex/DeepSea-v0", env_kwargs={"size": 3}, goal="bsuite", steps=3_000)
    is_good = [row["return"] > 0.9 for row in episodes(tmp_path)]
    shares = [sum(is_good[:count]) / count for count in range(1, len(is_good) + 1)]
    assert summary["solved"]
    assert max(shares[:-1], default=0) <= 0.1 < shares[-1]


def test_our_settings_do_not_multiply_a_baseline():
    combinations = plan(None, {"agent": ["mex-mf", "sb3-dqn"], "eta": [2, 3]})
    methods = [folder.parent.name for each in combinations for folder in each.runs]
    assert methods == ["mex-mf_eta=2", "mex-mf_eta=3", "sb3-dqn"]


def test_a_baseline_never_writes_over_another_run(train):
    folder = train("CartPole-v1", steps=30).run_dir
    with pytest.raises(MexError, match="cannot change agent"):
        run(folder, steps=30)
    assert episodes(folder)


def test_what_a_baseline_cannot_do_is_named(train, tmp_path):
    with pytest.raises(MexError, match="sb3-dqn cannot learn this env"):
        run(tmp_path / "run", env="Pendulum-v1")
    with pytest.raises(MexError, match="mex-torch sweep"):
        train("CartPole-v1", agent="sb3-dqn")
    with pytest.raises(MexError, match="cannot be measured"):
        plan(None, {"agent": ["sb3-dqn"], "measure": ["regret"]})
