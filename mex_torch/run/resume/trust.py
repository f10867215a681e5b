"""Which of the envs, wrappers and encoders that a file names may be used without `--trust`.

A run folder or a config can come from a stranger. It may name only modules that the user had already, and of
their contents, only registered envs, PettingZoo's, and classes of wrappers and of torch modules.
"""

import sys
from collections.abc import Collection
from pathlib import Path

import gymnasium
from torch import nn

from mex_torch.envs.importing import find_callable, game_maker, package_paths
from mex_torch.envs.registry import is_model_file
from mex_torch.errors import MexError
from mex_torch.run.folder import CONFIG_FILE, RunFolder
from mex_torch.settings import Settings
from mex_torch.settings.text import printable


class Untrusted(MexError):
    """A file names code that `--trust` must allow."""


def check(settings: Settings, names: Collection[str], file: Path, is_run: bool = False) -> None:
    """`names` are the settings that came from `file`. With `is_run`, its folder is known to be a run's."""
    wrappers = settings.wrappers if "wrappers" in names else ()
    encoders = [settings.encoder] if "encoder" in names and ":" in settings.encoder else []
    modules = [(each.partition(":")[0], each) for each in (*wrappers, *encoders)]
    if "env" in names and ":" in settings.env and not is_model_file(settings.env):
        modules.insert(0, (settings.env.rpartition(":")[0], settings.env))
    concerns = [
        f"import {module} for {name}, {why}"
        for module, name in modules
        if (why := _concern(module, file, is_run))
    ]
    # Only now, since finding a wrapper imports its module.
    concerns = concerns or [
        f"call {each}, which is not a {noun} class"
        for named, noun, base in ((wrappers, "wrapper", gymnasium.Wrapper), (encoders, "module", nn.Module))
        for each in named
        if not (isinstance(found := find_callable(each, noun), type) and issubclass(found, base))
    ]
    is_own_game = "env" in names and not settings.env.startswith("pettingzoo.")
    if not concerns and is_own_game and game_maker(settings.env):
        concerns = [f"call {settings.env}, which is not a registered env"]
    if concerns:
        raise Untrusted(
            printable(f"{file} would {'; and '.join(concerns)}. If you trust that code, add --trust ")
            + "(from Python, trust=True)."
        )


def _concern(module: str, file: Path, is_run: bool) -> str | None:
    package, *rest = parts = module.split(".")
    if not all(part.isidentifier() for part in parts):
        return None  # it is refused when the env is made
    if "__main__" in parts or package in sys.stdlib_module_names:
        return "which is a program, or part of Python itself"
    folder = file.parent.resolve()
    for root in package_paths(module):
        path = root.joinpath(*rest)
        places = {*_ancestry(path.absolute()), *_ancestry(path.resolve())}
        if (is_run and folder in places) or any(RunFolder(each).holds_a_run for each in places):
            return "which is inside a run folder"
        if file.name == CONFIG_FILE and folder.is_relative_to(root.resolve()):
            return "which lies in a folder with the run"
    return None


def _ancestry(path: Path) -> list[Path]:
    return [path, *path.parents]
