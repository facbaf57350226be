"""C51, QR-DQN, IQN, Rainbow and their parts: what they learn, and how they combine."""

import itertools

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from PIL import Image

import backtrail as bt
from backtrail.base.spaces import marked
from backtrail.cli import main
from backtrail.report.panel import RETURNS
from tests.marks import thorough
from tests.toys import SMALL, VECTOR, Counter, Cue, Masked, Sampled, statistic, train, two_layers, weights

CARTPOLE = bt.spaces_of("CartPole-v1")
HEADS = ["Categorical(21)", "Quantile(8)", "ImplicitQuantile()"]
PARTS = {
    **{head.partition("(")[0]: dict(head=head) for head in HEADS},
    "noisy": dict(noisy=True, noisy_sigma=0.1),  # more would bias the maximum for longer than this test runs
    "Munchausen": dict(target="Munchausen()"),
    "QLambda": dict(target="QLambda(0.1)", n_step=3),
}
OTHERS = dict(double=True, dueling=True, n_step=3, prioritized=True, recurrent=True, memory_weight=0.4)
OTHERS |= dict(value_rescaling=True, advantage_learning=0.3)
OFF = dict(double=False, dueling=False, n_step=1, value_rescaling=False, sequence_length=3, burn_in=1)
PAIRS = {f"{a}+{name}": {**PARTS[a], name: OTHERS[name]} for a in PARTS for name in OTHERS}
PAIRS |= {
    f"{a}+{b}": PARTS[a] | PARTS[b]
    for a, b in itertools.combinations(PARTS, 2)
    if not PARTS[a].keys() & PARTS[b].keys()
}


def chain(whole):
    """Two steps, of which the second pays 1 only after the actions 1, 1. A third action is never legal.

    Only a bootstrap finds the first step's value: it is stored apart or, if `whole`, with both ways on.
    """
    for first, second in itertools.product(range(2), repeat=2):
        steps = dict(
            actions=[first, second], rewards=[0, 2 * first * second - 1], terminations=[0, 1], truncations=[0, 0]
        )
        for part in [slice(0, 2)] if whole else [slice(0, 1), slice(1, 2)]:
            obs = [0, 1 + first, 0][part.start : part.stop + 1]
            yield {name: x[part] for name, x in steps.items()} | dict(
                observations=obs, infos={"action_mask": [[1, 1, 0]] * len(obs)}
            )


@pytest.mark.parametrize("pair", PAIRS)
def test_each_pair_learns_through_a_bootstrap_over_legal_actions(pair, seed):
    settings = dict(OFF, hidden_size=32, minibatch_size=16, lr=0.01, gamma=0.9, target_update_interval=40, seed=seed)
    settings |= dict(recurrence={"previous_inputs": False}, optimization={"final_lr_ratio": 0.1, "lr_decay_steps": 800})
    agent = bt.agents.DQN(spaces.Discrete(3), spaces.Discrete(3), **settings | PAIRS[pair])
    agent.replay.add_episodes(chain(agent.recurrent))
    agent.learn(100)
    first = agent.q_values([0], planned=True)[0]
    assert first[0] < -0.45 and first[1] == pytest.approx(0.9, abs=0.45)


EVERYTHING = dict(double=True, dueling=True, n_step=3, prioritized=True, noisy=True, memory_weight=0.4, **SMALL)
EVERYTHING["optimization"] = {"lr_decay_steps": 120}  # which would otherwise be the length of each run
MIXTURES = [
    dict(EVERYTHING, head=head, target=target, recurrent=recurrent, sequence_length=3, burn_in=1)
    for head, target, recurrent in zip(
        [*HEADS, *HEADS],
        ["QLambda()", "Munchausen()", "NStep()", "Munchausen()", "QLambda()", "QLambda()"],
        [False] * 3 + [True] * 3,
    )
]


@pytest.mark.parametrize("settings", MIXTURES, ids=range(6))
def test_all_at_once_obey_masks_and_resume_bit_identically(settings, tmp_path):
    whole, first = (bt.agents.DQN(*bt.spaces_of(Masked), **settings) for _ in range(2))
    train(whole, Masked, 120, n_envs=2)
    train(first, Masked, 60, n_envs=2, outdir=tmp_path, eval_interval=20, eval_episodes=1)
    train(resumed := bt.load(tmp_path), Masked, 120, outdir=tmp_path, resume=True)
    assert statistic(whole, "n_updates") > 20 and torch.equal(weights(resumed), weights(whole))


@pytest.mark.parametrize(
    ("head", "recurrent", "cvar"), [(HEADS[0], False, 0.5), thorough(HEADS[1], True, 1), (HEADS[2], False, 0.5)]
)
def test_an_export_gives_the_means_without_noise(head, recurrent, cvar, tmp_path):
    agent = bt.agents.Rainbow(*CARTPOLE, head=head, recurrent=recurrent, cvar=cvar, lr=0.02, **SMALL)
    train(agent, "CartPole-v1", 60, n_envs=2)
    inputs, outputs = bt.export(agent, tmp_path / "net.onnx")
    obs = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    blank = dict(state=(5, 32), previous_action=(5, 2), previous_reward=(5,))
    given = {"obs": obs} | {name: np.zeros(blank[name], np.float32) for name in inputs[1:]}
    found = dict(zip(outputs, onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, given)))
    assert found["q_values"] == pytest.approx(agent.q_values(obs), abs=1e-4)
    assert cvar == 1 or (found["cvar"] < found["q_values"]).all()


def gamble(head, seed, **settings):
    """One step. Action 0 pays 10. Action 1 pays 40 three times in four, and otherwise −40."""
    agent = bt.agents.DQN(VECTOR, spaces.Discrete(2), head=head, lr=0.03, hidden_size=16, seed=seed, **settings)
    step = dict(observations=[[0.0]] * 2, terminations=[1], truncations=[0])
    pays = [(0, 10)] * 4 + [(1, 40)] * 3 + [(1, -40)]
    agent.replay.add_episodes([dict(step, actions=[action], rewards=[reward]) for action, reward in pays])
    return agent


@pytest.mark.parametrize("head", HEADS)
def test_it_learns_the_distribution_and_cvar_shuns_the_gamble(head, seed, tmp_path):
    agent = gamble(head, seed, optimization={"final_lr_ratio": 0.05, "lr_decay_steps": 800})
    agent.learn(400)
    atoms, probs = agent.return_distribution([[0.0]])
    assert agent.q_values([[0.0]])[0] == pytest.approx([10, 20], abs=4)
    assert (probs * (atoms < 0)).sum(-1)[0] == pytest.approx([0, 0.25], abs=0.08)
    agent.save(tmp_path)
    for cvar, action in ((1, 1), (0.3, 0)):
        with (loaded := bt.load(tmp_path, cvar=cvar)).eval_mode():
            assert loaded.act([0.0]) == action and np.array_equal(
                loaded.last_decision.network_values, agent.q_values([[0.0]])
            )


def test_a_fixed_support_says_when_it_clips():
    with pytest.warns(UserWarning, match="support of -10 to 10, and are clipped"):
        gamble("Categorical(51, -10, 10)", 0).learn(2)


def test_a_free_support_grows_to_returns_that_only_bootstraps_reach(seed):
    settings = dict(gamma=0.9, n_step=1, lr=0.02, hidden_size=16, minibatch_size=4, target_update_interval=6, seed=seed)
    agent = bt.agents.CategoricalDQN(VECTOR, spaces.Discrete(1), **settings)
    agent.replay.add_episodes(
        [dict(observations=[[0.0]] * 2, actions=[0], rewards=[-30], terminations=[0], truncations=[1])]
    )
    agent.learn(400)
    assert agent.q_values([[0.0]]).item() == pytest.approx(-300, rel=0.05)


def test_noise_explores_and_is_off_in_greedy_evaluation(seed):
    def env():
        return Cue(delay=0)

    agent = bt.agents.DQN(*bt.spaces_of(env), noisy=True, lr=0.01, seed=seed, **SMALL)
    assert agent.explorer == bt.explorers.Greedy()
    train(agent, env, 600)
    assert {action for episode in agent.replay.episodes() for action in episode["actions"]} == {0, 1}
    assert bt.evaluate(agent, env, 20).mean == 1
    for policy, is_exact in (("greedy", True), ("stochastic", False)):
        with agent.eval_mode(policy):
            agent.act([1, 0])
        assert np.array_equal(agent.last_decision.values, agent.q_values([[1, 0]])) == is_exact


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (dict(cvar=0.5), "learns only their mean"),
        (dict(head="Quantile()", cvar=0.5, memory_weight=0.4), "have no CVaR"),
        (dict(head="Quantile()", loss="squared"), "has its own loss"),
        (dict(head="Quantile()", prioritized=True, priorities={"initial": "acting"}), "another scale"),
        (dict(target="QLambda()", n_step=1), "λ does nothing"),
        (dict(noisy=True, model=two_layers()), "cannot change your own whole network"),
        (dict(head="Categorical()", model=two_layers()), "Give Categorical a v_min"),
        (dict(head="ImplicitQuantile()", model=two_layers()), "must be given fractions"),
        (dict(head="Quantile(4)", model=two_layers()), r"where \(rows, 2, 4\) is needed"),
        (dict(head="Categorical(v_min=0)"), "v_max must be"),
        (dict(head="Quantil(3)"), "Did you mean Quantile"),
        (dict(augment=["RandomShift()"]), "augment changes pixels"),
    ],
)
def test_what_has_no_meaning_is_refused_with_the_reason(settings, reason):
    with pytest.raises(ValueError, match=reason):
        bt.agents.DQN(*CARTPOLE, **settings)


@pytest.mark.parametrize(
    ("cls", "head", "lr", "size"),
    [
        (bt.agents.CategoricalDQN, "Categorical(n_atoms=51, v_min=-10, v_max=10", 2.5e-4, 513 * 6 * 51),
        (bt.agents.QRDQN, "Quantile(n_quantiles=200", 5e-5, 513 * 6 * 200),
        (bt.agents.IQN, "ImplicitQuantile(n_quantiles=64", 5e-5, 513 * 6 + 65 * 3136),
        (bt.agents.Rainbow, "Categorical(n_atoms=51, v_min=-10, v_max=10", 6.25e-5, 3137 * 512 + 2 * 513 * 7 * 51),
    ],
)
def test_paper_presets_have_the_published_sizes_and_train(cls, head, lr, size):
    def env():
        return Sampled(spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(6))

    small = dict(replay_capacity=100, replay_start_size=8, minibatch_size=2, optimization={"fast_paths": False})
    screen = marked(spaces.Box(0, 255, (4, 84, 84), np.uint8), is_atari=True)
    agent = cls(screen, spaces.Discrete(6), preset="paper", **small)
    assert agent.description()["parts"]["head"].startswith(head) and agent.lr == lr and agent.clip_rewards
    assert sum(p.numel() for p in agent.model.parameters()) == 1_684_128 + size  # Nature's torso, and the rest
    train(agent, env, 12, n_envs=2)
    assert np.isfinite(statistic(agent, "average_loss"))


def test_a_command_trains_and_its_distributions_are_plotted_and_filmed(tmp_path):
    main(f"train rainbow CartPole-v1 --steps 80 --eval-episodes 1 --no-progress --out {tmp_path / 'run'}".split())
    agent = bt.load(tmp_path / "run")
    assert type(agent) is bt.agents.Rainbow and agent.run_length == 80
    lines = bt.plot_returns(agent, np.zeros(4), tmp_path / "returns.png").axes[0].lines
    assert len(lines) == 2 and lines[0].get_ydata()[-1] == pytest.approx(1) and (tmp_path / "returns.png").exists()
    bt.watch(agent, "CartPole-v1", tmp_path / "out.gif", steps=2)
    with Image.open(tmp_path / "out.gif") as video:
        assert np.asarray(video.convert("L"))[60:150, -RETURNS:].mean() < 200  # even chances fill them
    with pytest.raises(ValueError, match="learns distributions"):
        bt.plot_returns(bt.agents.DQN(*bt.spaces_of(Counter)), [0])
