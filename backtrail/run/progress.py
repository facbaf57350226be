"""The progress bar: steps a second, recent score and time left."""

import datetime
import time
from collections import deque

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from backtrail.report.text import significant

LINE_SECONDS = 30.0  # between plain lines, where the output is no terminal
REFRESH_SECONDS = 0.25


class ProgressBar:
    def __init__(self, t: int, total: int, enabled: bool, memory: float = 30) -> None:
        """The rate is that of the last `memory` seconds."""
        self._total, self._enabled = total, enabled
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._samples = deque([(time.monotonic(), t)], maxlen=int(memory / REFRESH_SECONDS))
        self._printed = time.monotonic()
        self._bar: Progress | None = None
        if enabled and self._console.is_terminal:
            columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=Console(stderr=True), auto_refresh=False, expand=True)
            self._task = self._bar.add_task("", total=total, completed=t)
            self._bar.start()

    def update(self, t: int, recent: deque[float], doing: str = "") -> None:
        """`doing` names what the run is busy with, other than training."""
        if self._is_due(doing):
            self.show(t, f"score {significant(sum(recent) / len(recent), 1) if recent else '-'}", doing)

    def _is_due(self, doing: str) -> bool:
        return self._enabled and (bool(doing) or time.monotonic() - self._samples[-1][0] >= REFRESH_SECONDS)

    def show(self, t: int, note: str, doing: str = "") -> None:
        if not self._is_due(doing):
            return
        now = time.monotonic()
        self._samples.append((now, t))
        rate = max(t - self._samples[0][1], 0) / max(now - self._samples[0][0], 1e-9)
        left = datetime.timedelta(seconds=int(min(max(self._total - t, 0) / rate, 1e12))) if rate else "-"
        text = f"{t:,}/{self._total:,}  {rate:,.0f} steps/s  {note}  {doing or f'{left} left'}"
        if self._bar is not None:
            self._bar.update(self._task, completed=t, description=text, refresh=True)
        elif now - self._printed >= LINE_SECONDS or (doing and t >= self._total):
            self._printed = now
            self.say(text)

    def say(self, text: str) -> None:
        if self._enabled:
            (self._bar.console if self._bar else self._console).print(text, markup=False, highlight=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
