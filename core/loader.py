"""Sizes the cache to the memory at hand, and loads a model onto a back end."""

from collections.abc import Callable
from pathlib import Path

import torch

from heddle.core.backend import Backend, Capacity
from heddle.core.checkpoint import Checkpoint
from heddle.core.cpu.backend import CpuBackend
from heddle.core.errors import StartError, size_text
from heddle.core.group import Group
from heddle.core.machine import free_memory
from heddle.core.plan import PAGE, pages_for
from heddle.core.reference import ReferenceBackend
from heddle.core.setup import Setup, check_unchanged, check_weights_fit
from heddle.core.shard import part_of, shard_of

USUAL_CACHE = 4 * 2**30

_BACKENDS: dict[str, type[CpuBackend] | type[ReferenceBackend]] = {"cpu": CpuBackend, "reference": ReferenceBackend}


def load(
    setup: Setup, group: Group, step_tokens: int, on_progress: Callable[[str, float], None]
) -> tuple[Backend, Capacity]:
    kind, shape, place = _BACKENDS[setup.backend], setup.architecture, group.place
    check_unchanged(setup)
    # Ranks on one host's CPUs draw on the same memory.
    holders, free = place.local, free_memory()
    if setup.device == "cuda":
        holders, free = range(place.rank, place.rank + 1), torch.cuda.mem_get_info()[0]
    page_bytes = sum(kind.page_bytes(shard_of(shape, rank, place.ranks).shape(shape)) for rank in holders)
    pages = group.least(_cache_pages(setup, page_bytes, free - check_weights_fit(setup, place.ranks, holders, free)))
    context = min(setup.max_context or shape.context, pages * PAGE)
    capacity = Capacity(context, setup.max_running, step_tokens + setup.max_running, pages)

    def on_weights(share: float) -> None:
        on_progress("Loading weights" if share < 1 else "Preparing kernels (a first start compiles them)", share % 1)

    threads = max(1, len(part_of(setup.threads, place.rank - place.first_local, place.local_count)))
    return kind(shape, Checkpoint(Path(setup.folder), on_weights), capacity, setup.drawable, threads, group), capacity


def _cache_pages(setup: Setup, page_bytes: int, spare: int) -> int:
    whole = pages_for(setup.max_context or setup.architecture.context) * page_bytes
    # Unasked, the cache leaves half of the spare memory to others, unless a context that was asked for needs it.
    allowed = max(spare // 2, min(spare, whole) if setup.max_context else 0)
    size = setup.cache_memory or min(allowed, max(USUAL_CACHE, whole))
    if size > spare:
        raise StartError(
            f"--cache-memory is {size_text(size)}, but only {size_text(spare)} is free beside the weights."
        )
    pages = size // page_bytes
    if not pages or (setup.max_context and size < whole):
        tokens = setup.max_context or PAGE
        raise StartError(
            f"A context of {tokens} tokens needs {size_text(pages_for(tokens) * page_bytes)} of cache, but the cache "
            f"has {size_text(size)}: raise --cache-memory, or lower --max-context."
        )
    return pages
