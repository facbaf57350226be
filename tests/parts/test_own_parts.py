"""Changing the algorithm from outside: nothing is ignored, and nothing is silently replaced."""

import json
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import backtrail as bt
from backtrail.cli import main
from tests import team_toys
from tests.parts import own
from tests.toys import SMALL, VECTOR, Counter, statistic, train, weights

CARTPOLE = bt.spaces_of("CartPole-v1")
OWN = {
    "head": own.Absolute,
    "target": own.Halved,
    "sampler": lambda: own.newest,
    "auxiliary": lambda: [own.RewardModel()],
    "periodic": lambda: [own.Shrink()],
    "reward": own.Visits,
    "lr": lambda: own.falling,
    "explorer": lambda: type("Mine", (bt.explorers.Boltzmann,), {})(),
    "optimizer": lambda: lambda parameters: torch.optim.SGD(parameters, 0.01, 0.9),
}


def trained(steps=160, **settings):
    outdir = {name: settings.pop(name) for name in ("outdir", "resume") if name in settings}
    train(agent := bt.agents.DQN(*CARTPOLE, **SMALL | settings), "CartPole-v1", steps, n_envs=2, **outdir)
    return agent


@pytest.mark.parametrize("kind", OWN)
def test_an_own_part_counts_resumes_exactly_and_is_missed_by_name(kind, tmp_path):
    whole, first = trained(**{kind: OWN[kind]()}), trained(80, outdir=tmp_path, **{kind: OWN[kind]()})
    assert not torch.equal(weights(whole), weights(trained()))
    with pytest.raises(ValueError, match=rf"your own {kind} \(\w+.*bt.load\(path, {kind}="):
        loaded = bt.load(tmp_path)
        assert bt.evaluate(loaded, "CartPole-v1", 2) == bt.evaluate(first, "CartPole-v1", 2) and kind != "head"
        train(loaded, "CartPole-v1", 160, outdir=tmp_path, resume=True)
    with pytest.raises(ValueError, match=f"different settings: .*{kind} was"):
        trained(outdir=tmp_path, resume=True)
    train(resumed := bt.load(tmp_path, **{kind: OWN[kind]()}), "CartPole-v1", 160, outdir=tmp_path, resume=True)
    assert torch.equal(weights(resumed), weights(whole))


def test_an_auxiliary_modules_weights_are_seeded_trained_logged_and_saved(tmp_path):
    part, untrained, again = (own.RewardModel() for _ in range(3))
    agent = trained(auxiliary=[part], outdir=tmp_path / "run")
    trained(2, auxiliary=[untrained])
    assert 0 < (part.layer.weight - untrained.layer.weight).abs().max() < 0.1
    assert (
        statistic(agent, "loss_reward_model") > 0
        and "loss_reward_model" in (tmp_path / "run/statistics.csv").read_text()
    )
    bt.load(tmp_path / "run").save(tmp_path / "copy")  # even by an agent that lacks the part
    bt.load(tmp_path / "copy", auxiliary=[again])
    assert torch.equal(again.layer.weight, part.layer.weight)
    with pytest.raises(ValueError, match=r"own RewardModel #\w+.*own RewardModel #\w+"):
        trained(200, auxiliary=[own.RewardModel(2)], outdir=tmp_path / "run", resume=True)


def test_a_part_can_be_named_in_a_flag_but_never_by_a_file(tmp_path, capsys):
    command = f"train dqn CartPole-v1 --out {tmp_path} --replay-start-size 8 --eval-interval none --no-progress".split()
    flags = [
        "--auxiliary=tests.parts.own:RewardModel(0.5)",
        "--reward=tests.parts.own:Visits",
        "--gamma=Linear(0, 0.9)",
    ]
    main([*command, *flags, "--steps=40"])
    with pytest.raises(SystemExit):
        main([*command, "--steps=80", "--resume"])
    assert "RewardModel #" in capsys.readouterr().err
    main([*command, *flags[:2], "--steps=80", "--resume"])
    described = json.loads((path := tmp_path / "final/agent.json").read_text())
    described["parts"]["target"] = described["settings"]["lr"] = described["explorer"] = "this:Zen()"
    path.write_text(json.dumps(described))
    assert bt.load(tmp_path / "final").t == 80 and "this" not in sys.modules


def test_columns_come_back_in_the_batch_and_with_episodes(tmp_path):
    def from_acting(step):
        return {"value": step.decision.network_values.max(1), "lives": step.info["lives"]}

    class Lively(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"lives": 10 - self.count}

    def check(batch, values):
        batches.append((batch.column("seen")[0], *batch.observations(0), batch.column("lives")[0]))
        return torch.zeros(())

    batches = []
    agent = bt.agents.DQN(VECTOR, spaces.Discrete(2), columns=[own.age, from_acting], auxiliary=[check], **SMALL)
    train(agent, Lively, 60, n_envs=2)
    assert batches and all(torch.equal(seen, obs) and torch.equal(lives, 9 - obs[:, 0]) for seen, obs, lives in batches)
    first = next(agent.replay.episodes())
    assert first["columns"]["lives"].tolist() == [9, 8, 7] and first["columns"]["value"].all()
    with pytest.raises(ValueError, match=r"no column 'live'\. Did you mean lives"):
        agent.replay.sample(1).column("live")


def test_a_reward_part_changes_what_is_learned_but_no_score():
    agent = bt.agents.DQN(VECTOR, spaces.Discrete(2), reward="ClipReward(-2, 2)", **SMALL)
    result = train(agent, lambda: Counter(3, 5.0), 12, n_envs=1, eval_interval=99, eval_episodes=1)
    assert result.greedy.mean == 15 and next(agent.replay.episodes())["rewards"].tolist() == [5] * 3
    assert agent.replay.sample(9).reward[0].tolist() == [2] * 9
    assert not bt.agents.DQN(*bt.spaces_of("pong"), reward="ClipReward(-2, 2)").clip_rewards


class Screen(Counter):
    observation_space = spaces.Box(0, 255, (1, 42, 42), np.uint8)

    def observation(self):
        return np.full((1, 42, 42), 80, np.uint8)


@pytest.mark.parametrize("recurrent", [False, True])
def test_augmentation_follows_the_background_with_one_draw_a_window_in_the_learner_only(recurrent):
    def spy(pixels, uniform):
        seen.append((pixels.abs().max().item(), uniform.unflatten(0, (-1, 8)) if len(uniform) % 8 == 0 else None))
        return pixels

    seen = []
    agent = bt.agents.DoubleDQN(*bt.spaces_of(Screen), augment=[spy], recurrent=recurrent, burn_in=0, **SMALL)
    train(agent, Screen, 20, n_envs=2)
    assert statistic(agent, "n_updates") == 1 and len(seen) == 2 - recurrent and {size for size, _ in seen} == {0}
    rows = torch.cat([uniform for _, uniform in seen])
    assert (rows == rows[0]).all() and len(rows[0].unique()) == 32


def test_shifts_teach_a_place_that_the_data_never_showed(seed):
    def picture(shade, column):
        image = np.full((16, 16, 3), 128, np.uint8)
        image[:, column] = 255 * shade
        return image

    spread = []
    for augment in (["RandomShift(2)", "Intensity()"], []):
        torch.manual_seed(seed)
        torso = bt.nn.Torso(nn.Sequential(nn.Flatten(), nn.LayerNorm(768)))
        agent = bt.agents.DQN(
            spaces.Box(0, 255, (16, 16, 3), np.uint8), spaces.Discrete(1), model=torso, augment=augment, seed=seed
        )
        step = dict(actions=[0], terminations=[1], truncations=[0])
        agent.replay.add_episodes([dict(step, observations=[picture(r, 8)] * 2, rewards=[r]) for r in (0, 1)])
        agent.learn(60)
        spread.append(np.diff(agent.q_values([picture(0, 10), picture(1, 10)])[:, 0]).item())
    assert spread[0] > 0.7 and spread[1] < 0.2


def test_periodic_parts_fall_due_in_order_after_the_sync_and_before_the_update():
    def task(name, interval):
        def call(learner, replay):
            events.append((name, statistic(agent, "n_target_updates")))

        call.interval = interval
        return call

    events, agent = [], None
    periodic = [task("a", 8), task("b", 4)]
    agent = bt.agents.DQN(VECTOR, spaces.Discrete(2), periodic=periodic, target_update_interval=8, n_step=1, **SMALL)
    agent.update_hooks.append(lambda agent, result: events.append(result.t))
    train(agent, Counter, 24, n_envs=8)
    assert events == [("b", 2), 20, ("a", 3), ("b", 3), 24]


def test_shrink_and_perturb_keeps_a_share_of_the_convolutions_and_starts_the_rest_afresh():
    agent = bt.agents.DQN(*bt.spaces_of(Screen), periodic=["ShrinkAndPerturb(24, until=30)"], lr=0, noisy=True, **SMALL)
    for weight in agent.model.parameters():
        weight.data += 100
    train(agent, Screen, 60, n_envs=2)
    means = {name: weight.mean().item() for name, weight in agent.model.named_parameters()}
    assert means == pytest.approx({name: 50 * ("convolutions" in name) for name in means}, abs=1.01)
    assert torch.equal(*(next(model.parameters()) for model in (agent.model, agent.target_model)))


@pytest.mark.parametrize("cls", [bt.agents.QMIX, bt.agents.MADDPG])
def test_teams_take_parts_too(cls, tmp_path):
    def make(**parts):
        return cls(*bt.spaces_of(team_toys.Recall), **team_toys.SMALL, **parts)

    def small_weights(batch, team):
        return sum(weight.square().sum() for weight in agent.model.parameters())

    train(plain := make(), team_toys.Recall, 80)
    for parts in (
        dict(auxiliary=[small_weights]),
        dict(sampler="Prioritized()"),
        dict(reward=own.Visits()),
        dict(periodic=[own.Shrink()]),
    ):
        train(agent := make(**parts), team_toys.Recall, 80)
        assert not torch.equal(weights(agent), weights(plain))
    with pytest.raises(ValueError, match="takes no head"):
        make(head="Quantile()")


class Unsaveable(own.Visits):
    count = object()


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (dict(head=bt.parts.Quantile), "an instance of a head"),
        (dict(target=bt.parts.RandomShift()), "an instance of a target"),
        (dict(target=["NStep()", "NStep()"]), "one part, not a list"),
        (dict(periodic=[own.newest]), "needs an `interval`"),
        (dict(auxiliary=["Mine()"]), "module:Name"),
        (dict(auxiliary=["tests.parts.own:RewardModel(wieght=1)"]), r"Write it as .*RewardModel\(weight\)"),
        (dict(sampler="Uniform()", prioritized=True), "disagree"),
        (dict(reward=Unsaveable()), "state of Unsaveable holds a object"),
        (dict(reward=lambda step: 1.0), r"shape \(\), where \(2,\)"),
        (dict(reward=lambda step: step.reward * np.nan), "non-finite"),
        (dict(columns=[lambda step: {"x": [1]}]), "a row for each step"),
        (dict(sampler=lambda replay, count: np.full(count, 10**6)), r"ids in replay.starts\(\)"),
        (dict(auxiliary=[lambda batch, values: values.online.q]), r"one number, not shape \(1, 8, 2\)"),
        (dict(target=lambda batch, values: batch.reward), "must return a bt.parts.Backup"),
        (dict(target=lambda batch, values: batch.n_step_returns(99)), "`steps` of at least"),
    ],
)
def test_a_faulty_part_is_explained(parts, cause):
    with pytest.raises(ValueError, match=cause):
        trained(40, **parts)


def test_a_part_that_reads_far_ahead_gets_whole_windows():
    def far(batch, values):
        lengths.add(int(batch.valid.sum(0).min()))
        return torch.zeros(())

    lengths, far.steps = set(), 12
    train(bt.agents.DQN(VECTOR, spaces.Discrete(2), auxiliary=[far], **SMALL), lambda: Counter(99), 60, n_envs=2)
    assert lengths == {12}
