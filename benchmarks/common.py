"""What the benchmarks share."""

import json
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from turns import HERE

import backtrail as bt
from backtrail.base.machine import usable_cores
from backtrail.nn.device import CPU, has_native_bf16

GAME = "PongNoFrameskip-v4"
GAMES = (
    "Pong",
    "Breakout",
    "Boxing",
    "Seaquest",
    "SpaceInvaders",
    "Qbert",
    "MsPacman",
    "BattleZone",
)  # the last scrolls
TRAJECTORIES = dict(planner="TrajectoryPlanner")
BF16 = has_native_bf16(CPU)


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    name = found[1] if found else platform.processor()
    return f"{name}, {usable_cores()} cores, {'with' if BF16 else 'no'} native bf16, torch {torch.__version__}"


def in_own_process(script, *arguments):
    """The JSON that a script prints last. A process each keeps one contender's heap and threads from the next."""
    done = subprocess.run([sys.executable, HERE / script, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{script} {' '.join(map(str, arguments))} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def verdict(met):
    return "met" if met else "MISSED"


def atari_agent(cls, capacity, preset="light", **settings):
    return cls(*bt.spaces_of(GAME, colour=False), preset=preset, replay_capacity=capacity, device="cpu", **settings)


def fill_by_repeating(agent):
    """Fill replay with copies of what the agent has played so far. No game may have ended yet."""
    store = agent.replay.store
    played, (frames,) = store.extent, store.obs
    assert not store.wrapped and (store.newest // store.lanes == played // store.lanes - 1).all()
    agent.loop._value_open_rows()
    shift = (store.size // played + 1) * played
    store.newest += shift
    source = store.ids_of(np.arange(store.size)) % played  # each slot's row, had play gone on repeating itself
    arrays = [
        store.action,
        store.reward,
        store.raw_reward,
        store.terminal,
        store.terminated,
        store.has_action,
        store.age,
    ]
    arrays += [frames.back, *store.columns.values()]
    originals, screens = [array[:played].copy() for array in arrays], frames.pool.take(np.arange(played))
    memory = getattr(agent.loop.planner, "embeddings", None)
    for slots in np.array_split(np.arange(store.size), store.size // 5000):
        frames.pool.put(slots, screens[source[slots]])
        for array, original in zip(arrays, originals):
            array[slots] = original[source[slots]]
        if memory:  # no two real steps have the same embedding
            embeddings = memory.embeddings(slots)
            memory.write(slots, embeddings + 0.05 * torch.randn_like(embeddings))
    store.episode_start += shift
    store.steps += shift
    agent.replay.index.refresh()
