import gc
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side
os.environ.pop("DISPLAY", None)

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    about = "Run each learning test on the seeds 0 to N - 1. Add `-m learning` to run no other test."
    parser.addoption("--seeds", type=int, default=1, metavar="N", help=about)
    parser.addoption("--thorough", action="store_true", help="Also run the slow variants of tests that always run.")


def pytest_configure(config):
    count = config.getoption("seeds")
    if count < 1:
        raise pytest.UsageError("--seeds takes how many seeds to run, which is at least 1.")

    class Seeds:
        @pytest.fixture(params=range(count), ids="seed{}".format)
        def seed(self, request):
            """A test of what an agent learns takes this, and must pass whatever it is."""
            return request.param

    config.pluginmanager.register(Seeds())
    config.addinivalue_line("markers", "learning: takes the seed fixture")
    config.addinivalue_line("markers", "draws_curve: its runs end by drawing curve.png, as a user's do")
    config.addinivalue_line("markers", "thorough: a slow variant of a test, which runs only with --thorough")


@pytest.fixture(autouse=True)
def quick_saves(request, monkeypatch):
    """Waiting for the disk, and drawing a run's curve, each take longer than most tests' training."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    if not request.node.get_closest_marker("draws_curve"):
        monkeypatch.setattr("backtrail.run.training._draw_curve", lambda run: (run / "curve.png").touch())


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "seed" in item.fixturenames:
            item.add_marker("learning")
        if item.get_closest_marker("thorough") and not config.getoption("thorough"):
            item.add_marker(pytest.mark.skip(reason="needs --thorough"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all the libraries and all the tests
