"""Reading logs, statistics and plots."""
