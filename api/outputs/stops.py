"""Finds stop strings in text that arrives in pieces."""


class StopFilter:
    def __init__(self, stops: list[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self.held = ""  # could be the start of a stop string
        self.found: str | None = None

    def add(self, text: str) -> tuple[str, bool]:
        """The text that is now safe to send, and whether a stop string follows it."""
        if not self._stops:
            return text, False
        text = self.held + text
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, start = min(found)
            self.held, self.found = "", text[start:end]
            return text[:start], True
        safe = min(start_of_partial(text, stop) for stop in self._stops)
        self.held = text[safe:]
        return text[:safe], False


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
