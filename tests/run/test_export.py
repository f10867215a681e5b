"""Exported policies, in onnxruntime against `predict`."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import SMALL, TESTS, ForWalk
from nested_actions import DIALS, MIXED, SPACES, Imitate
from tasks import Cue, Walk

import mex_torch
from mex_torch import MexError
from mex_torch.cli import main
from mex_torch.run.export import export

pytestmark = pytest.mark.usefixtures("short_warm_up")


def flattened(name, value):
    if not isinstance(value, dict | tuple):
        return {name: np.asarray(value)}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf: array for key, part in parts for leaf, array in flattened(f"{name}.{key}", part).items()}


def assert_plays_the_same(path, policy, env):
    """It is fed as the manual says: the env's own arrays, by name."""
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    inputs, outputs = (
        {each.name: each for each in ports} for ports in (session.get_inputs(), session.get_outputs())
    )
    (observation, info), state, played = env.reset(seed=1), None, set()
    for _ in range(40):
        feed = {name: each[None] for name, each in flattened("observation", observation).items()}
        if "action_mask" in info and policy.actions.takes_masks:
            feed["action_mask"] = np.asarray(info["action_mask"], bool)[None]
        if "state" in inputs:
            feed["state"] = np.zeros((1, inputs["state"].shape[1]), np.float32) if state is None else state
        found = dict(zip(outputs, session.run(None, feed), strict=True))
        action, state = policy.predict(observation, state, action_masks=info.get("action_mask"))
        expected = flattened("action", action) | ({} if state is None else {"next_state": state[0]})
        assert found.keys() == expected.keys()
        for name, value in expected.items():
            assert (found[name][0].shape, found[name].dtype) == (value.shape, value.dtype)
            np.testing.assert_allclose(found[name][0], value, atol=1e-4)
        played.add(repr(action))
        observation, _, *ends, info = env.step(action)
        if any(ends):
            (observation, info), state = env.reset(), None
    assert len(played) > 1


def many_categories():
    space = spaces.Tuple([spaces.Discrete(2_000, start=5), spaces.Box(1e9, 2e9, (1,), np.float64)])
    return Cue(space, lambda cue, rng: (np.int64(600 * cue + 5), np.array([1.5e9 + cue])))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (partial(gymnasium.make, "Pendulum-v1"), {"agent": "mex-mb", "planning_steps": 1}),
        (partial(gymnasium.make, "Taxi-v4"), {}),
        (Walk, {"agent": "mex-rnn", "sequence_length": 4}),
        (partial(Walk, continuous=True), {"encoder": ForWalk}),
        (many_categories, {}),
        (partial(Imitate, SPACES["tuple"]), {}),
        (partial(Imitate, MIXED, np.int8([0, 1, 1, 1, 1, 1])), {}),
        (partial(Imitate, DIALS), {"steps": 1_500}),  # until its action depends on the cue
    ],
)
def test_an_exported_policy_plays_as_predict_does(train, tmp_path, make, settings):
    pytest.importorskip("onnxscript")
    policy = train(make, **SMALL | {"steps": 300} | settings).policy
    export(policy, tmp_path / "policy.onnx")
    assert_plays_the_same(tmp_path / "policy.onnx", policy, make())


@pytest.mark.slow
def test_the_command_exports_a_run_of_the_first_release_and_names_no_path(tmp_path, capsys):
    pytest.importorskip("onnxscript")
    stored, path = TESTS / "stored_runs/format1/continuous", tmp_path / "policy.onnx"
    assert main(["export", str(stored), "--out", str(path)]) == 0
    assert "observation, float32 [batch, 3]" in capsys.readouterr().out
    assert_plays_the_same(path, mex_torch.load(stored), gymnasium.make("Pendulum-v1"))
    assert b".py" not in path.read_bytes()


@pytest.mark.slow
def test_a_file_that_would_act_differently_is_not_written(train, tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    monkeypatch.setattr("mex_torch.agents.portable._stretched", lambda actions, action: action)
    with pytest.raises(MexError, match="action differs from predict's"):
        export(train("Pendulum-v1", steps=30, horizon=5, **SMALL).policy, tmp_path / "policy.onnx")
    assert not list(tmp_path.glob("policy.onnx*"))


@pytest.mark.parametrize(
    ("settings", "name", "message"),
    [
        ({"agent": "mex-mb"}, "a.onnx", "Only networks can be exported"),
        ({"agent": "mex-pomdp"}, "a.onnx", "Only networks can be exported"),
        (
            {"env": "CartPole-v1", "wrappers": ["gymnasium.wrappers:NormalizeObservation"]},
            "a.onnx",
            "statistics",
        ),
        ({}, "policy.pt", r"ends in \.onnx"),
    ],
)
def test_what_cannot_be_exported_is_refused(train, tmp_path, settings, name, message):
    with pytest.raises(MexError, match=message):
        export(train(**{"env": "FrozenLake-v1", "steps": 2} | settings).policy, tmp_path / name)
