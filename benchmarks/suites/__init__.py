"""Every table of docs/results.md, by name: its tasks, its methods, and the published figures beside them.

docs/results.csv knows a cell by its labels. So after changing a cell's settings, run it with `--again`.
"""

from suites import held_out, learning, theory, timing

TABLES = held_out.TABLES | learning.TABLES | theory.TABLES | timing.TABLES
