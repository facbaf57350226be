"""The planners: on a graph of equal states, or along the nearest trajectories as in EVA."""
