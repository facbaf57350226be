"""An agent's score at each step from greedy to random."""

import math
import numbers
import os
from collections.abc import Iterable
from typing import Any

from gymnasium import spaces

from backtrail.base.actions import ActionLayout
from backtrail.base.errors import UsageError, did_you_mean
from backtrail.explorers import Boltzmann, ConstantEpsilonGreedy, Explorer
from backtrail.run.evaluation import Evaluation, evaluate

USUAL_VALUES = {
    "epsilon": (0, 0.01, 0.05, 0.1, 0.2, 0.5, 1),
    "temperature": (0, 0.001, 0.01, 0.1, 1, 10, 100, math.inf),
}


def sweep(
    agent: Any,
    env: Any,
    over: str = "epsilon",
    values: Iterable[float] | None = None,
    *,
    out: str | os.PathLike | None = None,
    csv: str | os.PathLike | None = None,
    **settings: Any,
) -> dict[float, Evaluation]:
    """Evaluate an `agent` in `env` at each of these `values`, on the same seeds.

    `over` is "epsilon" or Boltzmann's "temperature". 0 is greedy. ε = 1 and an infinite temperature are random, and
    the default values go from one end to the other.
    `out` saves a figure and `csv` a table. `settings` are `evaluate`'s, such as `episodes`.
    """
    from backtrail.report import series  # matplotlib is slow to import

    if over not in USUAL_VALUES:
        raise UsageError(f"A sweep is over epsilon or temperature, not {over!r}.{did_you_mean(over, USUAL_VALUES)}")
    if chosen := settings.keys() & {"policy", "explorer"}:
        raise UsageError(f"A sweep chooses its own {min(chosen)}. Leave that out.")
    if isinstance(space := getattr(agent, "action_space", None), spaces.Space) and not ActionLayout(space).choices:
        raise UsageError("A sweep needs discrete actions. Give bt.evaluate an AdditiveGaussian explorer instead.")
    listed = list(USUAL_VALUES[over] if values is None else values if isinstance(values, Iterable) else [values])
    most = USUAL_VALUES[over][-1]
    if not listed or not all(isinstance(value, numbers.Real) and 0 <= float(value) <= most for value in listed):
        raise UsageError(f"The values of {over} must be numbers from 0 to {most}, not {listed}.")
    series.require_outputs(out, csv)
    explorers = {value: _explorer(over, value) for value in sorted(map(float, listed))}
    results = {value: evaluate(agent, env, explorer=explorer, **settings) for value, explorer in explorers.items()}
    series.write_sweep(results, over, env if isinstance(env, str) else "", out, csv)
    return results


def _explorer(over: str, value: float) -> Explorer:
    if over == "temperature" and 0 < value < math.inf:
        return Boltzmann(value)
    return ConstantEpsilonGreedy(min(value, 1.0))
