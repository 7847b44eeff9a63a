"""Step 2, free of models and programs: it asks for cells and is told verdicts."""

from aupair_dspy.selection.greedy import extract
from aupair_dspy.selection.position import Position
from aupair_dspy.selection.race import WAVE, Choice, Race
from aupair_dspy.selection.table import RESAMPLE, Arm, Cell, Option, Table, delivered

__all__ = ["RESAMPLE", "WAVE", "Arm", "Cell", "Choice", "Option", "Position", "Race", "Table", "delivered", "extract"]
