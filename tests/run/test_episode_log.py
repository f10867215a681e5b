"""episodes.csv, as editors, spreadsheets and pandas save it."""

import shutil

import pytest
from helpers import TESTS, episodes, resume

import mex_torch
from mex_torch import MexError
from mex_torch.report.results import collect

RESAVED = {
    "BOM and CRLF": lambda head, rows: "\ufeff" + "\r\n".join([head, *rows, ""]),
    "no final newline": lambda head, rows: "\n".join([head, *rows]),
    "blank lines": lambda head, rows: "\n\n".join([head, *rows, ",,,", ""]),
    "semicolons": lambda head, rows: "\n".join([head, *rows, ""]).replace(",", ";").replace(".", ","),
    "tabs": lambda head, rows: "\n".join([head, *rows, ""]).replace(",", "\t"),
    "quoted": lambda head, rows: "".join('"' + row.replace(",", '","') + '"\n' for row in [head, *rows]),
    "capitals": lambda head, rows: "\n".join([head.title(), *rows, ""]),
    "sorted": lambda head, rows: "\n".join([head, *rows[::-1], ""]),
    "pandas index": lambda head, rows: f",{head}\n" + "".join(f"{i},{row}\n" for i, row in enumerate(rows)),
    "sep line": lambda head, rows: "\n".join(["sep=,", head, *rows, ""]),
    "columns moved": lambda head, rows: "".join(
        ",".join(row.split(",")[::-1]) + "\n" for row in [head, *rows]
    ),
}


@pytest.fixture(scope="module", params=["new", "format 1"])
def clean(request, tmp_path_factory):
    """A run, and the same run extended. A new one's checkpoint has a copy of its rows."""
    root = tmp_path_factory.mktemp("clean")
    if request.param == "new":
        mex_torch.train(
            env="Pendulum-v1", horizon=20, steps=230, eval_episodes=1, run_dir=root / "run", quiet=True
        )
    else:
        shutil.copytree(TESTS / "stored_runs/format1/continuous", root / "run")
    return root / "run", resume(shutil.copytree(root / "run", root / "extended"), steps=260).run_dir


def resaved(clean, tmp_path, change):
    folder = shutil.copytree(clean[0], tmp_path / "run")
    head, *rows = (folder / "episodes.csv").read_text().splitlines()
    content = change(head, rows)
    (folder / "episodes.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def reported(folder):
    ((runs,),) = (methods.values() for methods in collect(folder)[0].values())
    return runs[0].episodes.tolist()


@pytest.mark.parametrize("form", RESAVED)
def test_a_file_that_was_saved_again_gives_the_clean_files_result(clean, tmp_path, form):
    folder = resaved(clean, tmp_path, RESAVED[form])
    assert reported(folder) == reported(clean[0])
    resume(folder, steps=260)
    assert (folder / "episodes.csv").read_bytes() == (clean[1] / "episodes.csv").read_bytes()


def test_a_column_of_notes_is_kept(clean, tmp_path):
    folder = resaved(
        clean, tmp_path, lambda head, rows: f"note,{head}\n" + "".join(f'"a, b",{r}\n' for r in rows)
    )
    for steps in (245, 260):
        resume(folder, steps=steps)
    head, *rows = (clean[1] / "episodes.csv").read_text().splitlines()
    noted = [f'{row},"a, b"' for row in rows[:11]] + [f"{row}," for row in rows[11:]]
    assert (folder / "episodes.csv").read_text().splitlines() == [f"{head},note", *noted]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda head, rows: "\n".join([head, *rows, "mean,,3,", ""]), "Line 13 of"),
        (lambda head, rows: "\n".join([head, *rows, "1,2,3,4", ""]), "two different rows for episode 1"),
        (lambda head, rows: "\n".join(rows), "no column named episode"),
        (lambda head, rows: "\n".join([head, *rows]).encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_and_left_as_it_is(clean, tmp_path, change, message):
    folder = resaved(clean, tmp_path, change)
    before = {path: path.read_bytes() for path in folder.glob("[!.]*")}
    for use in (reported, lambda folder: resume(folder, steps=260)):
        with pytest.raises(MexError, match=message):
            use(folder)
    assert {path: path.read_bytes() for path in folder.glob("[!.]*")} == before


@pytest.mark.parametrize("clean", ["new"], indirect=True)
@pytest.mark.parametrize("kept", [slice(0), slice(5), slice(None, None, 2)])
def test_lost_rows_are_never_reported_and_resuming_restores_them(clean, tmp_path, kept):
    folder = resaved(clean, tmp_path, lambda head, rows: "\n".join([head, *rows[kept], ""]))
    with pytest.raises(MexError, match="missing rows"):
        reported(folder)
    assert episodes(resume(folder).run_dir) == episodes(clean[0])
