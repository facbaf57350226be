"""One environment in a process of its own."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import gymnasium
from gymnasium.vector.utils import CloudpickleWrapper

from backtrail.base.errors import BacktrailError

_POLL_SECONDS = 1.0


class Worker:
    """Stands in for the environment. What that raises is raised here, and its death is an error, never a hang."""

    def __init__(self, make: Callable[[], gymnasium.Env], index: int) -> None:
        self.index = index
        self._pipe, theirs = multiprocessing.Pipe()
        arguments = (CloudpickleWrapper(make), theirs)
        self._process = multiprocessing.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()
        self.observation_space, self.action_space = self.recv()

    def reset(self, seed: int | None) -> Any:
        self.send("reset", seed)
        return self.recv()

    def send(self, command: str, argument: Any) -> None:
        with contextlib.suppress(OSError):  # recv reports the death
            self._pipe.send((command, argument))

    def recv(self) -> Any:
        try:
            while not self._pipe.poll(_POLL_SECONDS):
                if not self._process.is_alive():
                    raise EOFError
            succeeded, result = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(_POLL_SECONDS)
            raise BacktrailError(
                f"The process of environment {self.index} died, with exit code {self._process.exitcode}. "
                "Run with subprocess=False to see the fault in this process."
            ) from None
        if not succeeded:
            raise result
        return result

    def close(self) -> None:
        self.send("close", None)
        self._process.join(_POLL_SECONDS)
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(make: Callable[[], gymnasium.Env], pipe: Connection) -> None:
    # Ctrl-C and a scheduler's SIGTERM reach the whole process group. The parent needs us until it has saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    parent = os.getppid()
    try:
        env = make()
        pipe.send((True, (env.observation_space, env.action_space)))
        while os.getppid() == parent:
            if pipe.poll(_POLL_SECONDS):
                command, argument = pipe.recv()
                if command == "close":
                    break
                pipe.send((True, env.step(argument) if command == "step" else env.reset(seed=argument)))
        env.close()
    except Exception as error:
        error.add_note(f"In the environment's process:\n{traceback.format_exc()}")
        try:
            portable = pickle.loads(pickle.dumps(error))
        except Exception:
            portable = RuntimeError(traceback.format_exc())
        with contextlib.suppress(OSError):
            pipe.send((False, portable))
