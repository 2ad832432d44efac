"""Unpacks the blocks of GGUF's types that are a scale and an offset for each group. The layouts are ggml's."""

from collections.abc import Callable

import torch
from torch import Tensor

from heddle.core.weights.grouped import Grouped

Block = tuple[Tensor, Tensor, Tensor]  # for each block: its codes, and its groups' scales and offsets


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].contiguous().view(torch.float16).float()


def _fields(octets: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes give their lowest fields, then their next, and so on."""
    runs = octets.unflatten(1, (-1, run))
    return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 2).flatten(1)


def _centred(codes: Tensor, scales: Tensor, zero: int) -> Block:
    return codes, scales, scales * -zero


def _five(blocks: Tensor) -> Tensor:
    return _fields(blocks[:, -16:], 4, 16) | _fields(blocks[:, -20:-16], 1, 1) << 4


def _q2_k(blocks: Tensor) -> Block:
    both = blocks[:, :16]
    return _fields(blocks[:, 16:80], 2, 32), _half(blocks, 80) * (both & 15), -_half(blocks, 82) * (both >> 4)


def _q3_k(blocks: Tensor) -> Block:
    steps = (_fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4).float() - 32
    return _centred(
        _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2, _half(blocks, 108) * steps, 4
    )


def _q4_k(blocks: Tensor) -> Block:
    steps, lows, rest = blocks[:, 4:16].split(4, 1)
    steps = torch.cat([steps & 63, rest & 15 | steps >> 6 << 4], 1)
    lows = torch.cat([lows & 63, rest >> 4 | lows >> 6 << 4], 1)
    return _fields(blocks[:, -128:], 4, 32), _half(blocks, 0) * steps, -_half(blocks, 2) * lows


def _q5_k(blocks: Tensor) -> Block:
    codes, scales, offsets = _q4_k(blocks)
    return codes | _fields(blocks[:, 16:48], 1, 32) << 4, scales, offsets


def _q6_k(blocks: Tensor) -> Block:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return _centred(codes, _half(blocks, 208) * blocks[:, 192:208].view(torch.int8), 32)


# By ggml's number: the bytes of a block, the bits of a code, and how it is unpacked.
TYPES: dict[int, tuple[int, int, Callable[[Tensor], Block]]] = {
    2: (18, 4, lambda blocks: _centred(_fields(blocks[:, 2:], 4, 16), _half(blocks, 0), 8)),  # Q4_0
    3: (20, 4, lambda blocks: (_fields(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2))),  # Q4_1
    6: (22, 5, lambda blocks: _centred(_five(blocks), _half(blocks, 0), 16)),  # Q5_0
    7: (24, 5, lambda blocks: (_five(blocks), _half(blocks, 0), _half(blocks, 2))),  # Q5_1
    8: (34, 8, lambda blocks: _centred(blocks[:, 2:] ^ 128, _half(blocks, 0), 128)),  # Q8_0
    10: (84, 2, _q2_k),
    11: (110, 3, _q3_k),
    12: (144, 4, _q4_k),
    13: (176, 5, _q5_k),
    14: (210, 6, _q6_k),
}


def unpack(rows: Tensor, kind: int) -> Grouped:
    """`rows` is bytes, [outputs, the blocks of one]."""
    size, bits, read = TYPES[kind]
    codes, scales, offsets = (each.reshape(len(rows), -1) for each in read(rows.reshape(-1, size)))
    return Grouped.in_order(codes, scales, offsets, bits)
