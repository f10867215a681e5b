"""The command line. Torch is imported only once the arguments are read, so `--help` is quick."""

import argparse
import json
import os
import shlex
import shutil
import signal
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from mex_torch.errors import MexError, unknown_name
from mex_torch.settings import CLASS_DEFAULTS, IMAGE_DEFAULTS, SECTIONS, Settings, resolve

_TRAIN_EXAMPLES = """\
examples:
  %(prog)s
  %(prog)s --env Pendulum-v1 --steps 20000
  %(prog)s --env mex/DeepSea-v0 --env-kwargs '{"size": 20}' --steps 5000
  %(prog)s --resume runs/my-run --steps 100000
"""

_MODULES = {"mex-torch": "mex_torch", "tensorboard": "tensorboard.main"}
_METAVARS = {
    "agent": "NAME",
    "env": "ID",
    "env_kwargs": "JSON",
    "device": "NAME",
    "hidden": "WIDTH",
    "horizon": "H",
    "wrappers": "MODULE:NAME",
}


def main(argv: Sequence[str] | None = None) -> int:
    parsed, unknown = _parser().parse_known_args(argv)
    arguments = vars(parsed)
    # As with `python -m`, so that `--env module:Id-v0` finds a module in the current folder.
    sys.path.append(str(Path.cwd()))
    try:
        flags = arguments.pop("flags")
        if unknown:
            raise unknown_name("option", unknown[0].partition("=")[0], flags)
        return arguments.pop("command")(**arguments)
    except MexError as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _train(**arguments: Any) -> int:
    from mex_torch.measure.evaluation import Evaluation
    from mex_torch.run.interrupts import Interrupted
    from mex_torch.run.training import train

    try:
        run = train(**arguments)
    except Interrupted as stop:
        _report(f"\n{stop}\n  Resume:  {_command('mex-torch', 'train', '--resume', stop.run_dir)}")
        return 128 + stop.signal_number
    summary = run.summary
    _report(
        f"\nTrained for {summary['steps']:,} steps and {summary['episodes']:,} episodes "
        f"in {summary['seconds']:,.0f} s.\n"
        f"The saved policy's return is {Evaluation(summary['eval_returns'], summary['eval_cut_short'])}.\n"
        f"  Watch:     {_command('tensorboard', '--logdir', run.run_dir)}\n"
        f"  Evaluate:  {_command('mex-torch', 'eval', run.run_dir)}"
    )
    return 0


def _eval(run_dir: Path, best: bool = False, gif: Path | None = None, **changes: Any) -> int:
    from mex_torch.run.saved_run import evaluate_run

    print(f"return {evaluate_run(run_dir, best, gif, changes)}")
    if gif is not None:
        print(f"The first episode is in {gif}.")
    return 0


def _inspect(as_json: bool = False, **settings: Any) -> int:
    from mex_torch.measure.inspection import as_text, inspect

    figures = inspect(resolve(settings))
    print(json.dumps(figures) if as_json else as_text(figures))
    return 0


def _report(text: str) -> None:
    """The run is saved by now, so a closed terminal or pipe is no failure."""
    try:
        print(text, flush=True)
    except OSError:
        # Or Python would fail again, flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _command(program: str, *arguments: str | Path) -> str:
    """A command that works as printed, even where the virtual environment is not activated."""
    installed = Path(sysconfig.get_path("scripts"), program)
    on_path = shutil.which(program)
    if on_path and Path(on_path).parent == installed.parent:
        words = [program]
    elif shutil.which(installed):
        words = [os.path.relpath(installed) if Path.cwd() in installed.parent.parents else str(installed)]
    else:
        words = [sys.executable, "-m", _MODULES[program]]
    return shlex.join([*words, *map(str, arguments)])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mex-torch", description="MEX (Maximize to Explore) in PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    # Flags that were not typed stay absent, so that a config file or a resumed run can fill them in.
    # Abbreviations are off, since a later flag could make one ambiguous.
    shared: dict[str, Any] = {"argument_default": argparse.SUPPRESS, "allow_abbrev": False}

    train = commands.add_parser(
        "train",
        help="train an agent",
        usage="%(prog)s [options]",
        description="Train an agent by gradient ascent on V - eta*L: value minus misfit to the data.\n"
        "Every option has a default that is meant to work as it is.",
        epilog=_TRAIN_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        **shared,
    )
    train.set_defaults(command=_train)
    train.add_argument("--run-dir", metavar="DIR", help="where the run goes (default: a new folder in runs/)")
    train.add_argument("--resume", metavar="DIR", help="continue the run in DIR; add --steps to extend it")
    train.add_argument("--config", metavar="FILE", help="read settings from a TOML file; flags win")
    train.add_argument("--quiet", action="store_true", help="show no progress")
    for section in SECTIONS:
        group = train.add_argument_group(section.__doc__)
        for name, field in section.model_fields.items():
            _add_setting(group, name, f"{field.description} (default: {_default_text(name, field.default)})")

    evaluate = commands.add_parser(
        "eval",
        help="evaluate a run's policy",
        description="Play a run's saved policy and print its mean return, with a 95% interval. "
        "Options default to the run's own.",
        **shared,
    )
    evaluate.set_defaults(command=_eval)
    evaluate.add_argument("run_dir", type=Path, metavar="RUN", help="a run folder")
    evaluate.add_argument("--best", action="store_true", help="play the best policy, not the final one")
    evaluate.add_argument("--gif", type=Path, metavar="FILE", help="write the first episode as a GIF")
    task = ("env", "horizon", "env_kwargs", "wrappers", "action_mask")
    for name in ("eval_episodes", "eval_max_steps", "seed", *task):
        _add_setting(evaluate, name, Settings.model_fields[name].description)

    inspect = commands.add_parser(
        "inspect",
        help="print exact figures of a POMDP",
        description="Print the sizes, optimal value and structure of a task whose model is known.",
        **shared,
    )
    inspect.set_defaults(command=_inspect)
    inspect.add_argument("env", metavar="ENV_OR_FILE", help="a .POMDP file, or an id such as mex/Tiger-v0")
    _add_setting(inspect, "horizon", "the number of actions; a file needs one")
    _add_setting(inspect, "env_kwargs", Settings.model_fields["env_kwargs"].description)
    inspect.add_argument("--json", action="store_true", dest="as_json", help="print one JSON object")
    for command in (train, evaluate, inspect):
        command.set_defaults(flags=list(command._option_string_actions))
    return parser


def _default_text(name: str, default: Any) -> str:
    text = (" ".join(map(str, default)) or "none") if isinstance(default, tuple) else str(default)
    for hypothesis_class, defaults in CLASS_DEFAULTS.items():
        text += f", {defaults[name]} for {hypothesis_class}" if name in defaults else ""
    return f"{text}, or {IMAGE_DEFAULTS[name]} with images" if name in IMAGE_DEFAULTS else text


def _add_setting(parser: argparse._ActionsContainer, name: str, help_text: str | None) -> None:
    """Values stay text here; `Settings` converts and checks them."""
    kind = Settings.model_fields[name].annotation
    flag = f"--{name.replace('_', '-')}"
    if kind is bool:
        parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=help_text)
        return
    metavar = _METAVARS.get(name, "N" if kind is int else "X")
    parser.add_argument(
        flag,
        nargs="+" if get_origin(kind) is tuple else None,
        metavar="|".join(get_args(kind)) if get_origin(kind) is Literal else metavar,
        help=help_text,
    )
