import itertools
import os

import gymnasium
import pytest
import torch
from threadpoolctl import threadpool_limits

import mex_torch
from mex_torch.settings import Settings

torch.set_num_threads(1)
threadpool_limits(1, "blas")


def pytest_configure(config):
    """Compiled updates are kept with pytest's own cache, and not in the user's."""
    os.environ["XDG_CACHE_HOME"] = str(config.rootpath / ".pytest_cache" / "xdg")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would otherwise contact its makers


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the `train` fixture's runs learn")


@pytest.fixture
def train(tmp_path, pytestconfig):
    """`mex_torch.train`, quietly, with a short evaluation, each run in a new folder."""
    numbers = itertools.count()

    def run(env, **settings):
        defaults = {"run_dir": tmp_path / f"run{next(numbers)}", "eval_episodes": 2, "quiet": True}
        defaults["device"] = pytestconfig.getoption("device")
        return mex_torch.train(env=env, **defaults | settings)

    return run


@pytest.fixture(autouse=True)
def late_compiling(monkeypatch):
    """Most tests would build something of their own, and stop before that had been repaid."""
    monkeypatch.setattr("mex_torch.agents.schedule._UNCOMPILED_SHARE", 1.0)


@pytest.fixture
def register(monkeypatch):
    """Gives a factory a Gymnasium id until the test ends, and returns the id."""

    def add(name, factory, **options):
        spec = gymnasium.envs.registration.EnvSpec(name, entry_point=factory, **options)
        monkeypatch.setitem(gymnasium.registry, name, spec)
        return name

    return add


@pytest.fixture
def short_warm_up(monkeypatch):
    """Updates begin after 20 steps, in this process."""
    monkeypatch.setattr(Settings.model_fields["warm_up_steps"], "default", 20)
    Settings.model_rebuild(force=True)
    yield
    monkeypatch.undo()
    Settings.model_rebuild(force=True)
