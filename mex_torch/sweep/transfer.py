"""Moving a run's files between machines, so that the copy can be resumed whenever it is cut off."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mex_torch import storage
from mex_torch.envs.importing import package_paths
from mex_torch.envs.registry import is_model_file
from mex_torch.errors import MexError
from mex_torch.run.logs import event_log
from mex_torch.run.resume import checkpoints, pieces
from mex_torch.settings import Settings

Files = dict[str, bytes]

# A summary vouches for a checkpoint, and a checkpoint for the logs. So they are read first, and written last.
_VOUCHING = ("summary.json", checkpoints.STAND_IN, checkpoints.FILE)
_LARGEST_USER_FILES = 2**26


def version(folder: Path) -> list[tuple[int, int]]:
    """It changes with each checkpoint and summary."""
    found = (path.stat() for name in _VOUCHING if (path := folder / name).exists())
    return [(stat.st_mtime_ns, stat.st_size) for stat in found]


def read_run(folder: Path) -> Files:
    """The run may be under way."""

    def names() -> Iterator[str]:
        yield from _VOUCHING
        for path in folder.glob("[!.]*"):
            if path.is_file() and path.name not in _VOUCHING and path.suffix != ".partial":
                yield path.name
        yield from (
            f"{pieces.FOLDER}/{path.name}" for path in folder.glob(f"{pieces.FOLDER}/*") if not path.suffix
        )

    while True:
        before, files = version(folder), {}
        for name in names():
            with suppress(FileNotFoundError):
                files[name] = (folder / name).read_bytes()
        # A later checkpoint may have removed pieces of the one that was read.
        if version(folder) == before or not (folder / pieces.FOLDER).exists():
            return files


def write_run(folder: Path, files: Files) -> None:
    in_use = {
        Path(name).name
        for name in files
        if name == f"{pieces.FOLDER}/{Path(name).name}" and pieces.is_piece(Path(name).name)
    }
    others = files.keys() - {f"{pieces.FOLDER}/{name}" for name in in_use}
    if any(Path(name).name != name or name.startswith(".") for name in others):
        raise MexError(f"A worker sent a file that is not of {folder}.")
    with storage.writing(folder):
        (folder / pieces.FOLDER if in_use else folder).mkdir(parents=True, exist_ok=True)
    for name, content in reversed(files.items()):
        if event_log.is_ours(name):
            # In place, since a TensorBoard that is open goes on reading the file that it has.
            with storage.writing(folder / name), (folder / name).open("ab") as file:
                file.truncate(min(file.tell(), len(content)))
            with storage.writing(folder / name), (folder / name).open("r+b") as file:
                file.write(content)
                storage.sync(file)
        elif name in others or not (folder / name).exists():
            with storage.replacing(folder / name) as file:
                file.write(content)
    for name in event_log.file_sizes(folder).keys() - files.keys():  # the worker cut these on resuming
        (folder / name).unlink()
    pieces.remove_unused(folder / pieces.FOLDER, in_use)


def user_files(settings: Settings) -> Files:
    """What the env needs from the current folder: input files, and a package or the modules beside one."""
    here, paths = Path.cwd(), set[Path]()
    inputs = [settings.data, *([settings.env] if is_model_file(settings.env) else [])]
    paths.update(
        here / each for each in inputs if not Path(each).is_absolute() and ".." not in Path(each).parts
    )
    for name in (settings.env, *settings.wrappers, settings.encoder):
        package = name.partition(":")[0].partition(".")[0]
        if ":" in name and package.isidentifier() and package != "mex_torch" and _is_from(here, package):
            paths.update(here.glob("*.py"), (here / package).rglob("*"))
    chosen = [path for path in paths if path.is_file() and not _is_hidden(path.relative_to(here))]
    if sum(path.stat().st_size for path in chosen) > _LARGEST_USER_FILES:
        raise MexError(
            f"The env's files in {here} are over 64 MiB. Install it on each node, and sweep from elsewhere."
        )
    return {path.relative_to(here).as_posix(): path.read_bytes() for path in chosen}


def _is_from(folder: Path, package: str) -> bool:
    return any(path.parent == folder for path in package_paths(package))


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") or part == "__pycache__" for part in path.parts)
