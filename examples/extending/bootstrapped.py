"""Bootstrapped DQN (Osband et al. 2016): several heads learn from different steps, and one plays each episode.

Only 16 right moves in a row pay. Random actions manage that once in 65,536 episodes.
"""

import gymnasium
import numpy as np
import torch

import backtrail as bt

STEPS, HEADS, DEPTH = 4000, 10, 16


class Heads(bt.parts.Scalar):
    def layer(self, size, n_actions, dueling, noise):
        torch.nn.init.normal_(
            (linear := torch.nn.Linear(size, n_actions * HEADS, False)).weight
        )  # so that they disagree
        return torch.nn.Sequential(linear, torch.nn.Unflatten(-1, (n_actions, HEADS)))

    def distribution(self, output):
        return bt.parts.Distribution(output)  # each head is an atom, so greedy play goes by their mean

    def columns(self, step):
        return {"mask": self.context.rng.random((len(step.action), HEADS)) < 0.8}

    def batch_loss(self, batch, values, target):
        errors = bt.ops.select(values.online.output, values.actions_taken()) - target.atoms  # [T, B, HEADS]
        return (errors.square() * batch.column("mask")[: batch.length]).mean(-1), errors.abs().mean(-1)


def each_head_its_own(batch, values):
    returns, discount, bootstrap_index = batch.n_step_returns()
    best = values.target_at(bootstrap_index).distribution.atoms.amax(-2)
    return bt.parts.Backup(returns, discount, bt.parts.Distribution(best))


class OneHeadAnEpisode(bt.explorers.Explorer):
    heads = -1  # for each environment, and −1 until its episode has one

    def decide(self, t, decision, rng):
        self.heads = np.where(self.heads < 0, rng.integers(HEADS, size=len(decision.values)), self.heads)
        return decision.output[range(len(self.heads)), :, self.heads].argmax(-1).cpu().numpy()

    def reset(self, ended):
        self.heads = np.where(ended, -1, self.heads)


class Descent(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(DEPTH + 1), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.depth = 0
        return 0, {}

    def step(self, action):
        is_right = action == self.depth * 5 // 3 % 2
        self.depth += int(is_right)
        return self.depth, float(self.depth == DEPTH), self.depth == DEPTH or not is_right, False, {}


def make_env():
    return Descent()


def make_agent(seed=0, changed=True):
    table = bt.nn.Torso(torch.nn.Embedding.from_pretrained(torch.eye(DEPTH + 1)))
    settings = dict(
        model=table, lr=0.05, n_step=1, update_interval=8, replay_start_size=50, target_update_interval=40, seed=seed
    )
    parts = dict(head=Heads(), target=each_head_its_own, explorer=OneHeadAnEpisode())
    return bt.agents.DQN(
        *bt.spaces_of(Descent), **settings, **parts if changed else {"explorer": "ConstantEpsilonGreedy(0.1)"}
    )


def score(agent):
    return bt.train(agent, make_env, STEPS, eval_episodes=1, progress=False).greedy.mean


if __name__ == "__main__":
    print(f"Bootstrapped {score(make_agent()):.2f}, ε-greedy {score(make_agent(changed=False)):.2f}. The best is 1.")
