"""The parts of an off-policy agent: the built-in ones, and what your own are written against."""

from backtrail.learners.base import Learner, UpdateResult
from backtrail.learners.head import ActionValues, Distribution, Head
from backtrail.learners.part import Context, Part
from backtrail.learners.target import Backup, Target
from backtrail.learners.values import Values
from backtrail.parts.augment import Intensity, RandomShift
from backtrail.parts.heads import Categorical, ImplicitQuantile, Quantile, Scalar
from backtrail.parts.periodic import ShrinkAndPerturb
from backtrail.parts.rewards import ClipReward, Step
from backtrail.parts.samplers import Prioritized, Uniform
from backtrail.parts.targets import Munchausen, NStep, QLambda
from backtrail.replay.batch import Batch

__all__ = [
    "ActionValues",
    "Backup",
    "Batch",
    "Categorical",
    "ClipReward",
    "Context",
    "Distribution",
    "Head",
    "ImplicitQuantile",
    "Intensity",
    "Learner",
    "Munchausen",
    "NStep",
    "Part",
    "Prioritized",
    "QLambda",
    "Quantile",
    "RandomShift",
    "Scalar",
    "ShrinkAndPerturb",
    "Step",
    "Target",
    "Uniform",
    "UpdateResult",
    "Values",
]
BUILT_IN: dict[str, tuple[type, ...]] = {
    "head": (Scalar, Categorical, Quantile, ImplicitQuantile),
    "target": (NStep, QLambda, Munchausen),
    "sampler": (Uniform, Prioritized),
    "augment": (RandomShift, Intensity),
    "auxiliary": (),
    "periodic": (ShrinkAndPerturb,),
    "reward": (ClipReward,),
    "columns": (),
}
