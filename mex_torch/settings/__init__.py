"""The settings of a run, as people type them and as they are stored. Nothing here imports torch."""

from mex_torch.settings.checking import check_same_run, resolve
from mex_torch.settings.fields import BASELINES, ENV, EVALUATION, PYTHON_OBJECT, RUNNING, SECTIONS, Settings

__all__ = [
    "BASELINES",
    "ENV",
    "EVALUATION",
    "PYTHON_OBJECT",
    "RUNNING",
    "SECTIONS",
    "Settings",
    "check_same_run",
    "resolve",
]
