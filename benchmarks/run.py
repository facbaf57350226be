"""Speed and memory, beside PFRL and Stable-Baselines3: python benchmarks/run.py [NAME ...]

Use a quiet machine. Each target is a ratio within one run. docs/performance.md has the method and the figures.
"""

import argparse

import checkpoint_cost
import common
import peers
import planning_cost
import pong
import ranks
import replay_cost
import small_jobs
import step_breakdown
import team_size

USUAL = {
    "peers": peers.main,
    "breakdown": step_breakdown.main,
    "planning": planning_cost.main,
    "replay": replay_cost.main,
    "teams": team_size.main,
    "small": small_jobs.main,
}
ON_REQUEST = {"pong": pong.main, "checkpoints": checkpoint_cost.main, "ranks": ranks.main}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {', '.join(USUAL)}; also {', '.join(ON_REQUEST)}")
    names, everything = parser.parse_args().names or USUAL, USUAL | ON_REQUEST
    for name in set(names) - set(everything):
        parser.error(f"there is no benchmark called {name}; choose from {', '.join(everything)}")
    print(common.machine())
    for name in names:
        print(f"\n{name}", flush=True)
        everything[name]()
