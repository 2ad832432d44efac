"""Chooses how a matrix product is cut into tiles."""

import functools
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from heddle.core.cuda.gpu import Gpu

ROW_STEP = 128


class Tile(NamedTuple):
    rows: int
    outputs: int  # a power of two, or the sum of two
    depth: int
    warps: int
    stages: int
    cycles: float  # for each term, measured on Hopper
    persistent: bool = False  # a program takes many tiles, and loads the next one while it stores the last


TILES = (
    Tile(16, 32, 256, 4, 5, 3.1),
    Tile(16, 64, 256, 4, 5, 3.0),
    Tile(16, 128, 128, 4, 3, 4.5),
    Tile(32, 64, 256, 4, 4, 3.4),
    Tile(64, 32, 128, 4, 6, 3.2),
    Tile(64, 64, 128, 4, 6, 3.7),
    Tile(64, 128, 64, 4, 8, 5.6),
    Tile(128, 96, 64, 4, 6, 7.5),
    Tile(128, 128, 64, 4, 5, 8.8, persistent=True),
    Tile(128, 160, 64, 4, 5, 11.3),
    Tile(128, 192, 64, 8, 5, 13.4),
    Tile(128, 256, 64, 8, 4, 17.5),
)

KINDS = {
    "plain": TILES,
    "gathered": (Tile(16, 32, 256, 4, 4, 4), Tile(64, 64, 128, 4, 4, 8), Tile(128, 128, 64, 8, 3, 14)),
    "quantized": (Tile(16, 64, 256, 4, 3, 4), Tile(64, 64, 256, 4, 2, 8), Tile(128, 128, 256, 8, 2, 14)),
}


def padded(rows: int) -> int:
    """Graphs are recorded, and tiles compiled, for these numbers of rows alone."""
    return min(next_power_of_2(rows), cdiv(rows, ROW_STEP) * ROW_STEP)


def fitting(gpu: Gpu, kind: str = "plain") -> list[Tile]:
    """The tiles, with as many stages as fit into shared memory."""
    tiles = []
    for tile in KINDS[kind]:
        stage = tile.depth * (2 * tile.rows + (1 if kind == "quantized" else 2) * tile.outputs)
        stages = min(tile.stages, (gpu.shared_bytes - 2048) // stage)  # barriers take a little
        if stages >= min(3, tile.stages):
            tiles.append(tile._replace(stages=stages, persistent=tile.persistent and gpu.copies_tiles))
    return tiles


@functools.lru_cache(1024)
def tile_for(gpu: Gpu, rows: int, outputs: int, kind: str = "plain") -> Tile:
    """Tiles run in waves over the GPU's processors, and a nearly empty wave costs as much as a full one."""

    def cycles(tile: Tile) -> float:
        return cdiv(cdiv(padded(rows), tile.rows) * cdiv(outputs, tile.outputs), gpu.processors) * tile.cycles

    return min(fitting(gpu, kind), key=cycles)
