"""One library on one workload, in this process: python benchmarks/contenders.py LIBRARY WORK DEVICE STEPS TURNS

All get the same emulator, network, batch, update rate and loss, and each runs in its own training loop.
The clock runs over STEPS steps in each turn, once learning is under way.
"""

import sys
import tempfile

import gymnasium
import numpy as np
import torch
from torch import nn
from turns import Clock

import backtrail as bt
from backtrail.base.errors import import_extra

N_ENVS, BATCH, UPDATE_INTERVAL, TARGET_INTERVAL, CAPACITY, WINDOW = 8, 32, 4, 10_000, 100_000, 10
LR, EPSILON, HIDDEN, N_ATOMS = 1e-4, 0.1, 64, 51
PLAIN_ADAM = {"algorithm": "adam", "weight_decay": 0.0, "final_lr_ratio": 1.0}
GAME = "PongNoFrameskip-v4"
# PFRL's recurrent DQN starts only once replay has as many finished episodes as a batch has windows. So in that
# workload every library's games are truncated after this many steps, until the clock starts.
SHORT_GAME = 100


def learning_start(work):
    return 4 * N_ENVS * SHORT_GAME if work == "recurrent" else 1000


def backtrail(work, device, clock):
    env = "CartPole-v1" if work == "cartpole" else GAME
    settings = dict(
        lr=LR,
        explorer=bt.explorers.ConstantEpsilonGreedy(EPSILON),
        minibatch_size=BATCH,
        update_interval=UPDATE_INTERVAL,
        target_update_interval=TARGET_INTERVAL,
        replay_capacity=CAPACITY,
        replay_start_size=learning_start(work),
        n_step=1,
        dueling=False,
        prioritized=False,
        loss="huber",
        optimization=PLAIN_ADAM,
        device=device,
        model=mlp() if work == "cartpole" else "nature",
    )
    if work != "cartpole":
        settings["preset"] = "light"  # which adds nothing to those
    if work == "recurrent":
        recurrence = bt.Recurrence(previous_inputs=False, skip=False, hidden_layer=False)
        settings |= dict(
            recurrent=True, core="lstm", sequence_length=WINDOW, burn_in=0, value_rescaling=False, recurrence=recurrence
        )
    cls = getattr(bt.agents, {"rainbow": "Rainbow", "iqn": "IQN"}.get(work, "DQN"))
    if cls is not bt.agents.DQN:  # the published recipes, with the same schedule as the rest
        kept = ("lr", "minibatch_size", "update_interval", "replay_capacity", "replay_start_size", "device")
        settings = {name: settings[name] for name in kept + ("explorer",) * (work == "iqn")} | {"preset": "paper"}
    if device == "cuda":
        settings["optimization"] = PLAIN_ADAM | {"cuda_graphs": True}
    agent = cls(*bt.spaces_of(env), **settings)
    hooks = [lambda envs, agent, t: clock.tick(t)]
    bt.train(agent, env, clock.last, n_envs=N_ENVS, eval_interval=None, hooks=hooks, progress=False)
    return dict(agent.get_statistics())["n_updates"]


def mlp():
    return nn.Sequential(nn.Linear(4, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 2))


def pfrl_rainbow(pfrl, n_actions):
    """Like Backtrail's, it has one hidden layer of 512 for both the value and the advantages."""

    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("support", torch.linspace(-10, 10, N_ATOMS))

        def forward(self, x):
            value, advantage = x.unflatten(-1, (-1, N_ATOMS)).split([1, n_actions], 1)
            probs = (value + advantage - advantage.mean(1, keepdim=True)).softmax(-1)
            return pfrl.action_value.DistributionalDiscreteActionValue(probs, self.support)

    layers = nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, (1 + n_actions) * N_ATOMS)
    model = nn.Sequential(*convolutions(), *layers, Head())
    pfrl.nn.to_factorized_noisy(model, sigma_scale=0.5)
    return model


def pfrl_iqn(pfrl, n_actions):
    phi = nn.Sequential(pfrl.agents.iqn.CosineBasisLinear(64, 3136), nn.ReLU())
    f = nn.Sequential(nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, n_actions))
    return pfrl.agents.iqn.ImplicitQuantileQFunction(convolutions(), phi, f)


def convolutions():
    first, second, third = nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3, 1)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third, nn.ReLU(), nn.Flatten())


def pfrl_envs(pfrl, envs, work):
    class OldApi(pfrl.env.VectorEnv):
        num_envs, steps = N_ENVS, 0

        def reset(self, mask=None):
            if mask is None or not all(mask):
                self.obs = list(envs.reset(options=None if mask is None else {"reset_mask": ~np.array(mask)})[0])
            return self.obs

        def step(self, actions):
            obs, reward, terminated, truncated, _ = envs.step(np.array(actions))
            self.obs, self.steps = list(obs), self.steps + 1
            if work == "recurrent" and self.steps % SHORT_GAME == 0 and self.steps * N_ENVS <= learning_start(work):
                truncated[:] = True
            return self.obs, reward, terminated, [{"needs_reset": flag} for flag in truncated]

        def seed(self, seeds):
            envs.reset(seed=seeds)

        def close(self):
            envs.close()

    return OldApi()


def pfrl(work, device, clock):
    pfrl = import_extra("pfrl", "bench")
    envs = bt.make_env("CartPole-v1" if work == "cartpole" else GAME, N_ENVS)
    n_actions, head = int(envs.single_action_space.n), pfrl.q_functions.DiscreteActionValueHead()
    cls, replay, more = pfrl.agents.DQN, pfrl.replay_buffers.ReplayBuffer(CAPACITY), {}
    explorer = pfrl.explorers.ConstantEpsilonGreedy(EPSILON, lambda: np.random.randint(n_actions))
    if work == "cartpole":
        model = nn.Sequential(*mlp(), head)
    elif work == "nature":
        model = nn.Sequential(pfrl.nn.LargeAtariCNN(), nn.Linear(512, n_actions), head)
    elif work == "rainbow":
        cls, explorer, model = pfrl.agents.CategoricalDoubleDQN, pfrl.explorers.Greedy(), pfrl_rainbow(pfrl, n_actions)
        replay = pfrl.replay_buffers.PrioritizedReplayBuffer(CAPACITY, alpha=0.5, num_steps=3)
    elif work == "iqn":
        cls, model = pfrl.agents.IQN, pfrl_iqn(pfrl, n_actions)
    else:
        model = pfrl.nn.RecurrentSequential(pfrl.nn.LargeAtariCNN(), nn.LSTM(512, 512), nn.Linear(512, n_actions), head)
        replay, more = (
            pfrl.replay_buffers.EpisodicReplayBuffer(CAPACITY),
            dict(recurrent=True, episodic_update_len=WINDOW),
        )
    agent = cls(
        model,
        torch.optim.Adam(model.parameters(), LR),
        replay,
        0.99,
        explorer,
        gpu=0 if device == "cuda" else None,
        replay_start_size=learning_start(work),
        minibatch_size=BATCH,
        update_interval=UPDATE_INTERVAL,
        target_update_interval=TARGET_INTERVAL,
        max_grad_norm=10 if cls is pfrl.agents.DQN else None,
        phi=(lambda x: x) if work == "cartpole" else (lambda x: np.asarray(x, dtype=np.float32) / 255),
        **more,
    )
    with tempfile.TemporaryDirectory() as outdir:
        hooks = [lambda env, agent, t: clock.tick(t)]
        pfrl.experiments.train_agent_batch(agent, pfrl_envs(pfrl, envs, work), clock.last, outdir, step_hooks=hooks)
    return agent.optim_t


def sb3_envs(small):
    vec_env = import_extra("stable_baselines3.common.vec_env", "bench")

    class Emulator(vec_env.VecEnv):
        def __init__(self):
            self.envs = bt.make_env(GAME, N_ENVS)
            super().__init__(N_ENVS, self.envs.single_observation_space, self.envs.single_action_space)

        def reset(self):
            return self.envs.reset()[0]

        def step_async(self, actions):
            self.envs.send(actions)

        def step_wait(self):
            obs, reward, terminated, truncated, _ = self.envs.recv()
            ended = terminated | truncated
            infos = [{"terminal_observation": row} if flag else {} for row, flag in zip(obs, ended)]
            return self.envs.reset(options={"reset_mask": ended})[0], reward, ended, infos

        def get_attr(self, name, indices=None):
            return [None] * N_ENVS

        def close(self):
            self.envs.close()

        set_attr = env_method = env_is_wrapped = get_attr

    return vec_env.DummyVecEnv([lambda: gymnasium.make("CartPole-v1")] * N_ENVS) if small else Emulator()


def sb3(work, device, clock, library="stable_baselines3"):
    sb3, small = import_extra(library, "bench"), work == "cartpole"
    agent = sb3.DQN(
        "MlpPolicy" if small else "CnnPolicy",
        sb3_envs(small),
        learning_rate=LR,
        buffer_size=CAPACITY,
        learning_starts=learning_start(work),
        batch_size=BATCH,
        train_freq=1,
        gradient_steps=N_ENVS // UPDATE_INTERVAL,
        target_update_interval=TARGET_INTERVAL,
        exploration_initial_eps=EPSILON,
        exploration_final_eps=EPSILON,
        policy_kwargs={"net_arch": [HIDDEN, HIDDEN]} if small else None,
        device=device,
    )
    agent.learn(clock.last, callback=lambda *_: clock.tick(agent.num_timesteps) or True)
    return agent._n_updates


def sbx(work, device, clock):
    return sb3(work, device, clock, "sbx")


if __name__ == "__main__":
    library, work, device, steps, turns = sys.argv[1:]
    clock = Clock(learning_start(work) + (16 if work in ("recurrent", "iqn") else 48), int(steps), int(turns))
    updates = {"backtrail": backtrail, "pfrl": pfrl, "sb3": sb3, "sbx": sbx}[library](work, device, clock)
    expected = (clock.last - learning_start(work)) // UPDATE_INTERVAL
    if abs(updates - expected) > 4:
        sys.exit(f"{library} made {updates} updates where the workload has {expected}.")
