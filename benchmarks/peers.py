"""Other ways to select, on the same moves, attempts and validation problems as the default recipe.

A move is `(example, repair)`; `(None, False)` resamples. Every method may take a move again as a new draw, and the
first attempt may be any move but a repair.
"""

import numpy as np

RESAMPLE = (None, False)


def moves_for(examples):
    return [RESAMPLE, (None, True), *[(example, repair) for example in examples for repair in (False, True)]]


class Cells:
    """Draws cells from a world, and counts the calls."""

    def __init__(self, world, moves, problems, rng):
        self.moves, self.rng, self.calls = moves, rng, 0
        self.chances = np.array([world.chance(problems, *move) for move in moves])
        self.false_accepts = world.false_accepts
        self.opens = np.array([not repair for _, repair in moves])

    def draw(self, rows, columns):
        """Return whether each cell is right, and whether it ends the attempts on its problem."""
        chances = self.chances[rows, columns]
        self.calls += chances.size
        right = self.rng.random(chances.shape) < chances
        return right, right | (self.rng.random(chances.shape) < self.false_accepts)

    def allowed(self, place):
        return self.opens | (place > 0)


def random_pairs(cells, n):
    return [0, *cells.rng.choice(np.arange(2, len(cells.moves)), n - 1, replace=False)]


def matrix(cells, n, rows=None, columns=None, by_mean=False):
    """Fill a matrix and extract greedily, or with `by_mean` take the rows with the best means."""
    rows = np.arange(len(cells.moves)) if rows is None else rows
    columns = np.arange(cells.chances.shape[1]) if columns is None else columns
    right, ends = cells.draw(rows[:, None], columns[None, :])
    picks, waiting = [], np.ones(len(columns), dtype=bool)
    for place in range(n):
        gains = np.where(cells.allowed(place)[rows], right[:, waiting].sum(axis=1), -1)
        best = gains.argmax()
        picks.append(rows[best])
        if by_mean:
            right[best] = False
        else:
            waiting &= ~ends[best]
            right[best, waiting], ends[best, waiting] = cells.draw(rows[best], columns[waiting])
    return picks


def smaller_matrix(cells, n, budget):
    """A full matrix on as many random moves and problems, in their present proportion, as the budget allows."""
    height, width = cells.chances.shape
    scale = min(1.0, (budget / ((height + n) * width)) ** 0.5)
    rows = np.append(0, cells.rng.choice(np.arange(1, height), int(height * scale) - 1, replace=False))
    return matrix(cells, n, rows, cells.rng.choice(width, int(width * scale), replace=False))


def race(cells, n, budget, batch=4, width=16):
    """A plain upper-confidence race for each position, on the problems still waiting, keeping earlier cells."""
    right, ends, known = (np.zeros(cells.chances.shape, dtype=bool) for _ in range(3))
    picks, waiting = [], np.ones(known.shape[1], dtype=bool)

    def measure(row, count=None):
        columns = cells.rng.permutation(np.flatnonzero(waiting & ~known[row]))[:count]
        right[row, columns], ends[row, columns] = cells.draw(row, columns)
        known[row, columns] = True

    def bounds(place):
        hits, tries = right[:, waiting].sum(axis=1), known[:, waiting].sum(axis=1)
        mean = (hits + 8 * (hits.sum() + 1) / (tries.sum() + 5)) / (tries + 8)
        return np.where(cells.allowed(place), mean, -9), np.sqrt(mean * (1 - mean) / (tries + 8)), tries

    for place in range(n):
        until = cells.calls + (budget - cells.calls) / (n - place) - waiting.sum() / 2
        while cells.calls < until:
            mean, error, tries = bounds(place)
            upper = np.where(tries < waiting.sum(), mean + 1.5 * error, -9)
            if upper.max() < 0:
                break
            for row in np.argsort(-upper - 1e-9 * cells.rng.random(len(upper)))[:width]:
                measure(row, batch)
        picks.append(bounds(place)[0].argmax())
        measure(picks[-1])
        waiting &= ~ends[picks[-1]]
        known[picks[-1]] = right[picks[-1]] = False
    return picks
