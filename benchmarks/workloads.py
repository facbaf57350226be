"""One run of Backtrail, of any version, that takes turns: python benchmarks/workloads.py WORK ENV STEPS TURNS"""

import sys

from turns import Clock

import backtrail as bt

LIGHT = {"preset": "light"}
# That preset with four times the updates. It is spelled out, since presets may change.
LEARNING_BOUND = LIGHT | dict(
    explorer=bt.explorers.LinearDecayEpsilonGreedy(1.0, 0.01, 20_000),
    model="pooled",
    lr=1.5e-3,
    dueling=True,
    prioritized=True,
    n_step=8,
    loss="squared",
    minibatch_size=64,
    update_interval=4,
    target_update_interval=1600,
    replay_start_size=2000,
)
NATURE = dict(model="nature", lr=1e-4, dueling=False, prioritized=False, n_step=1, minibatch_size=32)
# For each: the agent, its settings, and the step from which it is timed.
WORK = {
    "pooled": ("DQN", LEARNING_BOUND, 2160),
    "nature": ("DQN", LEARNING_BOUND | NATURE, 2080),
    "eva": ("EVA", LIGHT, 3200),
    "dqn": ("DQN", {}, 3200),
    "recurrent-dqn": ("RecurrentDQN", {}, 3200),
    "ppo": ("PPO", {}, 2048),
    "a2c": ("A2C", {}, 2000),
    "sac": ("SAC", {}, 1040),
    "td3": ("TD3", {}, 1040),
}

if __name__ == "__main__":
    work, env, steps, turns = sys.argv[1:]
    name, settings, first = WORK[work]
    agent = getattr(bt.agents, name)(
        *bt.spaces_of(env, **{"colour": work == "dqn"} if "NoFrameskip" in env else {}), device="cpu", **settings
    )
    clock = Clock(first, int(steps), int(turns))
    bt.train(agent, env, clock.last, eval_interval=None, hooks=[lambda envs, agent, t: clock.tick(t)], progress=False)
