"""Recurrent EVA looks for views that are new in the episode, where no history comes twice."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import backtrail as bt
from tests.toys import statistic, train, weights

QUICKLY = dict(recurrent=True, hidden_size=32, tape_length=128, replay_start_size=200, update_interval=4)


class Doors(gymnasium.Env):
    """Each room shows which of four actions opens its door, and any other leads back to the first room.

    The doors and the wallpaper are new in each episode. Only the last room pays, and chance never gets there.
    """

    observation_space, action_space = spaces.MultiDiscrete([4, 8, 200]), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.doors, self.wallpaper = self.np_random.integers(4, size=8), self.np_random.integers(200)
        self.room = self.steps = 0
        return self.view(), {}

    def step(self, action):
        self.room, self.steps = (self.room + 1) * (action == self.doors[self.room]), self.steps + 1
        return self.view(), float(self.room == 7), bool(self.room == 7), self.steps >= 12, {}

    def view(self):
        return np.array([self.doors[self.room], self.room, self.wallpaper])


def test_new_views_lead_to_the_reward_and_the_network_keeps_the_skill(seed):
    def trained(bonus, most_steps):
        def stop_once_skilled(envs, agent, t):
            if t % 512 == 0 and bt.evaluate(agent, Doors, 20).mean_without_planning >= 0.7:
                raise bt.StopTraining

        settings = dict(explorer="LinearDecayEpsilonGreedy(1.0, 0.02, 1000)", planning={"bonus": bonus}, **QUICKLY)
        agent = bt.agents.EVA(*bt.spaces_of(Doors), seed=seed, **settings)
        train(agent, Doors, most_steps, n_envs=8, step_hooks=stop_once_skilled)
        return agent

    seeking = trained(1.0, 8000)
    assert seeking.t < 8000 and statistic(seeking, "planning_repeats") < 0.4, "it is not the graph's doing"
    assert bt.evaluate(trained(0, seeking.t), Doors, 20).mean_without_planning <= 0.3


def test_a_view_is_new_until_its_episode_has_had_it_since_the_last_reward():
    agent = bt.agents.EVA(spaces.Discrete(3), spaces.Discrete(2), recurrent=True)
    steps = dict(actions=[0] * 5, rewards=[0, 0, 1, 0, 0], terminations=[False] * 5, truncations=[False] * 4 + [True])
    agent.replay.add_episodes([steps | {"observations": [0, 1, 0, 2, 1, 2]}] * 2)
    assert agent.replay.store.columns["is_new_view"][:12].tolist() == [1, 1, 0, 1, 1, 0] * 2


def test_resuming_changes_nothing(tmp_path):
    def make():
        return bt.agents.EVA(*bt.spaces_of(Doors), optimization={"lr_decay_steps": 600}, **QUICKLY)

    train(alone := make(), Doors, 600, n_envs=4)
    train(make(), Doors, 400, n_envs=4, outdir=tmp_path)
    train(resumed := make(), Doors, 600, n_envs=4, outdir=tmp_path, resume=True)
    assert statistic(alone, "planning_changed_action") > 0 and torch.equal(weights(alone), weights(resumed))
