"""Exporting an agent's network to ONNX."""

import copy
import logging
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from backtrail.agents.base import Agent
from backtrail.agents.team import TeamAgent
from backtrail.base.errors import BacktrailError, UsageError, import_extra
from backtrail.base.files import atomic_file
from backtrail.base.images import area_weights
from backtrail.base.observations import Leaf
from backtrail.envs.normalisers import Statistics, deviation, is_for_rewards, reward_unit
from backtrail.learners.head import ActionValues, Valuation
from backtrail.loops.off_policy import OffPolicyLoop
from backtrail.nn.device import match_tf32_flags
from backtrail.parts import BUILT_IN, Arbiter
from backtrail.report.text import significant

TOLERANCE = 0.05  # the share of an agent's score that its network alone may lack


def export(agent: Agent, out: str | os.PathLike) -> tuple[list[str], list[str]]:
    """Write one step of the `agent`'s network as the ONNX file `out`, and return the names of its inputs and outputs.

    It takes observations as the environment gives them. The file is written only if onnxruntime agrees with
    PyTorch on it. The file holds no planner, so an agent that acts on a plan is refused, unless its network alone
    scored as well in its last evaluation. Inside `agent.without_planning()`, the network is exported regardless.
    """
    if not isinstance(agent, Agent) or Path(out).suffix != ".onnx":
        raise UsageError(
            f"export takes a Backtrail agent and a name that ends in .onnx, not {type(agent).__name__} and {out}."
        )
    if isinstance(agent, TeamAgent):
        raise UsageError("A team cannot be exported to ONNX. Open it with bt.load, and use its act or its model.")
    _require_no_plan(agent)
    import_extra("onnxscript", "onnx")
    runtime = import_extra("onnxruntime", "onnx")
    match_tf32_flags()
    step = OneStep(agent).eval()
    example, logger = step.example(2), logging.getLogger("torch.onnx")
    level = logger.level
    try:
        logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")  # the exporter's remarks on its own internals
            program: Any = torch.onnx.export(
                step,
                tuple(example.values()),
                input_names=list(example),
                output_names=step.output_names,
                dynamic_shapes=(tuple({0: torch.export.Dim.DYNAMIC} for _ in example),),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).partition("\n")[0]
        raise BacktrailError(f"PyTorch cannot export this model to ONNX ({reason}). Replace that operation.") from error
    finally:
        logger.setLevel(level)
    model = program.model_proto.SerializeToString()
    session, trial = runtime.InferenceSession(model, providers=["CPUExecutionProvider"]), step.example(3)
    with torch.no_grad():
        expected = step(*trial.values())
    for name, ours, theirs in zip(
        step.output_names, expected, session.run(None, {k: v.numpy() for k, v in trial.items()})
    ):
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-3, atol=1e-3):
            raise BacktrailError(f"onnxruntime's {name} differs from PyTorch's, so {out} was not written.")
    with atomic_file(Path(out)) as file:
        file.write(model)
    return list(example), step.output_names


def _require_no_plan(agent: Agent) -> None:
    planner = getattr(agent.loop, "planner", None)
    if (
        planner is None
        or (isinstance(agent.loop, OffPolicyLoop) and not agent.loop.plans_in_evaluation)
        or (isinstance(planner, Arbiter) and not planner.plan_leads)
    ):
        return
    if type(planner) in BUILT_IN["planner"] and planner.memory is None:
        return
    scores = agent.last_scores
    if scores.get("t") != agent.loop.clock.t:
        cause = "has not been evaluated since it last trained. Evaluate it first"
    elif scores["without_planning"] < scores["mean"] - TOLERANCE * abs(scores["mean"]):
        both = significant(scores["mean"]), significant(scores["without_planning"])
        cause = "scored {} with it and {} without. Train it for longer".format(*both)
    else:
        return
    raise UsageError(
        f"An ONNX file cannot hold a plan, and this agent acts on one and {cause}. To export the network regardless, "
        "do so inside `with agent.without_planning():`, or pass --without-planning."
    )


class OneStep(nn.Module):
    """All that lies between an environment's observation and the agent's action values, logits or action."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.network = copy.deepcopy(agent.network).cpu()
        self.network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        self.network.bf16 = False
        self.layout, self.actions = agent.layout, agent.actions
        self.wrapper, self.input_name = _wrapper_of(agent.env_statistics, self.layout.space)
        self.reward_unit = reward_unit(agent)
        self.n_actions = self.actions.size if self.actions.is_index else 0
        self.valuation: Valuation | None = getattr(agent, "valuation", None)
        self.has_cvar = self.valuation is not None and self.valuation.settings.cvar < 1
        self.gives_actions = not isinstance(agent.action_space, spaces.Discrete)
        self.output_names = [
            *["logits" if self.valuation is None else "q_values"] * bool(self.actions.choices),
            *["cvar"] * self.has_cvar,
            *(".".join(["action", *map(str, part.path)]) for part in self.actions.parts if self.gives_actions),
            *["next_state"] * bool(self.network.state_size),
        ]

    def example(self, batch: int) -> dict[str, Tensor]:
        space, generator = copy.deepcopy(self.layout.space), torch.Generator().manual_seed(batch)
        space.seed(batch)
        rows, inputs = [space.sample() for _ in range(batch)], {}
        for place, leaf in enumerate(self.layout.leaves):
            values = np.asarray(self.layout.column(rows, leaf.path))
            if str(place) in self.network.units.inputs and self.network.units.inputs[str(place)].needs_float64:
                values = values.astype(np.float64) if leaf.dtype == np.float64 and values.dtype.kind == "f" else values
            elif values.dtype.kind == "f":
                values = np.clip(values, -10, 255).astype(np.float32)
            example = self.wrapper.undo(torch.from_numpy(values)) if self.wrapper else torch.from_numpy(values)
            inputs[".".join([self.input_name, *map(str, leaf.path)])] = example
        if self.network.state_size:
            inputs["state"] = torch.rand(batch, self.network.state_size, generator=generator) - 0.5
        if self.network.reads_previous and self.n_actions:
            inputs["previous_action"] = torch.eye(self.n_actions)[torch.arange(batch) % self.n_actions]
            inputs["previous_reward"] = torch.rand(batch, generator=generator)
        return inputs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = (self.wrapper(inputs[0]),) if self.wrapper else inputs
        obs = tuple(_as_stored(leaf, x) for leaf, x in zip(self.layout.leaves, given))
        rest = inputs[len(obs) :]
        if not rest:
            return self._finish(self.network.step(obs)[0])
        previous = None
        if self.network.reads_previous:
            previous = torch.where(rest[1].sum(1) > 0, rest[1].argmax(1), -1)[None], rest[2][None] / self.reward_unit
        output, _, state = self.network(tuple(x[None] for x in obs), rest[0], previous)
        return *self._finish(output[0]), state

    def _finish(self, output: Tensor) -> tuple[Tensor, ...]:
        actions, found = self.actions, []
        if self.valuation is not None:
            values, output = self.valuation.q(output), ActionValues(self.valuation, output).scores
            found = [x * self.reward_unit for x in (values, output)[: 1 + self.has_cvar]]
        elif actions.choices:
            found = [output[:, actions.places[actions.exists].tolist()] if actions.in_parts else output]
        return *found, *(self._greedy(output) if self.gives_actions else ())

    def _greedy(self, output: Tensor) -> list[Tensor]:
        """What `ActionLayout.to_env` makes of the best values and the means, part by part."""
        actions, picked, found = self.actions, None, []
        if actions.choices:
            picked = output[:, torch.from_numpy(actions.places)].argmax(-1)
        if picked is not None and actions.is_joint:
            picked = torch.from_numpy(np.indices(actions.sizes).reshape(len(actions.sizes), -1).T.copy())[picked[:, 0]]
        for part in actions.parts:
            is_box = isinstance(part.space, spaces.Box)
            first = int(np.count_nonzero(actions.is_discrete[: part.columns.start] != is_box))
            own = slice(first, first + part.columns.stop - part.columns.start)  # among those of its kind
            if picked is not None and not is_box:
                value = picked[:, own] + torch.from_numpy(actions.start[own])
            else:
                mean = output[:, actions.numbers[own].tolist()]
                bounds = actions.centre[own], actions.reach[own], actions.low[part.columns], actions.high[part.columns]
                centre, reach, low, high = (torch.from_numpy(x).float() for x in bounds)
                value = centre + reach * (mean.tanh() if self.network.squashes else mean)
                value = torch.minimum(torch.maximum(value, low), high)
                value = value if part.space.dtype.kind == "f" else value.round().long()
            found.append(value.reshape(-1, *part.space.shape))
        return found


class Normalised(nn.Module):
    """Gymnasium's NormalizeObservation at the end of training, and any clipping after it. Frames may be stacked."""

    def __init__(self, moments: dict[str, Any], shape: tuple[int, ...]) -> None:
        super().__init__()
        self.mean, self.deviation = (
            torch.tensor(np.resize(x, shape), dtype=torch.float32) for x in (moments["mean"], deviation(moments))
        )
        self.bounds = moments.get("bounds", [-np.inf, np.inf])

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.deviation).clamp(*self.bounds)

    def undo(self, x: Tensor) -> Tensor:
        return x * self.deviation + self.mean


def _wrapper_of(statistics: Statistics, space: Any) -> tuple[Normalised | None, str]:
    """What the graph does in place of the normalising wrapper, and the name of its input."""
    names = [name for name, x in statistics.items() if not (x.get("of_rewards") or is_for_rewards(name))]
    moments = statistics["obs_rms"] if names == ["obs_rms"] and isinstance(space, spaces.Box) else None
    if moments and moments.get("bounds", True) and np.prod(space.shape) % np.size(moments["mean"]) == 0:
        return Normalised(moments, space.shape), "obs"
    return None, "normalised_obs" if names else "obs"


def _as_stored(leaf: Leaf, x: Tensor) -> Tensor:
    """What `ObservationLayout.encode` does, in operations that can be exported."""
    if leaf.kind == "category":
        return x.long() - torch.from_numpy(leaf.start)
    x = x.double() if leaf.dtype == np.float64 and x.dtype != torch.float32 else x.float() * leaf.levels
    if leaf.channels_last or len(leaf.shape) != len(leaf.given_shape):
        x = leaf.channels_first(x)
    if tuple(x.shape[1:]) != leaf.shape:
        rows, columns = (torch.from_numpy(area_weights(int(side), leaf.shape[-1])) for side in x.shape[-2:])
        x = rows @ x @ columns.T
        if leaf.dtype.kind != "f":
            x = torch.maximum(torch.floor(x + 0.5), x.sign()) if leaf.keeps_faint else torch.floor(x + 0.5)
    return x
