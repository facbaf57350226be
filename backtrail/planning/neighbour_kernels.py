"""The compiled search for the nearest remembered steps, in one k-d tree for each action.

A tree halves its box at each level and keeps one state at each fork, so it grows a step at a time and never needs
balancing. Libraries' trees must be rebuilt to grow.
"""

from typing import NamedTuple

import numpy as np

from backtrail.kernels.jit import jit

DEEPEST = 96  # a state that would lie deeper has many others just like it, and is left out
MOST_COMPARED = 160  # in one search, nearest boxes first. So its time is bounded, and in many dimensions it may miss.
BALANCING_STEPS = 4
LEAST_KEPT = 0.1  # of a weight, in one of those steps
REACH = 6.0  # in radii. Steps that lie further away are not linked.


class Near(NamedTuple):
    """Each node's `node_link` [N, A, K] to the nearest others where an action was tried, heaviest first."""

    gain: np.ndarray  # [D]: a difference in each feature, times this, is a distance in radii
    box: np.ndarray  # [2, D]: the lowest and the highest value that the trees expect
    root: np.ndarray  # [A]: 1 + a node, or 0
    node_point: np.ndarray  # [N, D]
    node_link: np.ndarray
    node_weight: np.ndarray  # 1 for an equal state, ½ at one radius, and 0 for no link
    node_mix: np.ndarray  # the weights that values are averaged by, from `balance`
    node_child: np.ndarray  # [N, A, 2]: as `root`
    node_axis: np.ndarray  # [N, A]
    node_cut: np.ndarray


@jit
def place(near: Near, node: int, point: np.ndarray) -> None:
    """Give a node its features, and no links. Here and below, loops compile much sooner than slices do."""
    for j in range(len(point)):
        near.node_point[node, j] = point[j]
    near.node_weight[node].fill(0)
    near.node_mix[node].fill(0)


@jit
def insert(near: Near, node: int, action: int) -> None:
    """Put a node into the tree of an action that has been tried there."""
    point, child, low, high = near.node_point[node], near.node_child, near.box[0].copy(), near.box[1].copy()
    parent, side, at = -1, 0, near.root[action] - 1
    for _ in range(DEEPEST):
        if at < 0:
            axis = 0
            for j in range(len(point)):
                axis = j if (high[j] - low[j]) * near.gain[j] > (high[axis] - low[axis]) * near.gain[axis] else axis
            near.node_axis[node, action], near.node_cut[node, action] = axis, (low[axis] + high[axis]) / 2
            child[node, action, 0] = child[node, action, 1] = 0
            if parent < 0:
                near.root[action] = node + 1
            else:
                child[parent, action, side] = node + 1
            return
        axis, cut = near.node_axis[at, action], near.node_cut[at, action]
        side = int(point[axis] >= cut)
        (low if side else high)[axis] = cut
        parent, at = at, child[at, action, side] - 1


@jit
def link(near: Near, node: int) -> None:
    """Find a node's links afresh."""
    gain, _, root, points, links, weights, _, child, axes, cuts = near
    count, features = links.shape[2], len(gain)
    waiting, bounds, found = np.empty(DEEPEST + 1, np.int64), np.empty(DEEPEST + 1), np.empty(count)
    for a in range(len(root)):
        found.fill(REACH**2)
        waiting[0], bounds[0], top, compared = root[a] - 1, 0.0, 1, 0
        while top and compared < MOST_COMPARED:
            top -= 1
            at, bound = waiting[top], bounds[top]
            while at >= 0 and bound < found[-1]:
                squared, compared = 0.0, compared + 1
                for j in range(features):
                    squared += ((points[at, j] - points[node, j]) * gain[j]) ** 2
                if squared < found[-1] and at != node:
                    k = count - 1
                    while k and found[k - 1] > squared:
                        found[k], links[node, a, k], k = found[k - 1], links[node, a, k - 1], k - 1
                    found[k], links[node, a, k] = squared, at
                beyond = (points[node, axes[at, a]] - cuts[at, a]) * gain[axes[at, a]]
                side = int(points[node, axes[at, a]] >= cuts[at, a])
                if child[at, a, 1 - side]:
                    waiting[top], bounds[top], top = child[at, a, 1 - side] - 1, max(bound, beyond * beyond), top + 1
                at = child[at, a, side] - 1
        for k in range(count):
            weights[node, a, k] = 1 / (1 + found[k] ** 2) if found[k] < REACH**2 else 0
        balance(near, node, a)


@jit
def balance(near: Near, node: int, action: int) -> None:
    """Shift weight between an action's links until their mean position is near the node's own.

    Otherwise a plan could drift towards wherever values are higher, merely because its links lie on that side. The
    weights stay positive and keep their sum, so that value iteration still converges.
    """
    gain, points, links, weights, mix = near.gain, near.node_point, near.node_link, near.node_weight, near.node_mix
    count, features, mass = 0, len(gain), 0.0
    work = np.zeros((links.shape[2] + 2, features + 1))  # each link's offset and its part of the bias, then two means
    offset, bias, change = work[:-2], work[-2], work[-1]
    for k in range(links.shape[2]):
        mix[node, action, k] = np.sqrt(weights[node, action, k])
        if weights[node, action, k]:
            count, mass = k + 1, mass + weights[node, action, k]
            for j in range(features):
                offset[k, j] = (points[links[node, action, k], j] - points[node, j]) * gain[j]
    for step in range(BALANCING_STEPS + 1 if count else 0):
        total, along, squared = 0.0, 0.0, 0.0
        for k in range(count):
            total += mix[node, action, k]
        for k in range(count):
            mix[node, action, k] *= mass / total
        if step == BALANCING_STEPS:
            return
        for j in range(features):
            bias[j] = change[j] = 0.0
            for k in range(count):
                bias[j] += mix[node, action, k] * offset[k, j] / mass
        for k in range(count):
            part = 0.0
            for j in range(features):
                part += bias[j] * (offset[k, j] - bias[j])
            for j in range(features):
                change[j] += mix[node, action, k] * part * offset[k, j] / mass
            offset[k, -1] = part
        for j in range(features):
            along, squared = along + bias[j] * change[j], squared + change[j] ** 2
        if squared < 1e-12:
            return
        for k in range(count):  # the step that would leave the least bias
            mix[node, action, k] *= min(max(1 - offset[k, -1] * along / squared, LEAST_KEPT), 1 / LEAST_KEPT)


@jit
def offer(near: Near, node: int, action: int) -> None:
    """The nodes that this one is linked to take its new step among their own links, if it is nearer than those."""
    links, weights = near.node_link, near.node_weight
    for a in range(links.shape[1]):
        for i in range(links.shape[2]):
            other, weight, k = links[node, a, i], weights[node, a, i], links.shape[2] - 1
            if weight == 0 or weight <= weights[other, action, k]:
                continue
            is_linked = False
            for j in range(k + 1):
                is_linked |= links[other, action, j] == node and weights[other, action, j] > 0
            if is_linked:
                continue
            while k and weights[other, action, k - 1] < weight:
                links[other, action, k], weights[other, action, k] = (
                    links[other, action, k - 1],
                    weights[other, action, k - 1],
                )
                k -= 1
            links[other, action, k], weights[other, action, k] = node, weight
            balance(near, other, action)


@jit
def plant(near: Near, tries: np.ndarray) -> None:
    """Build the trees afresh, for the nodes with these `tries` [N, A]. The newest go in first."""
    near.root.fill(0)
    for node in range(len(tries) - 1, -1, -1):
        for a in range(tries.shape[1]):
            if tries[node, a]:
                insert(near, node, a)


@jit
def link_all(near: Near, nodes: int) -> None:
    for node in range(nodes):
        link(near, node)
