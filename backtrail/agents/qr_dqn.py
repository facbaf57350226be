"""QR-DQN. It learns each return as quantiles θ at fixed fractions τ, by quantile regression on the target's atoms z:

    loss = Σ_i E_j |τ_i − 1{z_j < θ_i}| · Huber(z_j − θ_i)

That is `Quantile.loss` in parts/heads.py. The other defaults are in dqn.py.
"""

from typing import Any, ClassVar

from backtrail.agents.dqn import DQN


class QRDQN(DQN):
    """DQN with `head="Quantile()"` (Dabney et al. 2018)."""

    name = "qr-dqn"
    defaults: ClassVar[dict[str, Any]] = {"head": "Quantile()"}
