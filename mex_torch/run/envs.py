"""The env that a run trains in, and the copies of it that evaluation needs."""

import inspect
from contextlib import ExitStack
from functools import partial

import gymnasium
from gymnasium.wrappers import TimeLimit

from mex_torch.envs import api, randomness
from mex_torch.envs.carried_state import CarriedState
from mex_torch.envs.identity import Identity, TaskFiles, check_same_task, env_identity
from mex_torch.envs.layers import layers
from mex_torch.envs.make import EnvSource, make_env
from mex_torch.run.seeds import split_seed
from mex_torch.settings import Settings

# Their envs are known to share nothing. Two copies of any other may drive one simulator.
_INDEPENDENT_PACKAGES = ("gymnasium.envs.", "mex_torch.envs.")


class Envs:
    """`stored` is the task of the run that is being resumed. An instance is left open."""

    def __init__(
        self, source: EnvSource, settings: Settings, stored: Identity | None, resources: ExitStack
    ) -> None:
        self._settings, self._stored, self._resources = settings, stored, resources
        self._seeds = split_seed(settings.seed)
        self._make = partial(make_env, source, settings, self._seeds.construction, stored)
        self._files = TaskFiles(settings)
        instances = _instances_in(source)
        for layer in (each for env in instances for each in layers(env) if isinstance(each, TimeLimit)):
            resources.callback(setattr, layer, "_max_episode_steps", layer._max_episode_steps)
        self.training = self._make()
        # An env that the caller made may be hardware. It is never copied, closed, or sent old actions.
        self.is_instance = any(each.unwrapped is self.training.unwrapped for each in instances)
        resources.callback(lambda: None if self.is_instance else self.training.close())
        self._identity = env_identity(self.training, settings)
        self.copy: gymnasium.Env | None = None
        self.why_no_copy: str | None = None

    @property
    def task(self) -> Identity:
        """A file that an earlier start took for an output stays one."""
        files = self._files.identity().items()
        return self._identity | {
            part: each for part, each in files if not self._stored or part in self._stored
        }

    def check_same_task(self) -> None:
        check_same_task(self._stored or {}, self.task, "Put it back as it was, or start a new run.")

    def make_copy_if_needed(self) -> None:
        """For evaluations during training. Call it before the first reset, which it could disturb."""
        settings = self._settings
        if settings.eval_episodes != 0 and 0 < settings.eval_every < settings.steps:
            self.copy = self._another()

    @property
    def copy_is_independent(self) -> bool:
        return self.copy is not None and type(self.copy.unwrapped).__module__.startswith(
            _INDEPENDENT_PACKAGES
        )

    def as_good_as_new(self, first_state: CarriedState, first_randomness: randomness.States) -> gymnasium.Env:
        """For the final evaluation, so that `eval` repeats it. Training must be over.

        An env will do if the run's first reset puts it back as it was then. Otherwise another is made.
        """
        env = self.copy or self.training
        if self.is_instance:
            return env
        with randomness.seeded_globals(self._seeds.env):
            api.reset(env, self._seeds.env)
            is_as_new = randomness.as_plain_data(randomness.capture(env)) == randomness.as_plain_data(
                first_randomness
            )
        return env if is_as_new and first_state.is_as_at_first(env) else self._another() or env

    def _another(self) -> gymnasium.Env | None:
        if self.is_instance:
            return None
        try:
            env = self._make()
        # The first copy was made without fault, so this env allows only one.
        except Exception as error:
            self.why_no_copy = f"{type(error).__name__}: {error}"
            return None
        if env.unwrapped is self.training.unwrapped:
            self.is_instance = True
            return None
        self._resources.callback(env.close)
        return env


def _instances_in(source: EnvSource) -> list[gymnasium.Env]:
    """The source itself, or the envs that a factory such as `lambda: env` could hand out."""
    held: list[object] = [source]
    if isinstance(source, partial):
        held += [*source.args, *source.keywords.values()]
    elif inspect.isfunction(source):
        variables = inspect.getclosurevars(source)
        held += [*variables.nonlocals.values(), *variables.globals.values(), *(source.__defaults__ or ())]
    return [each for each in held if isinstance(each, gymnasium.Env)]
