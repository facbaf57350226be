"""What the agents that learn from replay offer beside the protocol."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from backtrail.agents.arguments import as_explorer
from backtrail.agents.base import Agent
from backtrail.base.errors import UsageError
from backtrail.base.seeding import stream
from backtrail.compat.pfrl import PfrlExplorer
from backtrail.envs.goals import Judge
from backtrail.loops.off_policy import OffPolicyLoop
from backtrail.parts import Hindsight


class OffPolicyAgent(Agent):
    loop: OffPolicyLoop
    earlier_replay: Any = None  # that of the run which it was loaded from, or a function that reads it

    def rebuild(self, changes: Mapping[str, Any]) -> None:
        super().rebuild(changes)
        replay: Any = self.loop.replay
        replay.on_added = self.history.add_episodes
        self.replay = replay
        self.loop.sync = self._sync

    @property
    def explorer(self) -> object:
        """The explorer of training. It may be replaced."""
        explorer = self.loop.explorers["training"]
        return explorer.explorer if isinstance(explorer, PfrlExplorer) else explorer

    @explorer.setter
    def explorer(self, explorer: object) -> None:
        self.loop.explorers["training"] = made = as_explorer(explorer, self.loop.codec.continuous)
        self.missing.pop("explorer", None)
        if self.loop.actor is not None:
            self.loop.actor.use(made)

    @property
    def target_model(self) -> torch.nn.Module:
        """The target network's copy of `model`."""
        return self.learner.target_network.model

    def learn(self, updates: int) -> None:
        """Make so many `updates` from replay alone, however few steps it holds.

        Each counts as `update_interval` steps for schedules, target syncs and periodic parts. `agent.t` stays.
        """
        if not isinstance(updates, int | np.integer) or updates < 0:
            raise UsageError(f"updates must be a whole number of at least 0, not {updates!r}.")
        self.require_parts()
        self.loop.learn_offline(updates)
        self.history.add_updates(updates)

    def use_goals_of(self, env: Any) -> None:
        """Let `Hindsight` ask this `env` what other goals would have paid. `bt.train` does that for you."""
        for part in self.loop.parts.of("relabel"):
            if isinstance(part, Hindsight):
                part.judge = None if env is None else Judge(env)

    def sync_target_network(self) -> None:
        """Move the target network by `soft_update_tau` now."""
        self.loop.sync_target()

    def observations_at(self, ids: np.ndarray) -> Any:
        if callable(self.earlier_replay) and not self.replay.lanes:
            self.earlier_replay = self.earlier_replay()
        replay = self.replay if self.replay.lanes else self.earlier_replay
        if replay is None or not replay.store.holds(ids).all():
            return None
        return self.loop.codec.nested(replay.store.read(ids % replay.store.size))

    def _onlooker(self, lanes: int) -> Any:
        """A greedy actor that stands where the one in use does."""
        fresh, actor = self.loop.new_actor(lanes, stream(0), None, "greedy"), self.actor_in_use
        if actor is not None and actor.lanes == lanes:
            fresh.follow(actor)
        return fresh

    def _sync(self) -> None:
        """Looked up at each call, as PFRL's users replace that method on a live agent."""
        self.sync_target_network()
