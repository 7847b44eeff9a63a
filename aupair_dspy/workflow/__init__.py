"""From a file of examples to a saved run, and from a saved run to answers. The commands are a thin layer over this."""

from aupair_dspy.workflow.batch import Reply, answer_all
from aupair_dspy.workflow.blueprint import Blueprint, Workbench
from aupair_dspy.workflow.saved_run import Compiled, SavedRun, compile_run
from aupair_dspy.workflow.study import Study

__all__ = ["Blueprint", "Compiled", "Reply", "SavedRun", "Study", "Workbench", "answer_all", "compile_run"]
