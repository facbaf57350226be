"""A flag for each field of a settings dataclass."""

import ast
import dataclasses
import json
import typing
from collections.abc import Iterator
from typing import Any

import click

from backtrail.schedules import Schedule
from backtrail.settings.fields import Settings, hints_of, options_of


class _Value(click.ParamType):
    """Reads a number or `none` where the setting takes one. The setting itself checks the rest."""

    def __init__(self, options: tuple[Any, ...]) -> None:
        self.options = options
        words = {int: "N", float: "X", str: "TEXT", type(None): "none", Schedule: "SCHEDULE"}
        self.name = "|".join(words.get(option, option) for option in options)

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value.lower() == "none" and type(None) in self.options:
            return None
        for kind in (int, float) if int in self.options or float in self.options else ():
            try:
                return kind(value)
            except ValueError:
                continue
        return value


class _Dict(click.ParamType):
    """JSON, or the same as Python writes it."""

    name = "JSON"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> dict[str, object]:
        for read in (json.loads, ast.literal_eval):
            try:
                found = read(value)
            except (ValueError, SyntaxError, TypeError):
                continue
            if isinstance(found, dict):
                return found
        self.fail(f"""{value} is not a JSON object. Quote it for the shell, as in '{{"size": 8, "hard": false}}'.""")


def _as_list(context: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> list[str]:
    return [value for value in values if value.lower() != "none"]


def flags_of(cls: type, prefix: str = "") -> Iterator[click.Option]:
    """A group's settings are spelled `--planning.neighbours`.

    A list's flag is repeated for each item, or is `none` for no items. It may be spelled in the singular.
    """
    for field in dataclasses.fields(cls):
        if isinstance(field.default, Settings):
            yield from flags_of(type(field.default), f"{field.name}.")
            continue
        flag, name = (prefix + field.name).replace("_", "-"), prefix.replace(".", "__") + field.name
        options, about = options_of(hints_of(cls)[field.name]), field.metadata["about"]
        kinds = {typing.get_origin(option) or option for option in options}
        if bool in options:
            yield click.Option([f"--{flag}/--no-{flag}", name], default=None, help=about)
        elif dict in kinds:
            yield click.Option([f"--{flag}", name], type=_Dict(), help=about)
        elif kinds & {list, tuple}:
            spellings = dict.fromkeys([f"--{flag.removesuffix('s')}", f"--{flag}"])
            yield click.Option([*spellings, name], multiple=True, callback=_as_list, help=about)
        else:
            yield click.Option([f"--{flag}", name], type=_Value(options), help=about)


def given_flags(values: dict[str, Any]) -> dict[str, Any]:
    """The flags that were typed, with each group's in a dict."""
    context = click.get_current_context()
    given: dict[str, Any] = {}
    for name, value in values.items():
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            group, _, field = name.rpartition("__")
            given[group or field] = {**given.get(group, {}), field: value} if group else value
    return given
