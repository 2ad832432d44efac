"""How far a list has come, and the bar that shows it."""

import sys
import time

from tqdm import tqdm

QUIET_SECONDS = 1  # a call that is over by then shows nothing
LOG_SECONDS = 5  # between updates where standard error is no terminal, as in a notebook or a log


class Progress:
    """The engine's thread counts. The caller's thread draws, so that a notebook shows the bar in the right cell."""

    def __init__(self, total: int, unit: str, visible: bool) -> None:
        self.checked = self.done = self.tokens = 0
        self._total = total
        self._unit = unit
        self._visible = visible and total > 1
        self._began = self._checked_at = time.monotonic()
        self._bar: tqdm | None = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self.draw()
            self._bar.close()

    def draw(self) -> None:
        now = time.monotonic()
        is_checking = self.checked < self._total
        if is_checking:
            self._checked_at = now
        if not self._visible or now - self._began < QUIET_SECONDS:
            return
        count = self.checked if is_checking else self.done
        bar = self._bar_for("Checking" if is_checking else "Running", count)
        if not is_checking:
            bar.set_postfix_str(f"{self.tokens / (now - self._checked_at):,.0f} tokens/s", refresh=False)
        bar.update(count - bar.n)

    def _bar_for(self, stage: str, count: int) -> tqdm:
        if self._bar is not None and self._bar.desc == stage:
            return self._bar
        if self._bar is not None:
            self._bar.close()
        self._bar = tqdm(
            desc=stage,
            total=self._total,
            initial=count,
            unit=self._unit,
            leave=stage == "Running",
            smoothing=0,  # results come in bursts
            miniters=0,
            mininterval=0 if sys.stderr.isatty() else LOG_SECONDS,
        )
        return self._bar
