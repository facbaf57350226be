"""Filming an agent."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from backtrail.agents.base import Agent
from backtrail.base.errors import UsageError, import_extra
from backtrail.base.files import atomic_file
from backtrail.base.seeding import derive_seed
from backtrail.envs.cameras import filmed
from backtrail.explorers.legal import best_legal
from backtrail.report.panel import Moment, Panel
from backtrail.run.cpu import threads_for, torch_threads
from backtrail.run.evaluation import normalised_for, options_for
from backtrail.run.pfrl_agents import fitted_to
from backtrail.run.player import Player
from backtrail.settings.run import EnvSettings, EvalSettings

FPS = 15  # Atari's own speed, at four frames a step
STEPS = {".mp4": 3000, ".gif": 500}  # a GIF is put together in memory


def watch(
    agent: Any,
    env: Any,
    out: str | os.PathLike,
    *,
    steps: int | None = None,
    policy: str = "greedy",
    seed: int = 0,
    **env_options: Any,
) -> float:
    """Write a video of one episode, or of its first `steps`, as .mp4 or .gif, and return the score so far.

    The `agent` plays `env`, with its `env_options`, by its `policy` from `seed`, and the file is `out`. Bars show the
    network's action values, with the planner's or the return distributions beside them. No display is needed.
    """
    suffix = Path(out).suffix.lower()
    if not isinstance(agent, Agent) or suffix not in STEPS:
        raise UsageError(f"watch takes a Backtrail agent and a name that ends in .mp4 or .gif, not {out}.")
    chosen: Any = policy
    settings = EvalSettings(policy=chosen, seed=seed, max_episode_steps=STEPS[suffix] if steps is None else steps)
    if suffix == ".mp4":
        import_extra("imageio_ffmpeg", "video")
    options = options_for(agent, env, EnvSettings(**{**env_options, "subprocess": False}))
    with filmed(env, options) as camera, torch_threads(threads_for(agent)), atomic_file(Path(out)) as file:
        player, panel = Player(camera.envs), Panel(_action_names(agent, camera.action_names))
        fitted_to(agent, camera.envs)

        def frames() -> Iterator[Image.Image]:
            player.reset([first := derive_seed(seed, "episode", 0)])
            camera.reset(first)
            for step in range(1, settings.max_episode_steps + 1):
                action = agent.batch_act(player.obs, player.mask)
                yield panel.draw(camera.screen(player.obs), _moment(agent, step, float(player.scores[0])))
                if player.step(action, agent)[0]:
                    return
                camera.step(action)

        with agent.eval_mode(policy, seed=derive_seed(seed, "round", 0)), normalised_for(agent, camera.envs):
            (_write_mp4 if suffix == ".mp4" else _write_gif)(frames(), file)
        return float(player.scores[0])


def _action_names(agent: Agent, own: list[str]) -> list[str]:
    """Of each value that has a bar. The environment's `own` serve if they are as many."""
    names = [name for name in agent.actions.names() if name] if agent.actions else []
    return own if len(own) == len(names) else names


def _moment(agent: Agent, step: int, score: float) -> Moment:
    decision, valuation = agent.last_decision, getattr(agent, "valuation", None)
    if decision is None or agent.actions is None or not agent.actions.choices:
        return Moment(step, score, {}, [], None)
    actions, values, mask = agent.actions, decision.network_values, decision.mask
    taken = actions.from_env(decision.action)
    chosen = (taken if actions.is_index else np.flatnonzero(np.delete(taken[0], actions.numbers))).tolist()
    if valuation is None:
        logits = values[0] if mask is None else np.where(mask[0], values[0], -np.inf)
        odds = [np.exp(logits[run] - logits[run].max()) for run in actions.choices]
        return Moment(step, score, {"probability": np.concatenate([x / x.sum() for x in odds])}, chosen, None)
    bars, overruled = {"network": values[0]}, None
    if decision.planned_values is not None:
        bars["planner"], own = decision.planned_values[0], int(best_legal(values, mask)[0])
        overruled = own if own != chosen[0] == best_legal(decision.values, mask)[0] else None
    if valuation.head.is_scalar:
        return Moment(step, score, bars, chosen, overruled)
    (atoms,), (probs,) = valuation.distribution(decision.output)
    return Moment(step, score, bars, chosen, overruled, (atoms, probs))


def _write_gif(frames: Iterator[Image.Image], file: Any) -> None:
    small = (frame.quantize(128, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE) for frame in frames)
    next(small).save(file, "GIF", save_all=True, append_images=small, duration=round(100 / FPS) * 10, loop=0)


def _write_mp4(frames: Iterator[Image.Image], file: Any) -> None:
    first = next(frames)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "video.mp4")
        writer = import_extra("imageio_ffmpeg", "video").write_frames(
            path, first.size, fps=FPS, quality=7, macro_block_size=2
        )
        with contextlib.closing(writer):
            writer.send(None)
            for frame in itertools.chain([first], frames):
                writer.send(frame.tobytes())
        file.write(path.read_bytes())
