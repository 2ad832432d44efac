"""Finds stop strings in text that arrives in pieces."""

import bisect


class StopFilter:
    """Each character is looked at a fixed number of times, however long a match has grown."""

    def __init__(self, stops: list[str]) -> None:
        self.found: str | None = None
        self._stops = tuple(sorted(filter(None, stops)))
        self._held = ""  # could be the start of a stop string

    def add(self, text: str) -> tuple[str, bool]:
        """The text that is now safe to send, and whether a stop string follows it."""
        if not self._stops:
            return text, False
        known = len(self._held)
        text = self.flush() + text
        start = 0  # of the longest end of the text so far that begins a stop string. It never moves back
        for end in range(known + 1, len(text) + 1):
            while not self._begins_a_stop(text[start:end]):
                start += 1
            if start < end and text.endswith(self._stops, start, end):
                self.found = max((stop for stop in self._stops if text.endswith(stop, start, end)), key=len)
                return text[: end - len(self.found)], True
        self._held = text[start:]
        return text[:start], False

    def flush(self) -> str:
        """The text that was held back, for when no more will come."""
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        place = bisect.bisect_left(self._stops, text)
        return place < len(self._stops) and self._stops[place].startswith(text)
