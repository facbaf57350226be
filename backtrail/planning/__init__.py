"""EVA: the neighbour index, the trajectory planner and the value buffer."""
