"""A core of your own: attention over the last steps, whose keys and values ride in the recurrent state.

The agent must name the symbol that it saw three steps ago.
"""

import gymnasium
import torch
from torch import nn

import backtrail as bt

STEPS, SYMBOLS, DELAY = 5000, 3, 3


class Attention(nn.Module):
    def __init__(self, size, span=6):
        super().__init__()
        self.span, self.state_size = span, span * size
        self.query, self.age_bias = nn.Linear(size, size), nn.Parameter(torch.zeros(span))
        self.age_values = nn.Parameter(torch.randn(span, size))

    def forward(self, features, state):
        """From features [T, B, size] and a state [B, S] to outputs [T, B, size] and the next state."""
        steps = torch.cat([state.unflatten(1, (self.span, -1)).transpose(0, 1), features])
        recent = steps[1:].unfold(0, self.span, 1).transpose(2, 3)  # [T, B, span, size]
        scores = (recent * self.query(features).unsqueeze(2)).mean(3) + self.age_bias
        output = (scores.softmax(2).unsqueeze(3) * recent * self.age_values).sum(2)
        return output, steps[-self.span :].transpose(0, 1).flatten(1)


class Recall(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(SYMBOLS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = [int(self.np_random.integers(SYMBOLS))]
        return self.seen[-1], {}

    def step(self, action):
        reward = 0.1 * (len(self.seen) > DELAY and action == self.seen[-1 - DELAY])
        self.seen.append(int(self.np_random.integers(SYMBOLS)))
        return self.seen[-1], reward, len(self.seen) > DELAY + 10, False, {}


def make_env():
    return Recall()


def make_agent(seed=0, changed=True):
    settings = dict(
        hidden_size=32, gamma=0.3, lr=0.01, explorer="ConstantEpsilonGreedy(1)", update_interval=16, seed=seed
    )
    settings["optimization"] = {"lr_decay_steps": STEPS}
    memory = dict(recurrent=True, core=Attention, tape_length=256, replay_start_size=400) if changed else {}
    return bt.agents.DQN(*bt.spaces_of(Recall), **settings, **memory)


def score(agent):
    return bt.train(agent, make_env, STEPS, eval_episodes=50, progress=False).greedy.mean


if __name__ == "__main__":
    print(f"With attention {score(make_agent()):.2f}, without {score(make_agent(changed=False)):.2f}. The best is 1.")
