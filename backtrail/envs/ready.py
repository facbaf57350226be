"""A ready Gymnasium vector environment, in any autoreset mode, behind our interface."""

import contextlib
import copy
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate

from backtrail.base.errors import UsageError
from backtrail.base.masks import intersection, masks_in
from backtrail.base.observations import MASK_KEY
from backtrail.base.spaces import with_rows
from backtrail.compat.minigrid import is_minigrid
from backtrail.compat.old_gym import masking_layers, masks_of
from backtrail.envs.base import Envs, Info, Seeds, Step
from backtrail.envs.infos import objects
from backtrail.envs.local import plays_atari


class ReadyEnvs(Envs):
    """It stays the caller's: closing this does not close it.

    In next-step mode, an environment that cannot be reset on its own spends one step on resetting. Its lane is
    then `idle`, and agents leave that step out.
    """

    def __init__(self, envs: VectorEnv, seed: int | None) -> None:
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space, seed)
        self.envs = envs
        # The attribute comes first, because some classes share one `metadata` between all their instances.
        mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
        self.mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._is_ale = type(envs).__name__ == "AtariVectorEnv"
        inner = envs.unwrapped
        self.is_atari = _plays_atari(inner)
        self.is_minigrid = isinstance(inner, SyncVectorEnv) and is_minigrid(inner.envs[0])
        self._masking, self._masks_of_copies = masking_layers(envs), _masks_of_copies(inner)
        resets_singly = self._is_ale or type(envs) is SyncVectorEnv
        resets_singly |= type(envs) is AsyncVectorEnv and envs.shared_memory
        self._resets_by_mask = self.mode is AutoresetMode.DISABLED or (
            self.mode is AutoresetMode.NEXT_STEP and resets_singly
        )
        self.may_idle = self.mode is AutoresetMode.NEXT_STEP and not resets_singly
        self.reseed_after = 0 if self._resets_by_mask and type(envs) in (SyncVectorEnv, AsyncVectorEnv) else None
        self._latest: tuple[Any, Info] = (None, {})

    def _reset(self, mask: np.ndarray, seeds: Seeds, partial: bool) -> tuple[Any, Info]:
        seed: Any = seeds if self.reseed_after is not None else seeds[0]
        if seed is not None and self.reseed_after is None:
            seed %= 2**31 - self.num_envs  # it counts up from this one
        if not partial:
            self.idle = None
            obs, info = self.envs.reset(seed=seed)
            self._latest = copy.deepcopy(obs), _overlay({}, self._with_masks(info), mask)
        elif mask.any() and self._resets_by_mask:
            obs, info = self.envs.reset(
                seed=None if self.reseed_after is None else seed, options={"reset_mask": mask.copy()}
            )
            # A wrapper may show the other environments differently this time, as one that adds noise does.
            obs = with_rows(self._latest[0], mask, list(iterate(self.observation_space, obs)))
            self._latest = obs, _overlay(_unmasked(self._latest[1], mask), self._with_masks(info), mask)
        elif mask.any() and self.may_idle:
            self.idle = mask.copy()
            self._latest = self._latest[0], _unmasked(self._latest[1], mask)  # an ignored action must be legal too
            if isinstance(self._latest[0], dict) and "action_mask" in self._latest[0]:
                self._latest[0]["action_mask"][mask] = 1
        return self._latest

    def _with_masks(self, info: Info) -> Info:
        """With one mask for each environment, if any has one, that allows only what all its sources do."""
        masks, columns = masks_in(info, self.single_action_space), [*masks_of(self._masking), *self._masks_of_copies()]
        if columns:
            rows = zip(*columns, [None] * self.num_envs if masks is None else masks)
            joint = [intersection(self.single_action_space, row) for row in rows]
            masks = masks_in({MASK_KEY: objects(joint, range(self.num_envs), self.num_envs)}, self.single_action_space)
        return _with_mask(info, masks)

    def _send(self, actions: Any) -> None:
        self._actions = actions

    def _recv(self) -> Step:
        obs, reward, terminated, truncated, info = self.envs.step(self._actions)
        self.idle = None
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        ended = terminated | truncated
        self._latest = obs, info = copy.deepcopy(obs), _overlay({}, self._with_masks(info), ended | True)
        if self.mode is AutoresetMode.SAME_STEP and ended.any():
            obs = with_rows(obs, ended, info["final_obs"])
            final = info.get("final_info", {})  # any other mask already belongs to the next episode
            info = _overlay(_unmasked(info, ended), _with_mask(final, masks_in(final, self.single_action_space)), ended)
        return obs, np.array(reward, np.float64), terminated, truncated, info


def _masks_of_copies(envs: VectorEnv) -> Callable[[], list[Any]]:
    """A function that gives the masks of the `action_masks()` methods inside `envs`, in columns with a row a copy."""
    if isinstance(envs, SyncVectorEnv):
        layers = [masking_layers(env) for env in envs.envs]
        return lambda: list(zip_longest(*map(masks_of, layers)))
    if not (isinstance(envs, AsyncVectorEnv) and all(envs.call("has_wrapper_attr", "action_masks"))):
        return list
    with contextlib.closing(envs.env_fns[0]()) as env:
        if len(masking_layers(env)) > 1:
            raise UsageError(
                "Several of this environment's wrappers have action_masks(), but an AsyncVectorEnv reaches only the "
                "outermost. Give a function that makes one environment, with subprocess=True."
            )
    return lambda: [envs.call("action_masks")]


def _with_mask(info: Info, masks: np.ndarray | None) -> Info:
    others = {key: value for key, value in info.items() if key not in (MASK_KEY, f"_{MASK_KEY}")}
    return others if masks is None else {**others, MASK_KEY: masks}


def _unmasked(info: Info, lanes: np.ndarray) -> Info:
    """A copy in which every action is legal in `lanes`."""
    if MASK_KEY not in info:
        return info
    masks = info[MASK_KEY].copy()
    masks[lanes] = True
    return {**info, MASK_KEY: masks}


def _plays_atari(envs: VectorEnv) -> bool:
    if isinstance(envs, SyncVectorEnv):
        return plays_atari(envs.envs[0])
    if isinstance(envs, AsyncVectorEnv):
        return all(envs.call("has_wrapper_attr", "ale"))
    return isinstance(envs, AtariVectorEnv)


def _overlay(old: Info, new: Info, lanes: np.ndarray) -> Info:
    """A copy of `old`, with the entries of `new` for `lanes`."""
    merged = {key: value.copy() if isinstance(value, np.ndarray) else value for key, value in old.items()}
    for key, value in new.items():
        if isinstance(value, np.ndarray) and getattr(merged.get(key), "shape", None) == value.shape and value.ndim:
            merged[key][lanes] = value[lanes]
        else:
            merged[key] = value.copy() if isinstance(value, np.ndarray) else value
    return merged
