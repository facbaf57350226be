"""C51. It learns each return as probabilities on fixed atoms, by the cross-entropy with the projected target:

    loss = −Σ Φ(r + γ·Z′(s′, a*)) · log p(s, a)

That is `Categorical.loss` in parts/heads.py. The other defaults are in dqn.py.
"""

from typing import Any, ClassVar

from backtrail.agents.dqn import DQN


class CategoricalDQN(DQN):
    """C51: DQN with `head="Categorical()"` (Bellemare et al. 2017)."""

    name = "c51"
    defaults: ClassVar[dict[str, Any]] = {"head": "Categorical()"}
