"""backtrail train"""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import click

from backtrail.base.errors import UsageError, did_you_mean
from backtrail.cli.flags import flags_of, given_flags, spelled_out
from backtrail.cli.seeds import parse_seeds, run_seeds
from backtrail.settings.common import LISTS_OF_PARTS, MODELS, PARTS, PRESETS
from backtrail.settings.fields import merged
from backtrail.settings.policy import PolicySettings
from backtrail.settings.q import QSettings
from backtrail.settings.run import EnvSettings, RunSettings
from backtrail.settings.teams import MaddpgSettings, QmixSettings

AGENTS: dict[str, Any] = dict.fromkeys(
    ("dqn", "double-dqn", "recurrent-dqn", "eva", "c51", "qr-dqn", "iqn", "rainbow"), QSettings
)
AGENTS |= {"reinforce": PolicySettings, "qmix": QmixSettings, "maddpg": MaddpgSettings}
_SETTINGS = [flag for cls in (RunSettings, EnvSettings, *AGENTS.values()) for flag in flags_of(cls)]


@click.command()
@click.argument("agent")
@click.argument("env")
@click.option("--out", "--outdir", "out", type=Path, help="The run folder. Default: runs/AGENT-ENV/seed-S.")
@click.option("--resume", is_flag=True, help="Go on with the run in the folder, or extend it to --steps.")
@click.option("--seeds", metavar="0-4", help="Train several seeds side by side, in OUT/seed-S. Resumes by itself.")
@click.option("--preset", type=click.Choice(PRESETS), help="quick (the default) suits a CPU; paper is as published.")
@click.option("--model", metavar="|".join(MODELS), help="The network, or module:function that makes your own.")
@click.option("--explorer", metavar="CALL", help="Such as 'LinearDecayEpsilonGreedy(1, 0.01, 40000)'.")
@click.option("--eval-env", metavar="ENV", help="Evaluate on this environment instead.")
@click.option("--progress/--no-progress", default=True, help="Show progress.")
def train(
    agent: str, env: str, out: Path | None, resume: bool, seeds: str | None, progress: bool, **flags: Any
) -> None:
    """Train AGENT on ENV, evaluate it and plot its curve.

    AGENT is dqn, double-dqn, recurrent-dqn, eva, c51, qr-dqn, iqn, rainbow, reinforce, qmix or maddpg. A part or
    a schedule is written as a call: 'Quantile(32)', 'Linear(1e-3, 0)', or your own 'module:Name(args)'.
    ENV is an Atari game (pong, ALE/Pong-v5, PongNoFrameskip-v4), a Gymnasium id, a team (mpe2/simple_spread_v4),
    or module:function. What no flag sets comes from the preset.
    """
    if agent not in AGENTS:
        raise UsageError(
            f"There is no agent called {agent!r}.{did_you_mean(agent, AGENTS)} Choose from {', '.join(AGENTS)}."
        )
    given = given_flags(flags)
    options, run = (_take(given, cls) for cls in (EnvSettings, RunSettings))
    eval_env = given.pop("eval_env", None)
    parts = ["explorer", *PARTS] * (agent != "reinforce")
    if unknown := sorted(given.keys() - {"preset", "model", *_names(AGENTS[agent]), *parts}):
        raise UsageError(f"--{unknown[0].replace('_', '-')} does not apply to {agent}. Leave it out.")
    # Refuse what is out of range before torch has taken its time to load.
    EnvSettings(**options), RunSettings(**run)
    AGENTS[agent]().updated({name: value for name, value in given.items() if name in _names(AGENTS[agent])})

    home = Path("runs", re.sub(r"[^\w.]+", "-", f"{agent}-{env}"))
    if seeds is not None:
        if "seed" in given or "RANK" in os.environ:
            raise UsageError("--seeds goes with neither --seed nor torchrun. Leave one out.")
        return run_seeds(parse_seeds(seeds), out or home, [agent, env, *_as_arguments(flags)])
    out = out or home / f"seed-{given.get('seed', 0)}"
    _train(agent, env, given, options, dict(run, outdir=out, resume=resume, progress=progress, eval_env=eval_env))


_PARTS = [
    click.Option([f"--{kind}"], metavar="CALL", multiple=kind in LISTS_OF_PARTS, help=about)
    for kind, about in PARTS.items()
]
for _flag in [*_PARTS, *_SETTINGS]:  # settings that several classes have get one flag
    if _flag.name not in {flag.name for flag in train.params}:
        train.params.append(_flag)


def _train(name: str, env: str, given: dict[str, Any], options: dict[str, Any], run: dict[str, Any]) -> None:
    from backtrail.base.files import read_json
    from backtrail.envs.make import resolve, spaces_of
    from backtrail.run import training
    from backtrail.run.config import arguments_of
    from backtrail.run.distributed import current_group, restarts
    from backtrail.run.loading import AGENTS as CLASSES

    out = run["outdir"]
    if (run["resume"] or restarts()) and (out / "config.json").exists():  # flags need not be typed again
        saved = read_json(out / "config.json")
        if saved["agent"] == name:
            given, options = merged(arguments_of(saved), given), {**saved["env_options"], **options}
    if ":" in given.get("model", ""):
        from backtrail.nn.seeding import seeded_torch

        with seeded_torch(given.get("seed", 0)):
            given["model"] = resolve(given["model"])()
    agent = CLASSES[name](*spaces_of(env, **options), **given)
    result = training.train(agent, env, **run, **options)
    if current_group().rank == 0:
        if result.greedy is not None:
            click.echo(f"greedy      {result.greedy}\nstochastic  {result.stochastic}")
        click.echo(f"Trained for {result.steps:,} steps. The agent, its scores and curve.png are in {out}")


def _names(cls: type) -> set[str]:
    return {field.name for field in dataclasses.fields(cls)}


def _take(given: dict[str, Any], cls: type) -> dict[str, Any]:
    return {name: given.pop(name) for name in _names(cls) & given.keys()}


def _as_arguments(flags: dict[str, Any]) -> list[str]:
    """The typed flags, spelled out again for another process."""
    context, arguments = click.get_current_context(), []
    for flag in context.command.params:
        if flag.name in flags and context.get_parameter_source(flag.name) is click.core.ParameterSource.COMMANDLINE:
            arguments += spelled_out(flag, flags[flag.name])
    return arguments
