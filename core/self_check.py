"""Compares a back end with the reference, and times it. Every rank makes the same calls, and rank 0's results count."""

import itertools
import statistics
import time
from collections.abc import Callable

import torch
from msgspec.structs import replace

from heddle.core import loader
from heddle.core.backends.base import Backend, Batch, Capacity, Span
from heddle.core.config import WorkerConfig, check_weights_fit, weight_bytes
from heddle.core.distributed.group import ProcessGroup
from heddle.core.errors import StartError
from heddle.core.plan import SamplingParams, pages_for
from heddle.core.sampling.sampler import Sampler
from heddle.core.self_check_report import Comparison, SelfCheckReport, StepTime

SHORT_LAYERS = 2
CUTS = (
    0,
    1,
    2,
    15,
    40,
    100,
    210,
    598,
    599,
    600,
)  # chunks for each kind of tile, that end beyond a stretch of attention
NEIGHBOUR = 3  # tokens of another sequence, beside each chunk
TIMED_CONTEXT = 64


def load_checked(
    worker_config: WorkerConfig, group: ProcessGroup, on_progress: loader.OnProgress
) -> tuple[Backend, Capacity]:
    """GPUs, drivers and compilers differ too much to be trusted unseen, so there a few layers are compared first."""
    if (worker_config.backend, worker_config.device) != ("triton", "cuda"):
        return loader.load(worker_config, group, on_progress)
    check_weights_fit(worker_config, group.size, *loader.memory_of(worker_config, group))
    on_progress("Checking the kernels (a first start compiles them)", 0)
    comparison = _compare(worker_config, group, min(SHORT_LAYERS, worker_config.model.layers))
    if group.rank == 0 and not comparison.matches:
        raise StartError(
            f"The GPU's logits are off from plain PyTorch's by {comparison.error:.2g} of their spread, so its answers "
            "would be wrong. Unless the weights are damaged, use --backend reference or --device cpu."
        )
    backend, capacity = loader.load(worker_config, group, on_progress)
    if not comparison.invariant:
        backend.arithmetic += "; on this GPU a seed's text may vary with the batch"
    return backend, capacity


def examine(
    worker_config: WorkerConfig, group: ProcessGroup, on_progress: loader.OnProgress
) -> tuple[Backend, Capacity, SelfCheckReport]:
    shape = worker_config.model
    on_progress("Measuring memory", 0)
    holders, free = loader.memory_of(worker_config, group)
    bandwidth = _bandwidth(worker_config, group, min(2**30, free // 4) // len(holders))
    on_progress("Comparing with the reference", 0)

    def fits(layers: int) -> bool:
        wide = replace(worker_config, backend="reference", model=replace(shape, layers=layers))
        return weight_bytes(wide, group.size, holders) < 0.7 * free

    comparison = _compare(worker_config, group, group.all_min(max(1, sum(map(fits, range(1, shape.layers + 1))))))
    backend, capacity = loader.load(worker_config, group, on_progress)
    on_progress("Timing steps", 0)
    steps = _time_steps(backend, capacity, worker_config, group)
    # Of the input table a step reads only a row.
    step_bytes = int(
        replace(shape, tied=True).count_parameters(shape.experts.chosen if shape.experts else 0)
        * worker_config.bytes_per_weight
    )
    return backend, capacity, SelfCheckReport(comparison, steps, step_bytes, bandwidth)


def _compare(worker_config: WorkerConfig, group: ProcessGroup, layers: int) -> Comparison:
    worker_config = replace(worker_config, model=(shape := replace(worker_config.model, layers=layers)))
    cuts = (0, min(shape.context, CUTS[-1])) if shape.pooler else CUTS
    tokens, end = _tokens(worker_config, cuts[-1]), cuts[-1]
    wanted = sorted({*range(0, end, 16), *(cut - 1 for cut in cuts[1:])})
    capacity = Capacity(end, 2, end + NEIGHBOUR, pages_for(end) + 1)
    tables = [(0, 0, list(range(pages_for(end), 0, -1))), (1, 0, [0])]

    def logits(backend: Backend, start: int, stop: int, others: int = 1) -> torch.Tensor:
        rows = [others + position - start for position in wanted if start <= position < stop]
        spans, places = [Span(1, 0, others), Span(0, start, stop - start)], [*range(others), *range(start, stop)]
        adapters = [-1] * others + [len(worker_config.adapters) - 1] * (stop - start)
        backend.forward(Batch(tokens[-others:] + tokens[start:stop], spans, rows, tables, adapters, places))
        return backend.logits(0, len(rows)).to("cpu", copy=True)

    def opened(worker_config: WorkerConfig) -> Backend:
        loader.memory_of(worker_config, group)  # the one before gives its memory back
        backend = loader.build(worker_config, group, capacity, whole=False)
        backend.allocate_cache(capacity.pages)
        return backend

    expected = logits(opened(replace(worker_config, backend="reference")), 0, end)
    whole = logits(backend := opened(worker_config), 0, end)
    pieces = torch.cat([logits(backend, start, stop, NEIGHBOUR) for start, stop in itertools.pairwise(cuts)])
    expected = expected - expected.mean(1, keepdim=True)
    errors = [
        (own - own.mean(1, keepdim=True) - expected).norm(dim=1) / expected.norm(dim=1) for own in (whole, pieces)
    ]
    # Rounding may swing a token to another expert, which is no fault.
    errors = [own.quantile(0.75) if shape.experts else own.square().mean().sqrt() for own in errors]
    truth = expected.double().log_softmax(1)
    kl = (truth.exp() * (truth - whole.double().log_softmax(1))).sum(1).mean()
    return Comparison(layers, torch.stack(errors).max().item(), kl.item(), torch.equal(whole, pieces))


def _time_steps(
    backend: Backend, capacity: Capacity, worker_config: WorkerConfig, group: ProcessGroup
) -> list[StepTime]:
    """One sequence and sixteen that each draw a token, and a prompt. Less, if the cache is too small."""
    length = min(TIMED_CONTEXT, capacity.context)
    crowd, prompt = (
        min(16, capacity.slots, capacity.pages // pages_for(length)),
        min(backend.step_tokens, capacity.context),
    )
    tokens, draw = (
        _tokens(worker_config, max(prompt, length)),
        Sampler(SamplingParams(temperature=0.8, top_p=0.95), [], 0).draw(),
    )

    def timed(batch: Batch, repeats: int) -> StepTime:
        def steps() -> None:
            for _ in range(repeats):
                backend.forward(batch)
                backend.logits(0, len(batch.logit_indices))
                if group.rank == 0 and not worker_config.model.pooler:
                    backend.sample([draw] * len(batch.logit_indices))

        return StepTime(len(batch.spans), len(batch.tokens), _median_seconds(steps, group) / repeats)

    for slot in range(crowd):
        pages = range(slot * pages_for(length), (slot + 1) * pages_for(length))
        backend.forward(Batch(tokens[:length], [Span(slot, 0, length)], [], [(slot, 0, list(pages))]))
    spans = [Span(slot, length - 1, 1) for slot in range(crowd)]
    times = [timed(Batch(tokens[:count], spans[:count], [*range(count)]), 8) for count in sorted({1, crowd})]
    table = [(0, 0, [*range(pages_for(prompt))])]
    return [*times, timed(Batch(tokens[:prompt], [Span(0, 0, prompt)], [prompt - 1], table), 1)]


def _bandwidth(worker_config: WorkerConfig, group: ProcessGroup, size: int) -> float:
    """Bytes a second that all ranks read at once, from memory far larger than any cache."""
    torch.set_num_threads(max(1, worker_config.threads // group.place.local_count))
    memory, passes = torch.ones(size // 4, device=group.device), 16 if worker_config.device == "cuda" else 1
    seconds = _median_seconds(lambda: [memory.sum() for _ in range(passes)], group)
    group.all_reduce(speed := torch.tensor([passes * size / seconds], device=group.device))
    return speed.item()


def _median_seconds(work: Callable[[], object], group: ProcessGroup) -> float:
    times = []
    for _ in range(5):
        group.all_min(0)  # so that the ranks begin together
        began = time.perf_counter()
        work()
        torch.get_device_module(group.device).synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _tokens(worker_config: WorkerConfig, count: int) -> list[int]:
    return torch.randint(worker_config.tokenizer_size, (count,), generator=torch.Generator().manual_seed(0)).tolist()
