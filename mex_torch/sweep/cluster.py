"""Workers on a Ray cluster. Each trains in a temporary folder, and sends back every checkpoint."""

import logging
import os
import tempfile
import warnings
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from mex_torch.errors import MexError
from mex_torch.run.folder import RunFolder, make_folder
from mex_torch.settings import machine, resolve
from mex_torch.sweep import transfer
from mex_torch.sweep.plan import Given
from mex_torch.sweep.process import LocalWorker, News, Status, Worker
from mex_torch.sweep.transfer import Files


class RayPool:
    """Starts workers on a Ray cluster."""

    def __init__(self, address: str) -> None:
        if address.lower() in ("", "local"):
            raise MexError("--ray takes the address of a running cluster. Without it, runs are local.")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        if address.removeprefix("ray://").startswith(("127.", "localhost:", "[::1]")):
            # Otherwise Ray swaps loopback for this machine's route to a public DNS server.
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        try:
            import ray
        except ImportError:
            raise MexError("--ray needs Ray. Run: pip install ray") from None
        self._ray = ray
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, RuntimeError, ValueError) as error:
            raise MexError(f"Cannot join the Ray cluster at {address}: {error}") from error

    def slots(self, threads: int) -> int:
        return max(1, int(self._ray.cluster_resources().get("CPU", 0)) // threads)

    def start(self, runs: dict[Path, Given], workers: int) -> Worker:
        return _RayWorker(self._ray, runs, workers)

    def close(self) -> None:
        self._ray.shutdown()


def _warn_if_no_node_has(ray: Any, cpus: int, gpus: int) -> None:
    """It is no error, since a cluster may grow."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if not any(node.get("CPU", 0) >= cpus and node.get("GPU", 0) >= gpus for node in nodes):
        warnings.warn(
            f"No node has a run's CPUs ({cpus}) and GPUs ({gpus}), so it waits for one to join. "
            "See --threads and --device.",
            stacklevel=1,
        )


class _RayWorker:
    """The sweep's handle on one Ray actor."""

    def __init__(self, ray: Any, runs: dict[Path, Given], workers: int) -> None:
        self._ray, self._folders = ray, list(runs)
        self._status = Status(dict.fromkeys(runs, News()))
        self._has_started = self._is_stopping = False
        settings = resolve(runs[self._folders[0]])
        with ExitStack() as locks:
            for folder in runs:
                locks.enter_context(RunFolder(make_folder(folder, "--out")).locked())
            sent = [(folder.name, given, transfer.read_run(folder)) for folder, given in runs.items()]
            cpus, gpus = settings.threads, int(settings.device.startswith("cuda"))
            _warn_if_no_node_has(ray, cpus, gpus)
            actor_class = ray.remote(num_cpus=cpus, num_gpus=gpus)(_Node)
            self._actor = actor_class.remote(sent, transfer.user_files(settings), workers, cpus)
            self._answer = self._actor.poll.remote(False)
            self._locks = locks.pop_all()

    def status(self) -> Status:
        if self._status.ending is None and self._ray.wait([self._answer], timeout=0)[0]:
            try:
                news, ending, files = self._ray.get(self._answer)
                for folder, sent in zip(self._folders, files, strict=True):
                    if sent:
                        transfer.write_run(folder, sent)
                self._status, self._has_started = (
                    Status(dict(zip(self._folders, news, strict=True)), ending),
                    True,
                )
            except self._ray.exceptions.RayError as error:
                self._end(f"was lost ({str(error).strip().splitlines()[-1]})")
            except MexError as error:
                self._status = Status(dict.fromkeys(self._folders, News(error=str(error))), "was stopped")
            if self._status.ending:
                self._end(self._status.ending)
            else:
                self._answer = self._actor.poll.remote(self._is_stopping)
        return self._status

    def stop(self) -> None:
        self._is_stopping = True
        if not self._has_started:  # it may be waiting for a node that never comes
            self.kill()

    def kill(self) -> None:
        self._end("was stopped")

    def _end(self, ending: str) -> None:
        self._status = replace(self._status, ending=ending)
        self._ray.kill(self._actor)
        self._locks.close()


class _Node:
    """The actor, on whichever node Ray picks."""

    def __init__(
        self, runs: list[tuple[str, Given, Files]], user_files: Files, workers: int, cpus: int
    ) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="mex-torch-", ignore_cleanup_errors=True)
        directory = Path(self._temporary.name, "user")
        directory.mkdir()
        for name, content in user_files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)
        folders = {Path(self._temporary.name, name): given for name, given, _ in runs}
        for folder, (_, _, files) in zip(folders, runs, strict=True):
            transfer.write_run(folder, files)
        self._sent = {folder: transfer.version(folder) for folder in folders}
        self._worker = LocalWorker(folders, max(1, min(workers, machine.cores() // cpus)), directory)

    def poll(self, stop: bool) -> tuple[list[News], str | None, list[Files]]:
        if stop:
            self._worker.stop()
        status, files = self._worker.status(), []
        for folder, sent in self._sent.items():
            self._sent[folder] = transfer.version(folder)
            files.append(transfer.read_run(folder) if status.ending or self._sent[folder] != sent else {})
        if status.ending:
            self._temporary.cleanup()
        return list(status.runs.values()), status.ending, files
