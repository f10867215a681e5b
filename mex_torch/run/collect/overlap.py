"""With several copies of the env, a burst of updates is made while they step."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import copy_context

from mex_torch.agents.agent import Agent
from mex_torch.agents.torch_state import torch_for

_SLOW_ROUND = 1e-3  # seconds. A quicker one would not repay a thread


class Overlap:
    """A round's actions are chosen before the burst either way, so the run is the same with no thread."""

    def __init__(self, agent: Agent, resources: ExitStack) -> None:
        self._agent, settings = agent, agent.settings
        # The replay must not go round before its new transitions have been counted.
        agent.learner.defers_bursts = 1 < settings.envs <= settings.replay_size - settings.burst_steps
        self._thread, self._is_slow = resources.enter_context(ThreadPoolExecutor(1)), False
        self.is_learning = False  # it stays true if a burst fails

    @contextmanager
    def during_round(self) -> Iterator[None]:
        agent, burst = self._agent, None
        # Code of the user's may share its state with the env, as `compute_reward` does.
        if self._is_slow and agent.learner.is_pure and not agent.compute_reward:
            burst = self._thread.submit(copy_context().run, self._learn)
        else:
            self._learn()
        start = time.perf_counter()
        try:
            yield
        finally:
            self._is_slow = time.perf_counter() - start > _SLOW_ROUND
            if burst:
                burst.result()

    def _learn(self) -> None:
        self.is_learning = True
        with torch_for(self._agent.settings):
            self._agent.learner.learn_burst()
        self.is_learning = False
