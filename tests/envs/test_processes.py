import multiprocessing
import random

import numpy as np
import pytest
import torch

import backtrail as bt
from tests.toys import Counter, python

MODULE_STREAM = np.random.default_rng(0)
DRAWS = [np.random.rand, random.random, lambda: torch.rand(()).item(), lambda: MODULE_STREAM.random()]


class Lottery(Counter):
    def __init__(self):
        super().__init__()
        self.layout = np.random.rand()

    def reset(self, *, seed=None, options=None):
        return super().reset()[0], {"draws": np.array([self.layout, *(draw() for draw in DRAWS)])}


def test_subprocesses_have_their_own_global_streams_which_follow_the_seed():
    draws = []
    for _ in range(2):
        np.random.rand()
        with bt.make_env(Lottery, 2, seed=3, subprocess=True) as envs:
            draws.append(envs.reset()[1]["draws"])
    assert np.array_equal(*draws) and (draws[0][0] != draws[0][1]).all()


def test_a_script_that_leaves_its_environments_open_exits():
    script = """
import faulthandler, backtrail as bt
faulthandler.dump_traceback_later(200, exit=True)
left_open = [bt.make_env("CartPole-v1", 2, subprocess=True), bt.make_env("pong", 1)]
for envs in left_open:
    envs.reset()
    envs.send([0] * envs.num_envs)
print("done")
"""
    assert python("-c", script) == "done\n"


def test_forgotten_environments_take_their_processes_with_them():
    envs = bt.make_env(Counter, 2, subprocess=True)
    assert len(multiprocessing.active_children()) == 2
    del envs
    assert not multiprocessing.active_children()


class Simulator(Counter):
    """Only `licences` may be open at a time."""

    licences, in_use = 1, 0

    def __init__(self):
        if Simulator.in_use == self.licences:
            raise RuntimeError("the simulator is in use")
        super().__init__()
        Simulator.in_use += 1

    def close(self):
        Simulator.in_use -= 1


def test_a_second_copy_that_cannot_open_says_what_to_pass_and_leaves_none_open():
    with pytest.raises(ValueError, match=r"Copy 2 .*simulator is in use.*n_envs=1"):
        bt.make_env(Simulator, 4)
    with pytest.raises(ValueError, match="cannot wrap"):
        bt.make_env(Simulator, wrappers=["gymnasium.wrappers:TimeLimit"])
    assert Simulator.in_use == 0


def test_one_failure_to_close_does_not_leave_the_others_open():
    closed = []

    class Stubborn(Counter):
        def close(self):
            closed.append(self)
            raise OSError("stuck")

    with pytest.raises(OSError, match="stuck"):
        bt.make_env(Stubborn, 3).close()
    assert len(closed) == 3
