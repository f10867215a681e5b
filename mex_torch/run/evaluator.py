"""Evaluating a run as it goes, and keeping its best policy."""

from collections.abc import Callable

import gymnasium

from mex_torch.envs import randomness
from mex_torch.measure.evaluation import Evaluation, evaluate
from mex_torch.run.folder import RunFolder, Score
from mex_torch.run.loop import Loop
from mex_torch.run.seeds import split_seed


class Evaluator:
    """`env` is None where the training env is the only copy. That one is free only once training ends."""

    def __init__(self, loop: Loop, env: gymnasium.Env | None, folder: RunFolder) -> None:
        self.has_own_env = env is not None
        self._loop = loop
        self._env = loop.player.env if env is None else env
        self._folder = folder
        # Kept with the best policy and not in the checkpoint, so that the two cannot disagree.
        self.best = folder.read_best_score()

    def evaluate(self, between_steps: Callable[[], None]) -> Evaluation:
        agent, training_env = self._loop.agent, self._loop.player.env
        agent.updater.check_health()
        policy, seed = agent.policy(), split_seed(agent.settings.seed).evaluation
        # Two envs from one factory may share a generator.
        training_randomness = randomness.capture(training_env)
        try:
            evaluation = evaluate(policy, self._env, agent.settings, seed, lambda episode: between_steps())
        finally:
            randomness.restore(training_env, training_randomness)
        if self.best is None or evaluation.mean >= self.best.mean_return:
            self.best = Score(self._loop.steps, evaluation.mean)
            self._folder.write_best_policy(policy, self.best)
        return evaluation
