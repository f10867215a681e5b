"""An env that cannot be used gets one clear message. A bug in one keeps its traceback."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv
from tasks import OneStep

import mex_torch
from mex_torch import MexError


class NotAGymnasiumEnv:
    def step(self, action):
        return 0, 0.0, False, {}


class ResetTakesNoSeed(OneStep):
    def reset(self):
        return 0


class ResetGivesNoInfo(OneStep):
    def reset(self, **kwargs):
        return np.zeros(2)


class StepGivesFour(OneStep):
    def step(self, action):
        return 0, 0.0, False, {}


class NoActionSpace(OneStep):
    def __init__(self):
        pass


class BugThatLooksLikeTheOldApi(OneStep):
    def step(self, action):
        _, _, _, _, _ = range(4)


@pytest.fixture(params=["instance", "id"])
def given_as(request, register):
    """An id also puts Gymnasium's wrappers between the env and the run."""

    def source(factory):
        return register("Bad-v0", factory, max_episode_steps=9) if request.param == "id" else factory()

    return source


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (NotAGymnasiumEnv, "old Gym API"),
        (ResetTakesNoSeed, "reset takes no `seed`"),
        (ResetGivesNoInfo, "reset must return"),
        (StepGivesFour, "step must return five"),
        (NoActionSpace, "action_space is .* gymnasium.spaces"),
        (lambda: DummyVecEnv([OneStep]), "is a vector env"),
    ],
)
def test_an_env_with_the_wrong_interface_is_refused(train, given_as, factory, message):
    with pytest.raises(MexError, match=message):
        train(given_as(factory))


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"inventory": 1}, r"observation has no key 'stock', only \['inventory'\]"),
        ([{"stock": 1}], "observation is a list, where its space has a Dict"),
        ({"stock": "full"}, r"observation\['stock'\] is a str, not an array of numbers"),
    ],
)
def test_a_bad_dict_observation_is_described(train, observation, message):
    class Shop(OneStep):
        observation_space = gymnasium.spaces.Dict(stock=gymnasium.spaces.Discrete(2))

        def reset(self, *, seed=None, options=None):
            return observation, {}

    with pytest.raises(MexError, match=f"At the first reset, the env's {message}"):
        train(Shop())


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ([OneStep()], {}, "agent comes before the env"),
        (["MlpPolicy", OneStep()], {}, "Did you mean 'mex-mf'"),
        ([], {"callback": print}, "Did you mean 'callbacks'"),
        ([], {"policy_kwargs": {}}, "Did you mean 'hidden'"),
        ([], {"xyzzy": 1}, "'xyzzy'. See --help-all.$"),
        ([], {"env": "shop.py"}, "--env shop:YourEnv-v0"),
    ],
)
def test_a_newcomers_slip_gets_the_way_forward(arguments, keywords, message):
    with pytest.raises(MexError, match=message):
        mex_torch.train(*arguments, **keywords)


def test_a_reset_without_options_is_named(train, register):
    class NoOptions(OneStep):
        def reset(self, seed=None):
            return 0, {}

    with pytest.raises(MexError, match="reset takes no `options`"):
        train(register("NoOptions-v0", NoOptions))


def test_a_bug_in_an_env_is_passed_on(train, given_as):
    with pytest.raises(ValueError, match="expected 5, got 4"):
        train(given_as(BugThatLooksLikeTheOldApi))


def test_a_bug_in_an_envs_constructor_is_passed_on_even_from_inside_gymnasium(train, given_as):
    with pytest.raises(ValueError, match="low"):
        train(given_as(lambda: OneStep(gymnasium.spaces.Box(1, 0, (1,)))))


def test_a_missing_import_in_the_users_module_is_passed_on(train, tmp_path, monkeypatch):
    (tmp_path / "my_maze.py").write_text("import my_physics")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="my_physics"):
        train("my_maze:Maze-v0")


@pytest.mark.parametrize("absent", ["mujoco", "imageio"])
@pytest.mark.slow
def test_a_missing_extra_gets_its_install_command(tmp_path, absent):
    program = f"import sys; sys.modules[{absent!r}] = None; import mex_torch.__main__"
    command = [sys.executable, "-c", program, "train", "--env", "Hopper-v5"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert 'pip install "gymnasium[mujoco]"' in line
