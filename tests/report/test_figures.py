import csv

import numpy as np
import pytest

import backtrail as bt
from backtrail.cli import main
from backtrail.report.bands import bands_of
from tests.report.runs import write_run

NASTY = "=<script>$x_$|_"


def lines(axes):
    return [(list(line.get_xdata()), list(line.get_ydata())) for line in axes.lines]


def legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def test_a_run_is_drawn_smoothed_and_exported_raw(tmp_path):
    write_run(tmp_path / "a", [1, 3, 8], score=5)
    figure = bt.plot(tmp_path, tmp_path / "out.svg", csv=tmp_path / "out.csv", window=2)
    assert lines(figure.axes[0])[1:] == [([10, 20, 30], [1, 2, 5.5]), ([40], [6]), ([40], [5])]
    assert "moving mean of 2 episodes" in figure.get_supxlabel() and "<svg" in (tmp_path / "out.svg").read_text()
    run = tmp_path / "a"
    assert (
        tmp_path / "out.csv"
    ).read_text() == f"label,run,steps,return\ndqn,{run},10,1.0\ndqn,{run},20,3.0\ndqn,{run},30,8.0\n"


@pytest.mark.parametrize(
    ("axes", "expected"),
    [
        ({"x": "frames"}, ([40, 80, 120], [1, 3, 8])),
        ({"x": "time"}, ([0.5, 1, 3], [1, 3, 8])),
        ({"y": "average_q"}, ([20, 40], [0.5, 0.75])),
        ({"x": "time", "y": "stochastic_mean"}, ([6], [5])),
    ],
)
def test_any_logged_statistic_against_steps_frames_or_time(axes, expected, tmp_path):
    write_run(tmp_path / "a", [1, 3, 8], score=5)
    assert lines(bt.plot(tmp_path, window=1, **axes).axes[0])[0] == expected


def test_only_runs_with_the_same_settings_are_pooled_unless_asked(tmp_path):
    for index, (lr, env) in enumerate(
        [(1, "pong"), (1, "ALE/Pong-v5"), (2, "pong"), (1, "PongNoFrameskip-v4"), (1, "boxing")]
    ):
        write_run(tmp_path / str(index), [1, 2], env=env, lr=lr, seed=index)
    pong, boxing = bt.plot(tmp_path).axes
    assert (pong.get_title(), boxing.get_title()) == ("Pong", "Boxing")
    assert legend(pong) == ["dqn, lr=1, sticky=0.25 (2 runs)", "dqn, lr=2, sticky=0.25", "dqn, lr=1, sticky=0.0"]
    assert legend(bt.plot(tmp_path, group_by="lr").axes[0]) == ["lr=1 (3 runs)", "lr=2"]
    with pytest.raises(ValueError, match="Did you mean sticky"):
        bt.plot(tmp_path, group_by=["stiky"])


def test_a_short_run_is_not_extended_and_an_outlier_does_not_move_the_iqm():
    curves = [(np.array([0.0, end]), np.full(2, value)) for end, value in ((10, 1), (10, 2), (10, 3), (5, 100))]
    whole, rest = bands_of(curves, "mean")
    assert [(band.x[0], band.x[-1], band.runs, band.centre[0]) for band in (whole, rest)] == [
        (0, 5, 4, 26.5),
        (5, 10, 3, 2),
    ]
    assert 1 <= rest.low[0] < 2 < rest.high[0] <= 3 and bands_of(curves, "iqm")[0].centre[0] == 2.5


def test_a_report_has_the_numbers_worked_out_by_hand(tmp_path, capsys):
    for agent, scores in {"eva": (14.6, 14.6, -20.7), "dqn": (14.6, -20.7)}.items():  # human and random Pong
        for seed, score in enumerate(scores):
            write_run(tmp_path / agent / str(seed), [0, 2], agent, score=score)
    write_run(tmp_path / "eva" / "boxing", [0], "eva", "boxing", score=24.1)  # twice a human
    main(["report", str(tmp_path / "eva"), str(tmp_path / "dqn"), "--out", str(tmp_path / "r.html")])
    text, page = (tmp_path / "r.md").read_text(), (tmp_path / "r.html").read_text()
    assert "| Boxing | eva | 1 | 40 | 0.00 | 25.1 (21.9 to 28.3) | 24.1 (24.1 to 24.1) |" in text  # t(3) = 3.182
    assert "| eva | Pong, Boxing | 1.33 | 1.00 |" in text and "| eva | dqn | 1 | 0.58 (" in text
    assert text in capsys.readouterr().out and "<td>1.33</td>" in page and "http" not in page


def test_names_stay_text(tmp_path):
    write_run(tmp_path / "runs" / NASTY, [1], NASTY, NASTY)
    figure = bt.plot(tmp_path / "runs", tmp_path / "out.pdf", csv=tmp_path / "out.csv")
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))[1][0] == "'" + NASTY
    assert legend(figure.axes[0]) == legend(bt.plot(tmp_path / "out.csv").axes[0]) == [NASTY]
    assert r"=&lt;script&gt;\$x\_\$\|\_" in bt.write_report(tmp_path / "runs", tmp_path / "r.html")
    assert "<script" not in (tmp_path / "r.html").read_text()


def test_what_cannot_be_plotted_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no run folder and no log"):
        bt.plot(tmp_path)
    write_run(tmp_path / "a", [1])
    with pytest.raises(ValueError, match=r"no column for gain.*average_q"):
        bt.plot(tmp_path, y="gain")
    with pytest.raises(ValueError, match=r"\.png, \.svg or \.pdf"):
        bt.plot(tmp_path, "out.doc")
    with pytest.raises(ValueError, match="is one of the logs"):
        bt.plot(tmp_path, csv=tmp_path / "a/episodes.csv")
