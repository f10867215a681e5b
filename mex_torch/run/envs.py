"""The env that a run trains in, and the one that it is evaluated in."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import gymnasium
from gymnasium.wrappers import TimeLimit

from mex_torch.agents.table import declarations
from mex_torch.data.goal_reward import RewardFunction
from mex_torch.envs import api, randomness
from mex_torch.envs.carried_state import CarriedState
from mex_torch.envs.identity import (
    Identity,
    TaskFiles,
    check_same_task,
    env_identity,
    kept_arguments,
    registered_identity,
)
from mex_torch.envs.layers import layers
from mex_torch.envs.make import EnvSource, make_env
from mex_torch.envs.vector import VectorView, maker_of_one
from mex_torch.settings import PYTHON_OBJECT, Settings
from mex_torch.settings.seeds import split_seed

# Their envs are known to share nothing. Two copies of any other may drive one simulator.
_INDEPENDENT_PACKAGES = ("gymnasium.envs.", "mex_torch.envs.")


class CopyFailed(Exception):
    """The second copy could not be reset, and has been dropped."""


class Envs:
    """Makes and closes a run's envs. `stored` is the task of the run that is being resumed."""

    def __init__(
        self, source: EnvSource, settings: Settings, stored: Identity | None, resources: ExitStack
    ) -> None:
        self._settings, self._stored, self._resources = settings, stored, resources
        shows_step = not declarations(settings).plans_by_step
        self.make = partial(
            make_env, source, settings, split_seed(settings.seed).construction, stored, shows_step
        )
        self._files = TaskFiles(settings)
        self._files.watch()
        earlier = _existing_envs(source)
        limits = {id(each): each._max_episode_steps for each in earlier if isinstance(each, TimeLimit)}
        self.training = self.make()
        core = self.training.unwrapped
        self.vector = core.vector() if isinstance(core, VectorView) else None
        # An env that the caller made may be hardware. It is never copied, closed, or sent old actions.
        self._earlier = earlier if self.vector else []
        self.is_instance = any(each is core for each in earlier) or self.vector is not None
        for layer in layers(self.training):
            if id(layer) in limits:
                resources.callback(setattr, layer, "_max_episode_steps", limits[id(layer)])
        resources.callback(lambda: None if self.is_instance else self.training.close())
        self._identity = env_identity(self.training, from_python=not isinstance(source, str))
        arguments = {} if isinstance(source, str) else kept_arguments(self.training)
        self._arguments = {name: each for name, each in arguments.items() if stored is None or name in stored}
        self.carried = CarriedState(self.training)
        self.copy: gymnasium.Env | None = None
        self.why_no_copy: str | None = None

    def identify_task(self) -> Identity:
        """An argument that has changed, such as a curriculum's level, is left out from then on."""
        now = kept_arguments(self.training) if self._arguments else {}
        self._arguments = dict(each for each in self._arguments.items() if each in now.items())
        return self._identity | self._arguments | self._files.inputs()

    @property
    def name(self) -> str:
        core = self.training.unwrapped
        return core.spec.id if core.spec else type(core).__qualname__

    def named(self, settings: Settings) -> Settings:
        """For showing to people: with a name in place of an env that was a Python object."""
        return settings.model_copy(update={"env": self.name}) if settings.env == PYTHON_OBJECT else settings

    def check_same_task(self) -> None:
        stored = registered_identity(self._settings) | (self._stored or {})
        now = self._identity | self._arguments | self._files.digests
        check_same_task(stored, now, "Put it back as it was, or start a new run.")

    def make_copy_if_needed(self) -> None:
        """For evaluations during training. Call it before the first reset, which it could disturb."""
        settings = self._settings
        is_needed = settings.eval_episodes and (self.vector or 0 < settings.eval_every < settings.steps)
        if not is_needed or (self.is_instance and not self.vector):
            return
        try:
            env = self._copy_of_vector() if self.vector else self.make()
        # The first copy was made without fault, so this env allows only one.
        except (Exception, SystemExit) as error:
            self.why_no_copy = f"{type(error).__name__}: {error}"
            return
        if env is None or env.unwrapped is self.training.unwrapped:
            self.is_instance = True
        else:
            self._resources.callback(env.close)
            self.copy, self._carried_by_copy = env, CarriedState(env)

    def _copy_of_vector(self) -> gymnasium.Env | None:
        if self.vector is None or (make := maker_of_one(self.vector)) is None:
            return None
        with randomness.seeded_globals(split_seed(self._settings.seed).construction):
            env = make()
        return None if any(env.unwrapped is each for each in self._earlier) else env

    def reward_function(self) -> RewardFunction | None:
        """The env's `compute_reward`. A vector env's comes from one more copy."""
        env = self._copy_of_vector() if self.vector else self.training
        if env and env is not self.training:
            self._resources.callback(env.close)
        methods = (getattr(layer, "compute_reward", None) for layer in reversed(layers(env) if env else []))
        return next(filter(callable, methods), None)

    def vector_is_simulated(self) -> bool:
        """Its functions or its id make new envs, so it does not stand for hardware."""
        env = self.copy or self._copy_of_vector()
        if env and env is not self.copy:
            env.close()
        return env is not None

    @property
    def copy_is_independent(self) -> bool:
        """A vector env's copies must be."""
        return self.copy is not None and (
            self.vector is not None or type(self.copy.unwrapped).__module__.startswith(_INDEPENDENT_PACKAGES)
        )

    @contextmanager
    def evaluating(self, is_last: bool) -> Iterator[tuple[gymnasium.Env, Callable[[], None]]]:
        """The env to evaluate in, and what to call after its reset. Training's state is put back afterwards.

        Unless it is an instance, the env starts as it was constructed. So evaluations can be compared, and
        `eval` repeats them.
        """
        env, carried = (self.copy, self._carried_by_copy) if self.copy else (self.training, self.carried)
        # Even a copy may share a generator, or other state, with the training env.
        changes, generators = self.carried.changes(), randomness.capture(self.training)
        try:
            if not self.is_instance:
                carried.rewind()
            yield env, lambda: None if carried.has_been_reset else carried.after_first_reset()
            if self.is_instance and not is_last:
                api.reset(env)  # it shows which attributes outlast an episode
                carried.after_reset()
        except (Exception, SystemExit) as error:
            if carried.has_been_reset or not self.copy:
                raise
            self.copy = None  # as when the one licence or port is taken at a reset
            raise CopyFailed from error
        finally:
            if not (self.is_instance and is_last):
                self.carried.restore(changes, only=self.carried.lasting if self.is_instance else None)
            randomness.restore(self.training, generators)


def _existing_envs(source: EnvSource) -> list[gymnasium.Env]:
    """Those that `source` could hand out without making them, as `lambda: robot` does."""
    if isinstance(source, gymnasium.Env):
        return layers(source)
    if isinstance(source, str | type):
        return []
    return [each for each in gc.get_objects() if gymnasium.Env in type(each).__mro__]
