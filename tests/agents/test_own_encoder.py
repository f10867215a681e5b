"""A user's module in place of the encoder."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import SMALL, ForWalk, assert_same_run, resume
from tasks import Cue, Walk
from torch import nn

import mex_torch
from mex_torch import MexError
from mex_torch.cli import main

pytestmark = pytest.mark.usefixtures("short_warm_up")


class OnePixel(nn.Module):
    def __init__(self, *place):
        super().__init__()
        self.place = place

    def forward(self, image):
        return image[:, *self.place, None]


@pytest.mark.parametrize(("place", "learns"), [((1, 2, 4), True), ((1, 4, 2), False)])
def test_it_sees_the_observation_in_its_own_shape_and_is_all_that_the_agent_sees(train, place, learns):
    def show(cue, rng):
        image = np.zeros((2, 6, 6), np.uint8)
        image[1, 2, 4] = 100 * cue
        return image

    env = Cue(spaces.Box(0, 255, (2, 6, 6), np.uint8), show)
    score = train(env, encoder=OnePixel(*place), steps=200, eval_episodes=30).summary["eval_return"]
    assert score == 1 if learns else score < 0.6


@pytest.mark.parametrize("agent", ["mex-mf", "mex-mb", "mex-rnn"])
def test_it_is_trained_saved_and_resumed_exactly(train, agent):
    task = SMALL | {"agent": agent, "encoder": ForWalk, "planning_steps": 1, "sequence_length": 4}
    pieces, run = train(Walk, steps=19, **task).run_dir, train(Walk, steps=40, **task)
    first = mex_torch.load(pieces, encoder=ForWalk).encoder.module
    with pytest.raises(MexError, match="Pass it again"):
        resume(pieces, env=Walk, steps=40)
    resume(pieces, env=Walk, steps=40, encoder=ForWalk)
    assert_same_run(pieces, run.run_dir)
    last = mex_torch.load(pieces, encoder=ForWalk()).encoder.module
    assert not first.view[1].weight.equal(last.view[1].weight) and first.frozen.weight.equal(
        last.frozen.weight
    )


def test_loading_imports_nothing_and_the_command_line_imports_by_name(train, tmp_path):
    name = "helpers:ForWalk(4)"
    run = train("tasks:Walk-v0", encoder=name, steps=25, **SMALL)
    for load in (mex_torch.load, mex_torch.load_agent):
        with pytest.raises(MexError, match="encoder="):
            load(run.run_dir)
        with pytest.raises(MexError, match="layers differ"):
            load(run.run_dir, encoder=ForWalk(5))
    assert (
        main(["eval", str(run.run_dir)])
        == main(["train", "--resume", str(run.run_dir), "--steps", "26"])
        == 0
    )
    config = run.run_dir / "config.toml"
    config.write_text(config.read_text().replace(name, f"numpy:save('{tmp_path}/ran', 0)"))
    assert main(["eval", str(run.run_dir)]) == main(["export", str(run.run_dir), "--out", "x.onnx"]) == 1
    with pytest.raises(MexError, match="not a module class"):
        train(None, init=run.run_dir)
    assert not list(tmp_path.glob("ran*"))


def test_an_agent_of_your_own_takes_one(tmp_path):
    module = nn.Linear(3, 4)
    before = module.weight.clone()
    agent = mex_torch.Agent("mex-mf", spaces.Discrete(3), spaces.Discrete(2), encoder=module, replay_size=99)
    for step in range(25):
        agent.observe(step % 3, step % 2, step % 3, 0, True, False)
    agent.save(tmp_path / "agent.pt")
    loaded = mex_torch.Agent.load(tmp_path / "agent.pt", encoder=nn.Linear(3, 4))
    assert (loaded.values(1).value == agent.values(1).value).all() and module.weight.equal(before)


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (nn.Linear(3, 2), "failed on a batch"),
        (nn.Flatten(0), r"gave \(8,\)"),
        (dict, "not dict"),
        (3, "encoder"),
    ],
)
def test_an_encoder_that_does_not_fit_is_refused(train, encoder, message):
    with pytest.raises(MexError, match=message):
        train("CartPole-v1", encoder=encoder)
