"""The subcommands' flags. Those of settings are made from `Settings`."""

import argparse
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from mex_torch.cli import commands
from mex_torch.errors import MexError
from mex_torch.settings import ENV, EVALUATION, SECTIONS, Settings
from mex_torch.settings.constants import CONFIGS

_TRAIN_EXAMPLES = """\
examples:
  %(prog)s
  %(prog)s --env Pendulum-v1 --steps 20000
  %(prog)s --env mex/DeepSea-v0 --env-kwargs '{"size": 20}' --steps 5000
  %(prog)s --resume runs/my-run --steps 100000
"""

_SWEEP_EXAMPLES = """\
examples:
  %(prog)s --agent mex-mf mex-mb --env CartPole-v1 Acrobot-v1 --seeds 5 --steps 10000 --out runs/classic
  %(prog)s --env mex/DeepSea-v0 --eta 0.1 1 10 inf --seeds 8 --stack 8 --steps 2000 --out runs/eta
  %(prog)s --suite envs/quick.toml --out runs/quick
"""

_METAVARS = {
    "agent": "NAME",
    "env": "ID",
    "env_kwargs": "JSON",
    "device": "NAME",
    "data": "FILE",
    "init": "RUN",
    "encoder": "MODULE:NAME",
    "map_features": "I",
    "hidden": "WIDTH",
    "horizon": "H",
    "wrappers": "MODULE:NAME",
}


class _Once(argparse.Action):
    """For a flag whose repeats look as if they would add up, so that dropping one would go unnoticed."""

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: str | None = None
    ) -> None:
        if hasattr(namespace, self.dest):
            raise MexError(f"{option_string} was given twice. Put all of its values after one flag.")
        setattr(namespace, self.dest, values)


_REPEATED: dict[str, Any] = {"wrappers": "extend", "hidden": _Once, "env_kwargs": _Once}


HELP_ALL = "--help-all"


def parser(lists_constants: bool) -> argparse.ArgumentParser:
    program = argparse.ArgumentParser(prog="mex-torch", description="MEX (Maximize to Explore) in PyTorch.")
    subcommands = program.add_subparsers(required=True, metavar="COMMAND")
    # Flags that were not typed stay absent, so that a config file or a resumed run can fill them in.
    # Abbreviations are off, since a later flag could make one ambiguous.
    shared: dict[str, Any] = {"argument_default": argparse.SUPPRESS, "allow_abbrev": False}

    train = subcommands.add_parser(
        "train",
        help="train an agent",
        usage="%(prog)s [options]",
        description="Train an agent by gradient ascent on V - eta*L: value minus misfit to the data.\n"
        "Every option has a default that is meant to work as it is.",
        epilog=_TRAIN_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        **shared,
    )
    train.set_defaults(command=commands.train)
    train.add_argument("--run-dir", metavar="DIR", help="where the run goes (default: a new folder in runs/)")
    train.add_argument("--resume", metavar="DIR", help="continue the run in DIR; add --steps to extend it")
    train.add_argument("--config", metavar="FILE", help="read settings from a TOML file; flags win")
    train.add_argument("--quiet", action="store_true", help="show no progress")
    _add_all_settings(train, lists_constants, swept=False)

    evaluate = subcommands.add_parser(
        "eval",
        help="evaluate a run's policy",
        description="Play a run's saved policy and print its mean return, with a 95% interval. "
        "Options default to the run's own.",
        **shared,
    )
    evaluate.set_defaults(command=commands.evaluate)
    evaluate.add_argument("run_dir", type=Path, metavar="RUN", help="a run folder")
    evaluate.add_argument("--best", action="store_true", help="play the best policy, not the final one")
    evaluate.add_argument("--gif", type=Path, metavar="FILE", help="write the first episode as a GIF")
    for name in ("eval_episodes", "eval_max_steps", "seed", *ENV, "encoder"):
        _add_setting(evaluate, name, Settings.model_fields[name].description)

    export = subcommands.add_parser(
        "export",
        help="write a run's policy as ONNX",
        description="Write a run's saved policy as an ONNX file, with its scaling and action bounds inside.",
        **shared,
    )
    export.set_defaults(command=commands.export)
    export.add_argument("run_dir", type=Path, metavar="RUN", help="a run folder")
    export.add_argument("--out", type=Path, required=True, metavar="FILE.onnx", help="where it goes")
    export.add_argument("--best", action="store_true", help="take the best policy, not the final one")
    _add_setting(export, "encoder", "the run's own encoder, if that was passed from Python")

    inspect = subcommands.add_parser(
        "inspect",
        help="print exact figures of a POMDP",
        description="Print the sizes, optimal value and structure of a task whose model is known.",
        **shared,
    )
    inspect.set_defaults(command=commands.inspect)
    inspect.add_argument("env", metavar="ENV_OR_FILE", help="a .POMDP file, or an id such as mex/Tiger-v0")
    _add_setting(inspect, "horizon", "the number of actions; a file needs one")
    _add_setting(inspect, "env_kwargs", Settings.model_fields["env_kwargs"].description)
    inspect.add_argument("--json", action="store_true", dest="as_json", help="print one JSON object")

    sweep = subcommands.add_parser(
        "sweep",
        help="train every combination of some settings",
        usage="%(prog)s --out DIR [options]",
        description="Train every combination of agents, envs, seeds and other settings. Any setting takes\n"
        "several values; for --hidden and --wrappers, repeat the flag. Running it again skips\n"
        "the finished runs and resumes the others.",
        epilog=_SWEEP_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        **shared,
    )
    sweep.set_defaults(command=commands.sweep)
    sweep.add_argument("--out", type=Path, required=True, metavar="DIR", help="where the runs go")
    sweep.add_argument("--suite", type=Path, metavar="FILE", help="read the grid from a TOML file; flags win")
    sweep.add_argument("--seeds", nargs=1, metavar="N", help="how many, counting from --seed (default: 1)")
    sweep.add_argument("--workers", type=int, metavar="N", help="processes at once (default: one a core)")
    sweep.add_argument(
        "--stack",
        type=int,
        metavar="N",
        help="seeds that each process trains in turn, which saves starting it for short runs (default: 1)",
    )
    sweep.add_argument("--ray", metavar="ADDRESS", help="run on the Ray cluster at ADDRESS, or auto")
    sweep.add_argument("--quiet", action="store_true", help="show no progress")
    _add_all_settings(sweep, lists_constants, swept=True)

    report = subcommands.add_parser(
        "report",
        help="write curves and tables of some runs",
        description="Write curves, interquartile means and comparisons of the runs under DIR, to DIR/report.",
        **shared,
    )
    report.set_defaults(command=commands.report)
    report.add_argument("folder", type=Path, metavar="DIR", help="a sweep's folder, or any that holds runs")
    report.add_argument(
        "--label",
        nargs=2,
        action="append",
        metavar=("NAME", "LABEL"),
        help="show the method or task NAME as LABEL. Repeat it for others",
    )
    for command in (train, evaluate, export, sweep):
        command.add_argument(
            "--trust", action="store_true", help="let a run folder or file import and call whatever it names"
        )
    for command in subcommands.choices.values():
        command.set_defaults(flags=list(command._option_string_actions))
    return program


def _add_all_settings(parser: argparse.ArgumentParser, lists_constants: bool, swept: bool) -> None:
    parser.add_argument(HELP_ALL, action="help", help="the same as --help, with the internal constants too")
    for section in SECTIONS:
        group = parser.add_argument_group(section.__doc__)
        for name, field in section.model_fields.items():
            help_text = f"{field.description} (default: {_default_text(field.default)})"
            _add_setting(group, name, help_text, swept)
    for config in CONFIGS:
        group = parser.add_argument_group(config.__doc__)
        for name, field in config.model_fields.items():
            help_text = f"{field.description} ({field.default:g})" if lists_constants else argparse.SUPPRESS
            _add_setting(group, name, help_text, swept)


def _default_text(default: Any) -> str:
    return (" ".join(map(str, default)) or "none") if isinstance(default, tuple) else str(default) or "none"


def _add_setting(
    parser: argparse._ActionsContainer, name: str, help_text: str | None, swept: bool = False
) -> None:
    """Values stay text here; `Settings` converts and checks them. A swept setting gives a list of values."""
    kind = Settings.model_fields[name].annotation
    flag = f"--{name.replace('_', '-')}"
    if bool in get_args(kind):
        for option, value, text in ((flag, True, help_text), (f"--no-{flag[2:]}", False, "turn that off")):
            parser.add_argument(
                option, dest=name, action="append_const" if swept else "store_const", const=value, help=text
            )
        return
    is_list = get_origin(kind) is tuple
    metavar = _METAVARS.get(name, "N" if kind is int or name in EVALUATION else "X")
    parser.add_argument(
        flag,
        nargs="+" if swept or is_list else None,
        action=("append" if is_list else "extend") if swept else _REPEATED.get(name, "store"),
        metavar="|".join(get_args(kind)) if get_origin(kind) is Literal else metavar,
        help=help_text,
    )
