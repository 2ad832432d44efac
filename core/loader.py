"""Sizes the cache to the memory at hand, and loads a model onto a back end."""

import gc
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from heddle.core.backends.base import Backend, Capacity
from heddle.core.config import WorkerConfig, check_unchanged, check_weights_fit, cpu_bits, draft_bytes, too_large
from heddle.core.distributed.group import ProcessGroup
from heddle.core.distributed.sharding import part_of, shard_of
from heddle.core.errors import StartError, size_text
from heddle.core.machine import free_memory
from heddle.core.plan import PAGE_SIZE, pages_for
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
    "transformers": "heddle.core.backends.transformers:TransformersBackend",
}


def load(worker_config: WorkerConfig, group: ProcessGroup, on_progress: OnProgress) -> tuple[Backend, Capacity]:
    kind, shape = pkgutil.resolve_name(_BACKENDS[worker_config.backend]), worker_config.model
    holders, free = memory_of(worker_config, group)
    size = check_weights_fit(worker_config, group.size, holders, free)
    shapes = [shape, worker_config.draft.model] if isinstance(worker_config.draft, WorkerConfig) else [shape]
    page_bytes = sum(kind.page_bytes(shard_of(own, rank, group.size).shape(own)) for own in shapes for rank in holders)
    # A quantized model was chosen to save memory, and is hardly slower than its copy would be.
    if (
        worker_config.draft is None
        and worker_config.speculates
        and 8 * worker_config.bytes_per_weight > cpu_bits(shape, None)
    ):
        cache = worker_config.cache_memory or pages_for(worker_config.max_context or 0) * page_bytes
        copy, spare = draft_bytes(worker_config, group.size, holders), free - size - worker_config.memory_kept - cache
        if group.all_min(copy < COPY_SHARE * spare * worker_config.memory_share):
            worker_config, size = replace(worker_config, draft="self"), size + copy

    def capacity_with(spare: int) -> Capacity:
        context = worker_config.max_context or shape.context
        if shape.pooler:  # each text is read in one step, and nothing is kept
            rows = max(context, kind.step_tokens + worker_config.max_running)
            return Capacity(context, worker_config.max_running, rows, pages_for(rows) + worker_config.max_running)
        pages = group.all_min(_cache_pages(worker_config, page_bytes, spare))
        context = min(context, pages * PAGE_SIZE)
        return Capacity(context, worker_config.max_running, kind.step_tokens + worker_config.max_running, pages)

    def on_weights(share: float) -> None:
        on_progress("Loading weights" if share < 1 else "Preparing kernels (a first start compiles them)", share % 1)

    capacity = capacity_with(free - size)
    try:
        backend = build(worker_config, group, capacity, on_weights)
        if backend.profiles_memory:  # only now is it known what the largest step takes
            capacity = capacity_with(min(free - size, _free(worker_config) - GPU_RESERVE))
        backend.allocate_cache(capacity.pages)
    except torch.OutOfMemoryError:
        raise too_large(
            worker_config, f"The model needs {size_text(size)} for its weights, and more for a step", free
        ) from None
    return backend, capacity


def build(
    worker_config: WorkerConfig,
    group: ProcessGroup,
    capacity: Capacity,
    on_progress: Callable[[float], None] = lambda share: None,
    whole: bool = True,
) -> Any:
    """A back end with no KV cache yet. Unless the `whole` model is built, the checkpoint may have more layers."""
    place, kind = group.place, pkgutil.resolve_name(_BACKENDS[worker_config.backend])
    threads = max(1, len(part_of(worker_config.threads, place.rank - place.first_local, place.local_count)))
    check_unchanged(worker_config)
    if worker_config.backend == "transformers":
        return kind(worker_config, capacity, threads, group.device)
    weights = _weights(worker_config, group, on_progress, whole)
    backend = kind(worker_config.model, weights, capacity, worker_config.tokenizer_size, threads, group)
    if worker_config.draft == "self":
        backend.draft_itself()
    elif isinstance(worker_config.draft, WorkerConfig):
        backend.draft_with(worker_config.draft.model, _weights(worker_config.draft, group, on_progress, True))
    return backend


def _weights(
    worker_config: WorkerConfig, group: ProcessGroup, on_progress: Callable[[float], None], whole: bool
) -> Weights:
    shape = worker_config.model
    source = (
        RandomWeights(group.device)
        if worker_config.random_weights
        else Checkpoint.of(Path(worker_config.folder), shape, on_progress=on_progress, whole=whole)
    )
    return Weights(
        source, worker_config.quantize, [Adapter(Path(folder), shape, whole) for folder in worker_config.adapters]
    )


def memory_of(worker_config: WorkerConfig, group: ProcessGroup) -> tuple[range, int]:
    """The ranks that draw on this rank's memory, and the bytes that are free in it once garbage has left."""
    gc.collect()
    torch.cuda.empty_cache()
    return range(group.rank, group.rank + 1) if worker_config.device == "cuda" else group.place.local, _free(
        worker_config
    )


def _free(worker_config: WorkerConfig) -> int:
    return torch.cuda.mem_get_info()[0] if worker_config.device == "cuda" else free_memory()


def _cache_pages(worker_config: WorkerConfig, page_bytes: int, spare: int) -> int:
    whole = pages_for(worker_config.max_context or worker_config.model.context) * page_bytes
    # Unasked, the cache leaves some of the spare memory to others, unless a context that was asked for needs it.
    share, usual = (
        (GPU_SHARE, whole * worker_config.max_running) if worker_config.device == "cuda" else (0.5, USUAL_CACHE)
    )
    allowed = max(
        int(max(0, spare - worker_config.memory_kept) * share * worker_config.memory_share),
        min(spare, whole) if worker_config.max_context else 0,
    )
    size = worker_config.cache_memory or min(allowed, max(usual, whole))
    if worker_config.cache_memory and size > spare:
        raise StartError(
            f"--cache-memory is {size_text(size)}, but only {size_text(spare)} is free beside the weights."
        )
    pages = size // page_bytes
    if not pages or (worker_config.max_context and size < whole):
        tokens = worker_config.max_context or PAGE_SIZE
        need = f"A context of {tokens} tokens needs {size_text(pages_for(tokens) * page_bytes)} of cache"
        if not worker_config.cache_memory:
            raise too_large(worker_config, f"{need} beside the weights", max(spare, 0))
        raise StartError(f"{need}, but the cache has {size_text(size)}: raise --cache-memory, or lower --max-context.")
    return pages
