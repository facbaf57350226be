"""Studies: a grid of agents, settings, environments and seeds from one file."""
