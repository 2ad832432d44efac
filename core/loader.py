"""Sizes the cache to the memory at hand, and loads a model onto a back end."""

from collections.abc import Callable
from pathlib import Path

from heddle.core.backend import Backend, Capacity
from heddle.core.checkpoint import Checkpoint
from heddle.core.cpu.backend import CpuBackend
from heddle.core.errors import StartError, size_text
from heddle.core.machine import free_memory
from heddle.core.plan import PAGE, pages_for
from heddle.core.reference import ReferenceBackend
from heddle.core.setup import Setup, check_weights_fit

USUAL_CACHE = 4 * 2**30

_BACKENDS: dict[str, type[CpuBackend] | type[ReferenceBackend]] = {"cpu": CpuBackend, "reference": ReferenceBackend}


def load(setup: Setup, step_tokens: int, on_progress: Callable[[str, float], None]) -> tuple[Backend, Capacity]:
    kind, shape = _BACKENDS[setup.backend], setup.architecture
    spare = free_memory() - check_weights_fit(setup)
    context, pages = _size_cache(setup, kind.page_bytes(shape), spare)
    capacity = Capacity(context, setup.max_running, step_tokens + setup.max_running, pages)

    def on_weights(share: float) -> None:
        on_progress("Loading weights" if share < 1 else "Preparing kernels (a first start compiles them)", share % 1)

    checkpoint = Checkpoint(Path(setup.folder), on_weights)
    return kind(shape, checkpoint, capacity, setup.drawable, setup.threads), capacity


def _size_cache(setup: Setup, page_bytes: int, spare: int) -> tuple[int, int]:
    """The context, and the number of pages."""
    context = setup.max_context or setup.architecture.context
    whole = pages_for(context) * page_bytes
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
    return min(context, pages * PAGE), pages
