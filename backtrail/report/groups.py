"""Which runs are seeds of one experiment, and which share a panel."""

from collections.abc import Sequence
from typing import Any

from backtrail.base.errors import UsageError, did_you_mean
from backtrail.envs.atari import find_game
from backtrail.report.runs import Run

Groups = dict[str, dict[str, list[Run]]]  # by environment, then by label
_INCIDENTAL = {"seed", "device", "precision", "replay_on_device", "optimization.compile", "subprocess"}


def grouped(runs: list[Run], by: str | Sequence[str] | None = None) -> Groups:
    """Sets each run's label. Without `by`, runs of one agent are pooled only if their settings agree.

    Logs that do not name their environment join the only one that is named, or else get a panel of their own.
    """
    settings = {id(run): settings_of(run) for run in runs}
    if by:
        keys = [key.strip().replace("-", "_") for key in (by.split(",") if isinstance(by, str) else by)]
        known = {key for own in settings.values() for key in own}
        for key in set(keys) - known:
            raise UsageError(f"No run has a setting called {key!r} to group by.{did_you_mean(key, known)}")
        labels = [_label(settings[id(run)], keys) or run.label for run in runs]
    else:
        telling = {
            label: _telling([run for run in runs if run.label == label]) for label in {run.label for run in runs}
        }
        labels = [_label(settings[id(run)], ["agent", *telling[run.label]]) for run in runs]
    named = {run.env for run in runs} - {""}
    groups: Groups = {}
    for run, label in zip(runs, labels):
        run.label = label
        env = run.env or (min(named) if len(named) == 1 else "")
        groups.setdefault(env, {}).setdefault(label, []).append(run)
    return groups


def settings_of(run: Run) -> dict[str, Any]:
    config = run.config
    found: dict[str, Any] = {name: config[name] for name in ("preset", "model", "explorer") if name in config}
    found |= {name: value for name, value in config.get("run", {}).items() if name in ("n_envs", "ranks", "seed")}
    for name, value in {**config.get("env_options", {}), **config.get("settings", {})}.items():
        found |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    if config.get("env") and (game := find_game(config["env"])) and found.get("sticky") is None:
        found["sticky"] = game.sticky
    if stacked := config.get("env_options", {}).get("frame_stack"):  # the agent's setting of that name is another
        found["frame_stack"] = stacked
    return {**found, "agent": run.label, "run": run.name}


def _telling(runs: list[Run]) -> list[str]:
    """A few settings that tell these runs apart wherever they share an environment. Typed ones come first."""
    settings, typed = [settings_of(run) for run in runs], {name for run in runs for name in run.config.get("given", ())}
    keys = sorted({key for own in settings for key in own} - _INCIDENTAL - {"run"})

    def kinds(some: list[str]) -> int:
        return len({(run.env, *(repr(own.get(key)) for key in some)) for run, own in zip(runs, settings)})

    chosen: list[str] = []
    for key in sorted(keys, key=lambda key: key != "preset" and key.partition(".")[0] not in typed):
        if kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    return chosen


def _label(settings: dict[str, Any], keys: list[str]) -> str:
    present = [key for key in keys if key in settings]
    return ", ".join(str(settings[key]) if key in ("agent", "run") else f"{key}={settings[key]}" for key in present)
