"""What a small loss, head or target of the user's own costs on vectors, in CPU time against the agent without it."""

import time
from statistics import median

import torch
from common import verdict
from turns import ratios, spread

import backtrail as bt

TARGET = 1.2


def conservative(batch, values):
    q = values.online.q
    return 0.1 * batch.mean(q.logsumexp(-1) - bt.ops.select(q, batch.action[: batch.length]))


def softmax_target(batch, values):
    returns, discount, rows = batch.n_step_returns()
    later = values.target_at(rows)
    return bt.parts.Backup(returns, discount, later.distribution.under(later.q.softmax(-1)))


class Absolute(bt.parts.Scalar):
    def loss(self, output, action, target):
        error = (bt.ops.select(output, action) - target.mean()).abs()
        return error, error


def small_outputs(batch, values):
    return 1e-3 * batch.mean(values.output.square().sum(-1))


def agreement(batch, values):
    return 0.1 * batch.mean((values.q[0] - values.q[1]).square())


# For each agent: its environment, the steps in a turn, and its variants.
WORK = {
    "DQN": ("CartPole-v1", 1200, dict(auxiliary=[conservative], head=Absolute(), target=softmax_target)),
    "PPO": ("CartPole-v1", 4096, dict(auxiliary=[small_outputs])),
    "SAC": ("Pendulum-v1", 100, dict(auxiliary=[agreement])),
}


def seconds(agent, env, steps):
    began = time.process_time()
    bt.train(agent, env, steps, eval_interval=None, threads=1, progress=False)
    return time.process_time() - began


def main(short):
    torch.set_num_threads(1)
    for name, (env, steps, parts) in WORK.items():
        variants = {"plain": {}} | {kind: {kind: part} for kind, part in parts.items()}
        agents = {kind: getattr(bt.agents, name)(*bt.spaces_of(env), **given) for kind, given in variants.items()}
        for agent in agents.values():
            seconds(agent, env, 1100)
        turns = [[seconds(agent, env, steps) for agent in agents.values()] for _ in range(5 if short else 11)]
        plain, *others = zip(*turns)
        for kind, times in zip(parts, others):
            found = ratios(times, plain)
            print(f"  {name} with its own {kind}: {spread(found)}; target {TARGET}x {verdict(median(found) <= TARGET)}")
