"""Whole runs of mex-mb: exploring, choosing a form of model, and what it reports."""

import functools
import math

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation, TransformReward
from helpers import assert_same_story, board, episodes, resume, weights
from tasks import ONE_TORQUE, Cue, OneStep

import mex_torch
from mex_torch import MexError
from mex_torch.cli import main
from mex_torch.hypotheses.neural.hypothesis import NeuralModel


@pytest.fixture
def train(train):
    return functools.partial(train, agent="mex-mb", planning_steps=1)


def curve(run, tag):
    return [event.value for event in board(run.run_dir).Scalars(tag)]


def ends_as_table(run):
    curves = board(run.run_dir)
    has_states = "model/states" in curves.Tags()["scalars"]
    return has_states and curves.Scalars("model/states")[-1].step == run.summary["steps"]


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.slow
def test_deep_sea_is_solved_by_optimism_and_not_without(train, seed):
    def treasures(run):
        return sum(episode["return"] > 0.5 for episode in episodes(run.run_dir))

    task = {"env_kwargs": {"size": 12, "mapping_seed": seed}, "steps": 12 * 60, "seed": seed}
    run = train("mex/DeepSea-v0", **task)
    assert treasures(run) > 6
    assert run.summary["eval_return"] == pytest.approx(0.99)

    assert treasures(train("mex/DeepSea-v0", eta=math.inf, **task)) == 0


def shown_as(size, show):
    return Cue(spaces.Box(-10, 10, (size,)), lambda cue, rng: np.asarray(show(cue, rng), np.float32))


@pytest.mark.parametrize(
    ("env", "is_table"),
    [
        (Cue(spaces.Discrete(999), lambda cue, rng: rng.integers(999)), True),
        (shown_as(999, lambda cue, rng: np.arange(999) == rng.integers(1100)), True),
        (shown_as(2, lambda cue, rng: [cue / 3, -cue]), False),
        (shown_as(2, lambda cue, rng: [cue, rng.random()]), False),
        (Cue(action_space=ONE_TORQUE, answers=([-1], [0], [1])), False),
    ],
    ids=["small space", "one-hot or zeros", "recurring", "continuous states", "continuous actions"],
)
@pytest.mark.slow
def test_the_form_of_model_follows_the_spaces_and_the_data(train, env, is_table):
    assert ends_as_table(train(env, steps=205)) == is_table


def test_a_flag_chooses_the_form(train):
    assert ends_as_table(train(shown_as(2, lambda cue, rng: [cue / 3, -cue]), steps=205, model_form="table"))
    assert not ends_as_table(train("FrozenLake-v1", steps=205, model_form="networks", hidden=[8]))
    with pytest.raises(MexError, match="needs discrete actions"):
        train("Pendulum-v1", model_form="table")


class FewThenMany(Cue):
    """Its cue is one-hot for 400 episodes, and after that blurred."""

    def __init__(self):
        super().__init__(spaces.Box(-1, 2, (3,)), self.blur)
        self.shown = 0

    def blur(self, cue, rng):
        self.shown += 1
        return np.float32(np.eye(3)[cue] + (self.shown > 800) * rng.uniform(-0.1, 0.1, 3))


@pytest.mark.parametrize("catches_up", [True, False])
@pytest.mark.slow
def test_networks_take_over_from_a_table_with_no_dip(train, monkeypatch, catches_up):
    if not catches_up:
        monkeypatch.setattr("mex_torch.agents.learner._MOST_CATCHING_UP", 0)
    run = train(FewThenMany(), steps=401, hidden=[16], eval_episodes=0)
    assert not ends_as_table(run)
    answers = [run.policy.predict(np.float32(np.eye(3)[cue] + 0.05))[0] for cue in range(3)]
    assert (answers == [0, 1, 2]) == catches_up


@pytest.mark.parametrize("stop", [150, 210])
@pytest.mark.slow
def test_a_run_resumes_exactly_on_either_side_of_the_change_of_form(train, stop):
    settings = {"steps": 220, "hidden": [8], "planning_steps": "auto"}
    whole = train("CartPole-v1", **settings)

    def interrupt(event):
        if event.step == stop:
            raise RuntimeError("power cut")

    folder = whole.run_dir.with_name("broken")
    with pytest.raises(RuntimeError, match="power cut"):
        train("CartPole-v1", run_dir=folder, checkpoint_every=stop - 1, callbacks=interrupt, **settings)
    assert_same_story(whole.run_dir, resume(folder).run_dir)


def test_a_saved_table_answers_for_a_state_it_never_saw(train):
    policy = mex_torch.load(train(Cue(spaces.Discrete(4)), steps=250).run_dir)
    assert policy.predict(np.arange(3))[0].tolist() == [0, 1, 2]
    assert policy.predict(3, action_masks=[0, 0, 1])[0] == 2


class Loop(gymnasium.Env):
    """From state 0, action 1 pays 1. Every other step leads back there. Action 2 is never allowed."""

    observation_space = action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.state = self.steps = 0
        return 0, {"action_mask": [1, 1, 0]}

    def step(self, action):
        reward = float(self.state == 0 and action == 1)
        self.state, self.steps = 0 if self.state else 1 + int(action), self.steps + 1
        over = self.steps == 9
        return self.state, reward, False, over, {"action_mask": [not over, not over, 0]}


@pytest.mark.slow
def test_a_blank_last_mask_opens_no_action_to_optimism(train):
    assert np.median([episode["return"] for episode in episodes(train(Loop(), steps=900).run_dir)[-20:]]) == 5


def test_a_saved_table_does_not_take_the_unknown_for_a_cheap_exit(train):
    class Corridor(gymnasium.Env):
        observation_space, action_space = spaces.Discrete(12), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.place = 0
            return 0, {}

        def step(self, action):
            stays = self.place == 0 and action == 0
            self.place += not stays
            return int(self.place), -0.5 if stays else -1.0, False, False, {}

    assert train(gymnasium.wrappers.TimeLimit(Corridor(), 10), steps=400).summary["eval_return"] == -5


@pytest.mark.slow
def test_a_tables_held_out_likelihood_is_that_of_the_true_coin(train):
    class Coin(Cue):
        def pay(self, action, answer):
            return 0.0

    run = train(Coin(endless=True), steps=1000, discount=0.5, eval_max_steps=1)
    # Three equally likely next states, and a reward with no error under a Gaussian of variance 1/H.
    expected = math.log(1 / 3) - 0.5 * math.log(2 * math.pi / 2)
    assert curve(run, "model/held_out_log_likelihood")[-1] == pytest.approx(expected, abs=0.1)


@pytest.mark.slow
def test_the_networks_held_out_likelihood_rises(train):
    first, *_, last = curve(train("Pendulum-v1", steps=1_000), "model/held_out_log_likelihood")
    assert last > first + 1


def blurred(env):
    rng = np.random.default_rng(0)
    return TransformObservation(env, lambda state: rng.random(1, np.float32), spaces.Box(0, 1, (1,)))


FORMS = {
    "table": functools.partial(OneStep, spaces.Discrete(2)),
    "networks": lambda **rest: blurred(OneStep(spaces.Discrete(2), **rest)),
    "networks and an actor": functools.partial(OneStep, ONE_TORQUE),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("terminated", "value"), [(True, 5.0), (False, 10.0)])
@pytest.mark.slow
def test_the_models_value_comes_to_the_real_return(train, form, terminated, value):
    env = FORMS[form](reward=lambda action: 5.0, terminated=terminated, truncated=not terminated)
    run = train(env, steps=450, discount=0.5, eta=math.inf, dither=0.5, hidden=[16], learning_rate=5e-3)
    assert np.mean(curve(run, "value/predicted")[-50:]) == pytest.approx(value, rel=0.05)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_however_small_eta_is_values_stay_near_their_bound(train, form):
    env = FORMS[form](terminated=False, truncated=True)
    run = train(env, steps=400, discount=0.5, eta=1e-6, hidden=[16], learning_rate=5e-3)
    # The value unit is 1, and the best return 2. A table stops one headroom above that, and networks two.
    bound = 4 if form == "table" else 6
    assert bound - 0.5 < max(curve(run, "value/predicted")) < bound + 1.5


@pytest.mark.parametrize("env_id", ["CliffWalking-v1", "Pendulum-v1"])
@pytest.mark.slow
def test_the_scale_of_rewards_changes_nothing(train, env_id):
    def trained(scale):
        def make():
            return TransformReward(gymnasium.make(env_id, max_episode_steps=50), lambda r: scale * r)

        return weights(train(make, steps=230).run_dir)

    assert trained(2.0**10).equal(trained(2.0**-10))


def test_the_authors_term_is_refused(train):
    with pytest.raises(MexError, match="for Q-networks"):
        train("CartPole-v1", value_term="authors")


@pytest.mark.parametrize(("flag", "imagined"), [("0", 0), ("3", 3), ("auto", 15)])
def test_planning_steps_sets_how_many_steps_are_imagined(tmp_path, monkeypatch, flag, imagined):
    planned = []
    monkeypatch.setattr(NeuralModel, "plan", lambda self, batch: planned.append(1))
    command = f"train --agent mex-mb --steps 202 --eval-episodes 1 --planning-steps {flag} --run-dir"
    assert main([*command.split(), str(tmp_path / "run")]) == 0
    assert len(planned) == 2 * imagined
