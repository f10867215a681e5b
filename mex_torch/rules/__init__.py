"""Rules turn the V and L of any hypothesis class into a step, and choose the member that plays."""

from mex_torch.rules.base import Rule
from mex_torch.rules.constrain import Constrain
from mex_torch.rules.maximize import Maximize
from mex_torch.rules.sample import Sample

RULES: dict[str, type[Rule]] = {"mex": Maximize, "ps": Sample, "ucb": Constrain}
