"""Every agent and built-in part on a toy, for the tests of devices. Q-agents act at random, so runs are alike."""

import functools

import numpy as np
from gymnasium import spaces

import backtrail as bt
from backtrail.base.spaces import ColourStack
from tests.team_toys import MoveAndSpeak, Uneven
from tests.toys import SMALL, Corridor, Masked, Sampled, Target, train, weights

A = bt.agents
SCREEN = spaces.Box(0, 255, (2, 42, 42), np.uint8)
VECTOR, PUSH = spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,))
screen, vector = functools.partial(Sampled, SCREEN), functools.partial(Sampled, VECTOR)
grid = functools.partial(Sampled, spaces.Box(0, 1, (10, 10, 4), bool))
mixed = functools.partial(Sampled, spaces.Dict(seen=SCREEN, room=spaces.Discrete(4), speed=VECTOR))
pushed = functools.partial(Sampled, VECTOR, PUSH)


def steady_embedding(batch, values):
    """An auxiliary loss that asks for values, which are found in evaluation mode, and then runs the network."""
    later, network = values.online_at(1).embedding, values.networks.online
    _, embedding, _ = network(batch.observations(slice(batch.length)))
    return batch.mean((embedding - later).square().mean(-1))


Q = dict(SMALL, explorer="ConstantEpsilonGreedy(1)", target_update_interval=20)
RECURRENT = dict(Q, recurrent=True, core="lstm", sequence_length=3, burn_in=2)
TAPE = dict(recurrent=True, tape_length=32, minibatch_size=2)
TEAM = dict(Q, core="lstm", sequence_length=3, burn_in=2)
POLICY = dict(hidden_size=16, episodes_per_update=4)
ROLLOUTS = dict(hidden_size=16, update_interval=16)
CASES = {
    "dqn": (A.DQN, vector, Q),
    "double-masked": (A.DoubleDQN, Masked, dict(Q, advantage_learning=0.5, value_rescaling=True)),
    "prioritized": (A.DQN, vector, dict(Q, prioritized=True, priorities=dict(initial="acting"))),
    "rmsprop": (A.DQN, vector, dict(Q, optimization=dict(algorithm="rmsprop", max_grad_value=1.0, epsilon=0.01))),
    "sgd": (A.DQN, vector, dict(Q, optimization=dict(algorithm="sgd", weight_decay=0.1))),
    "resets": (A.DQN, vector, dict(Q, periodic=["ShrinkAndPerturb(40)"], reward="ClipReward()", soft_update_tau=0.5)),
    "nature": (A.DQN, screen, dict(Q, model="nature", replay_on_device=True)),
    "pooled": (A.DQN, screen, dict(Q, model="pooled", augment=["RandomShift(2)", "Intensity()"])),
    "colour": (A.DQN, functools.partial(Sampled, ColourStack(2, 36, 36)), dict(Q, replay_on_device=True)),
    "impala": (A.DQN, grid, dict(Q, model="impala")),
    "grid": (A.DQN, grid, Q),
    "mixed": (A.DQN, mixed, Q),
    "c51": (A.CategoricalDQN, vector, dict(Q, cvar=0.5)),
    "c51-bounded": (A.CategoricalDQN, vector, dict(Q, head="Categorical(11, -9, 9, 'kl')")),
    "rainbow": (A.Rainbow, vector, Q),
    "qr-lambda": (A.QRDQN, vector, dict(Q, target="QLambda()", n_step=3)),
    "iqn-munchausen": (A.IQN, Masked, dict(Q, target="Munchausen()")),
    "lstm": (A.RecurrentDQN, Masked, dict(RECURRENT, double=True, prioritized=True, auxiliary=[steady_embedding])),
    "gru-screen": (A.RecurrentDQN, screen, dict(RECURRENT, core="gru", augment=["RandomShift(2)"])),
    "tape": (A.DQN, Masked, Q | TAPE | dict(double=True, prioritized=True)),
    "eva-screen": (A.EVA, screen, Q),
    "eva-graph": (A.EVA, Corridor, dict(Q, planning=dict(min_repeats=0.0))),
    "eva-graph-lstm": (A.EVA, Corridor, dict(RECURRENT, planning=dict(min_repeats=0.0))),
    "eva-trajectories": (A.EVA, vector, dict(Q, planner="TrajectoryPlanner", planning=dict(interval=4))),
    "eva-fresh-lstm": (
        A.EVA,
        vector,
        dict(RECURRENT, planner="TrajectoryPlanner", planning=dict(interval=4, values="fresh")),
    ),
    "qmix": (A.QMIX, Uneven, dict(TEAM, recurrent=True)),
    "qmix-tape": (A.QMIX, Uneven, Q | TAPE),
    "vdn-shared": (A.QMIX, Uneven, dict(TEAM, recurrent=False, mixer="vdn", share_weights=True)),
    "maddpg": (A.MADDPG, MoveAndSpeak, dict(SMALL, model_others=True)),
    "maddpg-tape": (A.MADDPG, MoveAndSpeak, SMALL | TAPE),
    "reinforce": (A.REINFORCE, Masked, POLICY),
    "reinforce-lstm-box": (A.REINFORCE, pushed, dict(POLICY, recurrent=True, core="lstm")),
    "a2c": (A.A2C, Masked, ROLLOUTS),
    "ppo-box": (A.PPO, Target, dict(ROLLOUTS, epochs=2, separate_critic=True)),
    "ppo-lstm-screen": (A.PPO, screen, dict(ROLLOUTS, epochs=1, recurrent=True, core="lstm", sequence_length=3)),
    "ppo-tape": (A.PPO, Masked, dict(ROLLOUTS, epochs=2, recurrent=True)),
    "sac-tape": (A.SAC, Target, SMALL | TAPE),
    "sac": (A.SAC, Target, SMALL),
    "sac-discrete": (A.SAC, Masked, dict(SMALL, prioritized=True)),
    "td3-screen": (A.TD3, functools.partial(Sampled, SCREEN, PUSH), dict(SMALL, replay_on_device=True)),
}
# Whose update is a CUDA graph, and whose is replayed on a CPU.
CAPTURED = {case for case, (cls, _, given) in CASES.items() if cls is not A.REINFORCE and not given.get("recurrent")}
CAPTURED |= {case for case in CASES if case.endswith("tape")}
TRACED = CAPTURED - {"nature", "pooled", "colour", "mixed", "eva-screen", "td3-screen"}
CAPTURED |= {"ppo-lstm-screen"}  # its windows have no burn-in


def built(case, **more):
    """The agent, and what makes its environment."""
    cls, env, settings = CASES[case]
    optimization = {"cuda_graphs": True} | settings.get("optimization", {}) | more.pop("optimization", {})
    return cls(*bt.spaces_of(env), **{**settings, **more, "optimization": optimization}), env


def moved(agent, env, steps):
    """How training for so many steps changes the weights."""
    before = weights(agent).cpu()
    train(agent, env, steps, n_envs=2)
    return weights(agent).cpu() - before
