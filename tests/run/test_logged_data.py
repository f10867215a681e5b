"""Starting from logged transitions."""

import json
import pickle
import signal
from contextlib import nullcontext
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import SMALL, assert_same_run, resume, slow
from tasks import THREE_CUES, Cue, OneStep, Walk

import mex_torch
from mex_torch import MexError
from mex_torch.report.writing import write_report
from mex_torch.run.logs.progress import ProgressDisplay

FIELDS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")


def played(env, steps, choose=None):
    rows, (observation, _) = [], env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(steps):
        action = choose(observation) if choose else env.action_space.sample()
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, reward, following, terminated, truncated))
        observation = env.reset()[0] if terminated or truncated else following
    return {name: np.array(column) for name, column in zip(FIELDS, zip(*rows, strict=True), strict=True)}


@pytest.fixture
def saved(tmp_path):
    def save(columns):
        np.savez(tmp_path / "log.npz", **columns)
        return tmp_path / "log.npz"

    return save


def replay_of(run):
    return mex_torch.load_agent(run.run_dir).learner.experience.replay


def test_the_replay_begins_with_the_rows_and_their_episodes(train, saved):
    columns = {
        name: np.delete(each, 3, axis=0) for name, each in played(gymnasium.make("CartPole-v1"), 60).items()
    }
    run = train("CartPole-v1", data=saved(columns | {"notes": np.zeros(2)}), steps=5, **SMALL)
    replay = replay_of(run)
    assert (len(replay), run.summary["steps"], run.summary["episodes"]) == (64, 5, 0)
    assert (
        replay.observations.take(replay.next_state[:59])["features"] == columns["next_observations"]
    ).all()
    assert (replay.action[:59] == columns["actions"]).all()
    # The missing row breaks its episode, and the agent's own begins after the last.
    starts = [0, 3, *(np.flatnonzero(columns["terminations"][:-1]) + 1), 59]
    assert np.flatnonzero(replay.step[:64] == 0).tolist() == starts


@pytest.mark.parametrize("agent", ["mex-mf", "mex-mb"])
def test_demonstrations_solve_a_sea_that_the_steps_alone_could_not(train, saved, agent):
    env = gymnasium.make("mex/DeepSea-v0", size=12)
    right = env.unwrapped._right_action.ravel()
    task = {"agent": agent, "env_kwargs": {"size": 12}, "steps": 36, "warm_up_steps": 24, "eta": np.inf}
    log = saved(played(env, 24, lambda grid: right[grid.argmax()]))
    assert train("mex/DeepSea-v0", data=log, **task).summary["eval_return"] > 0.9
    assert train("mex/DeepSea-v0", **task).summary["eval_return"] < 0.1


def test_a_run_resumes_exactly_without_its_file(train, saved, short_warm_up):
    task = SMALL | {"data": saved(played(gymnasium.make("Pendulum-v1"), 30)), "horizon": 9, "data_updates": 1}
    pieces, unbroken = (train("Pendulum-v1", steps=steps, **task).run_dir for steps in (2, 20))
    task["data"].unlink()
    resume(pieces, steps=20)
    assert_same_run(pieces, unbroken)


def test_the_parts_of_dicts_and_tuples_have_names_of_their_own(train, saved):
    env = Cue(
        spaces.Dict(a=spaces.Discrete(3), b=spaces.Tuple([spaces.Discrete(2)])),
        lambda cue, rng: {"a": cue, "b": (0,)},
        spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]),
    )
    env.pay = lambda *_: 0.0
    columns = {f"{name}/{key}": [1, 0] for name in FIELDS[::3] for key in ("a", "b/0")}
    columns |= {"actions/0": [1, 0], "actions/1": [2, 1], "rewards": [[1], [2]], "terminations": [1.0, 0.0]}
    replay = replay_of(train(env, data=saved(columns | {"truncations": [0, 0]}), steps=1, eval_episodes=0))
    assert (replay.action[:2].tolist(), replay.reward[:2].tolist()) == ([5, 1], [1, 2])


def spoiled(name, row, value):
    def spoil(columns):
        columns[name] = columns[name].astype(float)
        columns[name][row] = value

    return spoil


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (spoiled("observations", 7, np.nan), "row 7 of observations .* NaN"),
        (spoiled("next_observations", 2, np.inf), "row 2 of next_observations"),
        (spoiled("actions", 5, 2), "row 5 of actions .* outside its space"),
        (spoiled("actions", 5, 0.5), "row 5 of actions"),
        (spoiled("rewards", 9, np.inf), "row 9 of rewards"),
        (spoiled("truncations", 0, 2), "row 0 of truncations .* not true or false"),
        (
            lambda columns: columns.update(action_masks=np.eye(2)[1 - columns["actions"]]),
            "row 0 of actions .* forbids",
        ),
        (lambda columns: columns.update(observations=columns["observations"][:, :3]), r"has shape \(3,\)"),
        (lambda columns: columns.update(rewards=columns["rewards"][1:]), "rewards has 9 rows"),
        (lambda columns: columns.update(rewards=1.0), "rewards is one value"),
        (lambda columns: columns.update(dones=columns.pop("terminations")), "no terminations.* dones"),
        (
            lambda columns: columns.update({name: each[:0] for name, each in columns.items()}),
            "no transitions",
        ),
    ],
)
def test_bad_data_are_refused_by_row_and_field_before_anything_is_written(
    train, saved, tmp_path, spoil, message
):
    spoil(columns := played(gymnasium.make("CartPole-v1"), 10))
    with pytest.raises(MexError, match=message):
        train("CartPole-v1", data=saved(columns), run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_d4rls_names_are_read_and_next_observations_come_from_the_next_rows(train, saved):
    columns = played(gymnasium.make("CartPole-v1", max_episode_steps=15), 100)
    ended, cut = columns.pop("terminations"), columns.pop("truncations")
    columns |= {"terminals": ended, "timeouts": cut}
    whole = replay_of(train("CartPole-v1", data=saved(columns), steps=1, **SMALL))
    assert whole.terminated[:100].tolist() == ended.tolist() and ended.any() and (cut & ~ended).any()

    following = columns.pop("next_observations")
    replay = replay_of(train("CartPole-v1", data=saved(columns), steps=1, **SMALL))
    kept = ended | ~np.append(cut[:-1], True)  # no row shows what followed the others
    count, goes_on = kept.sum(), ~ended[kept]
    found = replay.observations.take(replay.next_state[:count])["features"]
    assert len(replay) == count + 1 and (found[goes_on] == following[kept][goes_on]).all()
    assert replay.step[:count].tolist() == whole.step[:100][kept].tolist()
    assert replay.terminated[:count].tolist() == ended[kept].tolist()


@pytest.mark.parametrize(
    ("env", "rows"),
    [("CartPole-v1", slice(None)), ("CartPole-v1", [-1] * 40), ("FrozenLake-v1", [0] * 40)],
    ids=["copied too late", "never copied", "never copied, and left at the start"],
)
def test_a_log_of_one_reused_array_is_refused(train, saved, tmp_path, env, rows):
    columns = played(gymnasium.make(env), 40)
    columns["observations"] = columns["next_observations"] = columns["observations"][rows]
    with pytest.raises(MexError, match="next_observations equals observations in every row"):
        train(env, data=saved(columns), run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("part", "is_refused"), [([0, 1, 2, 0], True), ([0, 0, 1, 1], False)])
def test_one_part_may_stay_the_same_for_an_episode_but_not_for_each_step_alone(
    train, saved, part, is_refused
):
    env = Cue(spaces.Dict(a=THREE_CUES, b=THREE_CUES), lambda cue, rng: {"a": cue, "b": cue})
    columns = {
        "observations/a": [0, 1, 0, 1],
        "next_observations/a": [1, 2, 1, 2],
        "terminations": [0, 1] * 2,
    }
    columns |= {"observations/b": part, "next_observations/b": part}
    columns |= dict.fromkeys(("actions", "rewards", "truncations"), [0] * 4)
    with pytest.raises(MexError, match="next_observations/b equals") if is_refused else nullcontext():
        train(env, data=saved(columns), steps=1, eval_episodes=0)


@pytest.mark.parametrize("make", [OneStep, partial(OneStep, terminated=False), Cue])
def test_the_log_of_a_bandit_is_taken_though_no_step_changes_its_observation(train, saved, make):
    columns = played(make(), 20)
    columns["next_observations"] = columns["observations"]
    assert len(replay_of(train(make, data=saved(columns), steps=1, eval_episodes=0))) == 21


def test_nothing_is_unpickled(train, saved, tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    path = saved(played(Walk(), 3) | {"observations": np.array([Payload()] * 3)})
    with pytest.raises(MexError, match="observations holds Python objects"):
        train(Walk, data=path)
    path.write_bytes(pickle.dumps(Payload()))
    with pytest.raises(MexError, match=r"not an \.npz file"):
        train(Walk, data=path)
    assert not (tmp_path / "ran").exists()


def test_more_rows_than_the_replay_holds_are_refused(train, saved):
    with pytest.raises(MexError, match=r"has 10 transitions\. Give a --replay-size"):
        train("CartPole-v1", data=saved(played(gymnasium.make("CartPole-v1"), 10)), replay_size=9)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_is_read_by_its_id_or_its_folder(train, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))
    env = gymnasium.make("Pendulum-v1", max_episode_steps=6)
    columns = played(env, 6)
    own = {name: columns[name] for name in FIELDS[1:] if name != "next_observations"}
    episode = EpisodeBuffer(
        observations=np.vstack([columns["observations"][:1], columns["next_observations"]]), **own
    )
    minari.create_dataset_from_buffers("swings/random-v0", [episode, episode], env=env)
    for name in ("swings/random-v0", tmp_path / "sets/swings/random-v0"):
        replay = replay_of(train("Pendulum-v1", data=name, steps=1, eval_episodes=0))
        assert replay.reward[:12].tolist() == 2 * columns["rewards"].tolist()
        assert replay.step[:13].tolist() == [*range(6), *range(6), 0]
    with pytest.raises(MexError, match="episode 0, row 0 of observations"):
        train("CartPole-v1", data="swings/random-v0")
    with pytest.raises(MexError, match="no file or local Minari dataset"):
        train("Pendulum-v1", data="swings/expert-v0")
    metadata = tmp_path / "sets/swings/random-v0/data/metadata.json"
    metadata.write_text(
        json.dumps({k: v for k, v in json.loads(metadata.read_text()).items() if k != "action_space"})
    )
    with pytest.raises(MexError, match="does not state its spaces"):
        train("Pendulum-v1", data="swings/random-v0")


class Steer(gymnasium.Env):
    """Costs the squared distance of the action from a number that it shows, and `shift` more.

    Half of that number is paid whatever the action, which in an expert's log looks like the action's doing.
    """

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, action_space, shift=0.0):
        self.action_space, self.shift, self.steps = action_space, shift, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.x, {}

    def step(self, action):
        chosen = action.item() if isinstance(self.action_space, spaces.Box) else action / 2 - 1
        self.steps, cost = self.steps + 1, (chosen - self.x[0]) ** 2 - self.x[0] / 2
        info = {"miss": cost + self.x[0] / 2}
        return self.reset()[0], -cost - self.shift, True, False, info


WIDE, FIVE = spaces.Box(-10, 10, (1,)), spaces.Discrete(5)
OFFLINE = {"steps": 0, "data_most_updates": 400, "eval_episodes": 50, "eta": np.inf}


def miss(run):
    return run.summary["eval_info"]["miss"]


def expert(space):
    return (lambda x: x) if space is WIDE else (lambda x: round(2 * x[0] + 2))


@pytest.mark.parametrize("space", [WIDE, FIVE], ids=str)
@pytest.mark.parametrize("shift", [-5, *slow(5)])
def test_an_experts_log_alone_gives_its_policy_whatever_the_sign_of_the_rewards(train, saved, space, shift):
    log, env = saved(played(Steer(space, shift), 400, expert(space))), Steer(space, shift)
    run = train(env, data=log, **OFFLINE)
    assert miss(run) < 0.04
    assert (run.summary["steps"], env.steps, run.summary["symptoms"]) == (0, 50, {})


@pytest.mark.slow
@pytest.mark.parametrize("space", [WIDE, FIVE], ids=str)
def test_without_the_pull_an_experts_log_leaves_the_other_actions_to_chance(train, saved, space):
    log = saved(played(Steer(space), 400, expert(space)))
    assert miss(train(Steer(space), data=log, anchor_weight=0, **OFFLINE)) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (1,)), FIVE], ids=str)
def test_a_random_log_alone_gives_a_better_policy_than_its_own_or_its_mean(train, saved, space):
    """Random actions cost 2/3 or more, and always taking their mean 1/3."""
    run = train(Steer(space), data=saved(played(Steer(space), 400)), **OFFLINE)
    assert miss(run) < 0.15


def test_learning_from_a_log_can_be_stopped_and_resumed_and_then_go_online(
    train, saved, tmp_path, monkeypatch
):
    task = SMALL | {
        "data": saved(played(gymnasium.make("Pendulum-v1"), 15)),
        "horizon": 9,
        "data_updates": 10,
    }
    unbroken = train("Pendulum-v1", steps=10, **task).run_dir
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ProgressDisplay, "record_updates", lambda *_: signal.raise_signal(signal.SIGINT))
        train("Pendulum-v1", steps=0, run_dir=tmp_path / "pieces", **task)
    assert 0 < mex_torch.load_agent(tmp_path / "pieces").learner.updates < 150
    for steps in (0, 10):
        resume(tmp_path / "pieces", steps=steps)
    assert_same_run(tmp_path / "pieces", unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["mex-mb", "mex-rnn", "ps-mf", "mex-pomdp"])
def test_every_class_learns_from_a_log_alone_and_can_be_reported(train, saved, tmp_path, agent):
    log = saved(played(Cue(), 90))
    run = train(Cue, agent=agent, data=log, steps=0, data_updates=2, eval_episodes=10, batch_size=32)
    assert run.summary["eval_return"] == 1
    assert "Cue" in write_report(tmp_path, {})


def test_an_expert_whose_rewards_never_vary_is_followed(train, saved):
    env = gymnasium.wrappers.TransformReward(Steer(WIDE), lambda _: 1.0)
    run = train(env, data=saved(played(env, 200, expert(WIDE))), **OFFLINE)
    assert (miss(run) < 0.01, run.summary["symptoms"]) == (True, {})


def test_no_steps_and_no_log_are_refused(train):
    with pytest.raises(MexError, match="nothing to learn from"):
        train("CartPole-v1", steps=0)
