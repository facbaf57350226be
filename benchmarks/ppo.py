"""PPO's steps a second of CPU time, against Stable-Baselines3's, SBX's and PFRL's on the same work.

A turn is one rollout of 8 environments and its update. On CartPole, that is 2,048 steps and 10 epochs in minibatches
of 64, with two hidden layers of 64 in the policy and in the critic. On Pong, it is 1,024 steps and 3 epochs in
minibatches of 256, with the Nature network.
"""

import time
from statistics import median

import numpy as np
import torch
from common import GAME, verdict
from contenders import HIDDEN, N_ENVS, mlp, pfrl_envs, sb3_envs
from torch import nn
from turns import ratios, spread

import backtrail as bt
from backtrail.base.errors import import_extra

# For each environment: the steps in a rollout, the epochs, the minibatch's size, and the target ratio.
WORK = {"CartPole-v1": (2048, 10, 64, 2.2), GAME: (1024, 3, 256, 2)}


def backtrail(env, steps, epochs, batch):
    """Like the other two, it returns a function that takes a turn and gives the number of updates so far."""
    settings = dict(update_interval=steps, epochs=epochs, minibatch_size=batch, clip_eps=0.2, device="cpu")
    turn = rollouts(agent := bt.agents.PPO(*bt.spaces_of(env), preset="paper", **settings), env, steps)
    return lambda: turn() or dict(agent.get_statistics())["n_updates"]


def rollouts(agent, env, steps):
    """A function that plays one rollout by PFRL's protocol. The environments go on from where they were."""
    envs = pfrl_envs(import_extra("pfrl", "bench"), bt.make_env(env, N_ENVS), "ppo")
    envs.reset()

    def turn():
        for _ in range(steps // N_ENVS):
            obs, reward, done, infos = envs.step(agent.batch_act(envs.obs))
            reset = np.array([info["needs_reset"] for info in infos])
            agent.batch_observe(obs, reward, done, reset)
            envs.reset(~(done | reset))

    return turn


def sb3(env, steps, epochs, batch, library="stable_baselines3"):
    settings = dict(n_steps=steps // N_ENVS, n_epochs=epochs, batch_size=batch, device="cpu")
    policy = "CnnPolicy" if env == GAME else "MlpPolicy"
    agent = import_extra(library, "bench").PPO(policy, sb3_envs(env != GAME), **settings)
    return lambda: agent.learn(steps, reset_num_timesteps=False)._n_updates * steps // batch  # it counts epochs


def sbx(env, *work):
    return sb3(env, *work, "sbx")


def pfrl(env, steps, epochs, batch):
    pfrl = import_extra("pfrl", "bench")
    softmax = pfrl.policies.SoftmaxCategoricalHead()
    if env == GAME:
        heads = nn.Sequential(nn.Linear(512, int(bt.spaces_of(env)[1].n)), softmax), nn.Linear(512, 1)
        model = nn.Sequential(pfrl.nn.LargeAtariCNN(), pfrl.nn.Branched(*heads))
    else:
        model = pfrl.nn.Branched(nn.Sequential(*mlp(), softmax), nn.Sequential(*mlp()[:-1], nn.Linear(HIDDEN, 1)))
    phi = (lambda x: np.asarray(x, np.float32) / 255) if env == GAME else (lambda x: x)
    settings = dict(update_interval=steps, epochs=epochs, minibatch_size=batch, max_grad_norm=0.5, phi=phi)
    agent = pfrl.agents.PPO(model, torch.optim.Adam(model.parameters(), 3e-4), **settings)
    turn = rollouts(agent, env, steps)
    return lambda: turn() or agent.n_updates


def linear_core(env, steps, epochs, batch, core="linear"):
    settings = dict(update_interval=steps, epochs=epochs, minibatch_size=batch, hidden_size=HIDDEN, core=core)
    turn = rollouts(agent := bt.agents.PPO(*bt.spaces_of(env), recurrent=True, **settings), env, steps)
    return lambda: turn() or dict(agent.get_statistics())["n_updates"]


def lstm(*work):
    return linear_core(*work, "lstm")


def sb3_contrib(env, steps, epochs, batch):
    """With one LSTM that the critic shares, as ours has."""
    policy = dict(lstm_hidden_size=HIDDEN, shared_lstm=True, enable_critic_lstm=False, net_arch=[HIDDEN])
    settings = dict(n_steps=steps // N_ENVS, n_epochs=epochs, batch_size=batch, policy_kwargs=policy, device="cpu")
    agent = import_extra("sb3_contrib", "bench").RecurrentPPO("MlpLstmPolicy", sb3_envs(True), **settings)
    return lambda: agent.learn(steps, reset_num_timesteps=False)._n_updates * steps // batch


def compare(ours, peers, env, work, short):
    steps, epochs, batch, target = work
    turns = {make.__name__: make(env, steps, epochs, batch) for make in (*ours, *peers)}
    rates = {name: [] for name in turns}
    for number in range(1, 7 if short else 12):
        for name, turn in turns.items():
            began, updates = time.process_time(), turn()
            rates[name] += [steps / (time.process_time() - began)] * (number > 1)  # the first warms up
            if updates != number * epochs * steps // batch:
                raise SystemExit(f"{name} made {updates} updates in {number} rollouts, which is other work.")
    print(f"  {env}: " + ", ".join(f"{name} {median(rates[name]):,.0f}" for name in rates) + " steps/s")
    for make in ours:
        found = ratios(rates[make.__name__], max((rates[peer.__name__] for peer in peers), key=median))
        met = verdict(median(found) >= target)
        print(f"    {make.__name__}: {spread(found)} the fastest peer; target {target}x {met}")


def main(short):
    torch.set_num_threads(1)
    compare([backtrail], [sb3, pfrl, sbx], "CartPole-v1", WORK["CartPole-v1"], short)
    if not short:
        compare([backtrail], [sb3, pfrl], GAME, WORK[GAME], short=True)


def recurrent(short):
    torch.set_num_threads(1)
    compare([linear_core, lstm], [sb3_contrib], "CartPole-v1", (1024, 4, 128, 8), short)
