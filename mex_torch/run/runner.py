"""Driving the loop: logging, evaluation and checkpoints, each on its schedule."""

import time
from contextlib import closing
from typing import Any

import gymnasium

from mex_torch.measure.evaluation import Evaluation, evaluate
from mex_torch.run.board import Board
from mex_torch.run.folder import RunFolder
from mex_torch.run.interrupts import Interrupted, deferred_signals
from mex_torch.run.loop import Loop, Step
from mex_torch.run.progress import ProgressDisplay
from mex_torch.run.seeds import split_seed
from mex_torch.settings import Settings
from mex_torch.storage import State


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class Runner:
    """`eval_env` is None where the training env is the only copy; it is then evaluated on at the end."""

    def __init__(
        self, loop: Loop, eval_env: gymnasium.Env | None, folder: RunFolder, settings: Settings
    ) -> None:
        self._loop = loop
        self._eval_env = eval_env
        self._folder = folder
        self._settings = settings
        self._clock_zero = time.monotonic()

    def run(self, quiet: bool) -> dict[str, Any]:
        """Train up to `settings.steps`, and return the summary."""
        loop, folder, settings = self._loop, self._folder, self._settings
        summary = folder.read_summary()
        if summary and summary["steps"] == loop.steps == settings.steps:
            return summary
        with deferred_signals() as signals:
            folder.write_settings(settings)
            if loop.steps == 0:
                self._save()
            folder.keep_episodes(loop.episodes)
            with (
                closing(Board(folder.path, settings, loop.steps)) as board,
                closing(ProgressDisplay(loop.steps, settings.steps, quiet)) as progress,
            ):
                progress.say(f"Training {settings.agent} on {settings.env}, in {folder.path}")
                for step in loop.run(settings.steps):
                    self._record(step, board, progress)
                    if signals or step.number == settings.steps:
                        break
                    if _is_due(step.number, settings.checkpoint_every):
                        board.flush()
                        self._save()
                # Saved before the final evaluation, so that a failure there cannot cost the training.
                board.flush()
                self._save()
                summary = None if signals else self._conclude(board)
        if summary is None or signals:
            raise Interrupted(folder.path, loop.steps, signals[0])
        return summary

    def _record(self, step: Step, board: Board, progress: ProgressDisplay) -> None:
        if step.episode:
            self._folder.append_episode(step.number, step.episode)
        board.record(step)
        progress.record(step)
        is_last = step.number == self._settings.steps
        if self._eval_env is not None and _is_due(step.number, self._settings.eval_every) and not is_last:
            progress.say(f"step {step.number:,}  evaluation {self._evaluate(self._eval_env, board)}")

    def _conclude(self, board: Board) -> dict[str, Any]:
        evaluation = self._evaluate(self._loop.env if self._eval_env is None else self._eval_env, board)
        summary = {
            "agent": self._settings.agent,
            "env": self._settings.env,
            "seed": self._settings.seed,
            "steps": self._loop.steps,
            "episodes": self._loop.episodes,
            "seconds": round(time.monotonic() - self._clock_zero, 1),
            "eval_return": evaluation.mean,
            "eval_returns": evaluation.returns,
            "eval_cut_short": evaluation.cut_short,
        }
        board.record_result(self._loop.steps, evaluation.mean)
        self._folder.write_summary(summary)
        return summary

    def _evaluate(self, env: gymnasium.Env, board: Board) -> Evaluation:
        settings, agent = self._settings, self._loop.agent
        agent.check_finite()
        seed = split_seed(settings.seed).evaluation
        evaluation = evaluate(agent.policy(), env, settings.eval_episodes, seed, settings.eval_max_steps)
        board.record_evaluation(self._loop.steps, evaluation.mean)
        return evaluation

    def _save(self) -> None:
        self._loop.agent.check_finite()
        self._folder.write_checkpoint(self.state_dict(), self._loop.agent.policy())

    def state_dict(self) -> State:
        return {"loop": self._loop.state_dict(), "seconds": time.monotonic() - self._clock_zero}

    def load_state_dict(self, state: State) -> None:
        self._loop.load_state_dict(state["loop"])
        self._clock_zero = time.monotonic() - state["seconds"]
