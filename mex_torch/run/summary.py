"""What summary.json holds. docs/runs.md explains each key."""

from typing import Any

import gymnasium

from mex_torch.measure.evaluation import Evaluation
from mex_torch.settings import Settings

Summary = dict[str, Any]


def summarise(
    settings: Settings,
    env: gymnasium.Env,
    evaluation: Evaluation,
    *,
    steps: int,
    episodes: int,
    seconds: float,
    solved: bool,
) -> Summary:
    env = env.unwrapped
    return {
        "agent": settings.agent,
        "env": settings.env,
        "env_name": env.spec.id if env.spec else type(env).__qualname__,
        "seed": settings.seed,
        "steps": steps,
        "steps_asked": settings.steps,
        "episodes": episodes,
        "seconds": round(seconds, 1),
        "goal": settings.goal,
        "solved": solved,
        "eval_return": evaluation.mean,
        "eval_returns": evaluation.returns,
        "eval_cut_short": evaluation.cut_short,
    }


def is_final(summary: Summary, settings: Settings) -> bool:
    """Whether a run with these settings would end just as `summary` says."""
    if summary.get("goal", "none") != settings.goal:
        return False
    ended_by = "steps_asked" if summary.get("solved") else "steps"
    return bool(summary.get(ended_by) == settings.steps)
