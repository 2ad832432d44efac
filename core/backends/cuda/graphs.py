"""Records launches as CUDA graphs, so that a step costs Python one call and not hundreds."""

from collections.abc import Callable

import torch

Work = Callable[[], object]


class Graphs:
    """All recordings share their memory, so only one may run at a time, and the largest should be made first."""

    def __init__(self) -> None:
        self._segments: list[Work] | None = None

    def record(self, works: list[Work]) -> list[list[Work]]:
        """For each work, the calls that repeat it."""
        self._pool, recordings = torch.cuda.graph_pool_handle(), []
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for work in works:
                self._segments = []
                self._begin()
                work()
                self._end()
                recordings.append(self._segments)
        self._segments = None
        return recordings

    def outside(self, work: Work) -> None:
        """While recording, this cuts the graph in two, and the work is called between them in each replay."""
        if self._segments is None:
            work()
        else:
            self._end()
            self._segments.append(work)
            self._begin()

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL has a thread that polls

    def _end(self) -> None:
        assert self._segments is not None
        self._graph.capture_end()
        self._segments.append(self._graph.replay)
