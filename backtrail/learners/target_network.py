"""Target networks."""

import copy
from typing import TypeVar

import torch

from backtrail.nn.network import Network

N = TypeVar("N", bound=Network)


def frozen_copy(network: N) -> N:
    """It shares the original's source of noise."""
    target = copy.deepcopy(network, {id(network.noise): network.noise}).requires_grad_(False).eval()
    for module in target.modules():
        if isinstance(module, torch.nn.RNNBase):
            module.flatten_parameters()  # cuDNN wants them in one block again after the copy
    return target


@torch.no_grad()
def soft_update(target: Network, online: Network, tau: float = 1.0) -> None:
    """Move the target network, buffers included, the share `tau` of the way to the online one."""
    for ours, theirs in zip(*([*network.parameters(), *network.buffers()] for network in (target, online))):
        if tau < 1 and ours.is_floating_point():
            ours.lerp_(theirs, tau)
        else:
            ours.copy_(theirs)
