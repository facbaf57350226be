"""Networks. Each maps `(obs[T, B], state) -> (output, embedding, state)`."""

from backtrail.nn.custom import Torso
from backtrail.nn.seq2seq import EncoderDecoder

__all__ = ["EncoderDecoder", "Torso"]
