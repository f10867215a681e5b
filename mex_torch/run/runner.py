"""Driving the loop: logging, checkpoints, evaluation and callbacks, each on its schedule."""

import signal
import time
import tomllib
from collections.abc import Generator
from contextlib import closing

from mex_torch.errors import MexError
from mex_torch.measure.evaluation import Evaluation
from mex_torch.naming import method_name, task_name
from mex_torch.run import event_log
from mex_torch.run.board import Board
from mex_torch.run.callbacks import Callback, Event
from mex_torch.run.evaluator import Evaluator
from mex_torch.run.folder import RunFolder
from mex_torch.run.goal import Goal
from mex_torch.run.interrupts import DeferredSignals, Interrupted, Signalled
from mex_torch.run.loop import Loop, Pause, Step
from mex_torch.run.progress import ProgressDisplay
from mex_torch.run.summary import Summary, is_final, summarise
from mex_torch.settings import check_same_run, resolve
from mex_torch.storage import State


class Runner:
    """Files are written in an order that lets a run be killed at any moment.

    Logs reach the disk before the checkpoint that counts them, and a resumed run cuts them back to it.
    """

    def __init__(
        self,
        loop: Loop,
        evaluator: Evaluator,
        folder: RunFolder,
        callbacks: list[Callback],
        signals: DeferredSignals,
    ) -> None:
        self.loop = loop
        self._evaluator = evaluator
        self.folder = folder
        self._callbacks = callbacks
        self._settings = loop.agent.settings
        self._signals = signals
        self._clock_zero = time.monotonic()
        self._board: Board | None = None
        self._event_sizes: dict[str, int] = {}
        self._unlogged_rewards: list[float] = []
        self._saved_step = 0
        self._evaluation: Evaluation | None = None  # of the current step, if it has had one
        self._stop_requested = False
        self._goal = Goal(self._settings)
        self.summary: Summary = {}

    def run(self, quiet: bool) -> Generator[Pause, None, None]:
        """Train up to `settings.steps` or the goal, and fill in `summary`."""
        loop, folder, settings = self.loop, self.folder, self._settings
        if (summary := folder.read_summary()) and summary["steps"] == loop.steps:
            if is_final(summary, settings):
                self.summary = summary
                return
            self._keep_conclusion(summary)
        loop.retrace()
        try:
            with self._signals:
                self._rewind_folder()
                with (
                    closing(Board(folder.path, settings, loop.steps, self._unlogged_rewards)) as self._board,
                    closing(ProgressDisplay(loop.steps, settings.steps, quiet)) as progress,
                ):
                    yield from self._train(self._board, progress)
        except (Signalled, KeyboardInterrupt):
            number = self._signals.received or signal.SIGINT
            raise Interrupted(folder.path, loop.steps, self._saved_step, number) from None

    def _keep_conclusion(self, summary: Summary) -> None:
        """The run finished at its checkpoint, so what the same file logged after that is to stay."""
        sizes = event_log.file_sizes(self.folder.path)
        self._event_sizes = {name: size for name, size in sizes.items() if name in self._event_sizes}
        self._evaluation = Evaluation(summary["eval_returns"], summary["eval_cut_short"])

    def _rewind_folder(self) -> None:
        self.folder.write_settings(self._settings)
        event_log.cut_back(self.folder.path, self._event_sizes)
        if self.loop.steps == 0:
            self._save()
        self.folder.keep_episodes(self.loop.episodes, self._settings.measure == "regret")

    def _train(self, board: Board, progress: ProgressDisplay) -> Generator[Pause, None, None]:
        loop, settings = self.loop, self._settings
        self._announce(progress)
        try:
            self._evaluate_if_due(board, progress)  # a checkpoint comes before its step's evaluation
            for step in loop.run(loop.steps if self._is_solved else settings.steps):
                if isinstance(step, Pause):
                    yield step
                    continue
                self._follow(step, board, progress)
                self._signals.check()
                if self._is_solved:
                    break
                if self._stop_requested:
                    progress.say(f"step {step.number:,}  stopped by a callback")
                    break
            self.summary = self._conclude(board)
        except Signalled:
            self._save()
            raise
        except Exception as error:
            # Ctrl-C reaches the env's own subprocesses too, and the env fails when they die.
            if not self._signals.received or isinstance(error, MexError):
                raise
            if loop.is_whole:
                self._save()
            raise Signalled from error
        self._signals.check()

    def _announce(self, progress: ProgressDisplay) -> None:
        settings, steps = self._settings, self.loop.steps
        what = f"{method_name(settings)} on {task_name(settings)}"
        progress.say(f"Training {what}{f', from step {steps:,}' if steps else ''}, in {self.folder.path}")
        if not 0 < settings.eval_every < settings.steps:
            if isinstance(settings.goal, float):
                progress.say("The goal is checked only at the end. To stop sooner, lower --eval-every.")
        elif not self._evaluator.has_own_env:
            progress.say("There is one copy of the env, so it is evaluated on only at the end.")

    def _follow(self, step: Step, board: Board, progress: ProgressDisplay) -> None:
        self._evaluation = None
        if episode := step.episode:
            self._goal.end_episode(step.info)
            self.folder.append_episode(episode.number, step.number, episode.total_reward, episode.length)
            if episode.measured:
                self.folder.append_regret(episode.number, step.number, episode.measured)
        board.record(step)
        progress.record(step)
        if self._is_due(self._settings.checkpoint_every):
            self._save()
        self._evaluate_if_due(board, progress)
        if self._callbacks:
            event = self._event(step)
            for callback in self._callbacks:
                callback(event)

    def _event(self, step: Step) -> Event:
        return Event(
            step=step.number,
            episodes=self.loop.episodes,
            info=step.info,
            episode_return=step.episode.total_reward if step.episode else None,
            eval_return=self._evaluation.mean if self._evaluation else None,
            run_dir=self.folder.path,
            policy=self.loop.agent.policy,
            stop=self._request_stop,
        )

    @property
    def _is_solved(self) -> bool:
        return self._goal.is_met(self.loop.episodes, self._evaluation)

    def _request_stop(self) -> None:
        self._stop_requested = True

    def _is_due(self, every: int) -> bool:
        """Never at the last step, which `_conclude` saves and evaluates."""
        return every > 0 and self.loop.steps % every == 0 and 0 < self.loop.steps < self._settings.steps

    def _evaluate_if_due(self, board: Board, progress: ProgressDisplay) -> None:
        if self._evaluator.has_own_env and self._is_due(self._settings.eval_every):
            progress.say(f"step {self.loop.steps:,}  evaluation {self._evaluate(board)}")

    def _evaluate(self, board: Board) -> Evaluation:
        if self._evaluation is None:
            self._evaluation = self._evaluator.evaluate(between_steps=self._signals.check)
            board.record_evaluation(self.loop.steps, self._evaluation.mean)
        return self._evaluation

    def _conclude(self, board: Board) -> Summary:
        self._save()  # first, so that a failure in the evaluation cannot cost the training
        evaluation = self._evaluate(board)
        best_step, best_return = self._evaluator.best or (self.loop.steps, evaluation.mean)
        summary = summarise(
            self._settings,
            self.loop.player.env,
            evaluation,
            steps=self.loop.steps,
            episodes=self.loop.episodes,
            seconds=time.monotonic() - self._clock_zero,
            solved=self._is_solved,
        ) | {"best_step": best_step, "best_return": best_return}
        board.record_result(self.loop.steps, evaluation.mean)
        board.events.sync()
        self.folder.write_summary(summary)
        return summary

    def _save(self) -> None:
        self.loop.agent.updater.check_health()
        if self._board:
            self._board.events.sync()
        self.folder.write_checkpoint(self.state_dict(), self.loop.agent.policy())
        self._saved_step = self.loop.steps

    def state_dict(self) -> State:
        return {
            "settings": self._settings.to_toml(),
            "loop": self.loop.state_dict(),
            "seconds": time.monotonic() - self._clock_zero,
            "bad_episodes": self._goal.bad_episodes,
            "event_sizes": event_log.file_sizes(self.folder.path),
            "unlogged_rewards": self._board.unlogged_rewards if self._board else [],
            "evaluation": self._evaluation._asdict() if self._evaluation else None,
        }

    def load_state_dict(self, state: State) -> None:
        stored = resolve(tomllib.loads(state["settings"]))
        check_same_run(stored, self._settings, "Undo that change in config.toml.")
        self._saved_step = state["loop"]["steps"]
        if self._saved_step > self._settings.steps:
            raise MexError(
                f"This run has already taken {self._saved_step:,} steps. Give --steps at least that."
            )
        self.loop.load_state_dict(state["loop"])
        self._clock_zero = time.monotonic() - state["seconds"]
        self._goal.bad_episodes = state.get("bad_episodes", 0)
        self._event_sizes = dict(state["event_sizes"])
        self._unlogged_rewards = list(state["unlogged_rewards"])
        self._evaluation = Evaluation(**state["evaluation"]) if state["evaluation"] else None
