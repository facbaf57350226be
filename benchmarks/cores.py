"""Learning-bound runs on all of the machine's cores against one, with `threads` left alone. Needs Linux."""

from statistics import median

from common import verdict
from turns import Run, ratios, spread, take_turns

from backtrail.base.machine import usable_cores

WORK = {("small", "Boxing"): 192, ("nature", "Pong"): 96, ("nature", "Boxing"): 96}  # the steps in a turn


def main(short):
    for (work, game), steps in list(WORK.items())[: 2 if short else None]:
        run = Run("workloads.py", (work, f"{game}NoFrameskip-v4", steps))
        rates = take_turns({"all": run, "one": run._replace(cores=1)}, 3 if short else 7)
        found = ratios(rates["all"], rates["one"])
        print(
            f"  {work}, {game}: {median(rates['all']):,.0f} steps/s on {usable_cores()} cores against "
            f"{median(rates['one']):,.0f}, {spread(found)}; target 1.7x {verdict(median(found) >= 1.7)}",
            flush=True,
        )
