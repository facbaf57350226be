"""tests/run/format-* are never regenerated: every later release must open them. Only public names are used here.

A saved agent acts as it did. A saved run opens whole and trains on with nothing lost, though not to the weights that
its own release would have reached.
"""

import json
import shutil

import numpy as np
import pytest

import backtrail as bt
from backtrail.cli import main
from tests.run import stored_runs
from tests.run.stored_runs import RECIPES, STORED
from tests.toys import statistic, train, weights

LOGS = ("episodes.csv", "scores.txt")
CHANCE = {"REINFORCE"}  # whose count of updates depends on how long its episodes last

# A warning would say that something was lost, such as the episodes under way. Format 1 never had unclipped rewards.
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning",
    "ignore:This run began in format 1",
    "ignore:.*could not be compared",
    "ignore:From now on config.json",
)


def named(key):
    return [name for name, recipe in RECIPES.items() if recipe.get(key)]


class StoredRun:
    """A copy of a stored run, with how it was made and what was recorded of it."""

    def __init__(self, name, folder):
        path = STORED / name
        self.out, self.recipe = shutil.copytree(path, folder / path.name), RECIPES[name]
        self.saved_agent = path.parent / "saved" / path.name
        self.env, self.env_options = self.recipe["env"], self.recipe.get("env_options", {})
        self.expected = dict(np.load(path.parent / "expected" / f"{path.name}.npz"))
        self.steps, self.updates = self.expected["counters"].astype(int).tolist()
        self.logs = {name: (path / name).read_text().splitlines() for name in LOGS}

    def load(self, path=None):
        return stored_runs.load(self.recipe, path or self.out)

    def resume(self, agent, steps=None, hooks=None):
        hooks = stored_runs.own_hooks(self.recipe) if hooks is None else hooks
        steps = steps or self.recipe["steps"]
        bt.train(agent, self.env, steps, outdir=self.out, resume=True, hooks=hooks, progress=False)
        return agent

    def require_as_recorded(self, found):
        for name, values in found.items():
            np.testing.assert_allclose(values, self.expected[name], rtol=1e-6, err_msg=name)

    def require_the_saved_agent(self, agent):
        self.require_as_recorded(stored_runs.contents(agent))
        for name, values in stored_runs.behaviour(agent, self.expected["observations"]).items():
            rounding = 1e-4 * np.abs(self.expected[name]).max(initial=0)
            np.testing.assert_allclose(values, self.expected[name], atol=rounding, err_msg=name)

    def require_trained_on(self, agent):
        updates = statistic(agent, "n_updates")
        assert agent.t == self.recipe["steps"] and updates > self.updates
        assert updates == self.expected["last_updates"] or self.recipe["agent"] in CHANCE
        moved = stored_runs.contents(agent)["weights"]
        assert np.isfinite(moved).all() and not np.array_equal(moved, self.expected["weights"])
        if hasattr(agent, "replay"):
            assert len(agent.replay) == pytest.approx(self.expected["last_replay_size"], abs=12)  # endings take a row
        for name, (header, *rows) in self.logs.items():
            kept = [row for row in rows if int(row.replace(",", " ").split()[0]) <= self.steps]
            assert (self.out / name).read_text().splitlines()[: 1 + len(kept)] == [header, *kept]


@pytest.fixture(params=RECIPES)
def run(request, tmp_path):
    return StoredRun(request.param, tmp_path)


def test_a_run_opens_whole_acts_as_it_did_and_trains_on(run):
    run.require_the_saved_agent(agent := run.load())
    if (run.out / "final").exists():  # which has no replay. Resuming a finished run gives the agent all its state.
        run.resume(agent, run.steps)
        run.require_the_saved_agent(agent)
    run.require_as_recorded(stored_runs.replay_contents(agent))
    run.require_trained_on(run.resume(agent))


def test_the_script_that_began_a_run_resumes_it(run, monkeypatch):
    agent = stored_runs.new_agent(run.recipe)
    if "init_from" in run.recipe:
        monkeypatch.chdir(STORED / "format-3")
        agent.init_from(run.recipe["init_from"])
    run.require_trained_on(run.resume(agent))


@pytest.mark.parametrize("name", named("own_hook"))
def test_a_hook_goes_on_from_its_stored_state(name, tmp_path):
    run = StoredRun(name, tmp_path)
    (counter,) = stored_runs.own_hooks(run.recipe)
    run.resume(run.load(), hooks=[counter])
    assert counter.steps == run.recipe["steps"]


@pytest.mark.parametrize(
    "name",
    [
        *(f"format-1/{name}" for name in ("own-model-crashed", "eva-interrupted", "screen-finished", "qmix")),
        *(f"format-2/{name}" for name in ("dqn-normalised", "dqn-paper", "rainbow", "reinforce-box", "maddpg")),
        *(f"format-3/{name}" for name in ("dqn-units", "eva-graph", "init-from", "ppo-paper", "sac-discrete-paper")),
    ],
)
def test_the_command_line_evaluates_and_resumes_a_run(name, tmp_path, capsys):
    run = StoredRun(name, tmp_path)
    own_model = ["--model", "tests.toys:two_layers"] if run.recipe.get("own_model") else []
    options = [f"--{name.replace('_', '-')}={value}" for name, value in run.env_options.items() if name != "wrappers"]
    env = ["--env", run.env, *options] if ":" in run.env else []  # a file may not choose the code that runs
    if run.recipe["settings"].get("precision") is None:  # else bf16, where it is native, may play otherwise
        main(["evaluate", str(run.out), "--episodes=2", "--max-episode-steps=30", "--json", *env, *own_model])
        played = bt.evaluate(run.load(), run.env, 2, max_episode_steps=30, **run.env_options)
        assert json.loads(capsys.readouterr().out)["greedy"]["returns"] == pytest.approx(played.returns)
    command = json.loads((run.out / "config.json").read_text())["agent"]
    flags = [f"--out={run.out}", f"--steps={run.recipe['steps']}", "--resume", "--precision=fp32", "--no-progress"]
    main(["train", command, run.env, *flags, *own_model])
    run.require_trained_on(run.resume(run.load()))


@pytest.mark.parametrize("folder", ["format-1", "format-2", "format-3"])
def test_the_command_line_plots_every_stored_run(folder, tmp_path):
    names = [name for name in RECIPES if name.startswith(folder)]
    episodes = {name: len((STORED / name / "episodes.csv").read_text().splitlines()) - 1 for name in names}
    folders = [str(STORED / name) for name, count in episodes.items() if count]
    main(["plot", *folders, f"--out={tmp_path}/c.svg", f"--csv={tmp_path}/c.csv"])
    assert len((tmp_path / "c.csv").read_text().splitlines()) - 1 == sum(episodes.values())
    assert (tmp_path / "c.svg").exists()


@pytest.mark.parametrize("name", named("also_saved"))
def test_a_saved_agent_opens_whole_acts_as_it_did_and_trains_on(name, tmp_path):
    run = StoredRun(name, tmp_path)
    run.require_the_saved_agent(agent := run.load(run.saved_agent))
    assert agent.settings == run.load().settings
    train(agent, run.env, 60, n_envs=2, max_episode_steps=30, **run.env_options)
    assert agent.t == run.steps + 60 and statistic(agent, "n_updates") > run.updates


@pytest.mark.parametrize("name", ["format-1/eva", "format-2/dqn-finished", "format-3/dqn-units"])
def test_the_best_agent_opens(name):
    scores = np.loadtxt(STORED / name / "scores.txt", skiprows=1, usecols=(0, 3), ndmin=2)
    assert bt.load(STORED / name, best=True).t in scores[scores[:, 1] == scores[:, 1].max(), 0]


def leaves(settings, prefix=""):
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def test_a_retuned_preset_does_not_leak_into_an_old_run(tmp_path):
    """This run began under a preset that has since changed in its rate, its schedule, its network and its explorer."""
    run = StoredRun("format-1/dqn-other-preset", tmp_path)
    began, agent = json.loads((run.out / "config.json").read_text()), stored_runs.new_agent(run.recipe)
    assert (agent.lr, agent.gamma, agent.n_step, agent.dueling) != (4e-3, 0.9, 2, False)
    run.resume(agent)
    assert (agent.lr, agent.gamma, agent.n_step, agent.dueling) == (4e-3, 0.9, 2, False)
    del began["settings"]["core"]  # a feed-forward agent has none
    for path in ("config.json", "final/agent.json"):
        ended = json.loads((run.out / path).read_text())
        assert dict(leaves(began["settings"])).items() <= dict(leaves(ended["settings"])).items()
        assert ended["explorer"] == began["explorer"]


def test_giving_one_setting_of_a_group_lets_no_retuned_one_in_beside_it(tmp_path):
    run = StoredRun("format-1/dqn-other-preset", tmp_path)
    agent = run.resume(stored_runs.new_agent(run.recipe, optimization={"max_grad_norm": 10}))
    assert (agent.optimization.final_lr_ratio, agent.optimization.lr_decay_steps) == (0.5, 170)


def test_a_stored_study_keeps_its_finished_runs_and_resumes_the_others(tmp_path):
    out = shutil.copytree(STORED / "format-2/study", tmp_path / "study")
    folders, finished = sorted(out.glob("*/seed-*")), {file: file.read_bytes() for file in out.glob("*/seed-0/final/*")}
    stopped = {run: (bt.load(run), (run / "episodes.csv").read_text()) for run in out.glob("*/seed-1")}
    result = bt.run_study(STORED / "format-2/study.toml", out, jobs=1, progress=False)
    assert sorted(result.finished) == folders == sorted(out.glob("*/seed-*")) and len(folders) == 4
    assert finished and all(file.read_bytes() == content for file, content in finished.items())
    assert result.report.exists()
    for run, (before, episodes) in stopped.items():
        after = bt.load(run)
        assert after.t == bt.load(run.with_name("seed-0")).t > before.t
        assert not weights(after).equal(weights(before)) and (run / "episodes.csv").read_text().startswith(episodes)
