"""Getting out of loops within an episode, and keeping the route that then led to a reward.

Where one observation stands for several states, a greedy policy can go round in a circle that its values do not show.
"""

import numpy as np
from xxhash import xxh3_64_intdigest

from backtrail.base.observations import Arrays
from backtrail.base.state import Stateful
from backtrail.explorers.base import Decision
from backtrail.explorers.legal import best_legal
from backtrail.kernels.jit import jit
from backtrail.replay.batch import Batch
from backtrail.replay.store import Store

LONGEST = 500  # steps that are looked back over


def keys_of(obs: Arrays) -> np.ndarray:
    """A 64-bit hash of each observation."""
    keys = [0] * len(obs[0])
    for leaf in obs:
        keys = list(map(xxh3_64_intdigest, np.ascontiguousarray(leaf).reshape(len(keys), -1), keys))  # type: ignore[arg-type]
    return np.array(keys, np.uint64).view(np.int64)


class Routes(Stateful):
    """It reads each row's state from the store's column `keys`. Only the steps since the last reward count."""

    state_fields = ("has_met_loops",)

    def __init__(self, keys: str) -> None:
        self.keys, self.has_met_loops = keys, False

    def attach(self, store: Store) -> None:
        self.store = store
        store.add_column("route_id", ((), np.int64))  # 1 + the row's id if it is on a route, so it needs no clearing

    def tries(self, slots: np.ndarray, n_actions: int) -> np.ndarray:
        """[N, A]: how often each action has been taken before, in the states at these `slots`."""
        store, tries = self.store, np.zeros((len(slots), n_actions), np.int64)
        keys = store.columns[self.keys]
        _count_tries(tries, keys, store.action, store.reward, slots, self._reach(slots), store.lanes)
        return tries

    def avoid_repeats(self, decision: Decision, where: np.ndarray) -> Decision:
        """`where` the action has been taken in this state more often than another, take the best of the rarest."""
        tries = self.tries(self.store.newest_slots, decision.values.shape[1])
        if not tries.any():
            return decision
        tries = tries if decision.mask is None else np.where(decision.mask, tries, LONGEST + 1)
        rarest = tries == tries.min(1, keepdims=True)
        repeats = where & ~rarest[np.arange(len(tries)), decision.action]
        self.has_met_loops |= bool(repeats.any())
        return decision._replace(
            action=np.where(repeats, best_legal(decision.values, rarest), decision.action),
            explores=repeats if decision.explores is None else repeats | decision.explores,
        )

    def mark(self, paid: np.ndarray) -> None:
        """Mark the steps that led to the rewards at the slots `paid`, without their loops."""
        store = self.store
        for last in paid if self.has_met_loops else ():
            slots = (last - store.lanes * np.arange(int(self._reach(last)), -1, -1)) % store.size
            slots = slots[np.flatnonzero(store.reward[slots[:-1]]).max(initial=-1) + 1 :]
            keys = store.columns[self.keys][slots].tolist()
            last_visit, route = {key: step for step, key in enumerate(keys)}, [-1]
            while route[-1] + 1 < len(keys):
                route.append(last_visit[keys[route[-1] + 1]])
            store.columns["route_id"][slots[route[1:]]] = store.ids_of(slots[route[1:]]) + 1

    def actions(self, batch: Batch, n_actions: int) -> np.ndarray:
        """[T, B, A]: the actions of the trained steps that are on a route."""
        store, slots = self.store, batch.steps.slots[: batch.length]
        is_on_route = store.columns["route_id"][slots] == store.ids_of(slots) + 1
        return is_on_route[..., None] & (store.action[slots][..., None] == np.arange(n_actions))

    def _reach(self, slots: np.ndarray) -> np.ndarray:
        return np.minimum(self.store.age[slots], min(LONGEST, self.store.rows - 2))


@jit
def _count_tries(
    tries: np.ndarray,
    keys: np.ndarray,
    action: np.ndarray,
    reward: np.ndarray,
    slots: np.ndarray,
    reach: np.ndarray,
    lanes: int,
) -> None:
    for lane, slot in enumerate(slots):
        earlier = slot
        for _ in range(reach[lane]):
            earlier += len(keys) * (earlier < lanes) - lanes
            if reward[earlier]:
                break
            if keys[earlier] == keys[slot]:
                tries[lane, action[earlier]] += 1
