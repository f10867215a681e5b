"""Files from strangers, damaged files, and the runs of earlier releases."""

import json
import shutil

import gymnasium
import numpy as np
import pytest
import torch
from helpers import TESTS, episodes, leaves, resume, slow
from tasks import OneStep, Walk

import mex_torch
from mex_torch import MexError
from mex_torch.cli import main
from mex_torch.measure.evaluation import Evaluation
from mex_torch.migrate import format2
from mex_torch.networks.optimiser import Adam
from mex_torch.report.results import collect
from mex_torch.run.folder import RunFolder
from mex_torch.settings import Settings

# Written by the release that introduced each format. Never regenerate one: add a migration instead.
STORE = TESTS / "stored_runs"
STORED_RUNS = sorted(path.parent for path in STORE.rglob("checkpoint.pt"))
FINISHED_RUNS = [each for each in STORED_RUNS if (each / "summary.json").exists()]
VECTOR = STORE / "format2/vector-env"
GUARDED = STORE / "format2/resumed-from-format1"  # its policy.pt is older than its checkpoint
STACKED = STORE / "format1/stacked-frames"
WITH_RETIRED = STORE / "format2/sweep-constants"
STORED_SWEEPS = sorted({path.parent for path in STORE.rglob("suite.toml")} - {WITH_RETIRED})
# Format 1's own records of episodes, its scales' statistics, and the random priors of its optimistic heads.
REWORKED = {
    "windows",
    "groups",
    "rounds",
    "episode_over",
    "memory",
    "previous",
    "history",
    "running_sum",
    "length",
}
REWORKED |= {"discount", "features", "members", "reference", "frequencies", "phases", "amplitudes"}
# Format 2's units, and what it knew of the rewards. The values that they give have a test.
IN_NEW_UNITS = {"robust_scale", "statistics", "held_scale", "next_calibration", "effort_range", "lucky"}
IN_NEW_UNITS |= {"largest_effort", "guidance"}
IN_NEW_UNITS |= {"leverage", "episodic", "next_redraw"}  # they are counted afresh from the replay
IN_NEW_UNITS |= {"anchor_critics", "are_demonstrations"}  # only mechanisms that are retired read them
MOMENTS = {(owner, moment) for owner in ("optimiser", "rule") for moment in ("mean", "square")}
# The planner's moments join the learner's, and are checked there.
ENSEMBLE = MOMENTS | {("hypothesis", part) for part in ("model", "held_out", "planner_optimiser")}
ENSEMBLE |= {("optimiser", "steps")}


def finished_runs(quick):
    """Those of the format `quick` are in `make test`."""
    return [each if quick in each.parts else slow(each)[0] for each in FINISHED_RUNS]


def name_of(path):
    return "-".join(path.relative_to(STORE).parts[:2])


def env_of(stored):
    """For the run whose env was a Python object."""
    return gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="sync") if stored == VECTOR else None


def agent_of(stored):
    return mex_torch.load_agent(stored, encoder=RunFolder(stored).read_settings().encoder)


def test_the_current_format_has_stored_runs(train):
    version = torch.load(train(OneStep(), steps=1).run_dir / "checkpoint.pt")["format"]
    assert f"format{version}" in {path.parent.name for path in STORED_RUNS}


@pytest.mark.parametrize("stored", FINISHED_RUNS, ids=name_of)
def test_a_stored_runs_policies_earn_what_they_did(stored, capsys):
    summary = json.loads((stored / "summary.json").read_text())
    env = ["--env", "CartPole-v1"] if stored == VECTOR else []
    for flags, expected in [([], summary["eval_return"]), (["--best"], summary["best_return"])]:
        assert main(["eval", str(stored), *env, *flags]) == 0
        assert float(capsys.readouterr().out.split()[1]) == pytest.approx(expected, rel=1e-3)


@pytest.mark.filterwarnings("error:The (vector )?env did not retrace")
@pytest.mark.parametrize("stored", finished_runs(quick="format2"), ids=name_of)
def test_a_stored_run_resumes_with_what_it_had_learned(stored, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "run")
    before = json.loads((stored / "summary.json").read_text())
    (folder / "summary.json").unlink()
    # With no more steps, the policy that is evaluated comes from the checkpoint alone.
    again = resume(folder, env=env_of(stored))
    assert again.summary["eval_returns"] == pytest.approx(before["eval_returns"], rel=1e-3)

    resume(folder, env=env_of(stored), steps=before["steps"] + 50)
    rows = episodes(folder)
    assert rows[: before["episodes"]] == episodes(stored)
    assert len(rows) > before["episodes"]
    steps, played = [row["step"] for row in rows], np.cumsum([row["length"] for row in rows])
    if agent_of(stored).settings.envs == 1:
        assert steps == played.tolist()
    else:  # other copies are midway through their episodes
        assert steps == sorted(set(steps))
        assert (steps >= played).all()


@pytest.mark.filterwarnings("error:The env did not retrace")
@pytest.mark.parametrize("stored", sorted(STORE.glob("*/interrupted")), ids=name_of)
def test_a_stored_run_that_was_interrupted_finishes(stored, tmp_path):
    run = resume(shutil.copytree(stored, tmp_path / "run"))
    before, rows = episodes(stored), episodes(run.run_dir)
    assert run.summary["steps"] == 400 and rows[: len(before)] == before
    assert [row["step"] for row in rows] == np.cumsum([row["length"] for row in rows]).tolist()


@pytest.mark.parametrize("stored", sorted(set(FINISHED_RUNS) - {GUARDED}), ids=name_of)
def test_a_stored_checkpoint_gives_the_policy_that_was_saved_with_it(stored):
    agent = agent_of(stored)
    replay, saved = agent.learner.experience.replay, mex_torch.load(stored, agent.settings.encoder or None)
    records = replay.observations.take(replay.state[: min(len(replay), 50)])

    def outputs(policy):
        features = policy.encoder(torch.from_numpy(policy.scale.normalise(records))).numpy()
        return policy._outputs(records, features, None, None)[0]

    ours, theirs = outputs(agent.policy()), outputs(saved)
    np.testing.assert_allclose(ours, theirs[:, -ours.shape[1] :], rtol=1e-3, atol=1e-5)


def test_a_stored_policy_ignores_the_features_that_were_hidden_from_it():
    policy = mex_torch.load(STORE / "format2/hidden-features")
    observations = np.random.default_rng(0).uniform(-2, 2, (200, 8)).astype(np.float32)
    actions = policy.predict(observations)[0]
    observations[:, 1:4] = 9
    assert len(set(actions)) > 1 and (policy.predict(observations)[0] == actions).all()


def test_a_stored_agent_file_has_its_values_and_goes_on_learning():
    agent, observation = mex_torch.Agent.load(STORE / "format2/agent.pt"), np.float32([0, 0, 0.1, 0])
    _, value, optimism, _ = agent.values(observation)
    assert (*value, *optimism) == pytest.approx((0.6929, 0.6834, 1.6273, 1.7998), abs=1e-3)
    agent.observe(observation, 0, 1.0, observation, True, False)
    assert (len(agent.learner.experience.replay), agent.learner.updates) == (231, 31)


def test_a_stored_agent_file_has_the_values_of_the_run_that_it_was_saved_from():
    agents = mex_torch.Agent.load(STORE / "format3/agent.pt"), agent_of(STORE / "format3/discrete")
    saved, of_run = (np.array(each.values(np.float32([0, 0, 0.1, 0]))) for each in agents)
    assert saved[1:].all() and np.array_equal(saved, of_run)


def is_carried_over(old, new):
    """Whole; or as a network's last layer or its moments, which gain a shared output; or as a plain head."""
    if not isinstance(old, list):
        return type(new) is not list and old == new
    if repr(old) == repr(new) or np.ndim(old) != 3 or np.ndim(new) != 3:
        return repr(old) == repr(new)
    old, new = np.array(old)[: len(new)], np.array(new)
    plain = old[..., old.shape[2] // 2 :]
    if old.shape == new.shape and not np.array_equal(old, new):
        gain = np.sqrt(old.shape[1] - 1).clip(1, 3)  # a critic's weights undo the gain on its action
        if np.array_equal(old[:, :-1], new[:, :-1]) and np.allclose(old[:, -1], gain * new[:, -1]):
            return True
    gain = (2 / max(1, new.shape[2] - 1)) ** 0.25
    rescaled = [] if new[..., -1].any() else [new[..., :-1] * gain**power for power in (1, -1, -2)]
    pairs = [(before, after) for before in (old, plain) for after in (new, *rescaled)]
    return any(a.shape == b.shape and np.allclose(a, b, rtol=1e-6, atol=0) for a, b in pairs)


@pytest.mark.parametrize("stored", finished_runs(quick="format3"), ids=name_of)
def test_a_stored_agent_is_loaded_whole(stored, tmp_path, monkeypatch):
    """Saved again with no step taken, it has its weights, Adam's moments, the counts and the replay."""
    folder = shutil.copytree(stored, tmp_path / "run")
    (folder / "summary.json").unlink()
    optimisers, join = [], format2.joined_moments
    monkeypatch.setattr(format2, "joined_moments", lambda *lists: optimisers.append(lists) or join(*lists))
    resume(folder, env=env_of(stored))
    before, after = (torch.load(each / "checkpoint.pt") for each in (stored, folder))
    assert after["state"]["seconds"] > before["state"]["seconds"], "it was saved again"
    reworked = {1: REWORKED | IN_NEW_UNITS, 2: IN_NEW_UNITS}.get(before["format"], set())
    if stored == STACKED:  # its observations have a test of their own
        del before["state"]["loop"]["agent"]["experience"]["replay"]["observations"]["rows"]
    before, after = (leaves(each["state"]["loop"]["agent"]) for each in (before, after))
    assert ("experience", "replay", "reward") in before
    for index, (means, squares, steps) in enumerate(optimisers):  # they are now saved end to end
        for name, moment in join(means, squares, steps).items():
            saved = [value for path, value in after.items() if path[-1] == name]
            assert name == "steps" or any(each[: len(moment)] == moment.tolist() for each in saved)
        after |= leaves({f"unjoined {index}": [[-each for each in means], squares, steps]})
    if reworked and ("hypothesis", "population", "ages") in before:
        reworked = reworked | {"plans"}  # they are made again
    if reworked and any(
        path[:2] == ("hypothesis", "planner") for path in before
    ):  # its model is fitted afresh
        before = {path: value for path, value in before.items() if path[:2] not in ENSEMBLE}
    for path, value in before.items():
        places = [path] if path in after else list(after)
        if "plans" in reworked and ("population" in path or path[:2] in MOMENTS):  # the plain half is kept
            is_reward = path[-1] in (1, "model.reward", "average.reward")
            value = np.array(value[len(value) // 2 :])[..., int(is_reward) :].tolist()
        if reworked.isdisjoint(str(part).rpartition(".")[2] for part in path):
            assert any(is_carried_over(value, after[each]) for each in places), path


def test_stored_moments_go_on_as_the_adam_that_wrote_them_would():
    layers = [torch.nn.Parameter(torch.arange(size) + 1.0) for size in (3, 2)]
    theirs = torch.optim.Adam(layers, 0.1, betas=(0.9, 0.99), maximize=True)

    def step():
        theirs.zero_grad()
        torch.cat(layers).sin().sum().backward()
        theirs.step()

    step(), step()
    names = {"mean": "exp_avg", "square": "exp_avg_sq", "steps": "step"}
    stored = {ours: [theirs.state[each][name] for each in layers] for ours, name in names.items()}
    ours = Adam([flat := torch.nn.Parameter(torch.cat(layers).detach())], 0.1, Settings())
    ours.load_state_dict(format2._with_joined_moments(stored))
    ours.ascend(flat.sin().sum())
    step()
    torch.testing.assert_close(flat, torch.cat(layers))


def test_stacks_that_were_stored_whole_come_back_from_their_frames():
    old = torch.load(STACKED / "checkpoint.pt")["state"]["loop"]["agent"]["experience"]["replay"]
    replay = mex_torch.load_agent(STACKED).learner.experience.replay
    assert "frames" in replay.observations.state_dict()
    for column in ("state", "next_state"):
        stacks = replay.observations.take(getattr(replay, column)[: len(replay)])
        assert stacks.tobytes() == old["observations"]["rows"][old[column].long()].numpy().tobytes()


def test_a_stored_policy_is_replaced_only_by_one_as_good(tmp_path, monkeypatch):
    stored = STORE / "format1/continuous"
    earned = json.loads((stored / "summary.json").read_text())["eval_return"]
    folder = shutil.copytree(stored, tmp_path / "run")
    scores = {}

    def saved_action():
        return mex_torch.load(folder).predict(np.float32([1, 0, 0]))[0].item()

    def evaluate(policy, *_):
        return Evaluation(
            [earned if policy.predict(np.float32([1, 0, 0]))[0].item() == action else scores["new"]], 0
        )

    action = saved_action()
    monkeypatch.setattr("mex_torch.run.evaluator.evaluate", evaluate)
    scores["new"] = earned - 1
    for steps in (260, 290):
        run = resume(folder, steps=steps, checkpoint_every=10, eval_every=20)
        assert (saved_action(), run.summary["eval_return"]) == (action, earned)
        assert run.policy.predict(np.float32([1, 0, 0]))[0].item() == action
    scores["new"] = earned + 1
    assert resume(folder, steps=295).summary["eval_return"] == earned + 1
    assert saved_action() != action


@pytest.mark.parametrize("stored", sorted(STORE.rglob("summary.json")), ids=name_of)
def test_a_report_reads_a_stored_run(stored):
    tasks, left_out = collect(stored.parent)
    (result,) = (run for methods in tasks.values() for runs in methods.values() for run in runs)
    summary = json.loads(stored.read_text())
    assert not left_out
    assert (result.final_return, len(result.episodes)) == (summary["eval_return"], summary["episodes"])


@pytest.mark.parametrize("stored", STORED_SWEEPS, ids=name_of)
def test_a_stored_sweep_finds_its_runs_finished(stored, tmp_path):
    def files(folder):
        return {
            path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()
        }

    out = shutil.copytree(stored / "out", tmp_path / "out")
    assert main(["sweep", "--suite", str(stored / "suite.toml"), "--out", str(out)]) == 0
    assert files(out) == files(stored / "out")


@pytest.mark.parametrize("name", ["policy", "checkpoint"])
def test_a_stored_file_runs_no_code(train, tmp_path, name):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    folder = train("CartPole-v1", steps=1).run_dir
    torch.save({"format": 1, "kind": name, "state": Payload()}, folder / f"{name}.pt")
    with pytest.raises(MexError, match=f"not a mex-torch {name}"):
        mex_torch.load(folder) if name == "policy" else resume(folder, steps=2)
    assert not (tmp_path / "ran").exists()


def flip_a_weights_bit(path):
    weights = next(t for t in torch.load(path.with_name("policy.pt"))["state"]["network"].values())
    data = bytearray(path.read_bytes())
    data[data.index(weights.numpy().tobytes())] ^= 1
    path.write_bytes(data)


def rewrite(**changes):
    return lambda path: torch.save(torch.load(path) | changes, path)


@pytest.mark.parametrize("name", ["policy", "checkpoint"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "There is no"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "damaged"),
        (flip_a_weights_bit, "damaged"),
        (rewrite(state={}), "damaged"),
        (rewrite(kind="recipe"), "is not a mex-torch"),
        (rewrite(format=99, kind="renamed"), "has format 99.* Upgrade"),
    ],
)
def test_a_missing_damaged_or_newer_file_is_named_and_nothing_is_touched(train, name, damage, message):
    folder = train(Walk(), steps=10).run_dir
    damage(folder / f"{name}.pt")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(MexError, match=message) as raised:
        mex_torch.load(folder) if name == "policy" else resume(folder, env=Walk(), steps=20)
    assert f"{name}.pt" in str(raised.value)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("name", ["summary.json", "policy.pt", "best_policy.pt"])
def test_resuming_makes_good_what_the_checkpoint_can_replace(train, name):
    run = train("CartPole-v1", steps=10)
    (run.run_dir / name).write_bytes(b"{")
    assert resume(run.run_dir, steps=11).summary == json.loads((run.run_dir / "summary.json").read_text())
    mex_torch.load(run.run_dir)
    mex_torch.load(run.run_dir / "best_policy.pt")
