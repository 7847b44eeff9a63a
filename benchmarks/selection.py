"""Selection on simulated models: the share of the full matrix's gain over random pairs that each method keeps.

    python benchmarks/selection.py shares --plot docs/selection.svg

The default recipe runs as a whole compile through DSPy. Its rivals get its candidates and validation problems, and all
of its calls but the first guesses. Scores are exact expectations on 2,000 held-out problems. Seeds below 300 were used
for tuning.
"""

import argparse
import logging
from concurrent.futures import ProcessPoolExecutor

import dspy
import numpy as np
import peers
from worlds import HELPFUL, Checked, World, number

from aupair_dspy import AuPair, Recipe

TRAIN, VALIDATION, HELD_OUT = range(200), np.arange(200, 400), np.arange(400, 2400)
N, REPEATS = 8, 8
MATRIX_CALLS = 2 * 200 * 180


def chances(world, move):
    """A compiled move's chance on each held-out problem."""
    if move.kind == "nearest":
        shown = [[number(example.text) for example in move.examples(world.text(p), "")] for p in HELD_OUT]
    else:
        shown = [[number(pair.text) for pair in move.fixed]]
    return np.mean([world.chance(HELD_OUT, e, move.repairs) for e in np.array(shown).T] or [world.chance(HELD_OUT)], 0)


def trial(shape, seed, max_calls, false_accepts=0.0, n=N):
    """Return each method's held-out accuracy in one world."""
    logging.disable(logging.WARNING)
    world = World(shape, seed, false_accepts=false_accepts)
    optimizer = AuPair(Checked(), n=n, max_calls=max_calls, recipe=Recipe(progress=False), num_threads=1, seed=seed)
    with dspy.context(lm=world.lm(), disable_history=True):
        compiled = optimizer.compile(
            dspy.Predict("question -> answer"), trainset=world.examples(TRAIN), valset=world.examples(VALIDATION)
        )
    ours = np.array([chances(world, move) for move in compiled.moves])
    moves = peers.moves_for([number(pair.text) for pair in compiled.candidates])
    held_out = np.array([world.chance(HELD_OUT, *move) for move in moves])
    rng, budget = np.random.default_rng(seed), max_calls - len(TRAIN)

    def mean(method, *settings, **options):
        cells = (peers.Cells(world, moves, VALIDATION, rng) for _ in range(REPEATS))
        return np.mean([world.delivered(held_out[method(each, *settings, **options)]) for each in cells])

    return {
        "auto": world.delivered(ours),
        "race": mean(peers.race, n, budget),
        "smaller matrix": mean(peers.smaller_matrix, n, budget),
        "top by mean": mean(peers.matrix, n, by_mean=True),
        "full matrix": mean(peers.matrix, n),
        "random pairs": mean(peers.random_pairs, n),
        "32 random pairs": mean(peers.random_pairs, 32),
        "best-of-n": world.delivered(held_out[[0] * n]),
        "calls": sum(compiled.summary.calls.values()),
        "resamples": all(move.kind == "resample" for move in compiled.moves),
        "prefixes": [world.delivered(ours[:count]) for count in range(1, n + 1)],
    }


class Study:
    """Runs worlds over the seeds, each once."""

    def __init__(self, seeds, processes):
        self.seeds, self.pool, self.done = seeds, ProcessPoolExecutor(processes), {}

    def run(self, shape, *settings):
        if (shape, settings) not in self.done:
            results = [job.result() for job in [self.pool.submit(trial, shape, s, *settings) for s in self.seeds]]
            self.done[shape, settings] = {name: np.array([r[name] for r in results]) for name in results[0]}
        return self.done[shape, settings]


def interval(values):
    return 1.96 * values.std(ddof=1) / len(values) ** 0.5


def share(results, method):
    """The share of the full matrix's gain that a method keeps, and half of its 95% interval over seeds."""
    gain, full = (results[name] - results["random pairs"] for name in (method, "full matrix"))
    ratio = gain.mean() / full.mean()
    return ratio, interval(gain - ratio * full) / full.mean()


def print_shares(study):
    methods = ("auto", "race", "smaller matrix", "top by mean")
    print("| Shape | `max_calls` | " + " | ".join(methods) + " | best-of-8 | random pairs | full matrix |")
    for shape in HELPFUL:
        for budget in (4400, 2400):
            results = study.run(shape, budget)
            shares = ["{:.0%} ± {:.0%}".format(*share(results, method)) for method in methods]
            scores = [f"{results[name].mean():.1%}" for name in ("best-of-n", "random pairs", "full matrix")]
            print(f"| {shape} | {budget} | " + " | ".join(shares + scores) + " |", flush=True)


def print_floor(study):
    print("\n| Shape | False accepts | Lead over best-of-8, points | Runs that only resample | Calls |")
    for shape, false_accepts in [("useless", 0.0), ("harmful", 0.0), ("useless", 0.2), ("skills", 0.2)]:
        results = study.run(shape, 4400, false_accepts)
        lead = 100 * (results["auto"] - results["best-of-n"])
        print(
            f"| {shape} | {false_accepts:.0%} | {lead.mean():+.1f} ± {interval(lead):.1f} | "
            f"{results['resamples'].sum()} of {len(lead)} | {results['calls'].mean():.0f} |",
            flush=True,
        )


def print_attempts(study):
    print("\n| Shape | 32 random pairs | auto at 8 | auto at 12 | Attempts to match |")
    for shape in HELPFUL:
        results = study.run(shape, 4400, 0.0, 24)
        target, curve = results["32 random pairs"].mean(), results["prefixes"].mean(axis=0)
        needed = next((count + 1 for count, score in enumerate(curve) if score >= target), "over 24")
        print(f"| {shape} | {target:.1%} | {curve[7]:.1%} | {curve[11]:.1%} | {needed} |", flush=True)


def plot(study, budgets, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, len(HELPFUL), figsize=(10, 3.2), sharey=True, layout="constrained")
    labels = {"auto": 'recipe="auto"', "smaller matrix": "the paper's matrix, as large as fits", "race": "plain race"}
    for shape, axis in zip(HELPFUL, axes, strict=True):
        for method, label in labels.items():
            shares, errors = 100 * np.array([share(study.run(shape, budget), method) for budget in budgets]).T
            whole = method == "smaller matrix"
            x, y = [*budgets, *[MATRIX_CALLS] * whole], [*shares, *[100] * whole]
            axis.errorbar(x, y, [*errors, *[0] * whole], marker="o", capsize=2, label=label)
        axis.axhline(100, color="grey", linestyle=":")
        axis.set(title=f"{shape} (simulated)", xscale="log", xlabel="calls")
    axes[0].set_ylabel("% of the full matrix's gain")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=("shares", "floor", "attempts"))
    parser.add_argument("--seeds", type=int, nargs=2, default=(300, 312), metavar=("FROM", "TO"))
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--plot", help="where to draw gain against calls (needs matplotlib)")
    arguments = parser.parse_args()
    study = Study(range(*arguments.seeds), arguments.processes)
    for table in arguments.tables:
        {"shares": print_shares, "floor": print_floor, "attempts": print_attempts}[table](study)
    if arguments.plot:
        plot(study, (1000, 2400, 4400), arguments.plot)
