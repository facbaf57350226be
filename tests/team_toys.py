"""Tiny PettingZoo environments whose right answers are known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

SMALL = dict(hidden_size=16, minibatch_size=8, replay_start_size=16, replay_capacity=2000, update_interval=8)


class Toy(ParallelEnv):
    """Subclasses say what agents see, what their actions pay, and who leaves when."""

    possible_agents = ("a", "b")
    length, truncates = 1, False
    observations = dict.fromkeys("abc", spaces.Box(-9, 9, (1,)))
    actions = dict.fromkeys("abc", spaces.Discrete(2))

    def observation_space(self, agent):
        return self.observations[agent]

    def action_space(self, agent):
        return self.actions[agent]

    def see(self, agent):
        return np.zeros(self.observations[agent].shape, np.float32)

    def info(self, agent):
        return {}

    def leaves(self, agent):
        """Whether it is terminated, and whether it is truncated."""
        return self.count == self.length and not self.truncates, self.count == self.length and self.truncates

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.agents, self.count, self.cue = list(self.possible_agents), 0, int(self.rng.integers(2))
        return {name: self.see(name) for name in self.agents}, {name: self.info(name) for name in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self.actions[name].contains(action) for name, action in actions.items()), actions
        rewards, acted = self.pay(actions), self.agents
        self.count += 1
        terminated, truncated = ({name: self.leaves(name)[kind] for name in acted} for kind in (0, 1))
        self.agents = [name for name in acted if not (terminated[name] or truncated[name])]
        obs, infos = ({name: look(name) for name in acted} for look in (self.see, self.info))
        return obs, rewards, terminated, truncated, infos


class TwoStep(Toy):
    """The QMIX paper's game. The first action of `a` picks a matrix: all 7, or [[0, 1], [1, 8]]."""

    length, observations = 2, dict.fromkeys("ab", spaces.Discrete(3))

    def see(self, agent):
        return self.room if self.count else 0

    def state(self):
        return np.eye(3, dtype=np.float32)[self.see("a")]

    def pay(self, actions):
        if self.count == 0:
            self.room = 1 + actions["a"]
        total = 0 if self.count == 0 else 7 if self.room == 1 else [[0, 1], [1, 8]][actions["a"]][actions["b"]]
        return dict.fromkeys("ab", total / 2)


class Recall(Toy):
    """Both see a cue on the first step only. Three steps later, each is paid ±1 for naming it."""

    length, observations = 4, dict.fromkeys("ab", spaces.Box(-9, 9, (2,)))

    def see(self, agent):
        return np.array([(2 * self.cue - 1) * (self.count == 0), self.count == 3], np.float32)

    def pay(self, actions):
        return {name: (self.count == 3) * (1.0 if action == self.cue else -1.0) for name, action in actions.items()}


class Peek(Toy):
    """Only `a` sees the cue, and `b` is paid ±1 for naming it."""

    possible_agents = ("a", "b", "c")

    def see(self, agent):
        return np.array([2 * self.cue - 1 if agent == "a" else 0], np.float32)

    def pay(self, actions):
        return {"a": 0.0, "b": 1.0 if actions["b"] == self.cue else -1.0, "c": 0.0}


class Steady(Toy):
    """Each agent gets 1 a step, and the episode is truncated after 5."""

    length, truncates = 5, True

    def pay(self, actions):
        return dict.fromkeys(actions, 1.0)


class Leaving(Steady):
    """`a` is terminated after one step and `b` truncated after one. `c` is terminated after three."""

    possible_agents = ("a", "b", "c")

    def see(self, agent):
        return np.array([self.count * (agent == "c")], np.float32)

    def leaves(self, agent):
        return agent == "a" or self.count == 3, agent == "b"


class Uneven(Toy):
    """Observations of 3 and 11 numbers, and 3 and 5 actions of which two are legal. `a` leaves first."""

    observations = {  # noqa: RUF012
        "a": spaces.Box(-9, 9, (3,)),
        "b": spaces.Dict({"observation": spaces.Box(-9, 9, (11,)), "action_mask": spaces.MultiBinary(5)}),
    }
    actions = {"a": spaces.Discrete(3, start=4), "b": spaces.Discrete(5)}  # noqa: RUF012

    def mask(self, agent):
        size = self.actions[agent].n
        return np.roll(np.arange(size) < 2, self.count + self.cue).astype(np.int8) * (agent in self.agents)

    def see(self, agent):
        values = self.rng.uniform(-1, 1, 3 if agent == "a" else 11).astype(np.float32)
        return values if agent == "a" else {"observation": values, "action_mask": self.mask("b")}

    def info(self, agent):
        return {"action_mask": self.mask("a")} if agent == "a" else {}

    def leaves(self, agent):
        return self.count == (2 if agent == "a" else 4 + self.cue), False

    def pay(self, actions):
        assert all(self.mask(name)[action - self.actions[name].start] for name, action in actions.items()), "illegal"
        return {name: float(action) for name, action in actions.items()}


class MoveAndSpeak(Toy):
    """Rivals. `a` wants to move to 3 and say 2, and `b` wants −1. Each pays what the other wins."""

    actions = {  # noqa: RUF012
        "a": spaces.Dict({"move": spaces.Box(0, 4, (1,)), "speak": spaces.Discrete(3)}),
        "b": spaces.Box(-2, 2, (1,)),
    }

    def pay(self, actions):
        won = (actions["a"]["speak"] == 2) - (actions["a"]["move"][0] - 3) ** 2 + (actions["b"][0] + 1) ** 2
        return {"a": float(won), "b": -float(won)}
