"""Finds stop strings in text that arrives in pieces."""


class StopFilter:
    def __init__(self, stops: list[str]) -> None:
        self.found: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._held = ""  # could be the start of a stop string

    def add(self, text: str) -> tuple[str, bool]:
        """The text that is now safe to send, and whether a stop string follows it."""
        if not self._stops:
            return text, False
        text = self.flush() + text
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.found = text[start:end]
            return text[:start], True
        safe = min(start_of_partial(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe], False

    def flush(self) -> str:
        """The text that was held back, for when no more will come."""
        held, self._held = self._held, ""
        return held


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
