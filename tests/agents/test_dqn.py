import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import backtrail as bt
from backtrail.base.spaces import marked
from backtrail.nn.torsos import pixel_inputs
from tests.marks import thorough
from tests.toys import SMALL, VECTOR, Counter, Cue, Fork, Sampled, statistic, train, weights

SWITCHES = dict(double=True, dueling=True, n_step=3, prioritized=True, recurrent=True, memory_weight=0.4)
OFF = dict(double=False, dueling=False, n_step=1, prioritized=False, recurrent=False, memory_weight=0)
COMBINATIONS = [thorough(on) if n in (3, 4) else on for n in range(7) for on in itertools.combinations(SWITCHES, n)]


@pytest.mark.parametrize("on", COMBINATIONS, ids="+".join)
def test_every_combination_of_switches_learns(on, seed):
    """The reward comes just after the n-step return from the fork ends. Without a bootstrap, the values there are 0."""
    settings = {**SMALL, **OFF, **{name: SWITCHES[name] for name in on}}
    settings |= dict(hidden_size=32, minibatch_size=32, update_interval=8, target_update_interval=32, gamma=0.9)
    settings |= dict(sequence_length=4, burn_in=0, lr=0.02, optimization=dict(final_lr_ratio=0.02, lr_decay_steps=640))
    settings |= dict(planning={"imitate": 0})  # which trades exact values for the right actions
    agent = bt.agents.DQN(*bt.spaces_of(Fork), seed=seed, **settings)
    train(agent, lambda: Fork(delay=agent.n_step), 640)
    expected = 0.9**agent.n_step * np.array([[1, -1], [-1, 1]])
    for planned in (False, True):
        assert agent.q_values([[-1, 0, 0, 0], [1, 0, 0, 0]], planned=planned) == pytest.approx(expected, abs=0.3)


def test_with_default_settings_only_the_recurrent_agent_remembers_a_cue(seed):
    scores = []
    for cls in (bt.agents.RecurrentDQN, bt.agents.DoubleDQN):
        train(agent := cls(*bt.spaces_of(Cue), seed=seed), Cue, 10_000 if cls is bt.agents.RecurrentDQN else 2000)
        scores.append(bt.evaluate(agent, Cue, 100).mean)
    assert scores[0] == 1 and scores[1] < 0.3


def test_with_default_settings_double_dqn_balances_cartpole(seed):
    agent = bt.agents.DoubleDQN(*bt.spaces_of("CartPole-v1"), seed=seed)
    assert bt.train(agent, "CartPole-v1", progress=False, target_score=475, eval_interval=4000).greedy.mean >= 475


@pytest.mark.parametrize("settings", [{}, dict(recurrent=True, value_rescaling=True, tape_length=32)], ids=str)
def test_a_time_limit_is_not_an_ending(settings, seed):
    class OneState(Counter):
        action_space = spaces.Discrete(1)

        def observation(self):
            return np.ones(1, np.float32)

    def env():
        return OneState(5, truncates=True)

    agent = bt.agents.DQN(
        *bt.spaces_of(env), gamma=0.9, lr=0.01, target_update_interval=40, seed=seed, **SMALL, **settings
    )
    train(agent, env, 2000)
    assert agent.q_values([[1.0]]) == pytest.approx(10, abs=0.5)


def test_an_episodes_last_step_leads_to_its_true_last_observation():
    class Frames(Counter):
        observation_space = spaces.Box(0, 255, (8, 8), np.uint8)

        def observation(self):
            return np.full((8, 8), self.count + 1, np.uint8)

    def env():
        return Frames(3, truncates=True)

    agent = bt.agents.DQN(*bt.spaces_of(env, frame_stack=4))
    train(agent, env, 60, n_envs=2, frame_stack=4)
    store = agent.replay.store
    slots = np.flatnonzero(store.has_action)
    pairs = {tuple(store.read(np.array([slot, slot + 2]))[0][:, -1, 0, 0] - 1) for slot in slots}
    assert store.obs[0].stacked and pairs == {(0, 1), (1, 2), (2, 3)}


def test_an_observation_that_jumps_after_an_evaluation_starts_a_new_episode():
    agent = bt.agents.RecurrentDQN(VECTOR, spaces.Discrete(2))
    agent.act([0.0])
    agent.observe([1.0], 1, False, False)
    with agent.eval_mode():
        agent.act([4.0])
    agent.act([7.0])
    assert agent.replay.store.age[:3].tolist() == [0, 1, 0] and not agent.loop.actor.state.any()


@pytest.mark.parametrize("cls", [bt.agents.RecurrentDQN, bt.agents.REINFORCE])
def test_an_endless_episode_is_learned_from_in_flat_memory(cls):
    small = (
        dict(SMALL, replay_capacity=200, update_interval=40)
        if cls is bt.agents.RecurrentDQN
        else dict(max_rollout_steps=50, episodes_per_update=2)
    )
    agent, used = cls(VECTOR, spaces.Discrete(2), **{"recurrent": True, "hidden_size": 8, **small}), {}

    def measure(envs, agent, t):
        if t == 1000:
            tracemalloc.start()
        if t in (1500, 3000):
            used[t] = tracemalloc.get_traced_memory()[0]

    train(agent, lambda: Counter(-1), 3000, n_envs=2, hooks=[measure])
    tracemalloc.stop()
    assert statistic(agent, "n_updates") > 10 and used[3000] - used[1500] < 50_000


@pytest.mark.parametrize(("burn_in", "length"), list(itertools.product([0, 2], [1, 3, 20])))
def test_episodes_of_any_length_train(burn_in, length):
    agent = bt.agents.RecurrentDQN(VECTOR, spaces.Discrete(2), burn_in=burn_in, sequence_length=4, **SMALL)
    train(agent, lambda: Counter(length), 60, n_envs=2)
    assert statistic(agent, "n_updates") > 5 and np.isfinite(statistic(agent, "average_loss"))


def test_recurrent_state_leaks_neither_between_episodes_nor_into_training():
    agent = bt.agents.EVA(VECTOR, spaces.Discrete(2), recurrent=True, **SMALL)
    train(agent, lambda: Counter(7), 40, n_envs=1)
    before, sequences = agent.q_values([[5.0]]), []
    with agent.eval_mode():
        for _ in range(3):
            sequences.append([])
            for step in range(4):
                sequences[-1].append(agent.q_values([[1.0]]).tolist())
                agent.act([1.0], action_mask=[1, 0])
                agent.observe([1.0], 0, step == 3, False)
    assert sequences[0] == sequences[1] == sequences[2] and sequences[0][0] != sequences[0][1]
    assert np.array_equal(agent.q_values([[5.0]]), before) and agent.t == 40 and agent.training


@pytest.mark.parametrize("n_envs", [1, 3])
def test_the_target_network_is_synced_on_time_with_its_buffers(n_envs):
    model = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    agent = bt.agents.DQN(VECTOR, spaces.Discrete(2), model=model, target_update_interval=7, **SMALL)
    train(agent, Counter, 840, n_envs=n_envs)
    assert statistic(agent, "n_target_updates") == 120
    assert model[1].num_batches_tracked == statistic(agent, "n_updates") > 200  # acting leaves the statistics alone
    assert agent.target_model[1].num_batches_tracked == model[1].num_batches_tracked - 1
    agent.sync_target_network()
    assert torch.equal(agent.target_model[1].running_mean, model[1].running_mean)


def test_a_soft_update_moves_the_target_part_of_the_way():
    agent = bt.agents.DQN(VECTOR, spaces.Discrete(2), soft_update_tau=0.25)
    agent.model.head.bias.data += 4
    agent.sync_target_network()
    assert agent.target_model.head.bias.tolist() == [1, 1, 1]


def test_clipping_and_lost_lives_reach_replay_but_not_the_score():
    class Lives(Counter):
        def reset(self, **keywords):
            return super().reset(**keywords)[0], {"lives": 3}

        def step(self, action):
            obs, _, over, *_ = super().step(action)
            return obs, 10.0 * (self.count % 2), over, False, {"lives": 3 - self.count // 2}

    agent, episodes = bt.agents.DQN(VECTOR, spaces.Discrete(2), clip_rewards=True, life_loss_terminal=True), []
    hook = type("Collect", (bt.Hook,), {"on_episode": lambda self, agent, episode: episodes.append(episode)})()
    train(agent, lambda: Lives(6), 6, n_envs=1, hooks=[hook])
    store = agent.replay.store
    assert episodes == [bt.Episode(6, 30, 6, {})] and bt.evaluate(agent, lambda: Lives(6), 2).returns == [30, 30]
    assert store.reward[:6].tolist() == [1, 0] * 3 and store.terminal[:6].tolist() == [False, True] * 3


def test_learning_ahead_changes_nothing():
    results = []
    for ahead in (False, True):
        agent, envs = bt.agents.EVA(*bt.spaces_of(Cue), prioritized=True, **SMALL), bt.make_env(Cue, 3)
        obs, _ = envs.reset()
        for _ in range(40):
            envs.send(agent.batch_act(obs))
            if ahead:
                agent.learn_ahead()
            obs, reward, terminated, truncated, _ = envs.recv()
            agent.batch_observe(obs, reward, terminated, truncated)
            obs, _ = envs.reset(options={"reset_mask": terminated | truncated})
        results.append(weights(agent))
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("model", "side"), [("small", 42), ("pooled", 42), ("pooled84", 84), ("nature", 84), ("impala", 84)]
)
def test_each_model_trains_on_screens_at_its_own_size(model, side):
    def env():
        return Sampled(spaces.Box(0, 255, (4, 84, 84), np.uint8))

    agent = bt.agents.EVA(*bt.spaces_of(env), model=model, **dict(SMALL, minibatch_size=2))
    train(agent, env, 24, n_envs=2)
    assert agent.replay.store.obs[0].shape == (4, side, side) and np.isfinite(statistic(agent, "average_loss"))


def test_the_background_is_measured_once_and_saved_with_the_weights(tmp_path):
    class Screen(Counter):
        observation_space = spaces.Box(0, 255, (1, 42, 42), np.uint8)

        def observation(self):
            return np.full((1, 42, 42), self.reward, np.uint8)

    train(
        agent := bt.agents.DQN(*bt.spaces_of(Screen), **SMALL), lambda: Screen(reward=80), 40, n_envs=1, outdir=tmp_path
    )
    train(agent := bt.load(tmp_path), lambda: Screen(reward=9), 40, n_envs=1)
    assert statistic(agent, "n_updates") > 10
    for network in (agent.model, agent.target_model):
        assert pixel_inputs(network)[0].background[0].unique().tolist() == [80]


def screens(count, ball):
    frames = torch.full((count, 2, 42, 42), 90, dtype=torch.uint8)
    frames[range(count), :, torch.arange(count) % 42, torch.arange(count) // 42] = ball
    return frames


@pytest.mark.parametrize("blanks", [20, 50, 80])
def test_a_blank_frame_is_read_as_the_background_where_frames_flicker(blanks, tmp_path):
    agent = bt.agents.DQN(spaces.Box(0, 255, (2, 42, 42), np.uint8), spaces.Discrete(2), frame_stack=1, model="small")
    frames = screens(100, ball=255)
    frames[:blanks, 0] = frames[-blanks:, 1] = 0
    agent.model.torso.encoders[0][0].calibrate(frames.float())
    agent.save(tmp_path)
    encoder = bt.load(tmp_path).model.torso.encoders[0]
    seen = encoder[0](frames)
    assert seen.count_nonzero() == 2 * (100 - blanks) and seen.max() == pytest.approx(16 * (255 - 90) / 255)
    assert encoder.skips_background
    torch.testing.assert_close(encoder(frames), torch.nn.Sequential(*encoder)(frames), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("ball", "blanks"), [(90, 40), (255, 2)], ids=["a flag", "rare blanks"])
def test_a_blank_frame_is_otherwise_kept(ball, blanks):
    agent = bt.agents.DQN(spaces.Box(0, 255, (2, 42, 42), np.uint8), spaces.Discrete(2), frame_stack=1, model="small")
    frames, pixels = screens(100, ball), agent.model.torso.encoders[0][0]
    frames[:blanks] = 0
    pixels.calibrate(frames.float())
    assert pixels(frames)[0].unique().tolist() == [pytest.approx(-16 * 90 / 255)]


def test_the_paper_preset_has_the_published_settings():
    atari = marked(spaces.Box(0, 255, (4, 84, 84), np.uint8), is_atari=True), spaces.Discrete(6)
    dqn, r2d2 = bt.agents.DQN(*atari, preset="paper"), bt.agents.RecurrentDQN(*atari, preset="paper")
    assert sum(p.numel() for p in dqn.model.parameters()) == 1_687_206  # Nature's network with 6 actions
    assert (dqn.minibatch_size, dqn.update_interval, dqn.n_step, dqn.lr, dqn.double) == (32, 4, 1, 2.5e-4, False)
    assert (r2d2.sequence_length, r2d2.burn_in, r2d2.settings.period, r2d2.n_step, r2d2.gamma) == (80, 40, 40, 5, 0.997)
    assert r2d2.value_rescaling and not r2d2.clip_rewards and r2d2.priorities.initial == "acting"
