"""What single studies add to the usual figure, or draw beside it. `publish.py` calls these."""

from published_scores import CLEANRL_PPO, MARKS

import backtrail as bt


def planning(figure, arms, home):
    bt.plot(arms, home / "by-time.png", x="time")
    for axes in figure.axes:
        for name, (steps, scores) in MARKS.items():
            at, left = (steps, scores[axes.get_title()]), name != "SPR"  # two marks nearly coincide on Breakout
            axes.plot(*at, "x", color="0.3")
            side = dict(xytext=(-5, -3), ha="right") if left else dict(xytext=(5, -3), ha="left")
            axes.annotate(name, at, textcoords="offset points", fontsize=8, **side)
        axes.set_xlim(0, max(steps for steps, _ in MARKS.values()) + 10_000)


def beside_cleanrl(figure, arms, home):
    for axes in figure.axes:
        axes.axhline(score := CLEANRL_PPO[axes.get_title()], color="0.3", linestyle=":", linewidth=1)
        axes.annotate("CleanRL", (1, score), (-3, -10), ("axes fraction", "data"), "offset points", ha="right", size=8)


BY_STUDY = {"planning": planning, "mujoco": beside_cleanrl}
