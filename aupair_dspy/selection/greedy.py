"""The paper's extraction from a full matrix: greedy facility location."""

import numpy as np
from numpy.typing import ArrayLike


def extract(matrix: ArrayLike, tolerance: float = 0.001) -> list[tuple[int, float]]:
    """Order the rows of a matrix of scores by what each adds to the ones before it.

    Takes the row with the best mean (the first of equals), subtracts it from every row, clips at 0, and repeats until
    the best mean is under `tolerance`.

    Returns:
        Each row that was taken, with its gain.
    """
    residual = np.array(matrix, dtype=float)
    picks = []
    while residual.size and (gain := float(residual.mean(axis=1).max())) >= tolerance and gain > 0:
        best = int(residual.mean(axis=1).argmax())
        picks.append((best, gain))
        residual = np.clip(residual - residual[best], 0, None)
    return picks
