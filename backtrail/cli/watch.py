"""backtrail watch"""

from pathlib import Path
from typing import Any

import click

from backtrail.cli.evaluate import env_option, head_option, load_agent, model_option, own_environment, saved_config
from backtrail.cli.flags import flags_of, given_flags
from backtrail.settings.env import EnvSettings


@click.command()
@click.argument("run", type=Path)
@click.option("--out", type=Path, required=True, help="The .mp4 or .gif file to write.")
@env_option
@click.option("--steps", type=int, help="Stop after so many steps. Default: 3,000 for .mp4 and 500 for .gif.")
@click.option("--policy", type=click.Choice(["greedy", "stochastic"]), default="greedy", show_default=True)
@click.option("--seed", type=int, default=0, help="The episode's seed.")
@click.option("--best", is_flag=True, help="Use best/, not final/.")
@model_option
@head_option
def watch(
    run: Path,
    out: Path,
    env: str | None,
    steps: int | None,
    policy: str,
    seed: int,
    best: bool,
    model: str | None,
    head: str | None,
    **flags: Any,
) -> None:
    """Film one episode of RUN's agent, beside its network's and its planner's action values."""
    from backtrail.run import video

    agent = load_agent(run, best, model, head)
    env, options = own_environment(run, saved_config(run), env, given_flags(flags))
    score = video.watch(agent, env, out, steps=steps, policy=policy, seed=seed, **options)
    click.echo(f"Wrote {out}. The score at its end is {score:g}.")


watch.params += [flag for flag in flags_of(EnvSettings) if flag.name != "subprocess"]
