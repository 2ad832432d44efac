"""Cuts a step's attention into the tasks and the merges that the kernels of `attention.py` run."""

from typing import NamedTuple

import numpy as np
from triton import cdiv, next_power_of_2

from heddle.core.backends.cuda.attention import PARTIAL_EXTRA, PARTITION, WARP_LANES
from heddle.core.models.config import AttentionConfig
from heddle.core.plan import PAGE_SIZE

# A partial is one token's attention over one partition. A step that would need more leaves some of its tasks unsplit.
MAX_PARTIALS = 4096
MAX_PARTIAL_BYTES = 2**28  # of all partials together
MAX_WARP_DIM = 256  # one warp's registers cannot hold the sums of a wider head


class Tiling(NamedTuple):
    """How a layer's attention is shared out. Layers with the same tiling run the same tasks."""

    is_wide: bool  # a program's warps divide the columns of the heads, and not the lanes
    task_tokens: int
    task_heads: int  # the query heads that a program takes of each token, padded to a power of two
    head_blocks: int  # the programs that run each task
    resident_tasks: int  # as many as the GPU holds at once
    partial_floats: int
    window: int  # or 0
    two_way_images: bool

    @classmethod
    def of(cls, config: AttentionConfig, sm_count: int) -> "Tiling":
        queries_per_kv = config.heads // config.kv_heads
        is_wide = config.value_dim > MAX_WARP_DIM
        lanes = WARP_LANES if is_wide else 4 * WARP_LANES
        task_heads = min(lanes, next_power_of_2(queries_per_kv))
        head_blocks = config.kv_heads * cdiv(queries_per_kv, task_heads)
        return cls(
            is_wide,
            task_tokens=min(PAGE_SIZE, lanes // task_heads),
            task_heads=task_heads,
            head_blocks=head_blocks,
            resident_tasks=cdiv(2 * sm_count, head_blocks),
            partial_floats=config.heads * (padded_dim(config.value_dim) + PARTIAL_EXTRA.value),
            window=config.window or 0,
            two_way_images=config.two_way_images,
        )

    @property
    def max_partials(self) -> int:
        return min(MAX_PARTIALS, MAX_PARTIAL_BYTES // (4 * self.partial_floats))


class StepRows(NamedTuple):
    """Each has an entry for each row of a step."""

    position: np.ndarray
    index_in_span: np.ndarray
    span_length: np.ndarray
    table_start: np.ndarray  # of its slot, in any group's block tables
    image_end: np.ndarray  # the position at which its image ends, or 0. Only two-way attention reads it


def padded_dim(dim: int) -> int:
    """Triton's blocks are powers of two, and a tensor core's are at least 16 wide."""
    return max(16, next_power_of_2(dim))


def plan_attention(tiling: Tiling, step: StepRows, causal: bool) -> tuple[np.ndarray, np.ndarray]:
    """The tasks and the merges, as `attention.py` lays them out.

    A run of tokens is one task, or is split into a task for each partition that it sees. It begins with its span, at a
    multiple of `task_tokens`, or at the edge of an image that has two-way attention.
    """
    begins_run = (step.index_in_span == 0) | (step.position % tiling.task_tokens == 0)
    two_way_ends = np.zeros_like(step.position) if causal else step.span_length
    if tiling.two_way_images:
        two_way_ends = step.image_end
        begins_run[1:] |= two_way_ends[1:] != two_way_ends[:-1]
    row = np.flatnonzero(begins_run)
    rows = np.diff(row, append=len(step.position))
    position = step.position[row]
    two_way_end = two_way_ends[row]
    end = np.maximum(position + rows, two_way_end)
    first_seen = np.maximum(position + 1 - tiling.window, 0) if tiling.window else np.zeros_like(row)
    first_partition = first_seen // PARTITION.value
    partitions = -(-end // PARTITION.value) - first_partition

    is_decode = (rows if tiling.task_tokens > 1 else step.span_length[row]) == 1
    worth_splitting = (partitions > 1) & (is_decode | (len(row) < tiling.resident_tasks // 2))
    partials = worth_splitting * rows * partitions
    longest_first = np.argsort(first_seen - end)  # the longest contexts get the partials first
    taken = np.empty_like(partials)
    taken[longest_first] = partials[longest_first].cumsum()
    split = worth_splitting & (taken <= tiling.max_partials)
    first_partial = taken - partials

    run, partition = numbered(np.where(split, partitions, 1))
    begin = (first_partition[run] + partition) * PARTITION.value
    stop = np.where(split[run], np.minimum(begin + PARTITION.value, end[run]), end[run])
    partial = np.where(split[run], first_partial[run] + partition * rows[run], -1)
    table_start = step.table_start[row]
    tasks = np.stack([row[run], rows[run], position[run], table_start[run], begin, stop, partial, two_way_end[run]], 1)
    # Prefill goes before decode, and of each the short tasks go last, to fill gaps.
    tasks = tasks[np.lexsort([begin - stop, rows[run] == 1])]

    run, token = numbered(split * rows)
    merges = np.stack([row[run] + token, first_partial[run] + token, rows[run], partitions[run]], 1)
    return tasks, merges


def numbered(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For groups of these sizes, end to end: each member's group, and its index in that group."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - (counts.cumsum() - counts)[group]
