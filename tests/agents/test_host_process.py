"""Agents and runs in a process that has threads, and has set torch up in its own way."""

import copy
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils import seeding
from helpers import SMALL, TESTS, assert_same_run, leaves
from test_agent import drive, new_agent
from threadpoolctl import threadpool_info

import mex_torch
from mex_torch import Agent, MexError

pytestmark = pytest.mark.usefixtures("short_warm_up")

MODES = [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu"), partial(torch.device, "meta")]


def learned(path, **settings):
    agent = new_agent(env := gymnasium.make("CartPole-v1"), **settings)
    _, start = drive(agent, env, 33)
    agent.save(path)
    drive(agent := Agent.load(path, encoder=settings.get("encoder")), env, 3, start)
    return leaves([copy.deepcopy(agent).state_dict(), agent.values(start[0]).value.tolist()])


@pytest.mark.parametrize("settings", [{}, {"encoder": "torch.nn:Linear(4, 3)"}], ids=str)
def test_the_callers_modes_change_nothing(tmp_path, train, settings):
    plain, run = learned(tmp_path / "agent.pt", **settings), partial(train, "CartPole-v1", steps=25, **SMALL)
    folder = run(**settings).run_dir
    for mode in MODES:
        with mode():
            found, inside = learned(tmp_path / "agent.pt", **settings), run(**settings).run_dir
        assert found == plain
        assert_same_run(inside, folder)


def test_a_callback_may_turn_gradients_off(train):
    run = partial(train, "CartPole-v1", steps=25, **SMALL)
    with torch.enable_grad():
        folder = run(callbacks=lambda event: torch.set_grad_enabled(False)).run_dir
    assert_same_run(folder, run().run_dir)


@contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_float64_default_is_named_by_whatever_learns(train, tmp_path):
    agent = new_agent(env := gymnasium.make("CartPole-v1"))
    agent.save(tmp_path / "agent.pt")
    calls = (
        partial(new_agent, env),
        partial(Agent.load, tmp_path / "agent.pt"),
        partial(agent.act, np.zeros(4)),
    )
    for call in (*calls, partial(train, env)):
        with in_float64(), pytest.raises(MexError, match=r"default dtype is torch\.float64"):
            call()


@pytest.mark.parametrize("name", ["masked-wrapped", "recurrent-continuous", "loop-breaking-copies"])
def test_a_policy_loads_and_acts_under_a_float64_default(name):
    folder = TESTS / "stored_runs/format2" / name
    policy = mex_torch.load(folder)
    seen = policy.observations.decode(
        mex_torch.load_agent(folder).learner.experience.replay.observations.take([0])
    )
    with in_float64():
        action, _ = mex_torch.load(folder).predict(seen)
    assert action == policy.predict(seen)[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("form", [torch.jit.script, torch.nn.Module.double])
def test_a_torchscript_or_float64_encoder_learns_as_a_plain_one(tmp_path, form):
    encoder = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 3).requires_grad_(False))
    plain = learned(tmp_path / "agent.pt", encoder=encoder)
    assert learned(tmp_path / "agent.pt", encoder=form(encoder)) == plain


def process_state():
    with ThreadPoolExecutor(1) as pool:
        counts = torch.get_num_threads(), pool.submit(torch.get_num_threads).result()
    generators = torch.get_rng_state().tolist(), repr(np.random.get_state())
    blas = [each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"]
    return list(warnings.filters), seeding.np_random, counts, generators, blas


def test_runs_in_threads_that_end_out_of_order_leave_the_process_as_it_was(train):
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))
    run = partial(train, "CartPole-v1", steps=2, threads=2, **SMALL)
    run()
    before = process_state()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(run, callbacks=lambda event: (first_began.set(), second_began.wait(30)))
        first_began.wait(30)
        second = pool.submit(run, callbacks=lambda event: (second_began.set(), first_ended.wait(30)))
        first.result()
        first_ended.set()
        second.result()
    assert process_state() == before


def test_agents_in_threads_learn_as_they_do_alone_and_never_swap_the_warning_filters(tmp_path, monkeypatch):
    tasks = [
        partial(learned, tmp_path / f"{seed}.pt", seed=seed, encoder=encoder)
        for seed, encoder in enumerate([None, None, "torch.nn:Linear(4, 3)", "torch.nn:LazyLinear(3)"])
    ]
    alone, before = [task() for task in tasks], process_state()
    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.setattr(warnings, "catch_warnings", None)
        together = [*pool.map(lambda task: task(), tasks)]
    assert together == alone and process_state() == before
