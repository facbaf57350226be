"""ReDo (Sokar et al. 2023): a periodic task that gives dormant units new weights.

The network starts as long training can leave one, with hidden units that never fire and so get no gradient.
"""

import dataclasses

import gymnasium
import torch
from torch import nn

import backtrail as bt

STEPS = 1200


@dataclasses.dataclass
class Recycle(bt.parts.Part):
    interval: int
    threshold: float = 0.1

    @torch.no_grad()
    def __call__(self, learner, replay):
        incoming, relu, outgoing = learner.network.model
        (obs,) = replay.sample(64).observations(0)
        activity = relu(incoming(obs)).mean(0)
        dormant = activity <= self.threshold * activity.mean()
        fresh = self.context.rng.uniform(-1, 1, incoming.weight.shape) / incoming.in_features**0.5
        incoming.weight[dormant] = incoming.weight.new_tensor(fresh)[dormant]
        incoming.bias[dormant] = outgoing.weight[:, dormant] = 0  # so that the values do not jump
        if dormant.any():
            learner.optimizer.state.clear()


class Sign(gymnasium.Env):
    """One step. Naming the sign of the number shown pays 1."""

    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.np_random.choice([-1, 1], 1).astype("float32")
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == (self.shown[0] > 0)), True, False, {}


def make_env():
    return Sign()


def make_agent(seed=0, changed=True):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(1, 16), nn.ReLU(), nn.Linear(16, 2))
    nn.init.constant_(model[0].bias, -5)
    settings = dict(model=model, lr=1e-2, minibatch_size=32, replay_start_size=100, seed=seed)
    return bt.agents.DQN(*bt.spaces_of(make_env), periodic=[Recycle(interval=400)] if changed else [], **settings)


def score(agent):
    return bt.train(agent, make_env, STEPS, eval_episodes=100, progress=False).greedy.mean


if __name__ == "__main__":
    print(f"With recycling {score(make_agent())}, without {score(make_agent(changed=False))}. The best is 1.")
