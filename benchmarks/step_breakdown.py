"""Where the time of a step of Pong goes, with 100,000 steps in replay."""

import time
from collections import Counter

from common import GAME, atari_agent, fill_by_repeating
from workloads import LEARNING_BOUND

import backtrail as bt

WARM_UP, STEPS = 4160, 3200


def main(short):
    for preset in ("quick", "light"):
        break_down(f"DQN's {preset} preset", atari_agent(bt.agents.DQN, 100_000, preset))
    if not short:
        break_down("the small network, learning-bound", atari_agent(bt.agents.DQN, 100_000, **LEARNING_BOUND))


def break_down(name, agent):
    spent, inner, marks = Counter(), [0.0], []

    def charge(part, owner, *names):
        """Time spent in these methods goes to `part`, less what they spend in other timed methods."""
        for name in names:

            def timed(*arguments, method=getattr(owner, name), **keywords):  # noqa: B008
                inner.append(0.0)
                began = time.perf_counter()
                result = method(*arguments, **keywords)
                took = time.perf_counter() - began
                spent[part] += took - inner.pop()
                inner[-1] += took
                return result

            setattr(owner, name, timed)

    def instrument(envs, agent, t):
        if t == WARM_UP:
            fill_by_repeating(agent)
            replay = agent.replay
            charge("waiting for the emulator", envs, "send", "recv", "reset")
            charge("acting and storing", agent, "batch_act", "batch_observe")
            charge("learning", agent, "learn_ahead")
            charge("sampling and decoding", replay.index, "refresh", "sample", "update")
            charge("sampling and decoding", replay.store, "read", "read_trajectory")
            if agent.loop.planner:
                charge("planning", agent.loop.planner, "values", "on_update")
        if t in (WARM_UP, WARM_UP + STEPS):
            marks.append(time.perf_counter())

    bt.train(agent, GAME, WARM_UP + STEPS, eval_interval=None, hooks=[instrument], progress=False)
    total = marks[1] - marks[0]
    print(f"  {name}: {STEPS / total:,.0f} steps/s; the emulator runs beside learning")
    for part, seconds in [*spent.most_common(), ("the rest", total - spent.total())]:
        print(f"    {part}: {1e6 * seconds / STEPS:.0f} µs a step ({seconds / total:.0%})")
