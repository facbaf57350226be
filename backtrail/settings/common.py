"""Settings that every agent has."""

from dataclasses import dataclass
from typing import Literal

from backtrail.settings.fields import Settings, setting

PRESETS = ("quick", "paper")
MODELS = ("nature", "small", "impala")
# Large images such as Atari's, small ones such as MinAtar's, nothing but categories, and the rest.
Family = Literal["screen", "grid", "table", "vector"]


@dataclass(frozen=True, kw_only=True)
class Optimization(Settings):
    """How gradients become steps."""

    algorithm: Literal["adam", "rmsprop", "sgd"] = setting("adam", "The optimiser. rmsprop is Nature DQN's, centred.")
    epsilon: float = setting(1e-5, "The constant in Adam's or RMSprop's denominator.", above=0)
    max_grad_norm: float | None = setting(10.0, "Clip the gradient to this norm.", above=0)
    max_grad_value: float | None = setting(None, "Clip each element of the gradient to this size.", above=0)
    final_lr_ratio: float = setting(1.0, "The share of lr that is left after lr_decay_steps.", low=0)
    lr_decay_steps: int = setting(1, "Environment steps over which lr falls in a straight line.", low=1)
    fast_paths: bool = setting(True, "Run small dense networks in NumPy, and call Adam's kernel directly.")
    compile: bool = setting(False, "Run the learner through torch.compile, if that works here.")


@dataclass(frozen=True, kw_only=True)
class AgentSettings(Settings):
    gamma: float = setting(0.99, "Discount factor.", low=0, high=1)
    lr: float = setting(5e-4, "Learning rate. 0 switches learning off.", low=0)
    recurrent: bool = setting(False, "Put a recurrent core between the torso and the head.")
    core: Literal["lstm", "gru"] = setting("lstm", "The kind of recurrent core.")
    hidden_size: int | None = setting(None, "Width of the last hidden layer and the core.", low=1)
    clip_rewards: bool = setting(False, "Learn from the sign of each reward. Scores stay unclipped.")
    life_loss_terminal: bool = setting(False, "Let no value flow back past a lost life.")
    frame_stack: int | Literal["auto"] = setting("auto", "Frames in an observation, to store each once.", low=1)
    seed: int = setting(0, "The seed of every random draw.", low=0)
    device: str = setting("auto", "auto, cpu, cuda, cuda:N or mps.")
    precision: Literal["auto", "fp32", "bf16"] = setting("auto", "auto is bf16 for images, where it is native.")
    optimization: Optimization = Optimization()
