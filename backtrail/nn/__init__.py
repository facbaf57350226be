"""Networks. Each maps `(obs[T, B], state) -> (output, embedding, state)`."""

from backtrail.nn.custom import Torso

__all__ = ["Torso"]
