"""Runs one move of a user's program. This is the only place that reaches into DSPy's predictors."""

from aupair_dspy.attempt.draw import Answer, Draw, Guess
from aupair_dspy.attempt.program import Problem, Program

__all__ = ["Answer", "Draw", "Guess", "Problem", "Program"]
