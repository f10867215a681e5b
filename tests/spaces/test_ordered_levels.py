"""A Box of integers, and a mask that allows nothing."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import SMALL, resume
from tasks import OneStep

import mex_torch
from mex_torch import MexError
from mex_torch.run.saved_run import evaluate_run
from mex_torch.spaces import action_layouts
from mex_torch.spaces.actions import actions_of

pytestmark = pytest.mark.usefixtures("short_warm_up")

LEVELS = spaces.Box(np.array([0, -20, 3]), np.array([100, 20, 3]), dtype=np.int16)
MIXED = spaces.Dict(count=LEVELS, gear=spaces.Discrete(3), share=spaces.Box(0, 1, (1,)))


@pytest.mark.parametrize("space", [LEVELS, MIXED, spaces.Tuple([LEVELS, spaces.Box(0, 1, (1,))])], ids=str)
def test_every_level_comes_back_as_it_was_and_any_output_is_in_the_space(space):
    actions, rng = actions_of(space), np.random.default_rng(0)
    space.seed(0)
    for _ in range(200):
        action = space.sample()
        back = actions.decode(actions.encode(action))
        assert spaces.flatten(space, back) == pytest.approx(spaces.flatten(space, action), abs=1e-6)
        assert space.contains(actions.decode(actions.sample(rng)))


def test_a_number_between_levels_is_refused():
    with pytest.raises(MexError, match="outside its space"):
        actions_of(LEVELS).encode(np.array([1.5, 0, 3]))


@pytest.mark.slow
def test_it_finds_the_best_of_thousands_of_combinations_without_trying_each(train):
    env = OneStep(LEVELS, lambda action: -abs(action - [71, -4, 3]).sum())
    assert train(env, steps=700, hidden=[32, 32], batch_size=32, update_rate=1).summary["eval_return"] >= -2


@pytest.mark.slow
@pytest.mark.parametrize("space", [LEVELS, MIXED], ids=str)
def test_an_export_rounds_as_predict_does(train, tmp_path, space):
    pytest.importorskip("onnxruntime")
    from mex_torch.run.export import export  # it compares the file with predict

    assert export(train(OneStep(space), steps=5, **SMALL).policy, tmp_path / "policy.onnx").outputs


def test_a_run_that_took_the_levels_as_categories_goes_on_so(train, register, monkeypatch):
    name = register("Levels-v0", lambda: OneStep(spaces.Box(0, 9, (1,), np.int64), lambda action: action[0]))
    with monkeypatch.context() as patch:
        patch.setattr(action_layouts, "_MOST_UNORDERED", np.inf)
        old = train(name, steps=30, **SMALL)
    assert evaluate_run(old.run_dir, False, None, {}).mean == old.summary["eval_return"]
    for run in resume(old.run_dir, steps=40), train(name, init=old.run_dir, steps=5):
        assert run.policy.actions.layout["kind"] == "discrete"
    assert train(name, steps=5).policy.actions.layout["kind"] == "continuous"


class Masked(gymnasium.Wrapper):
    def __init__(self, env, mask):
        super().__init__(gymnasium.wrappers.TimeLimit(env, 5))
        self.action_masks = lambda: mask


def test_a_mask_for_ordered_levels_is_refused_and_not_ignored(train):
    with pytest.raises(MexError, match="a Box of integers takes none, but a MultiDiscrete does"):
        train(Masked(OneStep(spaces.Box(0, 9, (1,), np.int64)), np.arange(10) < 5), steps=5)


@pytest.mark.parametrize(
    ("space", "best"), [(spaces.Discrete(3), 2), (spaces.MultiDiscrete([40, 40]), None)], ids=str
)
def test_a_mask_that_allows_nothing_says_nothing(train, space, best):
    mask = np.zeros(3 if best else 80)
    run = train(Masked(OneStep(space, np.sum, terminated=False), mask), steps=120, **SMALL)
    action = mex_torch.load(run.run_dir).predict(0, action_masks=mask)[0]
    assert (action == run.policy.predict(0)[0]).all()
    assert best in (None, action.tolist())
