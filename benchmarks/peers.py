"""Steps a second on the same work. The libraries take turns, and each ratio is a median over the rounds."""

from statistics import median

from common import BF16, in_own_process, verdict

ROUNDS = 3
# For each workload: its peers, the steps timed, and the target ratio to the faster peer.
WORK = {
    "nature": (("pfrl", "sb3"), 800, 4 if BF16 else 1.5),
    "recurrent": (("pfrl",), 120, 4 if BF16 else 1.5),
    "cartpole": (("pfrl", "sb3"), 8000, 3),
}


def main(workloads=WORK):
    for work in workloads:
        others, steps, target = WORK[work]
        names = ("backtrail", *others)
        rounds = [{name: in_own_process("contenders.py", name, work, steps) for name in names} for _ in range(ROUNDS)]
        ratios = sorted(rates["backtrail"] / max(rates[name] for name in others) for rates in rounds)
        speeds = ", ".join(f"{name} {median(rates[name] for rates in rounds):,.1f}" for name in names)
        print(
            f"  {work}: {speeds} steps/s; {median(ratios):.2f}x the faster peer ({ratios[0]:.2f} to {ratios[-1]:.2f}); "
            f"target {target}x {verdict(median(ratios) >= target)}",
            flush=True,
        )
