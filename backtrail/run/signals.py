"""Ctrl-C and SIGTERM, put off until the run is at a point where it can be saved."""

import signal
import subprocess
import sys
import threading
from types import FrameType
from typing import Any

from backtrail.base.machine import STOP_SIGNALS

# On Windows, SIGTERM kills at once. Ctrl-Break can be caught, but only a process with its own group can be sent it.
if sys.platform == "win32":
    STOPPABLE, _STOP = subprocess.CREATE_NEW_PROCESS_GROUP, signal.CTRL_BREAK_EVENT
else:
    STOPPABLE, _STOP = 0, signal.SIGTERM


def ask_to_stop(process: subprocess.Popen) -> None:
    """Let a run save and exit. It must have been started with `creationflags=STOPPABLE`."""
    process.send_signal(_STOP)


class Interrupted(KeyboardInterrupt):
    """A run that stopped on a signal. The message says how to resume it."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.number = number


class Signals:
    """`received` is the first signal's number, or 0. A second Ctrl-C does not wait: saves are atomic."""

    def __init__(self, patient: bool) -> None:
        self.received = 0
        self.patient = patient  # under torchrun one Ctrl-C may arrive twice, from the terminal and from the launcher
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received == number == signal.SIGINT and not self.patient:
            raise Interrupted("Stopped at once. The last checkpoint is intact: resume with --resume.", number)
        self.received = self.received or number
