import json

import pytest

from backtrail.report.groups import settings_of
from backtrail.report.runs import Run
from backtrail.study.file import arms_of, read_toml
from tests.toys import ROOT

DECAY = "optimization.lr_decay_steps"


@pytest.mark.parametrize("path", sorted(ROOT.glob("results/*.toml")), ids=lambda path: path.stem)
def test_a_study_file_lists_the_runs_whose_scores_are_published(path):
    cells = [{**arm.settings, "seed": seed} for arm in arms_of(read_toml(path)) for seed in arm.seeds]
    published = [json.loads(config.read_text()) for config in path.with_suffix("").glob("*/seed-*/config.json")]
    for config in published:
        settings = {**settings_of(Run(path, "", "", "", [], [], True, config)), "env": config["env"]}
        settings["label"] = config["run"].get("label")
        settings[DECAY] = settings.get(DECAY) or config.get("run_length")  # what None stands for
        if "preset" in {key for cell in cells for key in cell} and settings["model"] == "small":
            settings["preset"] = settings["preset"].replace("quick", "light")  # its name in 0.1.0
        assert any(all(settings.get(key, value) == value for key, value in cell.items()) for cell in cells), settings
    assert cells and len(published) in (0, len(cells))
