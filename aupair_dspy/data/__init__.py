"""Turns files, `datasets` objects and hub names into `dspy.Example`s."""

from aupair_dspy.data.examples import load_examples, read_records
from aupair_dspy.data.fields import Fields
from aupair_dspy.data.sources import Source, find_local

__all__ = ["Fields", "Source", "find_local", "load_examples", "read_records"]
