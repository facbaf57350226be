"""Plot the learning curves of some runs, and add to the figure with matplotlib."""

import argparse

import backtrail as bt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("runs", nargs="+", help="run folders, or folders of them")
parser.add_argument("--goal", type=float, help="draw a line at this score")
parser.add_argument("--out", default="curves.png")
args = parser.parse_args()

figure = bt.plot(args.runs, window=20)
if args.goal is not None:
    for axes in figure.axes:
        axes.axhline(args.goal, color="grey", linestyle="--", linewidth=1)
figure.savefig(args.out)
print(f"Wrote {args.out}")
