import numpy as np
import pytest
from scipy import stats

import backtrail as bt
from backtrail.report.statistics import mean_interval


@pytest.mark.parametrize("count", [2, 3, 10, 500])
def test_the_interval_is_scipys(count):
    values = np.random.default_rng(0).normal(size=count)
    assert mean_interval(values) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(), rel=1e-4)


def write_run(folder, episodes):
    folder.mkdir(parents=True)
    (folder / "episodes.csv").write_text("steps,return,length\n" + episodes)


def test_a_tree_of_runs_is_drawn_smoothed_and_exported_raw(tmp_path):
    write_run(tmp_path / "a", "10,1.0,10\n20,3.0,10\n30,8.0,10\n40,1")  # the last line is half written
    write_run(tmp_path / "deep" / "b", "")
    (tmp_path / "deep" / "b" / "scores.txt").write_text("steps\tepisodes\tmean\n5\t1\t-2.5\n")
    figure = bt.plot([tmp_path], tmp_path / "out.svg", csv=tmp_path / "out.csv", window=2)
    assert [1, 2, 5.5] in [list(line.get_ydata()) for line in figure.axes[0].lines]
    rows = [line.split(",") for line in (tmp_path / "out.csv").read_text().splitlines()]
    assert [[row[0], *row[2:]] for row in rows] == [
        ["label", "steps", "return"],
        ["a", "10", "1.0"],
        ["a", "20", "3.0"],
        ["a", "30", "8.0"],
        ["b", "5", "-2.5"],
    ]
    assert "<svg" in (tmp_path / "out.svg").read_text()


def test_what_cannot_be_plotted_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no episodes"):
        bt.plot(tmp_path)
    (tmp_path / "episodes.csv").write_text("x,y\n1,2\n")
    with pytest.raises(ValueError, match="and has x, y"):
        bt.plot(tmp_path)
    with pytest.raises(ValueError, match=r"\.png, \.svg or \.pdf"):
        bt.plot(tmp_path, "out.doc")
