"""The memory estimate against real use, and the limits of the machine."""

import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces
from helpers import resume, saved_step
from tasks import Cue

import mex_torch
from mex_torch import MexError
from mex_torch.data.replay import Transition
from mex_torch.experience import Experience
from mex_torch.settings import Settings, machine
from mex_torch.spaces.actions import actions_of
from mex_torch.spaces.observations import Observations
from mex_torch.sweep.process import LocalPool

IMAGES = spaces.Box(0, 255, (40, 40, 3), np.uint8)


def fill(experience, space, actions, steps, length):
    adapter, rng = Observations.of(space), np.random.default_rng(0)
    space.seed(0)
    for step in range(steps):
        here = there if step % length else adapter.encode(space.sample())  # noqa: F821
        there, ends = adapter.encode(space.sample()), (step + 1) % length == 0
        experience.add(Transition(here, np.array(rng.integers(actions)), 0.0, there, ends, False))
        if step % 5 == 4:
            experience.catch_up()
        if step % 100 == 99:
            experience.check_memory()
        if step == 99:
            tracemalloc.reset_peak()  # tracemalloc counts the rows that were reserved and never written


@pytest.mark.parametrize(
    ("space", "actions", "length"),
    [(spaces.Box(0, 1, (4,)), 2, 10**6), (IMAGES, 2, 1), (spaces.MultiDiscrete([15, 15]), 10_000, 20)],
    ids=["endless", "short episodes of images", "many actions"],
)
@pytest.mark.slow
def test_a_replay_stays_within_the_memory_that_was_foreseen(space, actions, length):
    capacity, adapters = 1_500, (Observations.of(space), actions_of(spaces.Discrete(actions)))
    settings = Settings(replay_size=capacity, members=1, batch_size=1, hidden=[1])  # there are no updates
    fill(
        Experience(*adapters, settings, np.random.default_rng(0)), space, actions, 5, length
    )  # for its imports
    tracemalloc.start()
    experience = Experience(*adapters, settings, np.random.default_rng(0))
    fill(experience, space, actions, 2 * capacity, length)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0.5 < peak / experience.memory.total_bytes(capacity, 1 + 1 / length) < 1


def noise_camera():
    return Cue(IMAGES, lambda cue, rng: rng.integers(256, size=IMAGES.shape, dtype=np.uint8))


def test_a_replay_that_cannot_fit_is_refused_before_anything_is_written(train, tmp_path):
    camera = Cue(spaces.Box(0, 255, (2000, 2000, 3), np.uint8), lambda cue, rng: pytest.fail("it was reset"))
    with pytest.raises(
        MexError, match=r"1,000,000 transitions could take 22,3\d\d.\d GiB.* --replay-size \d"
    ):
        train(camera, steps=10**7, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_short_episodes_that_would_not_fit_stop_the_run_early_and_the_advice_works(
    train, tmp_path, monkeypatch
):
    monkeypatch.setattr(machine, "memory", lambda: 100e6)  # 10,000 images take 48 MB
    with pytest.raises(MexError, match="--replay-size 5000"):
        train(noise_camera, steps=10_000, run_dir=tmp_path)
    assert saved_step(tmp_path) == 100
    run = resume(tmp_path, env=noise_camera, replay_size=5000, callbacks=lambda e: e.step > 200 and e.stop())
    assert run.summary["steps"] == 201


def test_the_updates_of_many_actions_count(train, monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda: 150e6)  # such a run was measured at 150 MiB
    with pytest.raises(MexError, match="a smaller --batch-size"):
        train(Cue(action_space=spaces.Discrete(10_000)), steps=300)


def test_runs_at_once_share_the_memory(train, monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda: 100e6)
    train(noise_camera, steps=5_000, callbacks=lambda event: event.stop())
    monkeypatch.setenv(machine.SHARING_VARIABLE, "4")
    with pytest.raises(MexError, match=r"each of the 4 runs at once .* fewer --workers"):
        train(noise_camera, steps=5_000)


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)

    def write(line, files):
        for name, text in ({"own": line, "memory.max": "max", "cpu.max": "max 100000"} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return write


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/task", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_schedulers_memory_limit_counts(cgroup, line, file):
    assert machine.memory() > 10**8
    cgroup(line, {file: "12345"})
    assert machine.memory() == 12345


@pytest.mark.parametrize(
    ("line", "files", "workers"),
    [
        ("0::/", {}, 64),
        ("0::/job/task", {"job/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        (
            "3:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "4000", "cpu,cpuacct/cpu.cfs_period_us": "1000"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, 64),
    ],
)
def test_a_containers_cpu_quota_limits_a_sweeps_workers(cgroup, line, files, workers):
    cgroup(line, files)
    assert LocalPool().slots(threads=1) == workers


def test_an_agent_is_not_charged_for_the_members_that_only_ps_has(monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda: 200e6)  # an update takes 47 MB for each member
    agent = mex_torch.Agent("mex-mf", spaces.Box(0, 1, (2,)), spaces.Discrete(2_000))
    assert agent.settings.replay_size > 10_000
