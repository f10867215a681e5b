"""The constants that affect learning, in a config for each part of the learner. Every run saves them.

docs/objective.md, model-based.md, memory.md and rules.md say where each enters.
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

    warm_up_steps: PositiveCount = _is(200, "uniform actions and no updates, until the scales mean something")
    burst_steps: PositiveCount = _is(16, "the most steps whose updates are made together, which is faster")
    full_rate_steps: Natural = _is(10_000, "after these, updates_per_step auto is halved for mf")
    plain_every: Natural = _is(
        2, "once a reward has been gained, one episode in this many is played by Q alone"
    )
    optimism_patience: PositiveCount = _is(
        10, "episodes that try nothing new, after which Q alone plays a growing share"
    )
    burst_growth: PositiveCount = _is(250, "steps after which a burst is one longer. Early data matter more")
    data_updates: Natural = _is(10, "extra updates for each logged transition")
    data_most_updates: Natural = _is(20_000, "the most of those in all")
    data_update_rate: PositiveCount = _is(20, "how many of them are made at each of the run's first steps")
    demonstration_rest: Natural = _is(
        3, "turns that optimism gives up for each that it plays, after demonstrations"
    )
    recent_steps: PositiveCount = _is(1_000, "how far back a recent transition is")
    recent_share: Annotated[float, Field(ge=0, le=0.5)] = _is(0.25, "of a batch")
    rare_share: Annotated[float, Field(ge=0, le=0.25)] = _is(0.25, "of a batch, at the most")
    rare_candidates: PositiveCount = _is(8, "a rare transition is the least visited of this many")
    fewest_windows: PositiveCount = _is(4, "in a batch of sequences")
    remembered_starts: PositiveCount = _is(16, "first states that the literal value term averages over")
    feature_outlier: Positive = _is(
        10.0, "typical distances from the median, past which a feature's value is one"
    )
    feature_limit: Positive = _is(8.0, "deviations, within which a feature is squashed")
    feature_spread: Positive = _is(
        1.2, "the most deviations in a typical distance, so that a sparse feature stays small"
    )
    feature_slack: Weight = _is(0.75, "deviations, by which its mean or deviation must move to be rescaled")
    reward_outlier: Positive = _is(30.0, "typical rewards: the most that one counts for in the value unit")
    knee_share: Positive = _is(0.3, "of a typical return, past which a Q-network's output is logarithmic")
    knee_leap: Annotated[float, Field(ge=1)] = _is(3.0, "if the knee grows by more at once, Q is rescaled")
    value_headroom: Weight = _is(
        2.0, "value units above the best return seen. It must outweigh a unit of costs"
    )
    value_ceiling: Positive = _is(3.0, "times the best return seen: the most that Q's targets may expect")
    exact_ridge: Positive = _is(0.008, "leverage's lambda where states are counted exactly")
    noise_leverage: Weight = _is(8.0, "for noisy rewards there. At 8, optimism is a return's standard error")
    own_noise: Weight = _is(2.0, "standard errors of an action's own reward, which are added to that")
    pooled_leverage: Weight = _is(6.0, "of a cell that pools states and has been visited once")
    changing_share: Share = _is(
        0.05, "of an episode's observations. If more are in no other episode, leverage is counted within each"
    )
    first_visit_bonus: Weight = _is(0.03, "value units then, for reaching an observation new to the episode")
    repeat_penalty: Weight = _is(0.03, "and for each time that an action has been taken at this observation")
    history_lags: Annotated[int, Field(ge=0, le=8)] = _is(
        5, "earlier observations in rnn's cells: those 1, 2, 4, ... steps before"
    )
    history_visits: PositiveCount = _is(16, "the fewest on average, for histories to be counted exactly")
    cell_directions: PositiveCount = _is(32, "random ones, on which more features than this are projected")
    cell_budget: PositiveCount = _is(512, "cells allowed however few the data")
    cell_visits: PositiveCount = _is(8, "the fewest on average, or V would reward memorising single states")
    cell_radius: Positive = _is(
        0.14, "of the data's spread. A wider cell is no neighbourhood, and a finer one is only for a search"
    )
    resolution_power: Weight = _is(3.0, "how fast leverage falls as cells widen past that")
    least_strength: Share = _is(0.05, "of leverage. Below it D is held at 0, since it would be mostly noise")
    guiding_horizons: Positive = _is(
        10.0, "of guided steps, by which leverage has lost half of its extra strength"
    )
    effort_relief: Share = _is(0.9, "of a cost of effort, which is not counted just after the first gain")
    practice_horizons: Positive = _is(300.0, "of guided steps, over which that share falls to 0")
    scarce_horizons: Weight = _is(30.0, "of guided steps, below which gains are lucky and the agent searches")
    blind_horizons: Weight = _is(10.0, "of guided steps, until which networks see no uncontrollable feature")
    search_update_rate: Weight = _is(
        2.0, "updates a step for mf while it searches. It is 1 where states recur"
    )
    lucky_share: Annotated[float, Field(ge=0, le=0.25)] = _is(
        0.125, "of a batch, from the steps before lucky gains"
    )
    lucky_steps: Natural = _is(10_000, "for which a lucky gain is replayed, so that a faulty one is let go")
    annealing_steps: PositiveCount = _is(
        10_000, "a network's learning rate is divided by the root of 1 + guided steps / this"
    )
    granger_deviations: Weight = _is(5.0, "beyond chance, by which actions must predict a feature's changes")
    granger_share: Share = _is(0.01, "and the least that they must explain. Other features are not counted")
    centre_bin: Share = _is(1 / 3, "a continuous action with no larger component is in the central bin")


class NetworkConfig(Section):
    """constants of the networks"""

    adam_beta1: Decay = _is(0.9, "the decay of Adam's mean gradient")
    adam_beta2: Decay = _is(0.99, "and of its square: short, since a discovery changes gradients abruptly")
    input_init: Positive = _is(0.3, "the first layer's scale. Under layer norm, a small one adapts sooner")
    output_init: Weight = _is(
        0.1, "the last layer's scale. It is small, so that any optimism is the objective's"
    )
    averaged_updates: PositiveCount = _is(5_000, "the most that a saved policy's weights are averaged over")
    averaged_share: Share = _is(0.1, "the share of all updates that they are averaged over, until then")
    first_channels: PositiveCount = _is(16, "of an image's first convolution")
    later_channels: PositiveCount = _is(32, "of its others")
    one_hot_limit: Natural = _is(1_024, "with more categories than this, observations are embedded by index")
    mask_fit_every: PositiveCount = _is(4, "updates between steps of the classifier that predicts masks")
    mask_learning_rate: Positive = _is(3e-3, "that classifier's")


class QConfig(Section):
    """constants of Q-networks: mf, rnn and the planner of mb"""

    leverage_weight: Weight = _is(0.25, "of the default value term. It makes the default eta 1")
    continuous_weight: Weight = _is(4.0, "times that, shared among the dimensions of a continuous action")
    authors_weight: Weight = _is(0.005, "of the authors' value term")
    return_steps: PositiveCount = _is(3, "the most real rewards in a target")
    trace_distance: Weight = _is(1.0, "they stop at a continuous action this far from the plain policy's")
    endless_trace_share: Weight = _is(1.0, "of that, while no episode has terminated")
    target_rate: Share = _is(0.02, "the Polyak rate of Q's target network")
    optimism_target_rate: Share = _is(0.1, "and of D's, which must carry news back quickly")
    optimism_decay: Share = _is(
        0.15, "a step, of D past the headroom, so that it still points to what is near"
    )
    episodic_discount: Share = _is(0.9, "times the discount, for D while leverage is counted within episodes")
    plain_repeat_share: Share = _is(0.1, "of the repeat penalty, in plain episodes. It only breaks loops")
    imitation_weight: Weight = _is(10.0, "of an actor's squared distance from a demonstrated action")
    anchor_weight: Weight = _is(10.0, "with --init: of the pull towards the policy that the run began with")
    anchor_steps: PositiveCount = _is(5_000, "after which that has fallen to a quarter")
    anchor_reach: Positive = _is(0.6, "knees, by which a value must change for that pull to let go")
    optimism_width: PositiveCount = _is(64, "the widest that D's layers are")
    action_noise: Weight = _is(
        0.15, "the deviation of noise on continuous actions, which shows critics their slope"
    )
    endless_noise_gain: Positive = _is(1.0, "times that, while no episode has terminated")
    gap_widening: Decay = _is(0.7, "advantage learning (Baird 1995), for gaps that outlast fitting error")
    optimism_gap_widening: Decay = _is(0.3, "the same for D, which must change its mind more often")
    largest_action_gain: Positive = _is(
        3.0, "by which a critic's action inputs are scaled up to match the features"
    )
    actor_rate: Positive = _is(1.0, "the actors' learning rate, as a share of the critics'")
    actor_delay: PositiveCount = _is(2, "updates for each step of the actor")
    target_noise: Weight = _is(0.2, "the deviation of noise on the target's action, as in TD3")
    target_noise_limit: Weight = _is(0.5, "where that noise is clipped")
    saturation_penalty: Weight = _is(5e-4, "keeps the actor's tanh where it can still follow the critics")
    candidate_actions: Natural = _is(4, "uniform actions that compete with the actor's")
    prior_waves: PositiveCount = _is(32, "for ps: random cosines in a prior function")
    prior_frequency: Positive = _is(2.0, "theirs. Two one-hot inputs then have all but independent priors")
    prior_deviation: Weight = _is(2.0, "in value units. A draw must be able to outweigh a unit of costs")


class RuleConfig(Section):
    """constants of ucb"""

    ucb_radius: Positive = _is(0.02, "beta, in nats for each state and action and each log of the data")
    ucb_smoothing: Share = _is(0.1, "of the excess loss, since one batch says little about all the data")
    ucb_rate: Weight = _is(0.01, "the most that the multiplier's logarithm moves at a time")
    ucb_every: PositiveCount = _is(2, "updates between those moves")
    ucb_limit: Annotated[float, Field(ge=1)] = _is(30.0, "bounds the multiplier and its inverse")


class TableConfig(Section):
    """constants of mb's table"""

    table_pairs: PositiveCount = _is(2**15, "the most states times actions. Past it, networks plan faster")
    table_outcomes: PositiveCount = _is(2**16, "the most distinct transitions")
    table_distinct_share: Share = _is(2 / 3, "the most steps that may meet a new state")
    table_temperature: Positive = _is(0.01, "of soft value iteration, times the horizon")
    table_sweeps: PositiveCount = _is(8, "of value iteration at each update, going on from the last")
    table_tolerance: Weight = _is(1e-3, "at which they stop, times the horizon")
    table_value_weight: Weight = _is(0.05, "V's weight on a deterministic task")
    table_noise_weight: Weight = _is(0.3, "what is added to that on a wholly random one")
    table_gain: Positive = _is(30.0, "scales the weights, so that Adam keeps up with each visit")
    table_unseen_gain: Positive = _is(100.0, "the same, for the chance of an unseen next state")
    table_max_logit: Positive = _is(10.0, "the furthest that a logit moves, in standard errors")
    table_spread: Weight = _is(0.25, "for ps: of a draw, in standard errors")
    table_prior: Weight = _is(
        8.0, "for ps: the value units that stand for one of those, for an untried action"
    )
    table_redraw_every: PositiveCount = _is(1_000, "for ps: the most steps between draws")
    table_radius_share: Positive = _is(0.15, "for ucb: of networks' beta, which must allow for their noise")


class ModelConfig(Section):
    """constants of mb's networks"""

    model_dynamics_optimism: Switch = _is(1, "0 keeps V's gradient from the dynamics, as an ablation")
    model_outcome_optimism: Switch = _is(1, "and from rewards and ends")
    model_members: PositiveCount = _is(4, "networks in the ensemble of dynamics")
    model_value_weight: Weight = _is(0.125, "gives rewards the optimism that the model-free term gives Q")
    model_continuous_actions: Positive = _is(3.0, "how many actions a continuous space counts as, in V")
    model_prior: Weight = _is(
        0.1, "weights the KL from the plain head, or V would raise untried actions freely"
    )
    model_literal_steps: PositiveCount = _is(8, "imagined steps in the literal value term")
    model_most_planning: PositiveCount = _is(15, "imagined steps in an update, while data are scarce")
    model_scarce_data: PositiveCount = _is(500, "transitions, after which those steps get fewer")
    model_rollout: Annotated[float, Field(ge=1)] = _is(8.0, "the mean length of an imagined rollout")
    model_random_actions: Share = _is(
        0.5, "in rollouts, so that the planner learns of actions it would not take"
    )
    model_lowest_log_deviation: float = _is(
        -3.0, "in typical changes. Without it, easy features drown the rest"
    )
    model_log_deviation_range: Positive = _is(5.0, "above that")
    model_calibration: PositiveCount = _is(100, "updates over which a feature's typical change is averaged")
    model_logit_gain: Positive = _is(
        4.0, "a chance of ending must near zero quickly, or it cuts horizons short"
    )
    model_end_weight: Weight = _is(0.01, "the Fisher information of the ending's logit, in the KL")
    model_state_limit: Positive = _is(6.0, "where imagined features are clipped")


class LatentConfig(Section):
    """constants of pomdp and psr"""

    latent_members: PositiveCount = _is(8, "optimistic models in the population, with as many plain ones")
    latent_value_weight: Weight = _is(1.5, "V's weight, over the root of the episodes so far")
    latent_temperature: Positive = _is(0.5, "of the soft plan whose gradient is followed")
    latent_delta: Annotated[float, Field(gt=0, lt=1)] = _is(0.05, "the delta of beta = log(data / delta)")
    latent_points: PositiveCount = _is(32, "beliefs at each step of a plan")
    latent_saved_points: PositiveCount = _is(256, "the same, for the saved policy")
    latent_depth: Annotated[int, Field(ge=3)] = _is(
        128, "a longer task is planned this far ahead at each step"
    )
    latent_layers: PositiveCount = _is(32, "with more steps than this, all share one set of beliefs")
    latent_plan_every: PositiveCount = _is(8, "updates, or more for a deep plan")
    latent_choose_every: PositiveCount = _is(32, "steps within an episode between choices of a model")
    latent_judge_every: PositiveCount = _is(32, "updates between comparisons of the models")
    latent_judged_steps: PositiveCount = _is(2_048, "the data that they are compared on")
    latent_judgement_rate: Share = _is(0.3, "smooths those comparisons")
    latent_penalty: Weight = _is(5.0, "nats for each state and action, or the largest model would fit noise")
    latent_light_penalty: Weight = _is(1.0, "used half the time, since small models cannot be optimistic")
    latent_size_range: Annotated[float, Field(ge=1)] = _is(8.0, "the largest first model over the smallest")
    latent_youth: PositiveCount = _is(256, "the fewest updates before a model may be replaced")
    latent_youth_share: Share = _is(0.1, "or this share of all updates so far")
    latent_young: PositiveCount = _is(4, "models of a group that are that young at a time")
    latent_copy_chance: Share = _is(0.5, "that a replacement is the other group's best")
    latent_full_size_chance: Share = _is(0.4, "that it has all states, since a lock pays off only when whole")
    latent_shrinking: Weight = _is(1.2, "otherwise, the most octaves that it is smaller than the best")
    latent_growth: Weight = _is(1.5, "or larger")
    latent_averaged_share: Share = _is(0.2, "of a model's life, over which its weights are averaged")
    latent_gain: Positive = _is(40.0, "scales the weights, which must move further than a network's")
    latent_signed_gain: Positive = _is(10.0, "the same, for a PSR's signed part")
    latent_signed_prior: Weight = _is(5.0, "keeps that part at zero unless the data ask for it")
    latent_hint: Weight = _is(3.0, "in logits: the strength of a new model's guesses at the structure")
    latent_hint_chance: Share = _is(0.75, "of guessing that states show an observation, and that they last")
    latent_clock_chance: Share = _is(0.25, "of guessing that they follow a clock")
    latent_unseen_logit: float = _is(-3.0, "at first, of the end and of a reward that has not been seen")
    latent_enough_starts: PositiveCount = _is(
        4, "episodes begun with an observation, before its start is trusted"
    )


CONFIGS = (DataConfig, NetworkConfig, QConfig, RuleConfig, TableConfig, ModelConfig, LatentConfig)
CONSTANTS = frozenset(name for config in CONFIGS for name in config.model_fields)
