"""Saying how long a wait will be, once it turns out to be one."""

import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import track

PATIENCE_SECONDS = 2.0  # before a wait is worth a bar


def counted(total: int, doing: str, enabled: bool) -> Iterator[int]:
    """`range(total)`. If it turns out slow, a line says how long it will take, and a terminal gets a bar."""
    began, done = time.monotonic(), 0
    while done < total and not (enabled and done and time.monotonic() - began > PATIENCE_SECONDS):
        yield done
        done += 1
    if done < total:
        console, left = Console(stderr=True, highlight=False), (time.monotonic() - began) * (total - done) / done
        console.print(f"{doing}: about {left:,.0f} s left.", markup=False)
        yield from track(range(done, total), doing, console=console, transient=True, disable=not console.is_terminal)
