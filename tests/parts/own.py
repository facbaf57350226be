"""Parts as a user writes them."""

import torch
from torch import nn

import backtrail as bt


class RewardModel(nn.Module):
    def __init__(self, weight=1.0):
        super().__init__()
        self.weight = weight

    def setup(self, context):
        self.rng, self.layer = context.rng, nn.Linear(context.embedding_size, 1)

    def forward(self, batch, values):
        error = self.layer(values.online.embedding)[..., 0] - batch.reward[: batch.length] + self.rng.normal()
        return self.weight * batch.mean(error.square())


class Visits(bt.parts.Part):
    state_fields = ("count",)
    count = 0

    def __call__(self, step):
        self.count += len(step.reward)
        return step.reward + 1 / self.count


class Absolute(bt.parts.Scalar):
    def loss(self, output, action, target):
        error = (bt.ops.select(output, action) - target.mean()).abs()
        return error, error


class Halved(bt.parts.Target):
    def __call__(self, batch, values):
        returns, discount, index = batch.n_step_returns()
        return bt.parts.Backup(returns / 2, discount, values.target_at(index).q.amax(-1))


class Shrink(bt.parts.Part):
    interval = 20

    @torch.no_grad()
    def __call__(self, learner, replay):
        for weight in learner.network.parameters():
            weight *= self.context.rng.uniform(0.9, 1)


def newest(replay, count):
    return replay.starts()[-1:].repeat(count)


def age(step):
    return {"seen": step.obs}


def falling(t):
    return 1 / (100 + t)
