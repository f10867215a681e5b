"""Reading and copying a run's folder while it trains."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, resume

import mex_torch
from mex_torch import storage
from mex_torch.run.resume import pieces

TASK = {
    "env": "tasks:Drift-v0",
    "env_kwargs": {"features": 64, "noisy": 63},
    "replay_size": 30,
    "hidden": [4],
}
TASK |= {"steps": 100, "checkpoint_every": 20, "eval_episodes": 0}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("mex_torch.run.resume.pieces._PIECE_BYTES", 4_096)
    monkeypatch.setattr("mex_torch.storage.sync", lambda file: None)


@pytest.mark.filterwarnings("ignore:The checkpoint of step")
@pytest.mark.parametrize(
    ("rest_at", "replay_at", "opens_at"), [(45, 65, 40), (45, 85, 80), (65, 45, 40), (85, 45, 40)]
)
def test_a_copy_that_straddles_checkpoints_opens_and_resumes(train, tmp_path, rest_at, replay_at, opens_at):
    def back_up(event):
        if event.step == rest_at:
            shutil.copytree(event.run_dir, copy, ignore=shutil.ignore_patterns("replay"), dirs_exist_ok=True)
        if event.step == replay_at:
            shutil.copytree(event.run_dir / "replay", copy / "replay")

    copy = tmp_path / "copy"
    folder = train(**TASK, callbacks=back_up).run_dir
    assert mex_torch.load_agent(copy).learner.experience.replay.added == opens_at
    assert_same_run(resume(copy).run_dir, folder)
    assert [path.name for path in pieces.spares(folder / "replay")] == ["checkpoint-100", "checkpoint-80"]


def test_falling_back_to_an_earlier_checkpoint_is_announced(train):
    before = set((folder := train(**TASK | {"steps": 60}).run_dir).glob("replay/*"))
    for path in set(resume(folder, steps=80).run_dir.glob("replay/*")) - before:
        path.unlink()
    with pytest.warns(UserWarning, match="step 60 is used, since that of step 80"):
        mex_torch.load_agent(folder)


def test_load_agent_works_though_the_run_outpaces_it(train, monkeypatch):
    folder, read, later = train(**TASK).run_dir, pieces._read, [200, 160]

    def slowly(*arguments):
        if later:
            with monkeypatch.context() as patch:
                patch.setattr(pieces, "_read", read)
                resume(folder, steps=later.pop())
        return read(*arguments)

    monkeypatch.setattr(pieces, "_read", slowly)
    assert mex_torch.load_agent(folder).learner.experience.replay.added == 200


@pytest.mark.parametrize("largest_read_whole", [0, 2**20])
def test_a_file_that_is_replaced_while_it_is_read_comes_from_one_version(
    tmp_path, monkeypatch, largest_read_whole
):
    path, from_file, later = tmp_path / "policy.pt", torch.UntypedStorage.from_file, [2]

    def write(number):
        storage.write(path, "policy", {"number": number, "weights": torch.full((9,), number)})

    def mapped_late(*arguments):
        if later:
            write(later.pop())
        return from_file(*arguments)

    write(1)
    monkeypatch.setattr(storage, "_LARGEST_READ_WHOLE", largest_read_whole)
    monkeypatch.setattr(torch.UntypedStorage, "from_file", mapped_late)
    _, state = storage.read(path, "policy")
    assert state["weights"].tolist() == [state["number"]] * 9


@pytest.mark.filterwarnings("ignore:Could not write")
@pytest.mark.parametrize("name", ["checkpoint.pt", "policy.pt", "config.toml", "replay/*"])
def test_a_reader_that_holds_a_file_on_windows_costs_no_training(train, monkeypatch, name):
    def refusing(method):
        def call(path, *arguments, **options):
            target = Path(arguments[0]) if arguments else path
            if target.match(name) and target.exists():
                raise PermissionError(13, "Access is denied")
            return method(path, *arguments, **options)

        return call

    folder, whole = train(**TASK | {"steps": 40}).run_dir, train(**TASK).run_dir
    with monkeypatch.context() as patch:
        patch.setattr(storage, "_PAUSES", ())
        for method in ("replace", "unlink"):
            patch.setattr(Path, method, refusing(getattr(Path, method)))
        resume(folder, steps=100)
    assert mex_torch.load_agent(folder).learner.experience.replay.added == 100
    assert_same_run(resume(folder, steps=100).run_dir, whole)
