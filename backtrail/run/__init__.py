"""Training, evaluation, checkpoints and logs."""
