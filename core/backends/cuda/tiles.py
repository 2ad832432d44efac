"""Chooses how a matmul is cut into tiles."""

import functools
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from heddle.core.backends.cuda.gpu import Gpu

ROW_STEP = 128


class Tile(NamedTuple):
    rows: int
    outputs: int  # a power of two, or the sum of two
    depth: int
    warps: int
    stages: int
    cycles: float  # for each term, fitted to timings on an H100
    persistent: bool = False  # a program takes many tiles, and loads the next one while it stores the last


TILES = (
    Tile(16, 32, 256, 4, 5, 3.3),
    Tile(16, 64, 256, 4, 5, 3.2),
    Tile(64, 64, 128, 4, 6, 5.0),
    Tile(64, 128, 64, 4, 8, 6.9),
    Tile(64, 192, 64, 4, 6, 9.4),
    Tile(128, 128, 64, 4, 5, 9.5, persistent=True),
    Tile(128, 160, 64, 4, 5, 13.6),
    Tile(128, 192, 64, 4, 5, 15.5),
    Tile(128, 256, 64, 8, 4, 18.4),
)

KINDS = {
    "plain": TILES,
    "gathered": (Tile(16, 32, 256, 4, 4, 4), Tile(64, 64, 128, 4, 4, 8), Tile(128, 128, 64, 8, 3, 14)),
    "quantized": (
        Tile(16, 32, 256, 2, 3, 2.8),
        Tile(32, 32, 256, 2, 3, 3.2),
        Tile(64, 64, 256, 4, 3, 7.6),
        Tile(64, 128, 256, 8, 3, 13.6),
        Tile(128, 64, 256, 4, 3, 10.2),
        Tile(128, 128, 256, 4, 2, 16.4),
    ),
}


def padded(rows: int) -> int:
    """Graphs are captured, and tiles compiled, for these numbers of rows alone."""
    return min(next_power_of_2(rows), cdiv(rows, ROW_STEP) * ROW_STEP)


def fitting(gpu: Gpu, kind: str = "plain") -> list[Tile]:
    """The tiles, with as many stages as fit into shared memory."""
    tiles = []
    for tile in KINDS[kind]:
        stage = tile.depth * (2 * tile.rows + (1 if kind == "quantized" else 2) * tile.outputs)
        stages = min(tile.stages, (gpu.shared_bytes - 2048) // stage)  # barriers take a little
        if stages >= (2 if kind == "quantized" else 3):
            tiles.append(tile._replace(stages=stages, persistent=tile.persistent and gpu.has_tma))
    return tiles


@functools.lru_cache(1024)
def tile_for(gpu: Gpu, rows: int, outputs: int, kind: str = "plain") -> Tile:
    """Tiles run in waves over the GPU's SMs, and a nearly empty wave costs as much as a full one."""

    def cycles(tile: Tile) -> float:
        return cdiv(cdiv(padded(rows), tile.rows) * cdiv(outputs, tile.outputs), gpu.sm_count) * tile.cycles

    return min(fitting(gpu, kind), key=cycles)
