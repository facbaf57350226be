"""Episodes as Minari has them, checked on their way into replay."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from backtrail.base.actions import ActionLayout
from backtrail.base.errors import UsageError
from backtrail.base.observations import Arrays, ObservationLayout

STEP_FIELDS = ("action", "raw_reward", "reward", "terminated", "terminal")
FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")


class StoredEpisode(NamedTuple):
    """T steps in the store's form. `obs` and `mask` have T + 1 rows.

    It may be many short episodes end to end, which are far cheaper to store together. `gaps` then marks each "step"
    that only leads from one's last observation to the next one's first.
    """

    obs: Arrays
    mask: np.ndarray | None
    action: np.ndarray
    raw_reward: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    terminal: np.ndarray
    columns: dict[str, np.ndarray]
    gaps: np.ndarray | None = None

    @property
    def steps(self) -> np.ndarray:
        """The rows at which an action was taken."""
        return np.arange(len(self.action)) if self.gaps is None else np.flatnonzero(~self.gaps)

    def apart(self) -> list["StoredEpisode"]:
        runs = np.split(self.steps, np.flatnonzero(np.diff(self.steps) > 1) + 1)
        return [self.part(run[0], len(run))._replace(gaps=None) for run in runs]

    def part(self, first: int, count: int) -> "StoredEpisode":
        steps, rows = slice(first, first + count), slice(first, first + count + 1)
        return StoredEpisode(
            obs=tuple(x[rows] for x in self.obs),
            mask=None if self.mask is None else self.mask[rows],
            columns={name: x[steps] for name, x in self.columns.items()},
            gaps=None if self.gaps is None else self.gaps[steps],
            **{name: getattr(self, name)[steps] for name in STEP_FIELDS},
        )


def as_minari(episode: StoredEpisode, layout: ObservationLayout, actions: ActionLayout) -> dict[str, Any]:
    truncations = np.zeros_like(episode.terminated)
    truncations[-1] = not episode.terminated[-1]
    observations = layout.decode(episode.obs)
    infos: dict[str, np.ndarray] = {}
    if episode.mask is not None:
        (observations if layout.has_mask else infos)["action_mask"] = actions.as_given(episode.mask)
    if (life_lost := episode.terminal & ~episode.terminated).any():
        infos["life_lost"] = np.append(False, life_lost)
    values = (
        observations,
        actions.to_env(episode.action.astype(np.int64) if actions.is_index else episode.action),
        episode.raw_reward,
        episode.terminated,
        truncations,
    )
    extras = {name: extra for name, extra in (("infos", infos), ("columns", episode.columns)) if extra}
    return {**dict(zip(FIELDS, values)), **extras}


def from_minari(episode: object, layout: ObservationLayout, actions: ActionLayout, lives: bool) -> StoredEpisode:
    """With `lives`, a lost life is terminal. The reward is still the raw one."""

    def field(name: str) -> Any:
        return episode.get(name) if isinstance(episode, Mapping) else getattr(episode, name, None)

    if missing := [name for name in FIELDS if field(name) is None]:
        raise UsageError(f"it has no {', '.join(missing)}. Give a list of dicts with {', '.join(FIELDS)}.")
    count = len(action := _actions(field("actions"), actions))
    if count == 0:
        raise UsageError("it has no steps. Leave it out.")
    reward = _numbers("rewards", field("rewards"), (count,)).astype(np.float32)
    terminated, truncated = (_numbers(name, field(name), (count,)) != 0 for name in ("terminations", "truncations"))
    gaps = np.zeros(count, bool) if field("gaps") is None else _numbers("gaps", field("gaps"), (count,)) != 0
    if (early := (terminated | truncated)[:-1] & ~gaps[1:]).any():
        raise UsageError(f"it ends at step {early.argmax()}, but has {count} steps. Split it into episodes there.")
    obs = _observations(field("observations"), layout, count)
    infos, terminal = field("infos") or {}, terminated.copy()
    if not isinstance(infos, Mapping):
        raise UsageError(f"its infos are a {type(infos).__name__}. Give a dict of arrays, or leave them out.")
    masks = [x for x in (layout.mask_in(field("observations")), infos.get("action_mask")) if x is not None]
    mask = None
    if masks:
        if not actions.choices:
            raise UsageError("it has an action_mask, which needs Discrete actions. Leave it out.")
        mask = actions.allowed_by(masks, count + 1)
        allowed = mask[np.arange(count), action] if actions.is_index else (mask[:-1] | (action == 0)).all(1)
        if not (allowed := allowed | gaps).all():
            raise UsageError(f"its action at step {allowed.argmin()} is one that its action_mask forbids.")
    if lives and "life_lost" in infos:
        terminal |= _numbers("life_lost", infos["life_lost"], (count + 1,))[1:] != 0
    if lives and "lives" in infos:
        terminal |= np.diff(_numbers("lives", infos["lives"], (count + 1,)).astype(np.int64)) < 0
    columns = {name: _numbers(name, x, (count, *np.shape(x)[1:])) for name, x in (field("columns") or {}).items()}
    return StoredEpisode(obs, mask, action, reward, reward, terminated, terminal, columns, gaps if gaps.any() else None)


def _actions(given: object, actions: ActionLayout) -> np.ndarray:
    try:
        return actions.from_env(given)
    except UsageError as error:
        raise UsageError(str(error).replace("The action", "its action", 1)) from None


def _observations(given: object, layout: ObservationLayout, count: int) -> Arrays:
    try:
        obs = layout.encode(given, resized_ok=True)
    except UsageError as error:  # the layout takes each row for another environment
        text = str(error).replace("Environment ", "row ").replace(" at step 0", "").partition(". ")[0]
        raise UsageError(f"{text[0].lower()}{text[1:]}.") from None
    except (TypeError, ValueError) as error:
        raise UsageError(f"its observations are not numbers in the shape of {layout.space}.") from error
    if lengths := {len(x) for x in obs} - {count + 1}:
        raise UsageError(f"it has {min(lengths)} observations for {count} actions. Give one more: the last one too.")
    return obs


def _numbers(name: str, values: object, shape: tuple[int | None, ...]) -> np.ndarray:
    """None in `shape` stands for any size."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise UsageError(f"the rows of its {name} differ in shape.") from None
    if array.dtype.kind not in "biuf":
        raise UsageError(f"its {name} are not numbers.")
    if array.ndim != len(shape) or any(size not in (None, found) for size, found in zip(shape, array.shape)):
        raise UsageError(f"its {name} have shape {array.shape}, where {str(shape).replace('None', 'T')} is needed.")
    if not (finite := np.abs(array.astype(np.float64)) <= np.finfo(np.float32).max).all():
        raise UsageError(f"its {name} hold {array[~finite][0]} at step {np.argwhere(~finite)[0, 0]}.")
    return array
