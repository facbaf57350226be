"""Learners turn a batch into a loss and an optimiser step. One loss a file."""
