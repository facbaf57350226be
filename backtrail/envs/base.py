"""The one vector interface: Gymnasium's, with autoreset disabled."""

import functools
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from backtrail.base.actions import MOST_COMBINATIONS, NESTS, ActionLayout
from backtrail.base.errors import ProtocolError, UsageError
from backtrail.base.observations import MASK_KEY
from backtrail.base.seeding import derive_seed

Info = dict[str, Any]
Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Info]
Seeds = list[int | None]


class Envs(VectorEnv):
    """`step` returns each episode's true last observation. Then `reset(options={"reset_mask": ended})` starts
    the next episodes, and returns the observations and infos of all environments.

    `send` and `recv` are the two halves of `step`. An emulator or a subprocess works between them.
    """

    # After how many steps it is worth giving an environment a new seed, when its episode ends. None: it can't be.
    reseed_after: int | None = 0
    may_idle = False  # whether `idle` is ever set
    truncation_is_a_cap = False  # whether a truncated episode was stopped for taking too long
    is_atari = is_minigrid = False
    is_resumed = False  # a run that has begun goes on with the scores that it had
    agent_names: tuple[Any, ...] = ()  # of a team, whose rewards have a column for each

    def __init__(self, n_envs: int, observation_space: spaces.Space, action_space: spaces.Space, seed: int | None):
        self.num_envs = n_envs
        self.single_observation_space, self.single_action_space = observation_space, action_space
        self.observation_space = batch_space(observation_space, n_envs)
        self.action_space = batch_space(action_space, n_envs)
        self.autoreset_mode = AutoresetMode.DISABLED
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        if seed is not None:
            self.action_space.seed(derive_seed(seed, "actions"))
            self.single_action_space.seed(derive_seed(seed, "action"))
        self.idle: np.ndarray | None = None  # environments whose next step will only reset them
        self._resting = np.zeros(n_envs, bool)
        self._first_seed = seed
        self._awaiting_reset = np.ones(n_envs, bool)
        self._started = self._sent = False

    def reset(self, *, seed: int | Seeds | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """`seed` is one for all, from which each environment's is derived, or a list with one each.

        `options` may hold a "reset_mask", which is true for those to reset.
        """
        if self._sent:
            self.recv()
        mask = np.asarray((options or {}).get("reset_mask", np.ones(self.num_envs, bool)), bool)
        if mask.shape != (self.num_envs,) or not (self._started or mask.all()):
            raise ProtocolError(f"reset_mask needs {self.num_envs} booleans, and the first reset must reset all.")
        if seed is None and not self._started:
            seed = self._first_seed
        if seed is None or isinstance(seed, int | np.integer):
            seed = [seed if seed is None else derive_seed(int(seed), "env", i) for i in range(self.num_envs)]
        result = self._reset(mask, list(seed), partial=options is not None and "reset_mask" in options)
        self._awaiting_reset &= ~mask
        self._resting &= ~mask
        self._started = True
        return result

    def step(self, actions: Any) -> Step:
        self.send(actions)
        return self.recv()

    def send(self, actions: Any) -> None:
        if self._sent:
            raise ProtocolError("send was called twice. Call recv between them.")
        if self._awaiting_reset.any():
            raise ProtocolError(
                f"Environment {int(self._awaiting_reset.argmax())} has no episode under way. Call envs.reset() first, "
                'and envs.reset(options={"reset_mask": terminated | truncated}) after episodes end.'
            )
        self._send(self._checked(actions))
        self._sent = True

    def recv(self) -> Step:
        if not self._sent:
            raise ProtocolError("recv was called with no step under way. Call send first.")
        self._sent = False
        step = self._recv()
        self._awaiting_reset = step[2] | step[3]
        return step

    def rest(self, which: np.ndarray) -> None:
        """The environments marked in `which` may stand still until they are reset, as nothing will read them."""
        if self._sent:
            raise ProtocolError("rest was called with a step under way. Call recv first.")
        self._resting |= which

    def record_spec(self) -> tuple[tuple[int, ...], Any]:
        """The shape and dtype in which a checkpoint keeps one environment's action."""
        space = self.single_action_space
        if isinstance(space, NESTS):
            return self._layout.low.shape, np.float64
        return space.shape or (), np.int32 if isinstance(space, spaces.Discrete) else space.dtype

    def to_record(self, actions: Any) -> np.ndarray:
        return self._layout.to_rows(actions) if isinstance(self.single_action_space, NESTS) else actions

    def from_record(self, record: np.ndarray, obs: Any, mask: np.ndarray | None) -> Any:
        """The recorded actions, with a legal one in place of each that is illegal now."""
        masks = [x for x in (mask, obs.get(MASK_KEY) if isinstance(obs, dict) else None) if x is not None]
        if not (masks or isinstance(self.single_action_space, NESTS)):
            return record.copy()
        layout, rows = self._layout, record.reshape(self.num_envs, -1)
        return layout.from_rows(layout.made_legal(rows, layout.allowed_by(masks, self.num_envs)) if masks else rows)

    @functools.cached_property
    def _layout(self) -> ActionLayout:
        return ActionLayout(self.single_action_space, MOST_COMBINATIONS)

    def _checked(self, actions: Any) -> Any:
        space = self.single_action_space
        if not isinstance(space, spaces.Discrete):
            return actions
        actions = np.asarray(actions)
        if actions.shape != (self.num_envs,) or actions.dtype.kind not in "iu":
            raise UsageError(
                f"step needs {self.num_envs} integer actions, not {actions.dtype} of shape {actions.shape}."
            )
        if actions.min() < space.start or actions.max() >= space.start + space.n:  # this would hang the emulator
            raise UsageError(f"The actions {actions.tolist()} are not all in {space}.")
        return actions.astype(np.int64, copy=False)

    def _reset(self, mask: np.ndarray, seeds: Seeds, partial: bool) -> tuple[Any, Info]:
        raise NotImplementedError

    def _send(self, actions: Any) -> None:
        raise NotImplementedError

    def _recv(self) -> Step:
        raise NotImplementedError

    def __enter__(self) -> "Envs":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
