"""Sizes the cache to the memory at hand, and loads a model onto a back end."""

import gc
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from heddle.core.backends.base import Backend, Capacity
from heddle.core.config import Setup, check_unchanged, check_weights_fit, cpu_bits, draft_bytes, too_large
from heddle.core.distributed.group import Group
from heddle.core.distributed.sharding import part_of, shard_of
from heddle.core.errors import StartError, size_text
from heddle.core.machine import free_memory
from heddle.core.plan import PAGE, pages_for
from heddle.core.weights.adapter import Adapter
from heddle.core.weights.checkpoint import Checkpoint
from heddle.core.weights.random import RandomWeights
from heddle.core.weights.source import Weights

USUAL_CACHE = 4 * 2**30
COPY_SHARE = 0.3  # of the spare memory, that a model's copy of itself may take unasked
GPU_SHARE = 0.9  # of its spare memory, that the cache takes unasked
GPU_RESERVE = 2**28  # for the graphs themselves, which the driver keeps

OnProgress = Callable[[str, float], None]

# By name, so that a GPU does not wait for Numba, and a CPU needs no Triton.
_BACKENDS = {
    "cpu": "heddle.core.backends.cpu.backend:CpuBackend",
    "triton": "heddle.core.backends.cuda.backend:TritonBackend",
    "reference": "heddle.core.backends.reference.backend:ReferenceBackend",
    "transformers": "heddle.core.backends.transformers:ForeignBackend",
}


def load(setup: Setup, group: Group, on_progress: OnProgress) -> tuple[Backend, Capacity]:
    kind, shape = pkgutil.resolve_name(_BACKENDS[setup.backend]), setup.architecture
    holders, free = memory_of(setup, group)
    size = check_weights_fit(setup, group.size, holders, free)
    shapes = [shape, setup.draft.architecture] if isinstance(setup.draft, Setup) else [shape]
    page_bytes = sum(kind.page_bytes(shard_of(own, rank, group.size).shape(own)) for own in shapes for rank in holders)
    # A quantized model was chosen to save memory, and is hardly slower than its copy would be.
    if setup.draft is None and setup.guesses and 8 * setup.bytes_per_weight > cpu_bits(shape, None):
        cache = setup.cache_memory or pages_for(setup.max_context or 0) * page_bytes
        copy, spare = draft_bytes(setup, group.size, holders), free - size - setup.memory_kept - cache
        if group.least(copy < COPY_SHARE * spare * setup.memory_share):
            setup, size = replace(setup, draft="self"), size + copy

    def capacity_with(spare: int) -> Capacity:
        context = setup.max_context or shape.context
        if shape.encoding:  # each text is read in one step, and nothing is kept
            rows = max(context, kind.step_tokens + setup.max_running)
            return Capacity(context, setup.max_running, rows, pages_for(rows) + setup.max_running)
        pages = group.least(_cache_pages(setup, page_bytes, spare))
        context = min(context, pages * PAGE)
        return Capacity(context, setup.max_running, kind.step_tokens + setup.max_running, pages)

    def on_weights(share: float) -> None:
        on_progress("Loading weights" if share < 1 else "Preparing kernels (a first start compiles them)", share % 1)

    capacity = capacity_with(free - size)
    try:
        backend = build(setup, group, capacity, on_weights)
        if setup.backend == "triton":  # only now is it known what the largest step takes
            capacity = capacity_with(min(free - size, _free(setup) - GPU_RESERVE))
            backend.open(capacity.pages)
    except torch.OutOfMemoryError:
        raise too_large(
            setup, f"The model needs {size_text(size)} for its weights, and more for a step", free
        ) from None
    return backend, capacity


def build(
    setup: Setup,
    group: Group,
    capacity: Capacity,
    on_progress: Callable[[float], None] = lambda share: None,
    whole: bool = True,
) -> Any:
    """Unless the `whole` model is built, the checkpoint may have more layers."""
    place, kind = group.place, pkgutil.resolve_name(_BACKENDS[setup.backend])
    threads = max(1, len(part_of(setup.threads, place.rank - place.first_local, place.local_count)))
    check_unchanged(setup)
    if setup.backend == "transformers":
        return kind(setup, capacity, threads, group.device)
    weights = _weights(setup, group, on_progress, whole)
    backend = kind(setup.architecture, weights, capacity, setup.drawable, threads, group)
    if setup.draft == "self":
        backend.draft_itself()
    elif isinstance(setup.draft, Setup):
        backend.draft_with(setup.draft.architecture, _weights(setup.draft, group, on_progress, True))
    return backend


def _weights(setup: Setup, group: Group, on_progress: Callable[[float], None], whole: bool) -> Weights:
    shape = setup.architecture
    source = (
        RandomWeights(group.device)
        if setup.random_weights
        else Checkpoint.of(Path(setup.folder), shape, on_progress=on_progress, whole=whole)
    )
    return Weights(source, setup.quantize, [Adapter(Path(folder), shape, whole) for folder in setup.adapters])


def memory_of(setup: Setup, group: Group) -> tuple[range, int]:
    """The ranks that draw on this rank's memory, and the bytes that are free in it once garbage has left."""
    gc.collect()
    torch.cuda.empty_cache()
    return range(group.rank, group.rank + 1) if setup.device == "cuda" else group.place.local, _free(setup)


def _free(setup: Setup) -> int:
    return torch.cuda.mem_get_info()[0] if setup.device == "cuda" else free_memory()


def _cache_pages(setup: Setup, page_bytes: int, spare: int) -> int:
    whole = pages_for(setup.max_context or setup.architecture.context) * page_bytes
    # Unasked, the cache leaves some of the spare memory to others, unless a context that was asked for needs it.
    share, usual = (GPU_SHARE, whole * setup.max_running) if setup.device == "cuda" else (0.5, USUAL_CACHE)
    allowed = max(
        int(max(0, spare - setup.memory_kept) * share * setup.memory_share),
        min(spare, whole) if setup.max_context else 0,
    )
    size = setup.cache_memory or min(allowed, max(usual, whole))
    if setup.cache_memory and size > spare:
        raise StartError(
            f"--cache-memory is {size_text(size)}, but only {size_text(spare)} is free beside the weights."
        )
    pages = size // page_bytes
    if not pages or (setup.max_context and size < whole):
        tokens = setup.max_context or PAGE
        need = f"A context of {tokens} tokens needs {size_text(pages_for(tokens) * page_bytes)} of cache"
        if not setup.cache_memory:
            raise too_large(setup, f"{need} beside the weights", max(spare, 0))
        raise StartError(f"{need}, but the cache has {size_text(size)}: raise --cache-memory, or lower --max-context.")
    return pages
