"""Running a network over rows of the store."""

import numpy as np
import torch
from torch import Tensor

from backtrail.learners.augmentation import NO_AUGMENTATION, Augmentation
from backtrail.nn.cores import Previous, State
from backtrail.nn.device import upload
from backtrail.nn.network import Network, Obs
from backtrail.replay.batch import Batch, Rows
from backtrail.replay.store import Store
from backtrail.replay.tape import Tape
from backtrail.replay.windows import Windows


def inputs_at(store: Store, slots: np.ndarray, network: Network, device: torch.device) -> tuple[Obs, Previous | None]:
    obs = tuple([upload(values, device) for values in store.read(slots)])
    if not network.reads_previous:
        return obs, None
    action, reward = store.previous(slots)
    return obs, (upload(action, device), upload(reward, device))


def cut(obs: Obs, state: State, previous: Previous | None, time: slice) -> tuple[Obs, State, Previous | None]:
    """A network's arguments for some of the rows."""
    return tuple(x[time] for x in obs), state, previous and (previous[0][time], previous[1][time])


def first_states(batch: Batch, networks: list[Network], augmentation: Augmentation = NO_AUGMENTATION) -> list[State]:
    """Each network's state before the batch's windows."""
    if isinstance(batch, Tape):
        return [batch.first_state()] * len(networks)
    return [*burn_in(batch.windows, batch.starts, networks, batch.device, augmentation)]


def inputs_of(batch: Batch, network: Network) -> tuple[Obs, Previous | None]:
    """Of all the rows that a recurrent network has to run over. Later ones only repeat the last of these."""
    rows = slice(batch.length if isinstance(batch, Tape) else int(batch.steps.valid.any(1).sum()) + 1)
    previous = batch.at(rows, lambda store, slots: store.previous(slots)) if network.reads_previous else None
    return batch.stored_observations(rows), previous


def at_rows(x: Tensor, rows: Rows, batch: Batch) -> Tensor:
    """From what a network gave [R, B, ...] for those inputs, the part at these `rows`."""
    time = torch.arange(batch.rows, device=x.device)[rows, None] if isinstance(rows, int | slice) else rows
    time = upload(time, x.device).clamp(max=len(x) - 1).expand(*time.shape[:-1], batch.size)
    index = time.reshape(-1, batch.size, *[1] * (x.ndim - 2)).expand(-1, *x.shape[1:])
    return x.gather(0, index).view(*time.shape, *x.shape[2:])


@torch.no_grad()
def burn_in(
    windows: Windows,
    starts: np.ndarray,
    networks: list[Network],
    device: torch.device,
    augmentation: Augmentation = NO_AUGMENTATION,
) -> list[Tensor]:
    """Each network's state at the start of these windows, warmed up from the stored one."""
    store = windows.store
    lengths, stored = windows.warm_up(starts)
    states = [upload(stored, device).clone() for _ in networks]
    for length in np.unique(lengths[lengths > 0]):  # few: only an episode's first windows have a short burn-in
        which = np.flatnonzero(lengths == length)
        slots = (starts[which] + store.lanes * np.arange(-length, 0)[:, None]) % store.size
        obs, previous = inputs_at(store, slots, networks[0], device)
        obs = augmentation(obs, index := upload(which, device))
        for network, state in zip(networks, states):
            _, _, state[index] = network(obs, state[index], previous)
    return states


@torch.no_grad()
def outputs_along(windows: Windows, starts: np.ndarray, length: int, network: Network, device: torch.device) -> Tensor:
    """The outputs [length + 1, B, A] from any rows `starts`, computed afresh from their observations.

    A recurrent network gets there from the window that each row lies in.
    """
    store = windows.store
    network.set_training(False)
    lead = store.age[starts % store.size].astype(np.int64) % windows.period
    first = starts - lead * store.lanes
    steps = store.read_trajectory(first, int(lead.max()) + length)
    state = burn_in(windows, first, [network], device)[0] if network.state_size else None
    obs, previous = inputs_at(store, steps.slots, network, device)
    output = network(obs, state, previous)[0]
    return output[upload(lead + np.arange(length + 1)[:, None], device), torch.arange(len(starts), device=device)]
