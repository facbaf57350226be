import csv
import io
import itertools
import math

import pytest
from matplotlib.text import Text

import backtrail as bt
from backtrail.cli import main
from backtrail.report.style import Sheet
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
    rows = [f"dqn,{run},{point},Pong,episode" for point in ("10,1.0", "20,3.0", "30,8.0")]
    assert (tmp_path / "out.csv").read_text().splitlines() == ["label,run,steps,return,environment,point", *rows]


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


def plotted(tmp_path, runs, **options):
    """The panel of some runs' (steps, score) points."""
    rows = [f"{seed},{steps},{score}\n" for seed, points in enumerate(runs) for steps, score in points]
    (tmp_path / "log.csv").write_text("seed,steps,return\n" + "".join(rows))
    return bt.plot(tmp_path / "log.csv", window=1, **options).axes[0]


def test_a_short_run_is_not_extended_and_an_outlier_does_not_move_the_iqm(tmp_path):
    runs = [[(x, score) for x in range(0, end + 1, 5)] for end, score in ((10, 1), (10, 2), (10, 3), (5, 100))]
    assert lines(plotted(tmp_path, runs)) == [([0, 5], [26.5, 26.5]), ([5, 10], [2, 2])]
    assert lines(plotted(tmp_path, runs, centre="iqm"))[0] == ([0, 5], [2.5, 2.5])


@pytest.mark.parametrize("apart", [0, 17])
def test_a_band_is_drawn_only_from_what_was_measured(apart, tmp_path):
    """The runs swap ranks, so lines between their evaluations would all meet. Their stdev is 0.5, and t(2) 4.303."""
    runs = [[(4000 + apart * seed, seed / 2), (8000 - apart * seed, 1 - seed / 2)] for seed in range(3)]
    (band,) = plotted(tmp_path, [[(0, -9), *run, (12000, 9)] for run in runs]).collections
    x, y = band.get_paths()[0].vertices.T
    assert set(x) == {0, 4000 + 2 * apart, 8000 - 2 * apart, 12000}
    assert abs(y[x % 12000 > 0] - 0.5) == pytest.approx(4.303 * 0.5 / 3**0.5, abs=1e-3)


@pytest.mark.parametrize("kind", ["curves", "efficiency"])
def test_a_band_stays_within_the_scores_that_were_seen(kind, tmp_path):
    """Uncut, the first interval would run from -112 to 142, and the second from -186 to 1,086."""
    (band,) = plotted(tmp_path, [[(10, 5), (20, 400)], [(10, 25), (20, 500)]], kind=kind).collections
    x, y = band.get_paths()[0].vertices.T
    assert (y.min(), y.max()) == (5, 500) and y[x == 10].max() == pytest.approx(15 + 127.06, abs=0.1)


@pytest.mark.parametrize("width", [None, "column"])
def test_markers_of_equal_scores_do_not_hide_each_other(width, tmp_path):
    for agent in ("dqn", "eva", "ppo", "a2c"):
        write_run(tmp_path / agent, [0, 250, 500], agent, score=499)
    figure = bt.plot(tmp_path, width=width)
    figure.draw_without_rendering()
    markers = [line for line in figure.axes[0].lines if line.get_linestyle() == "None"]
    places = [line.get_transform().transform(line.get_xydata())[0] * 72 / figure.dpi for line in markers]
    assert len(markers) == 8
    for (one, here), (other, there) in itertools.combinations(zip(markers, places), 2):
        assert math.dist(here, there) > (one.get_markersize() + other.get_markersize()) / 2


def test_titles_and_limits(study, tmp_path):
    figure = bt.plot(study, title=NASTY, ylabel="Score", xlim=(None, 35), ylim=(-1, 4))
    assert figure.get_suptitle() == NASTY and [axes.get_title() for axes in figure.axes] == ["A", "B"]
    for axes in figure.axes:
        assert (axes.get_xlim(), axes.get_ylim(), axes.get_ylabel()) == ((0, 35), (-1, 4), "Score")
    assert bt.plot(study, kind="profile", title="All").axes[0].get_title() == "All"
    flags = "--title=Both", "--xlabel=Moves", "--ylim", "-700", "auto", "--width=page"
    main(["plot", str(study), f"--out={tmp_path}/titled.svg", *flags])
    assert all(f"<!-- {text} -->" in (tmp_path / "titled.svg").read_text() for text in ("Both", "Moves", "\u2212600"))
    for wrong in ({"ylim": (3, 1)}, {"xlim": 5}, {"ylim": (99, None)}, {"ylim": (0, 1), "kind": "aggregates"}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            bt.plot(study, **wrong)


def test_evaluations_have_intervals_over_runs_or_else_over_episodes(tmp_path):
    def greedy_bar(path):
        return next(bars for bars in bt.plot(path).axes[0].collections if hasattr(bars, "get_segments")).get_segments()

    for seed, score in enumerate((4, 6)):
        write_run(tmp_path / str(seed), [-50, 50], score=score)
    assert greedy_bar(tmp_path)[0][:, 1] == pytest.approx([6 - 12.706, 6 + 12.706], abs=0.01)  # t(1)
    assert greedy_bar(tmp_path / "0")[0][:, 1] == pytest.approx([5 - 3.182, 5 + 3.182], abs=0.01)  # t(3) · 2 / √4
    assert len(bt.plot(tmp_path, evaluations=False).axes[0].lines) == 1


def test_exported_points_plot_again_as_they_did(tmp_path):
    for env in ("CartPole-v1", "Acrobot-v1"):
        write_run(tmp_path / "runs" / env, [1, 5, len(env)], env=env)
    (tmp_path / "runs/pfrl_Acrobot-v1.scores.txt").write_text("steps\tepisodes\tmean\n5\t1\t2\n9\t2\t8\n")
    first = bt.plot(tmp_path / "runs", csv=tmp_path / "points.csv")
    again = bt.plot(tmp_path / "points.csv")
    drawn = [[(axes.get_title(), legend(axes), lines(axes)) for axes in figure.axes] for figure in (first, again)]
    assert drawn[0] == drawn[1] and len(drawn[0]) == 2


@pytest.fixture
def study(tmp_path):
    for index, (agent, env, seed) in enumerate(itertools.product(("dqn", "ppo"), "AB", range(2))):
        write_run(tmp_path / "runs" / str(index), [seed, 2, index], agent, env, score=index)
    return tmp_path / "runs"


@pytest.mark.parametrize(("width", "inches"), [("column", 3.25), ("page", 6.75), ("5.5", 5.5)])
def test_a_figure_for_a_paper_has_its_width_readable_type_and_dashes(width, inches, study):
    figure = bt.plot(study, width=width)
    figure.savefig(pdf := io.BytesIO(), format="pdf")
    assert f"/MediaBox [ 0 0 {72 * inches:g} ".encode() in pdf.getvalue()
    assert b"/FontFile2" in pdf.getvalue() and b"/Type3" not in pdf.getvalue()
    assert {text.get_fontsize() for text in figure.findobj(Text) if text.get_text()} == {7, 8}
    assert [line.get_linestyle() for line in figure.legends[0].get_lines()[:2]] == ["-", "--"]
    assert (figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()) == ("Environment steps", "Episode return")
    assert "95% t intervals" in figure.get_label() and not figure.get_supxlabel()


def test_one_command_gives_rliables_figures(study, tmp_path):
    main(["report", str(study), f"--out={tmp_path}/r.html", f"--figures={tmp_path}/paper", "--width=column"])
    kinds = ["aggregates", "curves", "efficiency", "improvement", "profile"]
    assert sorted(path.stem for path in tmp_path.glob("paper/*.pdf")) == kinds
    assert r"95\% stratified" in (tmp_path / "paper/profile.tex").read_text()
    assert (tmp_path / "r.html").read_text().count("<img") == 5
    assert "| ppo | A, B | 0.900 (" in (tmp_path / "r.md").read_text()  # 4 and 5 of 0 to 5, and 6 and 7 of 2 to 7
    bt.write_report(study / "3", tmp_path / "r.html", csv=tmp_path / "t.csv")
    (run,) = csv.DictReader((tmp_path / "t-runs.csv").read_text().splitlines())
    assert (run["Greedy"], run["Stochastic"]) == ("4.0", "3.0")


def test_a_report_has_the_numbers_worked_out_by_hand(tmp_path, capsys):
    for agent, scores in {"eva": (14.6, 14.6, -20.7), "dqn": (14.6, -20.7)}.items():  # human and random Pong
        for seed, score in enumerate(scores):
            write_run(tmp_path / agent / str(seed), [0, 2], agent, score=score)
    write_run(tmp_path / "eva" / "boxing", [0], "eva", "boxing", score=24.1)  # twice a human
    main(["report", str(tmp_path / "eva"), str(tmp_path / "dqn"), "--out", str(tmp_path / "r.html")])
    text, page = (tmp_path / "r.md").read_text(), (tmp_path / "r.html").read_text()
    assert "| Boxing | eva | 1 | 40 | 0.00 | 25.1 (21.9 to 28.3) | 24.1 |" in text  # t(3) = 3.182
    assert "| eva | Pong, Boxing | 1.33 | 1.50 |" in text and "| eva | dqn | 1 | 0.58 (" in text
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
    with pytest.raises(ValueError, match="column, page, or inches"):
        bt.plot(tmp_path, width="wide")
    with pytest.raises(ValueError, match="is one of the logs"):
        bt.plot(tmp_path, csv=tmp_path / "a/episodes.csv")


@pytest.mark.parametrize(("episodes", "top"), [(2, 3), (5, 4.48)])
def test_an_interval_over_very_few_episodes_does_not_flatten_the_curve(episodes, top, tmp_path):
    """The greedy evaluation is 2 with a deviation of 2, so its interval reaches 20 or 4.48."""
    write_run(tmp_path / "run", [0, 1, 3], score=1, run={"eval_episodes": episodes})
    (tmp_path / "run/scores.txt").write_text("steps\tepisodes\telapsed\tmean\tstdev\tmax\n40\t4\t6\t2\t2\t30\n")
    (axes,) = bt.plot(tmp_path / "run", window=1).axes
    assert axes.dataLim.y1 == pytest.approx(top, abs=0.01)


def test_a_long_title_is_broken_between_the_words_of_an_id():
    figure = Sheet("page", 12)
    figure.finish(figure.axes[0], "popgym-NoisyPositionOnlyCartPoleEasy-v0", "steps", "return")
    assert figure.axes[0].get_title() == "popgym-NoisyPosition\nOnlyCartPoleEasy-v0"
