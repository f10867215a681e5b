"""The tuned constants, in a config for each part of the learner. A run saves those that its agent reads.

They are internal, apart from those that the manual names.
"""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from mex_torch.settings.parsing import parse_count

Count = Annotated[int, BeforeValidator(parse_count)]
PositiveCount = Annotated[int, Field(ge=1), BeforeValidator(parse_count)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(parse_count)]
Switch = Annotated[int, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]


def _is(default: float, description: str) -> Any:
    return Field(default, description=description)


class Section(BaseModel):
    """Settings that `--help` lists together, under the subclass's docstring."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class DataConfig(Section):
    """constants of the replay, scales and leverage"""

    warm_up_steps: PositiveCount = _is(200, "steps of random actions before the first update")
    burst_steps: PositiveCount = _is(16, "the most steps whose updates are made together, which is faster")
    update_rate: Positive = _is(
        1.0, "updates a step at first, if that is auto. It grows with the action's dimensions"
    )
    full_rate_steps: Natural = _is(50_000, "steps after which the updates a step are halved, if that is auto")
    plain_every: Natural = _is(
        2, "one episode in this many is played without optimism, or fewer during a search"
    )
    optimism_patience: PositiveCount = _is(
        10, "episodes that try nothing new, after which fewer episodes are optimistic"
    )
    burst_growth: PositiveCount = _is(250, "bursts grow by one step after each this many steps")
    data_updates: Natural = _is(2, "with --data: updates before the first step, for each logged transition")
    data_most_updates: Natural = _is(5_000, "with --data: the most such updates")
    anchor_steps: PositiveCount = _is(
        5_000, "with --data: the fewest steps in which trust in the log falls by e. With --init it is sooner"
    )
    hindsight_share: Share = _is(
        0.8,
        "where observations have goals: the share of a batch that is given a goal which it went on to reach",
    )
    recent_steps: PositiveCount = _is(1_000, "how many of the latest transitions count as recent")
    recent_share: Annotated[float, Field(ge=0, le=0.5)] = _is(
        0.25, "the share of a batch that is recent transitions"
    )
    rare_share: Annotated[float, Field(ge=0, le=0.25)] = _is(
        0.25, "the largest share of a batch that is rarely visited states"
    )
    rare_candidates: PositiveCount = _is(8, "a rare transition is the least visited of this many draws")
    fewest_windows: PositiveCount = _is(4, "the fewest sequences in a batch, for agents with memory")
    remembered_starts: PositiveCount = _is(16, "first states that the literal value term averages over")
    scale_share: Share = _is(0.25, "the share of the data, from the latest, that the units follow")
    scale_steps: PositiveCount = _is(10_000, "the most transitions that they follow")
    action_radius: Positive = _is(2.5, "the radius of the actions' range, in deviations of recent actions")
    knee: Positive = _is(3.0, "spreads of returns from their centre, past which Q's output is logarithmic")
    hazard_caution: Weight = _is(
        8.0, "caution against overestimates is this times the terminations a horizon"
    )
    lone_reward_lead: Positive = _is(
        6.0, "horizons of the other rewards' range, by which a reward that has not recurred may exceed them"
    )
    target_headroom: Weight = _is(0.5, "leads by which Q's targets may exceed the best return seen")
    value_headroom: Weight = _is(2.0, "value units by which a hypothesis may exceed the best return seen")
    exact_ridge: Positive = _is(0.008, "the ridge in leverage, where states are counted exactly")
    pooled_leverage: Weight = _is(
        6.0, "the leverage of a ball that has been visited once, where states do not recur"
    )
    first_visit_bonus: Weight = _is(
        0.03, "when counting within episodes: the bonus for a new observation, in value units"
    )
    repeat_penalty: Weight = _is(
        0.03, "when counting within episodes: the penalty for repeating an action at an observation"
    )
    history_lags: Annotated[int, Field(ge=0, le=8)] = _is(
        5, "earlier observations that rnn's counts see: those 1, 2, 4, ... steps before"
    )
    cell_budget: PositiveCount = _is(512, "balls of states that are allowed, however few the data")
    cell_visits: PositiveCount = _is(
        8, "the fewest visits to a ball on average, or V would reward memorising single states"
    )
    cell_radius: Positive = _is(0.14, "the radius of a neighbourhood, as a share of the data's spread")
    resolution_power: Weight = _is(3.0, "how fast optimism weakens as balls grow wider than a neighbourhood")
    least_signal: Positive = _is(
        0.02, "the share of the rewards' variance that states explain, at which flatness is a half"
    )


class NetworkConfig(Section):
    """constants of the networks"""

    adam_beta1: Decay = _is(0.9, "the decay of Adam's mean gradient")
    adam_beta2: Decay = _is(
        0.99, "the decay of its mean square, which is short since a discovery changes gradients abruptly"
    )
    input_init: Positive = _is(
        0.3, "the first layer's initial scale. Under layer norm, a small one adapts sooner"
    )
    output_init: Weight = _is(
        0.1, "the last layer's initial scale. It is small, so that any optimism comes from V"
    )
    averaged_updates: PositiveCount = _is(5_000, "the most that a saved policy's weights are averaged over")
    averaged_share: Share = _is(0.1, "the share of all updates that they are averaged over, if that is fewer")
    first_channels: PositiveCount = _is(16, "channels of an image's first convolution")
    later_channels: PositiveCount = _is(32, "channels of its later convolutions")
    one_hot_limit: Natural = _is(1_024, "with more categories than this, observations are embedded by index")
    mask_fit_every: PositiveCount = _is(4, "updates between steps of the classifier that predicts masks")
    mask_learning_rate: Positive = _is(3e-3, "the learning rate of the classifier that predicts masks")


class QConfig(Section):
    """constants of Q-networks: mf, rnn and the planner of mb"""

    leverage_weight: Weight = _is(
        0.25, "the weight of the default value term, tuned so that the default eta is 1"
    )
    continuous_weight: Weight = _is(
        4.0, "multiplies that weight for continuous actions, divided by their dimensions"
    )
    authors_weight: Weight = _is(0.005, "the weight of the authors' value term")
    return_steps: PositiveCount = _is(4, "the most real rewards in a multi-step return")
    trace_distance: Weight = _is(
        0.5, "a return is cut at a continuous action this many radii from the actor's, times 1 + caution"
    )
    trace_shortfall: Weight = _is(
        0.3, "a return is cut at a discrete action whose output is this far below the best"
    )
    input_shrinkage: Weight = _is(
        6.0, "how hard Q's first layer is drawn to ignore each feature, where its errors are large"
    )
    target_rate: Share = _is(0.015, "the Polyak rate of Q's target network")
    optimism_target_rate: Share = _is(
        0.1, "the Polyak rate of D's target network, which must spread a discovery quickly"
    )
    optimism_decay: Share = _is(
        0.15, "the decay a step of D above value_headroom, so that it points to what is near"
    )
    episodic_discount: Share = _is(0.9, "multiplies D's discount while visits are counted within episodes")
    anchor_weight: Weight = _is(
        2.0, "with --data or --init: the weight of the pull towards the earlier policy"
    )
    imitation_margin: Positive = _is(0.07, "the lead in output that this pull seeks for a discrete action")
    optimism_width: PositiveCount = _is(
        64, "the widest that D's layers are, and those of mb's reward network"
    )
    action_noise: Weight = _is(
        0.12, "the deviation of noise on continuous actions, in radii of their recent range"
    )
    advantage_power: Weight = _is(
        0.25, "each discrete action's own output is scaled by 2/actions to this power"
    )
    gap_widening: Decay = _is(
        0.7, "the rate of advantage learning (Baird 1995), which widens gaps between actions"
    )
    optimism_gap_widening: Decay = _is(
        0.3, "the rate of advantage learning for D, whose best action changes more often"
    )
    largest_action_gain: Positive = _is(
        3.0, "the most that a critic's action inputs are scaled up to match the features"
    )
    actor_rate: Positive = _is(1.0, "the actors' learning rate, as a share of the critics'")
    actor_delay: PositiveCount = _is(2, "updates of the critics for each update of the actors")
    saturation_penalty: Weight = _is(
        5e-4, "the weight of a penalty that keeps the actor's tanh from saturating"
    )
    candidate_actions: Natural = _is(4, "uniform actions that compete with the actor's")
    prior_waves: PositiveCount = _is(32, "for ps: random cosines in a prior function")
    prior_frequency: Positive = _is(2.0, "for ps: the frequency of those cosines")
    prior_deviation: Weight = _is(2.0, "for ps: the deviation of a prior function, in value units")


class RuleConfig(Section):
    """constants of ucb"""

    ucb_radius: Positive = _is(
        0.02, "beta, in nats, divided by the states, the actions and the log of the data"
    )
    ucb_smoothing: Share = _is(0.1, "the rate of the excess loss's moving average")
    ucb_rate: Weight = _is(0.01, "the largest step of the Lagrange multiplier's logarithm")
    ucb_every: PositiveCount = _is(2, "updates between steps of the multiplier")
    ucb_limit: Annotated[float, Field(ge=1)] = _is(30.0, "bounds the multiplier and its inverse")


class TableConfig(Section):
    """constants of mb's table"""

    table_pairs: PositiveCount = _is(2**15, "the most states times actions. With more, networks plan faster")
    table_outcomes: PositiveCount = _is(2**16, "the most distinct transitions")
    table_temperature: Positive = _is(0.01, "the temperature of soft value iteration, times the horizon")
    table_sweeps: PositiveCount = _is(8, "the most sweeps of value iteration at each update")
    table_tolerance: Weight = _is(1e-3, "the change at which value iteration stops, times the horizon")
    table_value_weight: Weight = _is(0.05, "V's weight on a deterministic task")
    table_noise_weight: Weight = _is(0.3, "what is added to V's weight on a wholly random task")
    table_gain: Positive = _is(30.0, "scales the parameters, so that Adam keeps up with each visit")
    table_unseen_gain: Positive = _is(100.0, "scales the parameter for the chance of an unseen next state")
    table_max_logit: Positive = _is(10.0, "the furthest that a logit moves, in standard errors")
    table_spread: Weight = _is(0.25, "for ps: the deviation of a draw, in standard errors")
    table_prior: Weight = _is(
        8.0, "for ps: the value units that stand for one standard error of an untried action"
    )
    table_redraw_every: PositiveCount = _is(1_000, "for ps: the most steps between draws")
    table_radius_share: Positive = _is(0.15, "for ucb: the table's beta, as a share of ucb_radius")


class ModelConfig(Section):
    """constants of mb's networks"""

    model_dynamics_optimism: Switch = _is(1, "0 keeps V's gradient from the dynamics, as an ablation")
    model_outcome_optimism: Switch = _is(1, "0 keeps V's gradient from the rewards, as an ablation")
    model_unseen_lead: Weight = _is(0.4, "value units by which an unseen next state beats the predicted one")
    model_shift: Weight = _is(1.5, "the deviation that prices a next state's shift, in typical changes")
    model_leverage_share: Weight = _is(0.35, "V's weight, as a share of the model-free term's")
    model_gradient_share: Share = _is(0.5, "the share of the actor's gradient that goes through the model")
    model_most_planning: PositiveCount = _is(15, "imagined steps in an update, while data are scarce")
    model_scarce_data: PositiveCount = _is(
        500, "transitions after which the imagined steps in an update get fewer"
    )
    model_least_planning: Weight = _is(0.5, "what they fall to")
    model_action_noise: Weight = _is(
        0.3, "the deviation of noise on a rollout's first continuous action, in radii"
    )
    model_outlier: Positive = _is(
        10.0, "the error, in usual errors, past which the model is not trusted to replay a step"
    )
    model_weight_decay: Weight = _is(0.1, "the model's weight decay, as a multiple of the learning rate")
    model_calibration: PositiveCount = _is(100, "updates over which a feature's typical change is averaged")


class LatentConfig(Section):
    """constants of pomdp and psr"""

    latent_members: PositiveCount = _is(8, "models in the population")
    latent_penalty: Weight = _is(
        5.0, "nats added to a model's loss for each state and action, when one is chosen to be saved"
    )
    latent_leverage_weight: Weight = _is(
        0.25, "the weight of V, which is also multiplied by the root of the episodes so far"
    )
    latent_ridge: Positive = _is(5.0, "the ridge in the leverage of a latent state and an action")
    latent_points: PositiveCount = _is(32, "beliefs at each step of a plan")
    latent_saved_points: PositiveCount = _is(256, "beliefs at each step of the saved policy's plan")
    latent_depth: Annotated[int, Field(ge=3)] = _is(
        128, "a longer task is planned this far ahead at each step"
    )
    latent_plan_every: PositiveCount = _is(8, "updates between plans, or more for a deep plan")


CONFIGS = (DataConfig, NetworkConfig, QConfig, RuleConfig, TableConfig, ModelConfig, LatentConfig)
CONSTANTS = frozenset(name for config in CONFIGS for name in config.model_fields)

# The rules or classes that read each config, where few do.
READERS: dict[type[Section], set[str]] = {
    RuleConfig: {"ucb"},
    TableConfig: {"mb"},
    ModelConfig: {"mb"},
    LatentConfig: {"pomdp", "psr"},
}
