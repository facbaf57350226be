"""tests/run/format-1 is never regenerated: every later release must open it."""

import json
import shutil

import pytest

import backtrail as bt
from tests.toys import ROOT, statistic, train, weights

STORED = ROOT / "tests/run/format-1"


@pytest.mark.parametrize("name", ["eva", "reinforce", "qmix", "maddpg"])
def test_a_run_stored_in_format_1_opens_whole_and_trains_on(name, tmp_path):
    out = shutil.copytree(STORED / name, tmp_path / name)
    expected, agent = json.loads((STORED / "expected.json").read_text())[name], bt.load(out)
    assert weights(agent).abs().sum().item() == pytest.approx(expected["weights"])
    assert bt.evaluate(agent, expected["env"], 3).returns == pytest.approx(expected["returns"], rel=1e-4)
    if name == "eva":
        assert agent.q_values([[0, 0.1, 0, -0.1]], planned=True)[0] == pytest.approx(expected["planned"], abs=1e-3)
    assert bt.load(out, best=True).t > 0 and bt.plot(out).axes[0].lines
    steps, updates, rows = agent.t, statistic(agent, "n_updates"), (out / "episodes.csv").read_text()
    train(agent, expected["env"], steps + 200, outdir=out, resume=True)
    assert agent.t == steps + 200 and statistic(agent, "n_updates") > updates > 0
    assert (out / "episodes.csv").read_text().startswith(rows)
