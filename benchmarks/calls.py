"""The CPU time of the calls around training: acting on one observation, evaluating, loading, learning offline."""

import tempfile
import time
from statistics import median

import gymnasium
import torch

import backtrail as bt

WORK = {"DQN": "CartPole-v1", "RecurrentDQN": "CartPole-v1", "PPO": "CartPole-v1", "SAC": "Pendulum-v1"}


def milliseconds(function, number=1):
    times = []
    for _ in range(5):
        began = time.process_time()
        for _ in range(number):
            function()
        times.append(1000 * (time.process_time() - began) / number)
    return median(times)


def measure(name, env):
    agent, found = getattr(bt.agents, name)(*bt.spaces_of(env)), {}
    bt.train(agent, env, 1100, eval_interval=None, threads=1, progress=False)
    obs, _ = gymnasium.make(env).reset(seed=0)
    with agent.eval_mode():
        found["act and observe"] = milliseconds(lambda: (agent.act(obs), agent.observe(obs, 0.0, False, False)), 200)
    steps = sum(bt.evaluate(agent, env).lengths)
    found["evaluate, a step"] = milliseconds(lambda: bt.evaluate(agent, env)) / steps
    with tempfile.TemporaryDirectory() as folder:
        agent.save(folder)
        found["load"] = milliseconds(lambda: bt.load(folder))
    if hasattr(agent, "learn"):
        found["learn, an update"] = milliseconds(lambda: agent.learn(20)) / 20
    return found


def main(short):
    torch.set_num_threads(1)
    for name, env in WORK.items():
        print(f"  {name}: " + ", ".join(f"{call} {ms:.3g} ms" for call, ms in measure(name, env).items()), flush=True)
