"""Explorers as text, for the command line and for config.json: `LinearDecayEpsilonGreedy(1, 0.01, 40000)`."""

import ast
import dataclasses
from typing import Any

import numpy as np

from backtrail import explorers
from backtrail.base.errors import UsageError, did_you_mean

_BUILT_IN = {name: getattr(explorers, name) for name in explorers.__all__ if name != "Explorer"}


def describe(explorer: Any) -> str | None:
    """The call that makes this explorer again. None for the user's own, which no text can bring back."""
    if type(explorer) not in _BUILT_IN.values():
        return None
    arguments = (f"{name}={np.asarray(value).tolist()!r}" for name, value in dataclasses.asdict(explorer).items())
    return f"{type(explorer).__name__}({', '.join(arguments)})"


def parse(text: str) -> explorers.Explorer:
    """The explorer that `text` describes. Only literals are read: no code runs."""
    name = text.partition("(")[0].strip()
    if name not in _BUILT_IN:
        hint = did_you_mean(name, _BUILT_IN) or f" Choose from {', '.join(_BUILT_IN)}."
        raise UsageError(f"There is no explorer called {name!r}.{hint}")
    try:
        call: Any = ast.parse(text.strip() if "(" in text else f"{name}()", mode="eval").body
        keywords = {item.arg: ast.literal_eval(item.value) for item in call.keywords}
        return _BUILT_IN[name](*map(ast.literal_eval, call.args), **keywords)
    except UsageError:
        raise
    except (SyntaxError, ValueError, TypeError, AttributeError) as error:
        fields = ", ".join(field.name for field in dataclasses.fields(_BUILT_IN[name]))
        raise UsageError(f"Cannot read the explorer {text!r}. Write it as {name}({fields}), with numbers.") from error
