"""The CPU time that SAC needs to reach one score on HalfCheetah, with its defaults, beside SBX's with its own.

Each plays 5 greedy episodes every 10,000 steps, which are not timed. The process is held to one core.
A run that has not reached the score ends at `MOST_STEPS`, so its time is a lower bound.
"""

import os
import time

import gymnasium
import numpy as np
from common import verdict

import backtrail as bt
from backtrail.base.errors import import_extra

ENV, INTERVAL, MOST_STEPS, EPISODES, TARGET = "HalfCheetah-v5", 10_000, 130_000, 5, 3


def backtrail(seed, score):
    """Like `sbx`, it gives the steps and the seconds that were needed."""
    agent, began, waited = bt.agents.SAC(*bt.spaces_of(ENV), seed=seed), time.process_time(), []

    def evaluate(envs, agent, t):
        if t % INTERVAL == 0:
            paused = time.process_time()
            is_reached = bt.evaluate(agent, ENV, EPISODES).mean >= score
            waited.append(time.process_time() - paused)
            if is_reached:
                raise bt.StopTraining

    bt.train(agent, ENV, MOST_STEPS, step_hooks=evaluate, eval_interval=None, threads=1, progress=False)
    return len(waited) * INTERVAL, time.process_time() - began - sum(waited)


def sbx(seed, score):
    from stable_baselines3.common.evaluation import evaluate_policy

    agent, seconds = import_extra("sbx", "bench").SAC("MlpPolicy", ENV, seed=seed), 0
    while agent.num_timesteps < MOST_STEPS:
        began = time.process_time()
        agent.learn(INTERVAL, reset_num_timesteps=False)
        seconds += time.process_time() - began
        if evaluate_policy(agent, gymnasium.make(ENV), EPISODES, warn=False)[0] >= score:
            break
    return agent.num_timesteps, seconds


def main(short):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    score, ratios = 3000 if short else 6000, []
    for seed in range(2):
        (steps, seconds), (their_steps, their_seconds) = backtrail(seed, score), sbx(seed, score)
        ratios.append(their_seconds / seconds)
        ours, theirs = f"{steps:,} steps in {seconds:.0f} s", f"{their_steps:,} in {their_seconds:.0f} s"
        print(f"  seed {seed}, to {score:,}: {ours}; SBX {theirs}", flush=True)
    print(f"  {np.median(ratios):.2f}x; target {TARGET}x {verdict(np.median(ratios) >= TARGET)}")
