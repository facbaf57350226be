"""The compiled loops over a graph of remembered states."""

from typing import Any, NamedTuple

import numpy as np

from backtrail.kernels.jit import jit
from backtrail.planning.neighbour_kernels import Near, insert, link, offer, place

NONE = -1  # no node, as after a terminal step, or no further edge
# The entries of `Arrays.used`. The last two count second tries of an action, and those that had another outcome.
NODES, EDGES, CURSOR, SECOND_TRIES, SURPRISES = 0, 1, 2, 4, 5
ONE: Any = np.int64(1)  # a budget. For the literal 1, numba would compile `back_up` a second time.
WIDE = 256  # a node with more edges than this is backed up only in its turn, so that no step waits for it
TINY = 1e-30  # smaller values count as 0, because arithmetic on denormal floats is slow
TIE = 1e-4  # values that differ by less than this share are equal, but for rounding
NOVELTY_DISCOUNT = 0.98  # for each step of the way to something untried
TRIED = 0.01  # an action counts as tried once the chance that it still hides something is below this
SPARSE = 3.0  # in radii. Novelty is the fourth power of the distance to the last link, and is 1 from here on.
IMPLAUSIBLE = 1e-5  # a run of equal outcomes that is less likely than this shows that the rules have changed


class Arrays(NamedTuple):
    """A node is a state. An edge is one outcome of one action there, however often it has happened."""

    used: np.ndarray
    node_table: np.ndarray  # open addressing: 1 + the index of a key, or 0
    edge_table: np.ndarray
    node_key: np.ndarray
    node_q: np.ndarray  # [N, A]: the network's values when it last saw the state, doubted; −inf if illegal
    node_planned: np.ndarray  # [N, A]: the backed-up values of the actions tried
    node_ahead: np.ndarray  # [N, A]: the same for novelty
    node_tries: np.ndarray  # [N, A]
    node_joined: np.ndarray  # [N, A]: `node_planned`, averaged with the nearest states'; NaN where none has any
    node_novelty: np.ndarray  # [N, A]: 1 for an untried action, and less the further it leads to one
    node_value: np.ndarray  # [N, 2]: the best legal action's value, and the highest novelty
    node_degree: np.ndarray
    node_edge: np.ndarray  # its newest edge
    edge_key: np.ndarray
    edge_source: np.ndarray
    edge_action: np.ndarray
    edge_target: np.ndarray
    edge_count: np.ndarray
    edge_run: np.ndarray  # how many of its action's latest tries in a row had this outcome
    edge_reward: np.ndarray  # summed over the count
    edge_id: np.ndarray  # of its newest step in replay
    edge_older: np.ndarray  # the next edge of the same node


@jit
def mixed(first: int, second: int) -> int:
    """One key from two numbers, by SplitMix64's finaliser."""
    x = np.uint64(first) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(second)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(x ^ (x >> np.uint64(31)))  # type: ignore[return-value]


@jit
def chain(column: np.ndarray, slots: np.ndarray, before: np.ndarray, keys: np.ndarray) -> None:
    """Write the keys of histories at `slots`: those at the slots `before`, or NONE, and one more step's `keys`."""
    for i, slot in enumerate(slots):
        column[slot] = mixed(0 if before[i] == NONE else column[before[i]], keys[i])


@jit
def place_of(table: np.ndarray, keys: np.ndarray, key: int) -> int:
    """Where the table has this key, or would put it."""
    at = key & (len(table) - 1)
    while table[at] and keys[table[at] - 1] != key:
        at = (at + 1) & (len(table) - 1)
    return at


@jit
def index(g: Arrays) -> None:
    """Fill the empty tables, and each node's list of edges and counts, from the nodes' keys and the edges."""
    for node in range(g.used[NODES]):
        g.node_table[place_of(g.node_table, g.node_key, g.node_key[node])] = node + 1
        g.node_edge[node], g.node_degree[node] = NONE, 0
        g.node_tries[node].fill(0)
    for edge in range(g.used[EDGES]):
        source = g.edge_source[edge]
        g.edge_table[place_of(g.edge_table, g.edge_key, g.edge_key[edge])] = edge + 1
        g.edge_older[edge], g.node_edge[source] = g.node_edge[source], edge
        g.node_degree[source] += 1
        g.node_tries[source, g.edge_action[edge]] += g.edge_count[edge]


@jit
def find(table: np.ndarray, known: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """The index of each of the `keys` among the `known`, or NONE."""
    found, last = np.empty(len(keys), np.int64), len(table) - 1
    for i, key in enumerate(keys):  # the first probes come together, so that their cache misses overlap
        found[i] = table[key & last] - 1
    for i, key in enumerate(keys):
        if found[i] != NONE and known[found[i]] != key:
            found[i] = table[place_of(table, known, key)] - 1
    return found


@jit
def with_mask(g: Arrays, key: int, illegal: np.ndarray) -> int:
    """The key of a state under this mask. It is the state's own if the mask is the one that it was first seen with."""
    node, masked, differs = g.node_table[place_of(g.node_table, g.node_key, key)] - 1, key, False
    if node == NONE or illegal.all():
        return key
    for a in range(len(illegal)):
        masked = mixed(masked, np.int64(illegal[a]))  # type: ignore[arg-type]
        differs |= illegal[a] != (g.node_q[node, a] == -np.inf)
    return masked if differs else key


@jit
def add_edge(g: Arrays, source: int, action: int, target: int, reward: float, step_id: int) -> None:
    key = mixed(mixed(g.node_key[source], action), 0 if target == NONE else g.node_key[target])
    key = mixed(key, np.int64(reward > 0)) if reward else key  # type: ignore[arg-type]
    at = place_of(g.edge_table, g.edge_key, key)
    edge = g.edge_table[at] - 1
    if edge != NONE and g.edge_id[edge] == step_id:  # this very step is in the graph already
        return
    if g.node_tries[source, action] == 1:
        g.used[SECOND_TRIES] += 1
        g.used[SURPRISES] += edge == NONE
    if edge == NONE:
        edge = g.used[EDGES]
        g.edge_key[edge], g.edge_source[edge], g.edge_action[edge], g.edge_target[edge] = key, source, action, target
        g.edge_older[edge], g.node_edge[source], g.edge_table[at] = g.node_edge[source], edge, edge + 1
        g.node_degree[source] += 1
        g.used[EDGES] += 1
    g.edge_count[edge] += 1
    g.edge_reward[edge] += reward
    g.edge_id[edge] = step_id
    g.node_tries[source, action] += 1
    if g.node_degree[source] <= WIDE:
        extend_run(g, edge)


@jit
def extend_run(g: Arrays, edge: int) -> None:
    """This outcome has come again. If the earlier tries cannot explain its run, they are forgotten."""
    source, action, count = g.edge_source[edge], g.edge_action[edge], g.edge_count[edge]
    run, tries = g.edge_run[edge] + 1, g.node_tries[source, action]
    has_changed = run > 2 and tries > count and ((count - run + 1) / (tries - run + 2)) ** run < IMPLAUSIBLE
    reward, other = g.edge_reward[edge] / count, g.node_edge[source]
    while other != NONE:
        if g.edge_action[other] == action:
            g.edge_run[other] = 0
            if has_changed:
                g.edge_count[other], g.edge_reward[other] = 0, 0.0
        other = g.edge_older[other]
    g.edge_run[edge] = run
    if has_changed:
        g.edge_count[edge], g.edge_reward[edge], g.node_tries[source, action] = run, run * reward, run


@jit
def back_up(g: Arrays, near: Near, node: int, budget: int, gamma: float) -> int:
    """Back up nodes from this one to ever older ones, until `budget` edges are spent. Returns the next in turn.

    An action gets the mean of `r + γ·V(s′)` over its steps from this state and the nearest ones, or else keeps the
    network's value. Its novelty is the chance that it hides an outcome, or else leads to an action that does.
    """
    q, planned, ahead, tries, value = g.node_q, g.node_planned, g.node_ahead, g.node_tries, g.node_value
    joined, novelty, links, weights = g.node_joined, g.node_novelty, near.node_link, near.node_weight
    newest, older, degree, mix = g.node_edge, g.edge_older, g.node_degree, near.node_mix
    action, target, count, reward = g.edge_action, g.edge_target, g.edge_count, g.edge_reward
    totals, chance = np.zeros((q.shape[1], 2)), g.used[SURPRISES] / (g.used[SECOND_TRIES] + 1)
    linked = links.shape[2] if near.gain.any() else 0
    while budget > 0:
        edge = newest[node]
        while edge != NONE:
            totals[action[edge], 0] += reward[edge]
            if target[edge] != NONE:
                totals[action[edge], 0] += gamma * count[edge] * value[target[edge], 0]
                totals[action[edge], 1] += NOVELTY_DISCOUNT * count[edge] * value[target[edge], 1]
            edge = older[edge]
        best, most_novel, crowd = -np.inf, 0.0, 0.0
        for a in range(len(totals) if linked else 0):
            crowd = max(crowd, weights[node, a, -1])
        sparse = min((1 / crowd - 1) / SPARSE**4, 1.0) if crowd else 1.0
        for a in range(len(totals)):
            mass, total, further, hidden = float(tries[node, a]), totals[a, 0], totals[a, 1], 1.0
            if mass:
                planned[node, a] = 0.0 if abs(total) < TINY * mass else total / mass
                ahead[node, a] = 0.0 if further < TINY * mass else further / mass
                totals[a, 0], totals[a, 1], hidden = 0.0, 0.0, chance ** min(tries[node, a], 64) if chance else 0.0
            for k in range(linked):
                weight, other = mix[node, a, k], links[node, a, k]
                mass += weight
                total, further = total + weight * planned[other, a], further + weight * ahead[other, a]
            joined[node, a] = np.nan if mass == 0 else 0.0 if abs(total) < TINY * mass else total / mass
            hidden = hidden * sparse if hidden > TRIED else 0.0
            novelty[node, a] = hidden + (1 - hidden) * further / mass if mass else 1.0
            if q[node, a] > -np.inf:
                best, most_novel = max(best, joined[node, a] if mass else q[node, a]), max(most_novel, novelty[node, a])
        value[node, 0], value[node, 1] = best, most_novel
        budget -= max(degree[node], 1)
        node = (node if node else g.used[NODES]) - 1
    return node


@jit
def doubted(value: float, doubt: float) -> float:
    """A maximum over many guesses picks the luckiest, so a guess must beat a remembered way by a margin."""
    return value - doubt * abs(value)


@jit
def add_states(
    g: Arrays,
    near: Near,
    keys: np.ndarray,
    points: np.ndarray,
    q: np.ndarray,
    illegal: np.ndarray,
    gamma: float,
    doubt: float,
) -> tuple[np.ndarray, float]:
    """Returns their nodes, and how many were known. A state that is only near known ones counts in part."""
    nodes, known, joins = np.empty(len(keys), np.int64), 0.0, near.gain.any()
    for i in range(len(keys)):
        key = with_mask(g, keys[i], illegal[i])
        at = place_of(g.node_table, g.node_key, key)
        is_new = not g.node_table[at]
        if is_new:
            node = g.used[NODES]
            g.node_key[node], g.node_edge[node], g.node_table[at] = key, NONE, node + 1
            g.used[NODES] += 1
            place(near, node, points[i])
        node = nodes[i] = g.node_table[at] - 1
        has_mask = not illegal[i].all()  # one that allows nothing, as at an episode's end, changes nothing
        for a in range(q.shape[1]):
            is_illegal = illegal[i, a] if has_mask else g.node_q[node, a] == -np.inf
            g.node_q[node, a] = -np.inf if is_illegal else doubted(q[i, a], doubt)
        known += not is_new
        if joins and is_new:
            link(near, node)
            for a in range(q.shape[1]):
                known += near.node_weight[node, a, 0] / q.shape[1]
        if g.node_degree[node] <= WIDE:
            back_up(g, near, node, ONE, gamma)
    return nodes, known


@jit
def add_steps(
    g: Arrays,
    near: Near,
    sources: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    targets: np.ndarray,
    ids: np.ndarray,
    gamma: float,
) -> None:
    joins = near.gain.any()
    for i, source in enumerate(sources):
        if source == NONE:
            continue
        action = actions[i]
        is_first = not g.node_tries[source, action]
        add_edge(g, source, action, targets[i], rewards[i], ids[i])
        if g.node_degree[source] <= WIDE or is_first:
            back_up(g, near, source, ONE, gamma)
        if joins and is_first:
            insert(near, source, action)
            offer(near, source, action)


@jit
def node_at(g: Arrays, near: Near, key: int, point: np.ndarray) -> int:
    """The node of this state. A new one gets the spare row after the last node, which is no part of the graph."""
    node = g.node_table[place_of(g.node_table, g.node_key, key)] - 1
    if node == NONE:
        node = g.used[NODES]
        g.node_edge[node] = NONE
        place(near, node, point)
        if near.gain.any():
            link(near, node)
        back_up(g, near, node, ONE, 0.0)
    return node


@jit
def look_up(
    g: Arrays, near: Near, keys: np.ndarray, points: np.ndarray, q: np.ndarray, doubt: float
) -> tuple[np.ndarray, np.ndarray]:
    """The values and novelties [B, A]. Where nothing is known the values are `q`, and elsewhere its are doubted."""
    values, novelty = q.copy(), np.empty_like(q)
    for i, key in enumerate(keys):
        node = node_at(g, near, key, points[i])
        joined, is_known = g.node_joined[node], False
        for a in range(q.shape[1]):
            novelty[i, a], is_known = g.node_novelty[node, a], is_known or not np.isnan(joined[a])
        for a in range(q.shape[1] * is_known):
            values[i, a] = doubted(q[i, a], doubt) if np.isnan(joined[a]) else joined[a]
    return values, novelty


@jit
def with_masks(g: Arrays, keys: np.ndarray, illegal: np.ndarray) -> np.ndarray:
    return np.array([with_mask(g, keys[i], illegal[i]) for i in range(len(keys))], np.int64)


@jit
def best_actions(joined: np.ndarray, q: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    found = np.zeros((len(nodes), q.shape[1]), np.bool_)
    for i, node in enumerate(nodes):
        if node != NONE:
            best = -np.inf
            for a in range(q.shape[1]):
                if q[node, a] > -np.inf:
                    best = max(best, q[node, a] if np.isnan(joined[node, a]) else joined[node, a])
            for a in range(q.shape[1]):
                found[i, a] = q[node, a] > -np.inf and joined[node, a] >= best - TIE * abs(best)
    return found
