import json


def write_run(folder, returns, agent="dqn", env="pong", score=None, run=(), **settings):
    folder.mkdir(parents=True)
    config = {"format": 1, "agent": agent, "env": env, "settings": settings, "run": {"eval_episodes": 4, **dict(run)}}
    (folder / "config.json").write_text(json.dumps(config))
    rows = "".join(f"{10 * step},{value},10\n" for step, value in enumerate(returns, 1))
    (folder / "episodes.csv").write_text("steps,return,length\n" + rows)
    (folder / "statistics.csv").write_text("steps,elapsed,average_q\n20,1.0,0.5\n40,5.0,0.75\n")
    header = "steps\tepisodes\telapsed\tmean\tstdev\tstochastic_mean\tstochastic_stdev\n"
    (folder / "scores.txt").write_text(header + ("" if score is None else f"40\t4\t6\t{score + 1}\t2\t{score}\t0\n"))
