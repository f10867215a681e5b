"""How far a run's logs had come at its checkpoint, and cutting them back to there."""

import copy
from dataclasses import dataclass, field
from typing import Self

from mex_torch.run.folder import Rows, RunFolder
from mex_torch.run.logs import figure_log
from mex_torch.run.logs.summary import Summary, final_evaluation
from mex_torch.storage import State


def logs_state(folder: RunFolder) -> State:
    """A checkpoint's entries, which `SavedLogs` reads."""
    counts = {"evaluations": folder.evaluations.rows, "figures": folder.figures.rows}
    return folder.saved_logs() | counts | {"event_sizes": dict(folder.events.sizes)}


@dataclass
class SavedLogs:
    """By default, those of a run that has not begun."""

    rows: Rows = field(default_factory=Rows)
    texts: State = field(default_factory=dict)  # of the CSV files
    event_sizes: dict[str, int] = field(default_factory=dict)
    unwritten_events: State = field(default_factory=dict)

    @classmethod
    def from_checkpoint(cls, state: State, episodes: int) -> Self:
        rows = Rows(episodes, state["evaluations"], state["figures"])
        return cls(rows, *copy.deepcopy((state["logs"], state["event_sizes"], state["unwritten_events"])))

    def rewind(self, folder: RunFolder, steps: int, is_measured: bool, concluded: Summary | None) -> None:
        """A run that `concluded` at its checkpoint keeps the evaluations that followed."""
        folder.rewind_logs(self.rows, is_measured, self.texts, steps if concluded else -1)
        folder.events.rewind(self.event_sizes, self.unwritten_events, keeps_later=bool(concluded))
        final = concluded and final_evaluation(concluded)
        if final and folder.evaluations.last_step() < steps:
            folder.evaluations.append(steps, final.mean, final.cut_short)
        if final and final.info and folder.figures.last_step() < steps:
            folder.figures.add(steps, figure_log.tagged(figure_log.EVALUATION, final.info))
        self.texts, self.unwritten_events = {}, {}  # the folder has them now
        folder.catch_up()
