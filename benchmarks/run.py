"""Speed and memory, beside PFRL, Stable-Baselines3, SBX and the last release: python benchmarks/run.py [NAME ...]

Use a quiet machine. Each target is a ratio within one run. docs/performance.md has the method and the figures.
"""

import argparse

import calls
import checkpoint_cost
import common
import cores
import first_run
import own_parts
import peers
import planning_cost
import ppo
import ranks
import release
import replay_cost
import sac
import sac_to_score
import small_jobs
import step_breakdown
import team_size
import whole_run

USUAL = {
    "release": release.defaults,
    "games": release.games,
    "peers": peers.main,
    "distributional": peers.distributional,
    "own": own_parts.main,
    "calls": calls.main,
    "sac": sac.main,
    "ppo": ppo.main,
    "recurrent-ppo": ppo.recurrent,
    "cores": cores.main,
    "first": first_run.main,
    "breakdown": step_breakdown.main,
    "planning": planning_cost.main,
    "replay": replay_cost.main,
    "teams": team_size.main,
    "small": small_jobs.main,
}
ON_REQUEST = {
    "checkpoints": checkpoint_cost.main,
    "ranks": ranks.main,
    "whole": whole_run.main,
    "gpu": peers.on_a_gpu,
    "sac-score": sac_to_score.main,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {', '.join(USUAL)}; also {', '.join(ON_REQUEST)}")
    parser.add_argument("--short", action="store_true", help="a minute or two for each, and rougher figures")
    arguments, everything = parser.parse_args(), USUAL | ON_REQUEST
    if unknown := [name for name in arguments.names if name not in everything]:
        parser.error(f"there is no benchmark called {unknown[0]}; choose from {', '.join(everything)}")
    print(common.machine())
    for name in arguments.names or USUAL:
        print(f"\n{name}", flush=True)
        everything[name](arguments.short)
