"""The store of raw steps, and the samplers that pick windows from it."""

from backtrail.replay.chop import chop_into_sequences, join_sequences, sequence_mask

__all__ = ["chop_into_sequences", "join_sequences", "sequence_mask"]
