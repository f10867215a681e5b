"""What each subcommand does, and prints. Each returns the exit status."""

import atexit
import gc
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mex_torch.errors import MexError
from mex_torch.process import without_garbage_collection
from mex_torch.settings import resolve
from mex_torch.settings.text import counted, figure, printable

_MODULES = {"mex-torch": "mex_torch", "tensorboard": "tensorboard.main"}


def train(**arguments: Any) -> int:
    with without_garbage_collection():
        from mex_torch.run.logs.summary import final_evaluation
        from mex_torch.run.resume.interrupts import Interrupted
        from mex_torch.run.training import train as train_run
    atexit.register(gc.freeze)  # or exiting would spend half a second on collecting torch's objects

    try:
        run = train_run(**arguments)
    except Interrupted as stop:
        resume = _command("mex-torch", "train", "--resume", stop.run_dir, *_trust_flag(stop.run_dir))
        _say(f"\n{stop}\n  Resume:  {resume}")
        return 128 + stop.signal_number
    summary = run.summary
    folder: list[str | Path] = [run.run_dir, *_trust_flag(run.run_dir)]
    verdict, extension = "", ["--steps", str(2 * summary["steps"] or resolve({}).steps)]
    if summary["solved"]:
        extension += ["--goal", "none"]
    if summary["goal"] != "none":
        verdict = " It met its goal." if summary["solved"] else " It did not meet its goal."
    evaluation = final_evaluation(summary)
    result = f"The saved policy's return is {evaluation}." if evaluation else "The policy was not evaluated."
    if evaluation and evaluation.details:
        result += f"\nIts episodes: {evaluation.details}."
    _say(
        f"\nTrained for {counted(summary['steps'], 'step')} and {counted(summary['episodes'], 'episode')} "
        f"in {summary['seconds']:,.0f} s.{verdict}\n{result}\n"
        f"  Watch:     {_command('tensorboard', '--logdir', run.run_dir)}\n"
        f"  Evaluate:  {_command('mex-torch', 'eval', *folder)}\n"
        f"  Extend:    {_command('mex-torch', 'train', '--resume', *folder, *extension)}"
    )
    if evaluation and summary["best_return"] is not None and summary["best_return"] > evaluation.mean:
        cut = f" with {summary['best_cut_short']} cut short" if summary["best_cut_short"] else ""
        _say(
            f"The policy at step {summary['best_step']:,} scored more, "
            f"{figure(summary['best_return'])}{cut}, and is saved too.\n"
            f"  Best:      {_command('mex-torch', 'eval', *folder, '--best')}"
        )
    return 0


def _trust_flag(run_dir: Path) -> list[str]:
    """For a run that has just used its env and wrappers, and so may use them again."""
    from mex_torch.run.folder import CONFIG_FILE, RunFolder
    from mex_torch.run.resume import trust

    try:
        trust.check(
            RunFolder(run_dir).read_settings(),
            ("env", "wrappers", "encoder"),
            run_dir / CONFIG_FILE,
            is_run=True,
        )
    except MexError as error:
        return ["--trust"] if isinstance(error, trust.Untrusted) else []
    return []


def evaluate(
    run_dir: Path, best: bool = False, gif: Path | None = None, trust: bool = False, **changes: Any
) -> int:
    from mex_torch.run.saved_run import evaluate_run

    evaluation = evaluate_run(run_dir, best, gif, changes, trust)
    print(f"return {evaluation}\n{evaluation.details}")
    if gif is not None:
        print(f"The first episode is in {gif}.")
    return 0


def export(
    run_dir: Path, out: Path, best: bool = False, encoder: str | None = None, trust: bool = False
) -> int:
    from mex_torch.run.export import export as export_policy
    from mex_torch.run.saved_run import load_with_its_encoder

    module = export_policy(load_with_its_encoder(run_dir, best, encoder, trust), out)
    lines = [f"Wrote {out}. In onnxruntime it acts as predict does."]
    lines += [
        f"  Input:   {name}, {dtype} [{', '.join(map(str, ['batch', *shape]))}]"
        for name, shape, dtype in module.inputs
    ]
    _say("\n".join(map(printable, [*lines, *(f"  Output:  {name}" for name in module.outputs)])))
    return 0


def inspect(as_json: bool = False, **settings: Any) -> int:
    from mex_torch.measure import inspection

    figures = inspection.inspect(resolve(settings))
    print(json.dumps(figures) if as_json else inspection.as_text(figures))
    return 0


def sweep(
    out: Path,
    suite: Path | None = None,
    workers: int | None = None,
    stack: int = 1,
    ray: str | None = None,
    quiet: bool = False,
    trust: bool = False,
    **flags: list[Any],
) -> int:
    from mex_torch.sweep import scheduler
    from mex_torch.sweep.plan import plan

    if stack < 1 or (workers is not None and workers < 1):
        raise MexError("--stack and --workers must be at least 1.")
    outcome = scheduler.sweep(plan(suite, flags, trust), out, stack, workers, ray, quiet)
    earlier = f", and {outcome.skipped:,} before" if outcome.skipped else ""
    _say(f"\nRuns finished: {outcome.finished:,}{earlier}. Failed: {len(outcome.failed):,}.")
    if outcome.solved:
        _say(f"Met their goal: {sum(outcome.solved):,} of {len(outcome.solved):,}.")
    if outcome.withheld:
        _say(f"Not run, since their method failed an easier task: {outcome.withheld:,}.")
    if outcome.skipped and not (outcome.finished or outcome.failed or outcome.signal_number):
        _say("To train the finished runs afresh, as after editing the env's code, give another --out.")
    told = None
    for folder, (reason, log) in outcome.failed.items():
        text = "The same." if reason == told else f"{reason} See {log}." if log else reason
        print(printable(f"error: {folder}: {text}"), file=sys.stderr)
        told = reason
    if outcome.signal_number:
        _say("Stopped. The same command goes on from each run's checkpoint.")
        return 128 + outcome.signal_number
    if outcome.finished or outcome.skipped:
        _say(f"  Watch:   {_command('tensorboard', '--logdir', out)}")
        _say(f"  Report:  {_command('mex-torch', 'report', out)}")
    return 1 if outcome.failed else 0


def report(folder: Path, label: Sequence[Sequence[str]] = ()) -> int:
    from mex_torch.report.writing import write_report

    _say(write_report(folder, {old: new for old, new in label}))
    return 0


def _say(text: str) -> None:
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
    words += [_path_text(each) if isinstance(each, Path) else each for each in arguments]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _path_text(path: Path) -> str:
    """A leading hyphen would be read as a flag, and TensorBoard expands a leading tilde."""
    return f"{os.curdir}{os.sep}{path}" if str(path).startswith(("-", "~")) else str(path)
