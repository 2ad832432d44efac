"""The cache's pages: who holds them, and which free ones still hold a known prefix."""

from collections import OrderedDict


class PagePool:
    """A full page may get a name, a hash of all that it depends on. Freed, it keeps the name until it is reused."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._names: dict[int, bytes] = {}
        self._named: dict[bytes, int] = {}
        # Taken from the front: nameless pages that have been used, which cost no new memory; then pages never used;
        # then named ones, least recently used first.
        self._free = OrderedDict.fromkeys(range(size))

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        page, _ = self._free.popitem(last=False)
        if page in self._names:
            del self._named[self._names.pop(page)]
        self._holders[page] = 1
        return page

    def share(self, name: bytes) -> int | None:
        """Hold the page of this name, if there is one."""
        if (page := self._named.get(name)) is not None:
            self._holders[page] += 1
            self._free.pop(page, None)
        return page

    def is_held(self, name: bytes) -> bool:
        return name in self._named and self._holders[self._named[name]] > 0

    def name(self, page: int, name: bytes) -> None:
        if name not in self._named:
            self._names[page], self._named[name] = name, page

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a prefix then outlives what follows it
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._names)
