"""Steps a second on the same work. The libraries take turns, and each ratio is a median over the turns."""

from statistics import median

from common import BF16, verdict
from turns import Run, ratios, spread, take_turns

# For each workload: its peers, the steps in a turn, and the target ratio to the faster peer.
WORK = {
    "nature": (("pfrl", "sb3"), 96, 4 if BF16 else 2.7),
    "recurrent": (("pfrl",), 16, 4 if BF16 else 2),
    "cartpole": (("pfrl", "sb3", "sbx"), 1600, 2.2),
    "rainbow": (("pfrl",), 48, 1),
    "iqn": (("pfrl",), 16, 1),
}


def main(short, workloads=("nature", "recurrent", "cartpole")):
    for work in workloads:
        others, steps, target = WORK[work]
        cores = 1 if work == "cartpole" else None
        runs = {name: Run("contenders.py", (name, work, "cpu", steps), cores=cores) for name in ("backtrail", *others)}
        rates = take_turns(runs, 2 if short else 5)
        found = ratios(rates["backtrail"], rates[max(others, key=lambda name: median(rates[name]))])
        speeds = ", ".join(f"{name} {median(rates[name]):,.1f}" for name in runs)
        print(
            f"  {work}: {speeds} steps/s; {spread(found)} the faster peer; "
            f"target {target}x {verdict(median(found) >= target)}",
            flush=True,
        )


def distributional(short):
    main(short, ("rainbow", "iqn"))


def on_a_gpu(short):
    """The same work with every library on the GPU, where turns of the same length need more steps."""
    for work in ("nature",) if short else WORK:
        others, steps, _ = WORK[work]
        others = [name for name in others if name != "sbx"]  # which would need JAX's own build for the GPU
        steps = 1600 if work == "cartpole" else 8 * steps
        runs = {name: Run("contenders.py", (name, work, "cuda", steps)) for name in ("backtrail", *others)}
        rates = take_turns(runs, 5)
        found = ratios(rates["backtrail"], rates[max(others, key=lambda name: median(rates[name]))])
        speeds = ", ".join(f"{name} {median(rates[name]):,.0f}" for name in runs)
        print(f"  {work}: {speeds} steps/s; {spread(found)} the faster peer", flush=True)
