"""Checks on the arguments of parts, and on sizes."""

import math
import numbers

from backtrail.base.errors import UsageError
from backtrail.base.machine import usable_memory


def require_number(
    part: object, name: str, low: float = 0, high: float = math.inf, *, above: bool = False, whole: bool = False
) -> None:
    """The attribute `name` of a part must lie between `low` and `high`."""
    value = getattr(part, name)
    kind = numbers.Integral if whole else numbers.Real
    if not isinstance(value, kind) or not low <= float(value) <= high or (above and value == low):
        limits = [f"above {low}" if above else f"at least {low}"] * (low > -math.inf)
        limits += [f"at most {high}"] * (high < math.inf)
        bounds = ("a whole number, " if whole else "") + (" and ".join(limits) or "a number")
        raise UsageError(f"{type(part).__name__}'s {name} must be {bounds}, not {value!r}.")


def require_fit(needed: float, what: str, fix: str) -> None:
    """`needed` is in bytes."""
    if needed > 1e8 and needed > usable_memory():
        raise UsageError(
            f"{what} would need {needed / 1e9:,.1f} GB, but this machine has {usable_memory() / 1e9:,.1f} GB. {fix}"
        )
