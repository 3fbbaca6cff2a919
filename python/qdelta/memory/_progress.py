"""A line on standard error, for work that turns out to be long."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")

QUIET_SECONDS = 2.0


class Progress:
    """A terminal gets one line that is redrawn, and a log a new line now and then."""

    def __init__(self, label: str, total: int, shown: bool = True) -> None:
        self._label, self._total, self._shown = label, total, shown
        self._done, self._drawn = 0, False
        self._start = time.monotonic()
        self._due = self._start + QUIET_SECONDS

    def advance(self) -> None:
        self._done += 1
        now, finished = time.monotonic(), self._done == self._total
        if not self._shown or not (now >= self._due or (finished and self._drawn)):
            return
        spent = now - self._start
        left = spent * (self._total / self._done - 1)
        timing = f"in {spent:.0f} s" if finished else f"about {left:.0f} s left"
        line = f"{self._label}: {self._done} of {self._total}, {timing}"
        redraws = sys.stderr.isatty()
        end = "" if redraws and not finished else "\n"
        print(f"\r{line}\033[K" if redraws else line, end=end, file=sys.stderr, flush=True)
        self._due, self._drawn = now + (0.2 if redraws else 15), True


def counted(label: str, items: Sequence[Item], shown: bool = True) -> Iterator[Item]:
    progress = Progress(label, len(items), shown)
    for item in items:
        yield item
        progress.advance()
