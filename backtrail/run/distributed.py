"""Data-parallel training under torchrun."""

import atexit
import datetime
import functools
import os
from typing import Any

import torch
import torch.distributed as dist

from backtrail.base.errors import BacktrailError
from backtrail.base.group import Group

PATIENCE = datetime.timedelta(hours=2)  # the other ranks wait while rank 0 evaluates


class Ranks(Group):
    """Tensors on a GPU go over NCCL, and everything else over gloo."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._host = dist.new_group(backend="gloo", timeout=PATIENCE)

    def average(self, tensors: list[Any]) -> None:
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])  # one exchange for all
        self._exchange(dist.all_reduce, flat, group=None if flat.is_cuda else self._host)
        for tensor, mean in zip(tensors, flat.div_(self.size).split([tensor.numel() for tensor in tensors])):
            tensor.copy_(mean.view(tensor.shape))

    def all(self, flag: bool) -> bool:
        flags = torch.tensor([int(flag)])
        self._exchange(dist.all_reduce, flags, dist.ReduceOp.MIN, group=self._host)
        return bool(flags)

    def gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        self._exchange(dist.all_gather_object, values, value, group=self._host)
        return values

    def _exchange(self, collective: Any, *arguments: Any, group: Any) -> None:
        try:
            collective(*arguments, group=group)
        except RuntimeError as error:
            raise BacktrailError(
                f"Rank {self.rank} lost touch with another rank, whose own output says why. The last checkpoint is "
                "intact: resume with --resume, or give torchrun --max-restarts."
            ) from error


@functools.cache
def current_group() -> Group:
    """All of torchrun's ranks, or this process alone."""
    if not dist.is_available() or not (
        dist.is_initialized() or (int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ)
    ):
        return Group()
    if not dist.is_initialized():
        store, rank, size = next(dist.rendezvous("env://", timeout=PATIENCE))
        # torchrun keeps its store over restarts, with the addresses of the ranks that died still in it.
        store = dist.PrefixStore(f"attempt-{restarts()}", store)
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=PATIENCE)
        atexit.register(dist.destroy_process_group)
    return Ranks()


def restarts() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
