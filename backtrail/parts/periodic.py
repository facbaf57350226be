"""The built-in periodic tasks."""

import copy
from dataclasses import dataclass

import torch

from backtrail.base.checks import require_number
from backtrail.learners.base import Learner
from backtrail.learners.part import Part
from backtrail.nn.seeding import SeededWeights
from backtrail.replay.replay import Replay


@dataclass
class ShrinkAndPerturb(Part):
    """Resets (Ash and Adams 2020; D'Oro et al. 2023). Every `interval` steps, weights move towards fresh ones.

    Convolutions keep the share `keep_convolutions` of theirs, and other layers the share `keep`. That holds
    for the layers of your parts too, unless they are frozen. The optimiser forgets its moments, and the target
    networks are copied. With `until`, there is no reset after that step.
    """

    interval: int
    keep: float = 0.0
    keep_convolutions: float = 0.5
    until: int | None = None

    def __post_init__(self) -> None:
        require_number(self, "interval", 1, whole=True)
        for name in ("keep", "keep_convolutions"):
            require_number(self, name, 0, 1)
        if self.until is not None:
            require_number(self, "until")

    @torch.no_grad()
    def __call__(self, learner: Learner, replay: Replay) -> None:
        if self.until is not None and self.context.clock.t > self.until:
            return
        trained = torch.nn.ModuleList(learner.modules)
        fresh = copy.deepcopy(trained).cpu()
        with SeededWeights(int(self.context.rng.integers(2**31))):
            for module in fresh.modules():
                if hasattr(module, "reset_parameters"):
                    module.reset_parameters()  # type: ignore[operator]
        for module, new in zip(trained.modules(), fresh.modules()):
            keep = self.keep_convolutions if isinstance(module, torch.nn.Conv2d) else self.keep
            for weight, new_weight in zip(module.parameters(recurse=False), new.parameters(recurse=False)):
                if weight.requires_grad:
                    weight.lerp_(new_weight.to(weight.device), 1 - keep)
                    learner.optimizer.state.pop(weight, None)
        learner.sync_target()
