"""The docs, the examples and the kill script are run, so that they cannot rot."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from stable_baselines3 import PPO

import backtrail as bt
from backtrail.cli import main
from backtrail.cli.train import AGENTS
from backtrail.run.spec import RunSpec
from tests.toys import ROOT, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SECTIONS = ["The idea", "The equations", "Running it", "What the logs mean", "Results"]
SHORTER = {"1000": "200", "2000": "400", "4000": "600", "40000": "400", "0-1": "0-0"}  # steps and seeds
FENCED = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def text_of(page):
    return page.read_text(encoding="utf-8")


def snippets(page):
    """The README's command is left to the published runs of results/pong."""
    run = ("python",) if page.name == "README.md" else ("python", "sh", "toml")
    return [(language, code) for language, code in FENCED.findall(text_of(page)) if language in run]


def headings(page, level="#+"):
    return re.findall(rf"^{level} (.*)", FENCED.sub("", text_of(page)), re.MULTILINE)


def links(page):
    """Each one's file and anchor."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", FENCED.sub("", text_of(page)))
    return [((page.parent / target).resolve() if target else page, anchor) for target, anchor in found]


@pytest.fixture
def briefly(monkeypatch, tmp_path):
    """An empty folder to work in, and training and evaluation that are cut short."""
    train, evaluate = bt.train, bt.evaluate

    def short_train(agent, env, steps=None, **settings):
        short = {"eval_episodes": 1, "max_episode_steps": 20, "progress": False}
        if isinstance(env, str) and "Pong" in env:
            short["n_envs"], steps = 2, 40
        return train(agent, env, min(steps or 2000, 2000), **{**settings, **short})

    def short_evaluate(agent, env, episodes=1, *policy, **settings):
        return evaluate(agent, env, 1, *policy, **settings, max_episode_steps=20)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bt, "train", short_train)
    monkeypatch.setattr(bt, "evaluate", short_evaluate)


class ShortPPO(PPO):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings, n_steps=128, n_epochs=1)

    def learn(self, steps):
        return super().learn(128)


def run_briefly(line):
    """A command whose run no later one reads is only checked."""
    command, *words = shlex.split(line, comments=True)[1:]
    if command == "train":
        words = [SHORTER.get(word, word) for word in words]
        words += [] if "--out" in words else ["--dry-run"]
    main([command, *words, *["--steps=10"] * (command == "watch")])


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_snippets_run(page, briefly, monkeypatch):
    monkeypatch.setattr("stable_baselines3.PPO", ShortPPO)
    names = {}
    for language, code in snippets(page):
        if language == "python":
            exec(code, names)
        elif language == "toml":
            study = Path(code.split()[1])
            study.write_text(code.replace('"0-4"', "[0]").replace("40_000", "400"), encoding="utf-8")
            main(["study", str(study), "--list"])
        else:
            for line in re.findall("^backtrail .*", code, re.MULTILINE):
                run_briefly(line)
    made = re.findall(r"--out (\S+)", "".join(code for _, code in snippets(page)))
    assert [path for path in made if not Path(path).exists()] == []


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("results/**/*.md"))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        if anchor:
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings(target)]


def test_the_index_lists_every_page():
    index = ROOT / "docs/index.md"
    assert set(PAGES) - {target for target, _ in links(index)} == {index}


@pytest.mark.parametrize("agent", AGENTS)
def test_every_agent_has_a_page_of_the_same_form(agent):
    (page,) = re.findall(rf"^\| \[`{agent}`\]\((.*?)\)", text_of(ROOT / "docs/choosing.md"), re.MULTILINE)
    assert headings(ROOT / "docs" / page, "##") == SECTIONS
    assert f"backtrail train {agent} " in text_of(ROOT / "docs" / page)


def test_the_reference_pages_are_current():
    for page, text in runpy.run_path(ROOT / "docs/make_reference.py")["PAGES"].items():
        assert page.read_text(encoding="utf-8") == text(), "run python docs/make_reference.py"


EXAMPLES = [
    (["train_dqn_atari.py --double", "compare_policies.py runs/dqn", "plot_curves.py runs --goal 18"], "Boltzmann"),
    (["train_recurrent_dqn_atari.py --frame-stack 1 --flicker 0.5 --preset light"], "stochastic"),
    (["train_eva_atari.py --recurrent --published"], "without planning"),
    (["train_c51_atari.py", "train_qr_dqn_atari.py --munchausen"], "stochastic"),
    (["train_iqn_atari.py --cvar 0.5", "train_rainbow_atari.py --recurrent"], "stochastic"),
    (["reach_goals.py --bits 4 --steps 100 --episodes 2"], "of new goals"),
    (["own_loop.py --steps 400"], "greedy"),
    (["long_memory.py --length 5 --steps 1200"], "See memory.png"),
    (["plan_a_maze.py --steps 800"], "Wrote plan.png"),
    (["train_reinforce.py", "train_reinforce_atari.py"], "sampled"),
    (["train_a2c.py", "train_ppo.py --env CartPole-v1 --recurrent"], "sampled"),
    (["train_continuous.py --steps 1010", "train_continuous.py --agent TD3 --steps 1010"], "\n10 updates"),
    (["train_qmix.py --neighbours --steps 600"], "agent_2"),
    (["train_maddpg.py --continuous --model-others --steps 1200"], "one more episode"),
    (["gradient_variance.py --steps 2000 --seeds 1 --batches 3"], "with a baseline"),
    (["reverse_strings.py", "reverse_strings.py --agent double-dqn"], "reversed exactly"),
    (["pronounce.py --agent reinforce double-dqn --warm-batches 2 --test-words 20"], "double-dqn: phoneme error rate"),
]


@pytest.mark.parametrize(("commands", "printed"), EXAMPLES, ids=[commands[0].split()[0] for commands, _ in EXAMPLES])
def test_examples_run(commands, printed, briefly, monkeypatch, capsys):
    for command in commands:
        monkeypatch.setattr(sys, "argv", command.split())
        runpy.run_path(str(ROOT / "examples" / sys.argv[0]), run_name="__main__")
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize("example", sorted(path.name for path in ROOT.glob("examples/train_*_atari.py")))
def test_an_atari_example_trains_its_commands_default(example, monkeypatch):
    class Reached(Exception):
        pass

    def stop(agent, env, steps, *, outdir, resume=False, **settings):
        raise Reached(agent, env, [steps, *settings.values()])

    monkeypatch.setattr(bt, "train", stop)
    monkeypatch.setattr(sys, "argv", [example])
    with pytest.raises(Reached) as reached:
        runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    agent, env, settings = reached.value.args
    name = example.removeprefix("train_").removesuffix("_atari.py").replace("_", "-")
    made, usual = agent.description(), RunSpec({"agent": name, "env": env}).make_agent().description()
    assert made | {"given": []} == usual | {"given": []} and not any(settings)


def test_every_example_is_run():
    assert {command.split()[0] for commands, _ in EXAMPLES for command in commands} == {
        path.name for path in ROOT.glob("examples/*.py")
    }


def test_runs_survive_being_killed():
    assert python("benchmarks/kills.py", "--kills=8", "--length=0.4").count("2 kills") == 4


def test_the_benchmarks_can_fill_replay(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    common = runpy.run_path(ROOT / "benchmarks/common.py")
    agent = common["atari_agent"](bt.agents.EVA, 6000, **common["TRAJECTORIES"])
    bt.train(agent, common["GAME"], 40, n_envs=2, eval_interval=None, progress=False)
    common["fill_by_repeating"](agent)
    assert len(agent.replay) > 5000


def test_the_api_page_describes_every_argument():
    assert runpy.run_path(ROOT / "docs/make_reference.py")["undescribed"]() == {}
