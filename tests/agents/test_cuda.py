"""Runs on a GPU, against the same runs on the CPU. `pytest tests/conformance --device cuda` does the rest."""

from contextlib import nullcontext

import pytest
import torch
from helpers import COMPILED, SMALL, assert_same_run, resume, tensors_in, weights

import mex_torch
from mex_torch.agents.compile import function as compiling
from mex_torch.agents.learner import Learner
from mex_torch.agents.table import CLASSES

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings(
        "error::UserWarning", "ignore:--[a-z-]+ does nothing here", "ignore:Synchronization debug mode"
    ),
]

WITH_NETWORKS = [
    *COMPILED,
    ("CartPole-v1", {"agent": "mex-rnn", "bellman_loss": "average", "batch_episodes": 2, "horizon": 5}),
]


@pytest.fixture
def run(train):
    defaults = SMALL | {"device": "cpu"}  # the reference, whatever pytest's --device says
    return lambda env, steps, **settings: train(env, steps=steps, **defaults | settings).run_dir


@pytest.mark.parametrize(("env", "settings"), WITH_NETWORKS, ids=str)
def test_it_learns_what_the_cpu_does_and_moves_either_way(run, monkeypatch, env, settings):
    # A Q that starts at zero has ties, which rounding would break differently.
    monkeypatch.setattr("mex_torch.networks.MLP.scale_outputs", lambda *_: None)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    on_cpu = weights(run(env, 240, **settings))
    learned = (on_cpu - weights(run(env, 240, learning_rate=1e-12, **settings))).norm()
    for first, then in ("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda"):
        moved = resume(run(env, 220, device=first, **settings), steps=240, device=then).run_dir
        assert 0 < (weights(moved) - on_cpu).norm() < 0.05 * learned


@pytest.mark.parametrize(("env", "settings"), [*COMPILED, ("Taxi-v4", {})], ids=str)
def test_a_graph_learns_what_the_plain_run_does_and_resumes_exactly(run, monkeypatch, env, settings):
    captures, capture = [], compiling._cuda_graph
    monkeypatch.setattr(compiling, "_cuda_graph", lambda *given: captures.append(1) or capture(*given))
    monkeypatch.setattr("mex_torch.networks.MLP.scale_outputs", lambda *_: None)
    plain = weights(run(env, 240, device="cuda", compile=False, **settings))
    learned = (plain - weights(run(env, 240, learning_rate=1e-12, **settings))).norm()
    assert not captures
    graphed = run(env, 240, device="cuda", **settings)
    assert len(captures) >= 2 and (weights(graphed) - plain).norm() < 0.05 * learned
    assert_same_run(graphed, resume(run(env, 220, device="cuda", **settings), steps=240).run_dir)


@pytest.mark.parametrize(("agent", "waits"), [("mex-mf", False), ("ps-mf", False), ("ucb-mf", True)])
def test_an_update_does_not_wait_for_the_gpu(run, monkeypatch, agent, waits):
    update = Learner.update

    def watched(self, batch):
        torch.cuda.set_sync_debug_mode("error" if self.updates > 2 else "default")  # capturing does wait
        try:
            update(self, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Learner, "update", watched)
    with pytest.raises(RuntimeError, match="synchroniz") if waits else nullcontext():
        run("Pendulum-v1", 220, agent=agent, device="cuda")


@pytest.mark.parametrize("name", CLASSES)
def test_its_saved_policy_needs_no_gpu(run, name):
    folder = run("Taxi-v4", 210, agent=f"mex-{name}", device="cuda", latent_states=8, horizon=10)
    assert all(tensor.is_cpu for tensor in tensors_in(torch.load(folder / "policy.pt")))
    assert mex_torch.load(folder).predict(0)[0] in range(6)


def test_a_replay_too_large_for_the_gpu_is_named(run):
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**25
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(mex_torch.MexError, match="--replay-size"):
            run("tasks:Walk-v0", 4_000_000, replay_size=4_000_000, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
