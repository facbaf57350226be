"""What C51, QR-DQN, IQN and Rainbow lay over DQN's presets."""

from backtrail.explorers import LinearDecayEpsilonGreedy
from backtrail.settings.common import Family
from backtrail.settings.q import Layer

_RAINBOW: Layer = dict(
    double=True, dueling=True, prioritized=True, noisy=True, priorities=dict(alpha=0.5, beta="Linear(0.4, 1.0)")
)
_QUICK: dict[str, Layer] = {
    "c51": dict(head="Categorical()"),
    "qr-dqn": dict(head="Quantile()"),
    "iqn": dict(head="ImplicitQuantile()"),
    "rainbow": dict(_RAINBOW, head="Categorical(priority='kl')"),
}


def _adam(lr: float, epsilon: float) -> Layer:
    return dict(lr=lr, optimization=dict(algorithm="adam", epsilon=epsilon))


_DECAY = LinearDecayEpsilonGreedy(1.0, 0.01, 1_000_000)
# Intervals count steps: the Rainbow paper's 80,000 and 32,000 frames are 20,000 and 8,000.
_PAPER: dict[str, Layer] = {
    "c51": dict(_adam(2.5e-4, 0.01 / 32), explorer=_DECAY),
    "qr-dqn": dict(_adam(5e-5, 0.01 / 32), explorer=_DECAY, head="Quantile(200)"),
    "iqn": dict(_adam(5e-5, 0.01 / 32), explorer=_DECAY, head="ImplicitQuantile(64, hidden_size=512)"),
    "rainbow": dict(_adam(6.25e-5, 1.5e-4), n_step=3, replay_start_size=20_000, target_update_interval=8000),
}
# The published support is for Atari's clipped rewards. Elsewhere it follows the returns.
_PAPER_ON_ATARI: dict[str, Layer] = {
    "c51": dict(head="Categorical(51, -10, 10)"),
    "rainbow": dict(head="Categorical(51, -10, 10, priority='kl')"),
}


def recipe_preset(recipe: str | None, preset: str, family: Family, recurrent: bool, is_atari: bool) -> list[Layer]:
    if recipe is None:
        return []
    if preset != "paper":
        # Quantiles hardly see an outcome that is rarer than one in their number, such as CartPole's last few falls.
        return [_QUICK[recipe], dict(prioritized=True) if (recipe, family) == ("qr-dqn", "vector") else {}]
    if recurrent:  # R2D2's settings stand
        return [_QUICK[recipe], {"head": _PAPER[recipe].get("head", _QUICK[recipe]["head"])}]
    return [_QUICK[recipe], _PAPER[recipe], _PAPER_ON_ATARI.get(recipe, {}) if is_atari else {}]
