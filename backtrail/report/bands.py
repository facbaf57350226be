"""One curve with a band, from the curves of several seeds."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from backtrail.report.statistics import bootstrap_interval, interquartile_mean

CENTRES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mean": lambda values: values.mean(-1),
    "iqm": interquartile_mean,
}
GRID = 300


class Band(NamedTuple):
    """A stretch of x that the same runs all reach."""

    x: np.ndarray
    centre: np.ndarray
    low: np.ndarray
    high: np.ndarray
    runs: int


def bands_of(curves: list[tuple[np.ndarray, np.ndarray]], centre: str) -> list[Band]:
    """No run is extended: where one ends, the next stretch is made of the others."""
    starts, ends = (np.array([x[index] for x, _ in curves]) for index in (0, -1))
    first = starts.max() if starts.max() <= ends.min() else starts.min()
    edges = np.unique([first, *(edge for edge in (*starts, *ends) if edge > first)])
    spans = list(itertools.pairwise(edges)) or [(first, first)]
    grid, bands = np.linspace(first, edges[-1], GRID), []
    for low, high in spans:
        x = np.unique([low, *grid[(grid > low) & (grid < high)], high])
        reaching = [curve for curve, start, end in zip(curves, starts, ends) if start <= low and end >= high]
        if reaching:
            values = np.stack([np.interp(x, *curve) for curve in reaching], -1)
            lower, upper = bootstrap_interval(CENTRES[centre], [values], 1000)
            bands.append(Band(x, CENTRES[centre](values), lower, upper, len(reaching)))
    return bands
