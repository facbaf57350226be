"""A new target: Expected SARSA (van Seijen et al. 2009), which values the ε-greedy policy that is really played.

The ledge pays most to one who never slips. An agent that takes random actions does better on the safe road.
"""

import dataclasses

import gymnasium
import torch

import backtrail as bt

STEPS, EPSILON = 1600, 0.4


@dataclasses.dataclass
class ExpectedSarsa(bt.parts.Target):
    epsilon: float

    def __call__(self, batch, values):
        returns, discount, bootstrap_index = batch.n_step_returns()
        there = values.target_at(bootstrap_index)
        legal = torch.ones_like(there.q) if there.legal is None else there.legal.float()
        policy = self.epsilon * legal / legal.sum(-1, keepdim=True).clamp(min=1)
        policy += (1 - self.epsilon) * torch.nn.functional.one_hot(there.greedy, legal.shape[-1])
        return bt.parts.Backup(returns, discount, there.distribution.under(policy))  # so it serves every head


class Ledge(gymnasium.Env):
    """Action 0 is the safe road, and pays 0.5. Action 1 leads to the ledge, where 0 pays 1 and 1 costs 5."""

    observation_space, action_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return self.place, {}

    def step(self, action):
        if self.place == 0 and action == 1:
            self.place = 1
            return self.place, 0.0, False, False, {}
        return self.place, ((0.5,), (1.0, -5.0))[self.place][action], True, False, {}


def make_env():
    return Ledge()


def make_agent(seed=0, changed=True):
    settings = dict(n_step=1, lr=3e-3, hidden_size=32, minibatch_size=32, replay_start_size=100, seed=seed)
    explorer, target = bt.explorers.ConstantEpsilonGreedy(EPSILON), ExpectedSarsa(EPSILON) if changed else None
    return bt.agents.DQN(*bt.spaces_of(Ledge), target=target, explorer=explorer, target_update_interval=80, **settings)


def score(agent):
    """The mean return of the ε-greedy policy."""
    bt.train(agent, make_env, STEPS, eval_interval=None, progress=False)
    return bt.evaluate(agent, make_env, 2000, explorer=agent.explorer, n_envs=100).mean


if __name__ == "__main__":
    print(f"Expected SARSA {score(make_agent()):.2f}, Q-learning {score(make_agent(changed=False)):.2f}")
