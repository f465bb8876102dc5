"""Simulate how often chance decides the gate, for models that are all equally good: `python benchmarks/gate.py`."""

import numpy as np

from burnish.metrics.intervals import paired

TRIALS, NIGHTS, ROWS = 2000, 60, 200
random = np.random.default_rng(0)
verdicts: dict[tuple[int, int], bool] = {}


def new_rows(count: int) -> np.ndarray:
    """Draw each row's chance of a right answer. Models then score 85%, and two of them differ on 8.5% of the rows."""
    return random.beta(0.425, 0.075, count)


def scores(rows: np.ndarray) -> np.ndarray:
    return (random.random(len(rows)) < rows).astype(float)


def is_gain(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """The interval depends only on the numbers of rows won and lost, so it is computed once for each."""
    if (key := (int((ours > theirs).sum()), int((ours < theirs).sum()))) not in verdicts:
        verdicts[key] = paired(ours, theirs, range(ROWS))["low"] > 0
    return verdicts[key]


def has_false_promotion(renew_every: int) -> bool:
    for night in range(NIGHTS):
        if night % renew_every == 0:
            champion = scores(rows := new_rows(ROWS))
        if is_gain(scores(rows), champion):
            return True
    return False


def main() -> None:
    for count in (200, 1000, 5000):
        drops = np.array([(scores(rows := new_rows(count)) - scores(rows)).mean() for _ in range(5 * TRIALS)])
        refused = ", ".join(f"{(drops > most + 1e-9).mean():.1%} at {most}" for most in (0.01, 0.03))
        print(f"max_drop on {count} rows refuses {refused}")
    for every in (NIGHTS, 7, 1):
        share = np.mean([has_false_promotion(every) for _ in range(TRIALS)])
        print(f"New test rows every {every} nights: a false promotion within {NIGHTS} nights in {share:.0%} of trials")


if __name__ == "__main__":
    main()
