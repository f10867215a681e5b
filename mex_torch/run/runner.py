"""Driving a run: logging, checkpoints, evaluation and callbacks, each on its schedule."""

import copy
import signal
import time
import tomllib
import warnings
from contextlib import closing, suppress
from functools import cache, partial

from mex_torch.agents.compile.runtime import ANNOUNCER
from mex_torch.agents.naming import method_name, not_set_by, task_name
from mex_torch.agents.policy import Policy
from mex_torch.envs.normalisers import Statistics
from mex_torch.errors import Diverged, MexError
from mex_torch.measure.evaluation import Evaluation
from mex_torch.run.callbacks import Callback, Event, decoded, log_scalar
from mex_torch.run.collect.collector import Collector, Step
from mex_torch.run.envs import Envs
from mex_torch.run.evaluator import Evaluator
from mex_torch.run.folder import RunFolder, Score
from mex_torch.run.game_evaluator import GameEvaluator
from mex_torch.run.goal import Goal
from mex_torch.run.logs.board import Board
from mex_torch.run.logs.diagnosis import Outcome, diagnose
from mex_torch.run.logs.progress import ProgressDisplay
from mex_torch.run.logs.summary import Summary, final_evaluation, has_same_evaluation, is_final, summarise
from mex_torch.run.resume.interrupts import DeferredSignals, Interrupted, Signalled
from mex_torch.run.resume.saved_logs import SavedLogs, logs_state
from mex_torch.settings import EVALUATION, check_same_run, resolve
from mex_torch.settings.text import printable
from mex_torch.spaces.seats import Seats
from mex_torch.storage import State

_STEPS_BETWEEN_MEMORY_CHECKS = 100


class Runner:
    """Runs the collector, and writes its files in an order that lets it be killed at any moment.

    Logs reach the disk before the checkpoint that counts them, and a resumed run cuts them back to it.
    """

    def __init__(
        self,
        collector: Collector,
        envs: Envs,
        folder: RunFolder,
        callbacks: list[Callback],
        signals: DeferredSignals,
    ) -> None:
        self.collector = collector
        self.folder = folder
        self._envs = envs
        self._callbacks = callbacks
        self._settings = collector.agent.settings
        self._signals = signals
        kind = GameEvaluator if Seats.of(collector.agent.spaces.actions) else Evaluator
        self._evaluator = kind(collector, envs, folder, between_steps=signals.check)
        self._goal = Goal(self._settings)
        self._clock_zero = time.monotonic()
        self._board: Board | None = None
        self._saved_logs = SavedLogs()
        self._saved_normalisers: Statistics = []
        self._unlogged_rewards: list[float] = []
        self._saved_step = self._logged_step = 0
        self._evaluation: Evaluation | None = None  # of the current step, if it has had one
        self._stop_requested = self._is_concluding = False
        self.summary: Summary = {}
        self.policy: Policy  # the final one, once `run` has ended

    def run(self, quiet: bool) -> None:
        """Train up to `settings.steps` or the goal, and fill in `summary` and `policy`."""
        collector, folder, settings = self.collector, self.folder, self._settings
        summary = folder.read_summary()
        if summary and summary["steps"] != collector.steps:
            summary = None
        is_evaluated_again = (
            summary and not has_same_evaluation(summary, settings) and settings.steps == collector.steps
        )
        concluded = None if is_evaluated_again else summary
        if collector.steps:
            self._rewind_logs(concluded)
        if summary and is_final(summary, settings):
            self.summary, self.policy = summary, collector.agent.policy()
            self.policy.normalisers = self._saved_normalisers
            if guarded := self._evaluator.guarded():
                self.policy = guarded.policy
            self._warn_of_failures()
            return
        if concluded:
            self._keep_conclusion(concluded)
        collector.retrace()
        try:
            with self._signals:
                self._rewind_folder()
                self._board = Board(folder, collector.agent, collector.steps, self._unlogged_rewards)
                with closing(ProgressDisplay(collector.steps, settings.steps, quiet)) as progress:
                    token = ANNOUNCER.set(cache(progress.say))  # once, for all of its builds
                    try:
                        self._train_or_save(self._board, progress)
                    finally:
                        ANNOUNCER.reset(token)
        except (Signalled, KeyboardInterrupt):
            number = self._signals.received or signal.SIGINT
            raise Interrupted(folder.path, collector.steps, self._saved_step, number) from None

    def _keep_conclusion(self, summary: Summary) -> None:
        """The run finished at its checkpoint, so the evaluations that followed are not made again."""
        if has_same_evaluation(summary, self._settings):
            self._evaluation = final_evaluation(summary)
        self._evaluator.waiting.clear()

    def _rewind_logs(self, concluded: Summary | None) -> None:
        is_measured = self._settings.measure == "regret"
        self._saved_logs.rewind(self.folder, self.collector.steps, is_measured, concluded)

    def _rewind_folder(self) -> None:
        self.folder.write_settings(self._settings)
        if self.collector.steps == 0:
            self._save()
            self._rewind_logs(None)

    def _train_or_save(self, board: Board, progress: ProgressDisplay) -> None:
        """Whatever stops the run between two steps, all that it has learned is saved first."""
        try:
            self._train(board, progress)
            self.summary = self._conclude(board, progress)
        except Diverged:
            raise
        except Signalled:
            self._save_if_whole()
            raise
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            if isinstance(error, KeyboardInterrupt) and self._signals.received:
                raise  # a second signal, which is not to wait for a save
            with suppress(MexError):  # as on a full disk: `error` comes first
                self._save_if_whole()
            # Ctrl-C reaches the env's own subprocesses too, and the env fails when they die.
            if self._signals.received and not isinstance(error, MexError):
                raise Signalled from error
            error.add_note(printable(f"The run is saved at step {self._saved_step:,}, in {self.folder.path}"))
            raise
        self._signals.check()

    def _train(self, board: Board, progress: ProgressDisplay) -> None:
        collector = self.collector
        self._announce(progress)
        self._learn_from_log(progress)
        self._evaluate_if_due(board, progress)  # a checkpoint comes before its step's evaluation
        for step in collector.run(collector.steps if self._is_solved else self._settings.steps):
            self._follow(step, board, progress)
            self._signals.check()
            if self._is_solved:
                break
            if self._stop_requested:
                progress.say(f"step {step.number:,}  stopped by a callback")
                break

    def _learn_from_log(self, progress: ProgressDisplay) -> None:
        learner, every = self.collector.agent.learner, self._settings.checkpoint_every
        saved = learner.updates
        for left in self.collector.learn_from_log():
            progress.record_updates(learner.updates, left)
            if 0 < every <= learner.updates - saved:
                saved = learner.updates
                self._save()
            self._signals.check()

    def _announce(self, progress: ProgressDisplay) -> None:
        settings, steps, envs = self._settings, self.collector.steps, self._envs
        method = method_name(settings, not_set_by(self.collector.agent.spaces, settings))
        what = f"{method} on {task_name(envs.named(settings))}"
        progress.say(f"Training {what}{f', from step {steps:,}' if steps else ''}, in {self.folder.path}")
        if self.collector.copies.players[0].forbidden is not None:
            progress.say("The env gives an action mask, which the agent obeys.")
        if not 0 < settings.eval_every < settings.steps:
            if isinstance(settings.goal, float):
                progress.say("The goal is checked only at the end. To stop sooner, lower --eval-every.")
        elif envs.copy is None and settings.eval_episodes:
            reason = printable(f" A second copy failed with {envs.why_no_copy}") if envs.why_no_copy else ""
            progress.say(
                f"The vector env cannot be copied, so it is evaluated only at the end.{reason}"
                if envs.vector
                else f"There is one copy of the env, so it is evaluated between training episodes.{reason}"
            )

    def _follow(self, step: Step, board: Board, progress: ProgressDisplay) -> None:
        self._evaluation = None
        if episode := step.episode:
            self.folder.episodes.append(step.number, episode.total_reward, episode.length)
            if episode.measured:
                self.folder.regret.append(step.number, *episode.measured)
            self._goal.end_episode(step.info)
        board.record(step)
        self._logged_step = step.number
        progress.record(step)
        if step.number % _STEPS_BETWEEN_MEMORY_CHECKS == 0:
            self.collector.agent.learner.experience.check_memory()
        if self._is_due(self._settings.checkpoint_every):
            self._save()
        evaluation = self._evaluate_if_due(board, progress)
        if self._callbacks:
            event = self._event(step, evaluation, board)
            for callback in self._callbacks:
                callback(event)

    def _event(self, step: Step, evaluation: Evaluation | None, board: Board) -> Event:
        return Event(
            step=step.number,
            episodes=self.collector.episodes,
            info=step.info,
            episode_return=step.episode.total_reward if step.episode else None,
            eval_return=evaluation.mean if evaluation else None,
            run_dir=self.folder.path,
            policy=lambda: self._evaluator.snapshot().policy,
            stop=self._request_stop,
            log=partial(log_scalar, board, step.number),
            env_index=step.copy,
            _decode=partial(decoded, step.transition, self.collector.agent.spaces),
        )

    @property
    def _is_solved(self) -> bool:
        return self._goal.is_met(self.collector.episodes, self._evaluation)

    def _request_stop(self) -> None:
        self._stop_requested = True

    def _is_due(self, every: int) -> bool:
        """Never at the last step, which `_conclude` saves and evaluates."""
        return (
            every > 0
            and self.collector.steps % every == 0
            and 0 < self.collector.steps < self._settings.steps
        )

    def _evaluate_if_due(self, board: Board, progress: ProgressDisplay) -> Evaluation | None:
        """Returns the latest that was played."""
        evaluator, evaluation = self._evaluator, None
        if self._settings.eval_episodes and self._is_due(self._settings.eval_every) and not self._evaluation:
            evaluator.request()
        if not evaluator.waiting:
            return None
        for step, evaluation in evaluator.play_waiting():
            self._record(step, evaluation, board)
            progress.say(f"step {step:,}  evaluation {evaluation}  {evaluation.details}")
            if not self._evaluation and self._goal.is_reached_by(evaluation):
                evaluator.request()  # that policy had waited, and it is the current one that would be saved
        return evaluation

    def _record(self, step: int, evaluation: Evaluation, board: Board) -> None:
        self.folder.evaluations.append(step, evaluation.mean, evaluation.cut_short)
        board.record_evaluation(step, evaluation)
        if step == self.collector.steps:
            self._evaluation = evaluation

    def _conclude(self, board: Board, progress: ProgressDisplay) -> Summary:
        collector, evaluator = self.collector, self._evaluator
        self._save()  # first, so that a failure in the evaluation cannot cost the training
        self._is_concluding, final = True, evaluator.snapshot()
        for step, evaluation in evaluator.play_waiting(is_training_over=True):
            self._record(step, evaluation, board)
        if self._settings.eval_episodes and not self._evaluation:
            self._record(collector.steps, evaluation := evaluator.play_final(final), board)
            progress.say(f"step {collector.steps:,}  evaluation {evaluation}  {evaluation.details}")
        if self._evaluation and self._evaluation.cut_short and not collector.episodes:
            progress.say("No episode has ended. If the task has a time limit, give it as --horizon.")
        summary = summarise(
            self._settings,
            self._envs,
            self._evaluation,
            steps=collector.steps,
            episodes=collector.episodes,
            seconds=time.monotonic() - self._clock_zero,
            solved=self._is_solved,
        )
        best: Score | tuple[None, None, int] = evaluator.best or (None, None, 0)
        summary |= dict(zip(("best_step", "best_return", "best_cut_short"), best, strict=False))
        episodes = self.folder.episodes.own_rows()[:, 1:]
        symptoms = diagnose(Outcome(collector.agent.learner, episodes, self._evaluation, evaluator.best))
        summary["symptoms"] = dict(symptoms)
        for symptom in symptoms:
            progress.say(f"Check: {symptom.text}")
        if self._evaluation:
            board.record_result(collector.steps, self._evaluation.mean)
        self.folder.catch_up()
        if self.folder.failures():
            with suppress(MexError):  # as on a full disk. The training itself is saved
                self.folder.checkpoints.amend(self.folder.saved_logs())
        self.folder.write_summary(summary)
        self._warn_of_failures()
        self.policy = (evaluator.guarded() or final).policy
        return summary

    def _save_if_whole(self) -> None:
        """Not in the middle of a step, nor once the final evaluation has used the training env."""
        if self.collector.is_whole and self._logged_step == self.collector.steps and not self._is_concluding:
            self._save()

    def _save(self) -> None:
        self.collector.agent.learner.check_health()
        self.folder.catch_up()
        policy = self._evaluator.policy_file(self._evaluator.snapshot())
        self.folder.checkpoints.write(self.state_dict() | {"normalisers": policy["normalisers"]})
        if not self._evaluator.guarded():
            self.folder.write_policy(policy)
        self._saved_step = self.collector.steps
        if self.collector.steps < self._settings.steps:  # otherwise the end of the run does
            self._warn_of_failures()

    def _warn_of_failures(self) -> None:
        for reason in self.folder.failures():
            warnings.warn(
                f"{reason} Nothing is lost: it is written once that is possible, or by --resume.",
                stacklevel=1,
            )

    def state_dict(self) -> State:
        return {
            "settings": self._settings.to_toml(),
            "task": self._envs.identify_task(),
            "loop": self.collector.state_dict(),
            "seconds": time.monotonic() - self._clock_zero,
            "bad_episodes": self._goal.bad_episodes,
            **logs_state(self.folder),
            "unlogged_rewards": self._board.unlogged_rewards if self._board else [],
            "evaluation": self._evaluation.state_dict() if self._evaluation else None,
            "waiting": self._evaluator.state_dict(),
            "policy_guarded_until": self._evaluator.guarded_until,
        }

    def load_state_dict(self, state: State) -> None:
        stored, settings = resolve(tomllib.loads(state["settings"])), self._settings
        check_same_run(stored, settings, "Undo that change in config.toml.")
        self._saved_step = self._logged_step = state["loop"]["steps"]
        if self._saved_step > settings.steps:
            raise MexError(
                f"This run has already taken {self._saved_step:,} steps. Give --steps at least that."
            )
        self.collector.load_state_dict(state["loop"])
        self._envs.check_same_task()
        self._clock_zero = time.monotonic() - state["seconds"]
        self._goal.bad_episodes = state["bad_episodes"]
        self._saved_logs = SavedLogs.from_checkpoint(state, self.collector.episodes)
        self._saved_normalisers = copy.deepcopy(state["normalisers"])
        self._evaluator.guarded_until = state["policy_guarded_until"]
        self._unlogged_rewards = list(state["unlogged_rewards"])
        if state["evaluation"] and all(
            getattr(stored, name) == getattr(settings, name) for name in EVALUATION
        ):
            self._evaluation = Evaluation.from_state_dict(state["evaluation"])
        if settings.eval_episodes:
            self._evaluator.load_state_dict(state["waiting"])
