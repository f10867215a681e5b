"""Stacked frames are stored once, and a checkpoint writes only what is new."""

import shutil

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from helpers import assert_same_run, resume
from tasks import Cue

import mex_torch
from mex_torch import MexError, storage
from mex_torch.data.frame_table import FrameTable
from mex_torch.data.memory import MemoryEstimate
from mex_torch.settings import Settings
from mex_torch.spaces.actions import actions_of
from mex_torch.spaces.observations import Observations
from mex_torch.sweep import transfer

FRAME = 32 * 32
TASK = {"hidden": [4], "batch_size": 4, "eval_episodes": 0, "warm_up_steps": 20, "updates_per_step": 0.05}
TASK |= {
    "first_channels": 2,
    "later_channels": 2,
}  # so that frames are most of the state


def camera(shape=(32, 32)):
    env = Cue(
        spaces.Box(0, 255, shape, np.uint8),
        lambda cue, rng: rng.integers(256, size=shape, dtype=np.uint8),
        endless=True,
    )
    return FrameStackObservation(gymnasium.wrappers.TimeLimit(env, 50), 4)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("mex_torch.run.resume.pieces._PIECE_BYTES", 8 * FRAME)
    monkeypatch.setattr("mex_torch.storage.sync", lambda file: None)  # so many would be slow


@pytest.mark.parametrize("shape", [(4, 24, 24), (24, 24, 4), (2, 16, 16, 3)])
def test_a_table_of_frames_gives_back_what_it_holds(shape):
    small = spaces.Box(0, 255, (5, 5), np.uint8)
    observations = Observations.of(
        spaces.Tuple([spaces.Box(0, 255, shape, np.uint8), small, spaces.Discrete(2)])
    )
    rng, table, held = np.random.default_rng(0), FrameTable(observations, 2), []
    frames = rng.integers(256, size=(3, *shape), dtype=np.uint8)
    for _ in range(200):
        axis = shape.index(min(shape))
        picks = [frames[rng.integers(3)].take(0, axis) for _ in range(shape[axis])]
        record = observations.encode(
            (np.stack(picks, axis), np.full((5, 5), rng.integers(2)), rng.integers(2))
        )
        held.append((table.hold(record, held[-1][0] if held else None), record))
        if len(held) > 10:
            table.release(held.pop(rng.integers(10))[0])
        rows, records = zip(*held, strict=True)
        assert table.take(np.array(rows)).tobytes() == b"".join(each.tobytes() for each in records)
        assert len(set(rows)) == len({each.tobytes() for each in records})
    assert [len(each["rows"]) for each in table.state_dict()["frames"]] == [3, 2]


def test_a_million_atari_steps_are_foreseen_to_fit_in_8_gib():
    observations = Observations.of(spaces.Box(0, 255, (4, 84, 84), np.uint8))
    estimate = MemoryEstimate(observations, actions_of(spaces.Discrete(6)), Settings())
    assert 10**6 * 84 * 84 < estimate.total_bytes(10**6, 1.002) < 8 * 2**30


def test_each_frame_is_stored_once_and_written_once(train, small_pieces, monkeypatch):
    monkeypatch.setattr("mex_torch.explore.embedding._MOST_DIRECTIONS", 1)  # so that frames are most of it
    written, replacing = [], storage.replacing
    monkeypatch.setattr(storage, "replacing", lambda path: written.append(path) or replacing(path))
    folder = train(camera, steps=300, checkpoint_every=50, **TASK).run_dir
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    assert size < 300 * 4 * FRAME  # which the stacks alone would take
    pieces = [path for path in written if path.parent.name == "replay"]
    assert len(pieces) == len(set(pieces)) > 300 / 8


def test_a_full_replay_resumes_exactly_and_keeps_the_pieces_of_two_checkpoints(train, small_pieces):
    pieces, unbroken = (train(camera, steps=steps, replay_size=70, **TASK).run_dir for steps in (90, 200))
    resume(pieces, env=camera, steps=200, checkpoint_every=30)
    assert_same_run(pieces, unbroken)
    two = train(camera, steps=200, checkpoint_every=180, replay_size=70, **TASK).run_dir
    assert {path.name for path in pieces.glob("replay/*")} == {path.name for path in two.glob("replay/*")}


def test_a_checkpoint_that_fails_leaves_the_last_one_whole(train, small_pieces, monkeypatch):
    folder = train(camera, steps=90, replay_size=70, **TASK).run_dir
    with monkeypatch.context() as patch, pytest.raises(MexError, match="Could not write"):
        patch.setattr("torch.save", lambda *_: (folder / "no/such").read_bytes())
        resume(folder, env=camera, steps=200)
    resume(folder, env=camera)
    assert_same_run(folder, train(camera, steps=200, replay_size=70, **TASK).run_dir)


@pytest.mark.parametrize(
    "damage", [lambda path: path.unlink(), lambda path: path.write_bytes(bytes(path.stat().st_size))]
)
def test_a_missing_or_damaged_piece_is_named(train, small_pieces, damage):
    folder = train(camera, steps=30, **TASK).run_dir
    damage(piece := max((folder / "replay").iterdir(), key=lambda path: path.stat().st_size == 8 * FRAME))
    with pytest.raises(MexError, match=f"{piece.name}.* missing or damaged"):
        resume(folder, env=camera, steps=40)


def test_pieces_travel_with_their_run(train, small_pieces, tmp_path):
    folder = train(camera, steps=40, replay_size=30, **TASK).run_dir
    shutil.copytree(folder, tmp_path / "copy")
    resume(folder, env=camera, steps=80)
    transfer.write_run(tmp_path / "copy", transfer.read_run(folder))
    assert transfer.read_run(tmp_path / "copy") == transfer.read_run(folder)
    assert mex_torch.load_agent(tmp_path / "copy").learner.experience.replay.added == 80
