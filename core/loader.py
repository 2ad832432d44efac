"""Loads a model onto a back end, and sizes its KV cache to the memory at hand."""

import bisect
import gc
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from heddle.core.backends.base import Backend, BuiltBackend, Capacity
from heddle.core.cache_layout import cache_groups, own_page_bytes
from heddle.core.config import WorkerConfig, cpu_bits
from heddle.core.distributed.group import ProcessGroup
from heddle.core.distributed.sharding import part_of
from heddle.core.errors import StartError, size_text
from heddle.core.machine import free_memory
from heddle.core.plan import PAGE_SIZE, pages_for
from heddle.core.weights.adapter import LoraAdapter
from heddle.core.weights.checkpoint import Checkpoint
from heddle.core.weights.memory import check_weights_fit, draft_bytes, too_large, weight_bytes
from heddle.core.weights.random import RandomWeights
from heddle.core.weights.source import Source, Weights
from heddle.core.weights.stamps import check_unchanged

# Unless --cache-memory is set, the KV cache takes at most this share of the spare memory.
CPU_CACHE_SHARE = 0.5
GPU_CACHE_SHARE = 0.9
CPU_CACHE_BYTES = 4 * 2**30  # the default size on a CPU, unless one full context needs more
SNAPSHOTS_PER_CHAT = 4  # of a recurrent state, that the default size leaves room for beside a full context
SELF_DRAFT_SHARE = 0.3  # of the spare memory, that a draft copy of the model may take unless --draft is set
CUDA_GRAPH_RESERVE = 2**28  # bytes that the driver keeps for the CUDA graphs

OnProgress = Callable[[str, float], None]

# Imported by name, so that a GPU does not wait for Numba, and a CPU needs no Triton.
_BACKENDS = {
    "cpu": "heddle.core.backends.cpu.backend:CpuBackend",
    "triton": "heddle.core.backends.cuda.backend:TritonBackend",
    "reference": "heddle.core.backends.reference.backend:ReferenceBackend",
}
_TRANSFORMERS_BACKENDS = {
    "cpu": "heddle.core.backends.transformers.cpu:CpuTransformersBackend",
    "cuda": "heddle.core.backends.transformers.cuda:CudaTransformersBackend",
}


class Memory(Struct, frozen=True):
    """The memory that a rank loads into: its own GPU's, or its host's."""

    holders: range  # the ranks that share it
    free: int  # bytes


def load(worker_config: WorkerConfig, group: ProcessGroup, on_progress: OnProgress) -> tuple[Backend, Capacity]:
    """Every rank calls this, and all get the same capacity."""
    memory = measure_memory(worker_config, group)
    check_weights_fit(worker_config, group.size, memory.holders, memory.free)
    page_bytes = _page_bytes(worker_config, group, memory)
    if _should_draft_itself(worker_config, group, memory, page_bytes):
        worker_config = replace(worker_config, draft="self")
    weights_size = weight_bytes(worker_config, group.size, memory.holders)
    spare = memory.free - weights_size
    capacity = _capacity(worker_config, group, page_bytes, spare)

    def on_weights(share: float) -> None:
        if share < 1:
            on_progress("Loading weights", share)
        else:
            on_progress("Preparing kernels (a first start compiles them)", 0.0)

    try:
        backend = build(worker_config, group, capacity, on_weights)
        if backend.profiles_memory:  # only now is it known what the largest step takes
            spare = min(spare, _free_bytes(worker_config) - CUDA_GRAPH_RESERVE)
            capacity = _capacity(worker_config, group, page_bytes, spare)
        backend.allocate_cache(capacity.pages)
    except torch.OutOfMemoryError:
        need = f"The model needs {size_text(weights_size)} for its weights, and more for a step"
        raise too_large(worker_config, need, memory.free) from None
    return backend, capacity


def build(
    worker_config: WorkerConfig,
    group: ProcessGroup,
    capacity: Capacity,
    on_progress: Callable[[float], None] = lambda share: None,
    first_layers: int | None = None,
) -> BuiltBackend:
    """A back end with no KV cache yet. The self-check builds only the model's `first_layers`."""
    backend_class = _backend_class(worker_config)
    threads = max(1, len(part_of(worker_config.threads, group.place.local_rank, group.place.local_count)))
    check_unchanged(worker_config)
    if worker_config.backend == "transformers":
        return backend_class(worker_config, capacity, threads, group, on_progress)
    weights = _open_weights(worker_config, group, on_progress, strict=first_layers is None)
    config = replace(worker_config.model, layers=worker_config.model.layers[:first_layers])
    backend = backend_class(config, weights, capacity, worker_config.tokenizer_size, threads, group)
    draft = worker_config.draft
    if draft == "self":
        backend.draft_itself()
    elif isinstance(draft, WorkerConfig):
        backend.draft_with(draft.model, _open_weights(draft, group, on_progress, strict=True))
    return backend


def release_memory() -> None:
    """Gives back the memory of back ends that are no longer referenced."""
    gc.collect()
    torch.cuda.empty_cache()


def measure_memory(worker_config: WorkerConfig, group: ProcessGroup) -> Memory:
    release_memory()
    holders = range(group.rank, group.rank + 1) if worker_config.device == "cuda" else group.place.local
    return Memory(holders, _free_bytes(worker_config))


def _free_bytes(worker_config: WorkerConfig) -> int:
    return torch.cuda.mem_get_info()[0] if worker_config.device == "cuda" else free_memory()


def _backend_class(worker_config: WorkerConfig) -> Any:
    if worker_config.backend == "transformers":
        return pkgutil.resolve_name(_TRANSFORMERS_BACKENDS[worker_config.device])
    return pkgutil.resolve_name(_BACKENDS[worker_config.backend])


def _open_weights(
    worker_config: WorkerConfig, group: ProcessGroup, on_progress: Callable[[float], None], strict: bool
) -> Weights:
    config = worker_config.model
    source: Source
    if worker_config.random_weights:
        source = RandomWeights(group.device, config)
    else:
        source = Checkpoint.of(Path(worker_config.folder), config, on_progress=on_progress, strict=strict)
    adapters = [LoraAdapter(Path(folder), config, strict) for folder in worker_config.adapters]
    return Weights(source, worker_config.quantize, adapters)


def _page_bytes(worker_config: WorkerConfig, group: ProcessGroup, memory: Memory) -> int:
    """The size of one page of the KV cache, over the ranks that share the memory. A draft model has pages too."""
    if own := worker_config.model.own_cache:
        return own_page_bytes(own)
    configs = [worker_config.model]
    if isinstance(worker_config.draft, WorkerConfig):
        configs.append(worker_config.draft.model)
    page_bytes = _backend_class(worker_config).page_bytes
    return sum(page_bytes(config, rank, group.size) for config in configs for rank in memory.holders)


def _should_draft_itself(worker_config: WorkerConfig, group: ProcessGroup, memory: Memory, page_bytes: int) -> bool:
    """Without --draft, a model speculates with a coarse copy of itself if every rank has memory to spare."""
    if worker_config.draft is not None or not worker_config.speculates:
        return False
    if 8 * worker_config.bytes_per_weight <= cpu_bits(worker_config.model, None):
        return False  # a quantized model was chosen to save memory, and is hardly slower than its copy would be
    weights_size = weight_bytes(worker_config, group.size, memory.holders)
    cache_size = worker_config.cache_memory or _pages_needed(worker_config, worker_config.max_context or 0) * page_bytes
    spare = memory.free - weights_size - worker_config.memory_kept - cache_size
    allowed = SELF_DRAFT_SHARE * spare * worker_config.memory_share
    return bool(group.all_min(draft_bytes(worker_config, group.size, memory.holders) < allowed))


def _capacity(worker_config: WorkerConfig, group: ProcessGroup, page_bytes: int, spare: int) -> Capacity:
    """`spare` is the bytes that are free beside the weights."""
    context = worker_config.max_context or worker_config.model.context
    slots = worker_config.max_running
    rows = _backend_class(worker_config).step_tokens + slots
    if worker_config.model.is_encoder:  # each text is read in one step, and nothing stays in the KV cache
        rows = max(context, rows)
        return Capacity(context, slots, rows, pages=pages_for(rows) + slots)
    pages = group.all_min(_cache_pages(worker_config, page_bytes, spare))
    longest = bisect.bisect(range(1, context + 1), pages, key=lambda length: _pages_needed(worker_config, length))
    return Capacity(longest, slots, rows, pages)


def _pages_needed(worker_config: WorkerConfig, positions: int) -> int:
    """For one sequence of this length."""
    return cache_groups(worker_config.model).pages_needed(positions, _backend_class(worker_config).step_tokens)


def _cache_pages(worker_config: WorkerConfig, page_bytes: int, spare: int) -> int:
    """The pages of the KV cache. It must hold the context that was asked for, or else at least one page of tokens."""
    size = worker_config.cache_memory or _default_cache_bytes(worker_config, page_bytes, spare)
    if worker_config.cache_memory and size > spare:
        raise StartError(
            f"--cache-memory is {size_text(size)}, but only {size_text(spare)} is free beside the weights."
        )
    min_tokens = worker_config.max_context or PAGE_SIZE
    min_size = _pages_needed(worker_config, min_tokens) * page_bytes
    if size < min_size:
        need = f"A context of {min_tokens} tokens needs {size_text(min_size)} of cache"
        if not worker_config.cache_memory:
            raise too_large(worker_config, f"{need} beside the weights", max(spare, 0))
        raise StartError(f"{need}, but the cache has {size_text(size)}: raise --cache-memory, or lower --max-context.")
    return size // page_bytes


def _default_cache_bytes(worker_config: WorkerConfig, page_bytes: int, spare: int) -> int:
    """Leaves some of the spare memory to others, unless a context that was asked for needs it."""
    if worker_config.cache_pages:  # a restart, at which the others have their share already
        return min(worker_config.cache_pages * page_bytes, spare)
    context_pages = _pages_needed(worker_config, worker_config.max_context or worker_config.model.context)
    context_bytes = context_pages * page_bytes
    snapshot_bytes = SNAPSHOTS_PER_CHAT * cache_groups(worker_config.model).state_pages * page_bytes
    if worker_config.device == "cuda":
        share = GPU_CACHE_SHARE
        target = (context_bytes + snapshot_bytes) * worker_config.max_running
    else:
        share = CPU_CACHE_SHARE
        target = CPU_CACHE_BYTES
    allowed = int(max(0, spare - worker_config.memory_kept) * share * worker_config.memory_share)
    if worker_config.max_context:
        allowed = max(allowed, min(spare, context_bytes))
    return min(allowed, max(target, context_bytes + snapshot_bytes))
