"""A figure of what the graph planner has visited, its values and its plan."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from backtrail.agents import DQN
from backtrail.base.errors import UsageError
from backtrail.envs.normalisers import reward_unit
from backtrail.planning.graph import Graph
from backtrail.planning.graph_planner import GraphPlanner
from backtrail.planning.graph_values import MOST_FEATURES
from backtrail.report.style import COLOURS, MARKERS, Sheet, Width, require_format, save

LONGEST_ROUTE = 1000
MOST_CELLS = 10_000  # of a grid that is drawn as squares


def plot_plan(
    agent: DQN,
    out: str | os.PathLike | None = None,
    features: Sequence[int] = (0, 1),
    names: Sequence[str] | None = None,
    width: Width = "page",
    position: Callable[[Any], Sequence[float]] | None = None,
) -> Figure:
    """The states that an EVA `agent` remembers, in three panels: when it came there, their values, and its plan.

    The axes are two `features` of the observation, with these `names`. For a grid world, give a function `position`
    from one stored observation to its row and column, such as `lambda cell: divmod(cell.item(), 8)`. The plan is each
    state's best action, and the remembered route from the first state. `out` saves the figure as .png, .svg or .pdf,
    and `width` is as in `plot`.
    """
    graph = _graph_of(agent)
    require_format(out)
    if names is not None and (isinstance(names, str) or len(names) != 2):
        raise UsageError(f"names must be a name for each of the two axes, not {names!r}.")
    points = _positions(agent, graph, position) if position else _features(graph, features)
    names = names or (("column", "row") if position else [f"Feature {index}" for index in features])
    options = graph.options(np.arange(graph.nodes))
    values, best = options.max(1) * reward_unit(agent), options.argmax(1)
    shown = np.flatnonzero(~np.isnan(points[:, 0]))
    first, most_valued = (
        _one_at_each_point(points, shown),
        _one_at_each_point(points, shown[np.argsort(-values[shown])]),
    )

    figure = Sheet(width, 3, across=3, height=2.5)
    for axes, title in zip(figure.axes, ("Where it has been", "Planned value", "Best action")):
        figure.finish(axes, title, *names)
    visited, valued, planned = figure.axes
    dots: dict[str, Any] = dict(s=float(np.clip(6000 / len(first), 0.8, 30)), linewidths=0, rasterized=True)
    for axes, nodes, colours, label in (
        (visited, first, first, "States known by then"),
        (valued, most_valued, values[most_valued], "Discounted return"),
    ):
        drawn = _draw(axes, points[nodes], colours, dots, as_grid=position is not None)
        bar = figure.colorbar(drawn, location="bottom", ax=axes)
        bar.set_label(label, fontsize=figure.points)
        bar.ax.tick_params(labelsize=figure.points)

    marks, action_names = {}, agent.actions.names()
    for place, action in enumerate(np.unique(best[most_valued])):
        look, (x, y) = _look(place), points[most_valued[best[most_valued] == action]].T
        planned.scatter(x, y, **look, **dots)
        marks[f"action {action_names[action]}"] = Line2D([], [], linestyle="", **look)
    route = graph.route(graph.outcomes(0, int(best[0]))[:1], LONGEST_ROUTE)
    (line,) = planned.plot(*points[graph.arrays.edge_source[route]].T, color="black", linewidth=1)
    for axes in (visited, valued, planned) if position else ():
        axes.set(xlim=sorted(valued.get_xlim()), ylim=sorted(valued.get_ylim(), reverse=True), aspect="equal")
        axes.set_anchor("S")
        axes.locator_params(integer=True)
    figure.add_legend(None, marks | {"route from the first state": line})
    if out is not None:
        save(figure, out)
    return figure


def _graph_of(agent: DQN) -> Graph:
    planner = agent.loop.planner if isinstance(agent, DQN) else None
    if not isinstance(planner, GraphPlanner):
        raise UsageError("plot_plan needs an agent with the graph planner, such as bt.agents.EVA with its defaults.")
    if not planner.graph.edges:
        raise UsageError("The planner remembers nothing: it has not trained, or planning was off when it was saved.")
    return planner.graph


def _features(graph: Graph, features: Sequence[int]) -> np.ndarray:
    count = graph.neighbours.features
    if count < 2:
        raise UsageError(
            f"Only a feed-forward agent's observations of 2 to {MOST_FEATURES} numbers can be drawn by their features. "
            "Give position=, a function from an observation to its row and column."
        )
    if len(features) != 2 or not all(index in range(count) for index in features):
        raise UsageError(f"features must be two whole numbers from 0 to {count - 1}, not {features!r}.")
    return graph.neighbours.arrays.node_point[: graph.nodes, list(features)]


def _positions(agent: DQN, graph: Graph, position: Callable[[Any], Sequence[float]]) -> np.ndarray:
    """Each node's column and row, or NaN where replay has no step from it."""
    points = np.full((graph.nodes, 2), np.nan)
    for node, step_id in dict(zip(graph.arrays.edge_source[: graph.edges].tolist(), graph.step_ids)).items():
        if (obs := agent.observations_at(step_id[None])) is not None:
            if np.shape(found := position(_first_row(obs))) != (2,):
                raise UsageError(f"position must return a row and a column, as two numbers, not {found!r}.")
            points[node] = found[::-1]
    if np.isnan(points).all():
        raise UsageError("position needs replay's observations. Load the agent from a run that has its checkpoint.")
    return points


def _first_row(obs: Any) -> Any:
    if isinstance(obs, dict):
        return {key: _first_row(item) for key, item in obs.items()}
    return tuple(map(_first_row, obs)) if isinstance(obs, tuple) else obs[0]


def _one_at_each_point(points: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """The first of the `nodes` at each point, from the last of them to the first, so that the first lie on top."""
    return nodes[np.sort(np.unique(points[nodes], axis=0, return_index=True)[1])][::-1]


def _draw(axes: Axes, points: np.ndarray, colours: np.ndarray, dots: dict[str, Any], as_grid: bool) -> Any:
    low, high = points.min(0), points.max(0)
    if not (as_grid and (points == points.round()).all() and np.prod(high - low + 1) <= MOST_CELLS):
        return axes.scatter(points[:, 0], points[:, 1], c=colours, **dots)
    cells = np.full((high - low + 1).astype(int), np.nan)
    cells[*(points - low).astype(int).T] = colours
    axes.grid(False)
    return axes.pcolormesh(*(np.arange(first, last + 2) - 0.5 for first, last in zip(low, high)), cells.T)


def _look(place: int) -> dict[str, Any]:
    """Colours differ first, and then markers. After 49 of them, the marker is the number."""
    marker = MARKERS[place // len(COLOURS)] if place < len(COLOURS) * len(MARKERS) else f"${place}$"
    return dict(color=COLOURS[place % len(COLOURS)], marker=marker)
