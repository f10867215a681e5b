"""ALE's envs, whose state and seeds are native."""

from functools import partial

import gymnasium
import pytest
from helpers import assert_same_run, episodes, leaves, resume, slow

import mex_torch

pytest.importorskip("ale_py")
pytestmark = pytest.mark.filterwarnings("error:The (vector )?env did not retrace")

SHORT = {"eval_episodes": 1, "eval_max_steps": 5, "hidden": [4], "first_channels": 2, "later_channels": 2}


def replay(folder):
    return leaves(mex_torch.load_agent(folder).state_dict()["experience"]["replay"])


@pytest.mark.slow
def test_sticky_actions_resume_exactly(train):
    arguments = {"obs_type": "ram", "repeat_action_probability": 0.5}
    task = {
        "env": "ale_py:ALE/Breakout-v5",
        "env_kwargs": arguments,
        "horizon": 30,
        "eval_every": 40,
        **SHORT,
    }
    in_parts, whole = (train(steps=steps, **task).run_dir for steps in (75, 130))
    assert replay(resume(in_parts, steps=130).run_dir) == replay(whole)


@pytest.mark.parametrize("mode", ["NextStep", *slow("SameStep")])
def test_its_vector_env_trains_and_resumes_with_the_default_seed(train, mode):
    arguments = {"max_num_frames_per_episode": 60, "noop_max": 2, "img_height": 20, "img_width": 20}
    make = partial(gymnasium.make_vec, "ALE/Pong-v5", 2, autoreset_mode=mode, **arguments)
    in_parts, whole = (train(make, steps=steps, **SHORT).run_dir for steps in (40, 70))
    resume(in_parts, env=make, steps=70)
    assert_same_run(in_parts, whole)
    assert len(episodes(whole)) >= 4 and replay(in_parts) == replay(whole)
