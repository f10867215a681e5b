"""Runs what docs/results.csv lacks, and then remakes the tables and plots of the docs from it.

Each run is saved as it ends, so the command can be stopped and given again. Give only one at a time.
"""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path

import cpuinfo
import page
import plots
import records
from records import Record, Records, Run
from suites import TABLES

ROOT = Path(__file__).parent.parent
CSV = ROOT / "docs/results.csv"


def all_runs() -> list[Run]:
    """A row's methods take turns, so that a slow spell of the machine falls on all of them."""
    return [
        Run(name, row, column, seed)
        for name, table in TABLES.items()
        for row, cells in table.cells.items()
        for seed, column in sorted((seed, each) for each in cells for seed in table.seeds_of(row, each))
    ]


def _cpu_seconds() -> float:
    """With those of child processes."""
    return sum(os.times()[:4])


def measure(run: Run, processor: str) -> Record:
    table, start = TABLES[run.table], _cpu_seconds()
    if table.is_timed and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # or JAX would use every core
    result = table.cells[run.row][run.column](run.seed)
    figure, curve = (result[-1], result) if isinstance(result, list) else (result, [])
    return Record(figure, curve, round(_cpu_seconds() - start), processor)


def run_all(runs: list[Run], known: Records, pool: ProcessPoolExecutor) -> int:
    """Adds each result to `known` and the CSV. Returns how many runs failed."""
    processor, failures = cpuinfo.get_cpu_info()["brand_raw"], 0
    try:
        started = {pool.submit(measure, run, processor): run for run in runs}
        for future in as_completed(started):
            run = started[future]
            if error := future.exception():
                failures += 1
                print(f"{run} failed: {error!r}", file=sys.stderr)
                continue
            known[run] = future.result()
            records.write(CSV, known)
            print(f"{run}: {known[run].figure:.6g}, in {known[run].cpu_seconds} s", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="the runs with TEXT in their names"
    )
    parser.add_argument("--again", action="store_true", help="forget those runs first")
    parser.add_argument("--list", action="store_true", help="name the runs that would be made, and stop")
    parser.add_argument("--workers", type=int, default=2, help="runs at a time. Timings are made alone")
    arguments = parser.parse_args()

    runs, known = all_runs(), records.read(CSV)
    if unknown := [text for text in arguments.only if not any(text in str(run) for run in runs)]:
        parser.error(f"No run has {unknown[0]!r} in its name. --list --again names them all.")
    chosen = dict.fromkeys(run for text in arguments.only for run in runs if text in str(run))
    if stray := known.keys() - set(runs):
        parser.error(f"{CSV} has a run that no table has, {min(stray)}. Rename or delete its line.")
    missing = [run for run in chosen if arguments.again or run not in known]
    if arguments.list:
        print(*missing, sep="\n")
        return 0

    known = {run: record for run, record in known.items() if run not in missing}

    # The workers inherit these. They import envs/ from the repository's root, and render nothing.
    os.environ |= {"OMP_NUM_THREADS": "1", "MUJOCO_GL": "disable"}
    os.chdir(ROOT)
    sys.path.append(str(ROOT))
    spawn, failures = get_context("spawn"), 0
    if untimed := [run for run in missing if not TABLES[run.table].is_timed]:
        failures += run_all(untimed, known, ProcessPoolExecutor(arguments.workers, spawn))
    if timed := [run for run in missing if TABLES[run.table].is_timed]:
        failures += run_all(timed, known, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1))
    records.write(CSV, known)
    page.rewrite(ROOT, known)
    plots.draw(ROOT / "docs/images", known)
    return int(failures > 0)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Stopped. The runs that had ended are saved. Go on with the same command, less any --again.")
