"""Sweeps on a real Ray cluster of two nodes, on loopback."""

import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from helpers import TESTS, assert_same_story
from sweeping import finish, stalled_worker, stalling_task, start_sweep, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster():
    # Not under tmp_path: the path of a Unix socket must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        env = os.environ | {"HOME": home, "RAY_TMPDIR": home}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, TESTS / "ray_cluster.py"], cwd=home, env=env, **pipes) as host:
            address = next(line for line in host.stdout if line.startswith("address ")).split()[1]
            yield SimpleNamespace(address=address, env=env, process=psutil.Process(host.pid))


def hosts(parent):
    for process in parent.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                ends = filter(None, (connection.laddr, connection.raddr))
                yield from (end.ip.removeprefix("::ffff:") for end in ends)


def workers(node):
    for process in node.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "mex_torch.sweep.worker" in process.cmdline():
                yield process


def test_results_come_back_from_both_nodes_and_a_killed_worker_loses_nothing(cluster, train, tmp_path):
    flags = [*stalling_task(tmp_path), "--seeds", "2", "--env", "Nowhere-v0", "--ray", cluster.address]
    sweep = start_sweep(tmp_path, *flags, env=cluster.env)
    stalled_worker(tmp_path, sweep)

    def both_are_back():
        states = (torch.load(path)["state"] for path in tmp_path.glob("out/stalling*/*/*/checkpoint.pt"))
        return [state["loop"]["steps"] for state in states] == [220, 220]

    wait_for(both_are_back, sweep)
    assert set(hosts(cluster.process)) == {"127.0.0.1"}
    nodes = [each for each in cluster.process.children() if each.name() == "raylet"]
    (on_the_head,), (on_the_other,) = map(workers, nodes)
    assert not Path(on_the_head.cwd()).is_relative_to(tmp_path)
    for process in (on_the_other.parent(), on_the_other):  # Ray's worker, and then ours
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL)
    (tmp_path / "wait").unlink()

    output = finish(sweep)
    assert "its worker was lost" in output
    assert "Runs finished: 2. Failed: 2." in output
    assert "Unknown env 'Nowhere-v0'" in output
    assert sweep.returncode == 1
    for seed in (0, 1):
        settings = {"hidden": [8], "batch_size": 8, "eval_episodes": 1, "seed": seed}
        alone = train("CartPole-v1", steps=300, **settings).run_dir
        (folder,) = tmp_path.glob(f"out/stalling*/*/seed{seed}")
        summary = folder / "summary.json"
        summary.write_text(re.sub("(stalling:)?Stalling-v0", "CartPole-v1", summary.read_text()))
        assert_same_story(folder, alone)
