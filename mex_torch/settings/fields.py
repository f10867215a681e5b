"""Every setting of a run. Flags, config files and `mex_torch.train` all fill in this one model."""

import json
import os
import tomllib
from contextlib import suppress
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import AfterValidator, BeforeValidator, Field

from mex_torch.errors import MexError
from mex_torch.settings import constants
from mex_torch.settings.constants import Count, Natural, PositiveCount, Section
from mex_torch.settings.parsing import MAX_NESTING, is_too_deep, parse_kwargs

Exploration = Literal["q-type", "v-type", "psr"]


def _check_depth(value: dict[str, Any]) -> dict[str, Any]:
    if is_too_deep(value):
        raise ValueError(f"it nests more than {MAX_NESTING} deep")
    return value


def _check_import_path(value: str) -> str:
    if value.partition("(")[0].count(":") != 1:
        raise ValueError("expected MODULE:NAME, or MODULE:NAME(ARGUMENTS)")
    return value


# Stands in config.toml for an env or encoder that was passed from Python, and so has no name.
PYTHON_OBJECT = "<python object>"

# Other libraries' agents, which a sweep can run beside ours.
BASELINES = ("sb3-dqn", "sb3-sac", "sb3-ppo")


_Path = Annotated[
    str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)
]


def _check_encoder(value: str) -> str:
    return value if value in ("", PYTHON_OBJECT) else _check_import_path(value)


def _check_pair(value: tuple[int, ...]) -> tuple[int, ...]:
    if len(set(value)) != len(value) or len(value) not in (0, 2):
        raise ValueError("expected two different features, counted from 0")
    return value


class _Task(Section):
    """what to train"""

    agent: str = Field(
        "mex-mf",
        description="RULE-CLASS. The rule is mex, ps (posterior sampling) or ucb (a confidence set). The "
        "class is mf (a Q-network) or mb (a model to plan in); or, for tasks that need memory, rnn (a "
        "recurrent Q-network), pomdp (a latent-state model) or psr. A sweep also takes sb3-dqn, sb3-sac "
        "and sb3-ppo",
    )
    env: str = Field(
        "CartPole-v1", description="a Gymnasium id, module:Id-v0 to import its module first, or a .POMDP file"
    )
    horizon: PositiveCount | Literal["auto"] = Field(
        "auto", description="the time limit of an episode, in place of the env's own. auto keeps that"
    )
    env_kwargs: Annotated[dict[str, Any], BeforeValidator(parse_kwargs), AfterValidator(_check_depth)] = (
        Field({}, description="""passed to gymnasium.make, such as '{"size": 20}'""")
    )
    wrappers: tuple[Annotated[str, AfterValidator(_check_import_path)], ...] = Field(
        (), description="classes or functions to wrap the env in, such as minigrid.wrappers:ImgObsWrapper"
    )
    action_mask: Literal["honour", "ignore"] = Field(
        "honour", description="whether to keep to the env's action mask, where it gives one"
    )
    steps: Count = Field(
        50_000,
        ge=0,
        description="environment steps in all, such as 100000, 100k or 1e5. 0 learns from --data alone",
    )
    seed: Count = Field(0, ge=0, description="the one seed behind everything random")


class _Sources(Section):
    """more to learn from"""

    envs: Count = Field(
        1, ge=1, le=1_024, description="copies of the env that feed one learner. --steps counts all of them"
    )
    data: _Path = Field(
        "", description="logged transitions to start from: an .npz file, or a local Minari dataset"
    )
    init: _Path = Field("", description="a run whose weights and scales to start from, without its replay")


class _Exploration(Section):
    """exploration"""

    eta: float = Field(
        1.0,
        gt=0,
        allow_inf_nan=True,
        description="the eta of V - eta*L: larger is less optimistic, and inf turns optimism off",
    )
    value_term: Literal["leverage", "literal", "authors"] = Field(
        "leverage",
        description="the V that is ascended: leverage raises rarely tried actions, and explores; literal is "
        "the value of the first state; authors is the form in the MEX authors' model-free code",
    )
    dither: float = Field(
        0.0,
        ge=0,
        le=1,
        description="ordinary random exploration: the chance of a random discrete action, or the deviation "
        "of noise on a continuous one as a share of half its range",
    )


class _Framework(Section):
    """the other rules, losses and measurements of the theory"""

    value_weight: float = Field(
        1.0, ge=0, description="for ps: the w of exp(w*V - eta*L). --eta inf makes it 0"
    )
    members: Count = Field(8, ge=1, le=256, description="for ps: the Q-networks that it draws among")
    prior_scale: float = Field(1.0, ge=0, description="for ps: how far its draws spread where data are few")
    radius: float = Field(
        1.0, ge=0, description="for ucb: the beta of L - min L <= beta, as a multiple of the class's own"
    )
    bellman_loss: Literal["minimax", "average"] = Field(
        "minimax",
        description="for mf and rnn: average squares the mean error of each step over a round of episodes",
    )
    batch_episodes: Count = Field(
        8, ge=1, le=2**12, description="for --bellman-loss average: N_batch, the episodes in a round"
    )
    exploration: Exploration = Field(
        "q-type",
        description="q-type follows the policy; v-type acts uniformly at one step of each episode; psr does "
        "so from that step on",
    )
    measure: Literal["off", "regret"] = Field(
        "off",
        description="regret logs each episode's exact regret and the run's GEC, where the env's model is "
        "known. The agent then sees the step, has discount 1, and learns only between episodes",
    )


class _Learning(Section):
    """learning"""

    hidden: tuple[PositiveCount, ...] = Field(
        (64, 64),
        min_length=1,
        description="widths of the hidden layers. They double with several continuous actions, or in a game",
    )
    encoder: Annotated[str, AfterValidator(_check_encoder)] = Field(
        "",
        description="your own torch module, from observations to features, such as nets:Attention(heads=2)",
    )
    batch_size: Count = Field(
        128, ge=1, le=2**20, description="transitions in each update. rnn takes 256, and images 32"
    )
    updates_per_step: Annotated[float, Field(gt=0)] | Literal["auto"] = Field(
        "auto",
        description="gradient updates for each environment step. auto is 1. For mf and mb's networks it "
        "grows with a continuous action's dimensions, and halves once data abound. "
        "Agents with memory make 0.25",
    )
    model_form: Literal["auto", "table", "networks"] = Field(
        "auto",
        description="for mex-mb. auto is a table where actions are discrete and states are one Discrete or "
        "one-hot, or with --measure regret",
    )
    planning_steps: Natural | Literal["auto"] = Field(
        "auto",
        description="for mex-mb's networks: the imagined batches that the planner learns from for each "
        "update. auto is up to 15 at first, and fewer as data accumulate. With action masks there are none",
    )
    sequence_length: Count = Field(
        64,
        ge=2,
        le=2**12,
        description="for agents with memory: the steps in a replayed stretch of an episode. They can learn "
        "to remember for at least half as long. pomdp and psr take 32",
    )
    latent_states: Annotated[int, Field(ge=1, le=256)] | Literal["auto"] = Field(
        "auto",
        description="for mex-pomdp and mex-psr: the most states in a model. auto is 24 on most tasks",
    )
    learning_rate: float = Field(1e-3, gt=0, description="Adam's step size")
    discount: float = Field(
        0.99, ge=0, le=1, description="gamma: the weight of the next step's value. pomdp and psr take 1"
    )
    replay_size: Count = Field(1_000_000, ge=1, description="how many of the latest transitions are kept")


class _Running(Section):
    """stopping, evaluation, saving and hardware"""

    goal: float | Literal["none", "bsuite", "bsuite-noisy"] = Field(
        "none",
        description="stop once the task is solved: when an evaluation's mean return reaches this number, or "
        "by bsuite's rule for DeepSea, which is bsuite or bsuite-noisy",
    )
    eval_every: Count = Field(
        10_000, ge=0, description="steps between evaluations; 0 leaves only the final one"
    )
    eval_episodes: Natural | Literal["auto"] = Field(
        "auto",
        description="episodes in each evaluation; 0 turns evaluation off. auto is 20, or fewer where those "
        "would be out of proportion to the run",
    )
    eval_max_steps: PositiveCount | Literal["auto"] = Field(
        "auto",
        description="where an evaluation episode is cut, if the env declares no time limit. auto is 10,000, "
        "or more if training episodes are long",
    )
    checkpoint_every: Count = Field(
        10_000, ge=0, description="steps between checkpoints; 0 saves only at the start and the end"
    )
    map_features: Annotated[tuple[Natural, ...], AfterValidator(_check_pair)] = Field(
        (),
        description="the two features over which TensorBoard shows visits and optimism. By default it takes "
        "the two main directions",
    )
    device: str = Field("cpu", description="torch's device, such as cuda")
    threads: Count = Field(1, ge=1, description="for torch and NumPy; small networks are fastest on one")
    compile: bool | Literal["auto"] = Field(
        "auto",
        description="compile the update, or on a GPU capture it as a CUDA graph. "
        "auto always does so on a GPU, and on a CPU if the run is long enough to repay it",
    )


class Settings(
    constants.LatentConfig,
    constants.ModelConfig,
    constants.TableConfig,
    constants.RuleConfig,
    constants.QConfig,
    constants.NetworkConfig,
    constants.DataConfig,
    _Running,
    _Learning,
    _Framework,
    _Sources,
    _Exploration,
    _Task,
):
    """The resolved settings of a run."""

    def with_defaults(self, defaults: dict[str, Any]) -> "Settings":
        """These settings, with `defaults` wherever none was given."""
        unset = {name: value for name, value in defaults.items() if name not in self.model_fields_set}
        return self.model_copy(update=unset)

    @property
    def _idle_constants(self) -> set[str]:
        """Those of other agents, at their defaults."""
        return {
            name
            for config, readers in constants.READERS.items()
            if readers.isdisjoint(self.agent.split("-"))
            for name, field in config.model_fields.items()
            if getattr(self, name) == field.default
        }

    def to_toml(self, exclude_unset: bool = False) -> str:
        values = self.model_dump(exclude_unset=exclude_unset, exclude=self._idle_constants)
        # TOML has no null, and neither it nor JSON has tuples or integer keys. An env must get back
        # exactly what it was given, so take the plainest form that reads back the same.
        for form in (dict, json.dumps, repr):
            with suppress(TypeError, ValueError):
                text = tomli_w.dumps(values | {"env_kwargs": form(self.env_kwargs)})
                if parse_kwargs(tomllib.loads(text)["env_kwargs"]) == self.env_kwargs:
                    return text
        raise MexError("env_kwargs can be saved only if they are plain data. Pass the env as a factory.")


SECTIONS = (_Task, _Exploration, _Sources, _Learning, _Running, _Framework)
ENV = ("env", "horizon", "env_kwargs", "wrappers", "action_mask")  # these make the env
RUNNING = tuple(_Running.model_fields)
EVALUATION = ("eval_episodes", "eval_max_steps")  # these decide what an evaluation gives
