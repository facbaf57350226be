import pytest


def thorough(*values, **more):
    """A case that runs only with --thorough."""
    return pytest.param(*values, marks=pytest.mark.thorough, **more)
