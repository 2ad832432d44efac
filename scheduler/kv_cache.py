"""The KV cache manager: hands out pages for block tables, and keeps the prefix cache.

A page is what vLLM calls a block. Once it is full, it enters the prefix cache under a hash of its tokens and of all
that comes before them (`Sequence.page_hash`). A freed page stays there until it is allocated again, so the prefix cache
takes no memory of its own, and the order of the free list is its order of eviction.
"""

from collections import OrderedDict

from heddle.core.plan import PAGE_SIZE, pages_for
from heddle.scheduler.sequence import Run, Sequence


class KVCacheManager:
    def __init__(self, pages: int) -> None:
        self._ref_counts = [0] * pages
        self._prefix_cache: dict[bytes, int] = {}  # a page for each hash
        self._page_hashes: dict[int, bytes] = {}  # the reverse, for eviction
        # Pages are allocated from the front. First come used pages that cache nothing, since they touch no new memory;
        # then pages that were never used; then the prefix cache's, the least recently used first.
        self._free_list = OrderedDict.fromkeys(range(pages))

    @property
    def free_pages(self) -> int:
        return len(self._free_list)

    @property
    def used_pages(self) -> int:
        return len(self._ref_counts) - len(self._free_list)

    def pages_needed(self, sequence: Sequence) -> int:
        """The free pages that its tokens would take. Cached pages that another sequence is using take none."""
        shared = 0
        for index in range(sequence.reusable_pages):
            page = self._prefix_cache.get(sequence.page_hash(index))
            if page is not None and self._ref_counts[page]:
                shared += 1
        return pages_for(len(sequence.tokens)) - shared

    def match_prefix(self, run: Run) -> bytes | None:
        """Extend the run's block table with hits in the prefix cache. Returns the hash that missed, if one did."""
        while len(run.block_table) < run.sequence.reusable_pages:
            page_hash = run.sequence.page_hash(len(run.block_table))
            page = self._prefix_cache.get(page_hash)
            if page is None:
                return page_hash
            self._ref_counts[page] += 1
            self._free_list.pop(page, None)
            run.block_table.append(page)
            run.computed += PAGE_SIZE
        return None

    def allocate(self, run: Run, count: int) -> None:
        """Extend the run's block table with free pages, evicting them from the prefix cache."""
        for _ in range(count):
            page, _ = self._free_list.popitem(last=False)
            if page in self._page_hashes:
                del self._prefix_cache[self._page_hashes.pop(page)]
            self._ref_counts[page] = 1
            run.block_table.append(page)

    def commit(self, run: Run, computed: int) -> None:
        """Put the pages that a step has filled into the prefix cache. It took the run from `run.computed` to here."""
        for index in range(run.computed // PAGE_SIZE, computed // PAGE_SIZE):
            page_hash = run.sequence.page_hash(index)
            if page_hash not in self._prefix_cache:
                self._prefix_cache[page_hash] = run.block_table[index]
                self._page_hashes[run.block_table[index]] = page_hash

    def free(self, run: Run) -> None:
        for page in reversed(run.block_table):  # so that a prefix is evicted after the pages that follow it
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                self._free_list[page] = None
                self._free_list.move_to_end(page, last=page in self._page_hashes)
