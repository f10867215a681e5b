"""What summary.json holds. docs/runs.md lists the keys."""

from typing import Any

from mex_torch.measure.evaluation import Evaluation, Play
from mex_torch.run.envs import Envs
from mex_torch.settings import EVALUATION, Settings
from mex_torch.storage import FORMAT_VERSION

Summary = dict[str, Any]

# Those that a resumed run or a report reads.
SUMMARY_KEYS = {
    *("task", "steps", "steps_asked", "goal", "solved"),
    *(*EVALUATION, "eval_return", "eval_returns", "eval_cut_short", "eval_cut_at", "eval_info"),
}


def summarise(
    settings: Settings,
    envs: Envs,
    evaluation: Evaluation | None,
    *,
    steps: int,
    episodes: int,
    seconds: float,
    solved: bool,
) -> Summary:
    return {
        "format": FORMAT_VERSION,
        "agent": settings.agent,
        "env": settings.env,
        "env_name": envs.name,
        "task": envs.identify_task(),
        "seed": settings.seed,
        "steps": steps,
        "steps_asked": settings.steps,
        "episodes": episodes,
        "seconds": round(seconds, 1),
        "goal": settings.goal,
        "solved": solved,
        "eval_episodes": settings.eval_episodes,
        "eval_max_steps": settings.eval_max_steps,
        "eval_return": evaluation.mean if evaluation else None,
        "eval_returns": evaluation.returns if evaluation else [],
        "eval_cut_short": evaluation.cut_short if evaluation else 0,
        "eval_cut_at": evaluation.cut_at if evaluation else None,
        "eval_info": (evaluation and evaluation.info) or {},
        "eval_success": evaluation and evaluation.success,
        **{f"eval_{name}": getattr(evaluation and evaluation.play, name, None) for name in Play._fields},
    }


def final_evaluation(summary: Summary) -> Evaluation | None:
    if not (returns := summary["eval_returns"]):
        return None
    play = Play._make(summary.get(f"eval_{name}") for name in Play._fields)
    rest = summary["eval_cut_short"], summary["eval_cut_at"], summary["eval_info"]
    return Evaluation(returns, *rest, play if play.length else None)


def has_same_evaluation(summary: Summary, settings: Settings) -> bool:
    """Turning evaluation off leaves one that has been made."""
    return settings.eval_episodes == 0 or all(summary[name] == getattr(settings, name) for name in EVALUATION)


def is_final(summary: Summary, settings: Settings) -> bool:
    """Whether a run with these settings would end just as `summary` says."""
    if summary["goal"] != settings.goal or not has_same_evaluation(summary, settings):
        return False
    return bool(summary["steps_asked" if summary["solved"] else "steps"] == settings.steps)
