"""Running a benchmark's jobs in parallel, so that a stopped benchmark does only what is missing."""

import json
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path
from typing import Any


def run_missing(
    measure: Callable[..., dict[str, Any]], jobs: list[tuple], path: Path, workers: int, isolated: bool
) -> dict[tuple, dict[str, Any]]:
    """`measure(*job)` for each job. Results are kept in `path`, a line each.

    An `isolated` job has a process to itself, so that its peak memory is its own.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+", buffering=1) as log:
        log.seek(0)
        results = {tuple(job): result for job, result in map(json.loads, log)}
        with ProcessPoolExecutor(
            workers, get_context("spawn"), max_tasks_per_child=1 if isolated else None
        ) as pool:
            started = {pool.submit(measure, *job): job for job in jobs if job not in results}
            for future in as_completed(started):
                job = started[future]
                results[job] = future.result()
                print(json.dumps([job, results[job]]), file=log)
                print(
                    *job, *(each for each in results[job].values() if not isinstance(each, list)), flush=True
                )
    return results
