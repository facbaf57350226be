"""Why the published planner does not help: its values against the true ones, on a maze that is solved exactly.

python results/scripts/planning_diagnosis.py

The published EVA trains for a short while. Its network and its replay are then frozen, and each row of the table
removes one more suspect, so nothing but planning differs between the rows.
"""

import collections
import itertools
import tempfile

import numpy as np
from sparse_tasks import MOVES, Maze

import backtrail as bt
from backtrail.ops.planning import trajectory_backup

GAMMA, SEEDS, STEPS, FOLLOWED, LENGTH = 0.99, range(5), 8000, 10, 50


def solved(env, states, place):
    """The observations and the true action values of `states`, by value iteration on the environment itself."""
    index, steps = {state: i for i, state in enumerate(states)}, []
    for state, action in itertools.product(states, range(len(MOVES))):
        place(env, state)
        _, reward, done, *_ = env.step(action)
        steps.append((reward, GAMMA * (not done), 0 if done else index[tuple(env.place), state[1]]))
    reward, discount, following = (np.reshape(column, (len(states), -1)) for column in zip(*steps))
    q = np.zeros_like(reward)
    for _ in range(100):
        q = reward + discount * q.max(1)[following]
    return np.array([place(env, state) or env.seen() for state in states]), q


def maze():
    def place(env, state):
        env.place, env.steps = np.array(state[0]), 0

    env = Maze()
    return solved(env, [(tuple(cell), None) for cell in np.argwhere(np.isin(env.cells, [".", "S"]))], place)


def along_equal_states(agent, observations, optimistic):
    """The backup along the newest trajectories from exactly each state, and whether any of them was paid."""
    store, rows = agent.replay.store, collections.defaultdict(list)
    seen = store.read(np.arange(store.extent))[0]
    q = np.asarray(agent.network.infer((seen,), agent.device)[0])
    for slot in np.flatnonzero(store.has_action):
        rows[seen[slot].tobytes()].append(slot)
    values, paid = agent.q_values(observations), np.zeros(len(observations), bool)
    for i, obs in enumerate(agent.layout.encode(observations, 0)[0]):
        if starts := rows[obs.tobytes()][-FOLLOWED:]:
            steps = store.read_trajectory(np.array(starts), LENGTH)
            along = q[steps.slots]
            taken = np.eye(len(MOVES), dtype=bool)[np.vstack([steps.action, steps.action[-1:]])]
            legal = None if optimistic else taken | ~np.vstack([steps.valid, steps.valid[-1:] & False])[..., None]
            planned = trajectory_backup(along, steps.action, steps.reward, steps.terminal, steps.valid, GAMMA, legal)
            values[i], paid[i] = planned[0].mean(0), (steps.valid & (steps.reward > 0)).any()
    return values, paid


def variants(agent, observations):
    def published():
        return np.vstack([agent.q_values(some, planned=True) for some in np.array_split(observations, 8)])

    network, store = agent.q_values(observations), agent.replay.store
    yield "The network alone", network
    yield "EVA as published", published()
    slots = np.arange(store.extent)
    agent.loop.planner.embeddings.write(slots, agent.network.infer(store.read(slots), agent.device)[1])
    yield "With fresh keys and values", published()
    exact, paid = along_equal_states(agent, observations, optimistic=True)
    yield "And only equal states as neighbours", 0.6 * network + 0.4 * exact
    yield "And no mixing with the network", exact
    yield "And no maximum over untaken actions", along_equal_states(agent, observations, optimistic=False)[0]
    with tempfile.TemporaryDirectory() as folder:
        agent.save(folder)
        graph = bt.agents.EVA(agent.observation_space, agent.action_space)
        bt.load(folder, memory_weight=0).save(folder)
        graph.load(folder)
    graph.replay.add_episodes(agent.replay.episodes())
    yield "The graph, on the same network and replay", graph.q_values(observations, planned=True)
    print(f"Seed {agent.seed}: from {paid.mean():.0%} of the states, one of the followed trajectories is paid.")


if __name__ == "__main__":
    (observations, true), found = maze(), collections.defaultdict(list)
    chosen = np.random.default_rng(0).permutation(len(true))
    observations, true = observations[chosen], true[chosen]
    for seed in SEEDS:
        agent = bt.agents.EVA(*bt.spaces_of(Maze), planner="TrajectoryPlanner", seed=seed)
        bt.train(agent, Maze, STEPS, eval_interval=None, progress=False, threads=1)
        for name, q in variants(agent, observations):
            is_best = true[np.arange(len(q)), q.argmax(1)] > true.max(1) - 1e-9
            found[name].append([abs(q - true).mean(), (q - true).mean(), is_best.mean()])
    print("\n| Values | Error | Bias | Best action |\n|---|---|---|---|")
    for name, rows in found.items():
        print("| {} | {:.2f} | {:+.2f} | {:.0%} |".format(name, *np.mean(rows, 0)))
