"""Unpacks those of GGUF's quantized types that the kernels take. The layouts are ggml's.

Each function takes uint8 [blocks, bytes of a block].
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from gguf import GGMLQuantizationType
from gguf.quants import IQ4_NL
from torch import Tensor

from heddle.core.weights.grouped import Grouped
from heddle.core.weights.minifloats import Minifloats

Unpacked = tuple[Tensor, Tensor, Tensor]  # for each block: its codes, and its groups' scales and offsets

# IQ4's sixteen levels are uneven integers, which 8-bit codes hold exactly.
_IQ4_CODES = (torch.tensor(IQ4_NL.kvalues) + 128).to(torch.uint8)


def _float16_at(blocks: Tensor, start: int) -> Tensor:
    return blocks[:, start : start + 2].contiguous().view(torch.float16).float()


def _bit_fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Splits bytes into fields of `bits`. Each `run` bytes give their lowest fields, then their next, and so on."""
    runs = data.unflatten(1, (-1, run))
    mask = 2**bits - 1
    return torch.stack([(runs >> shift) & mask for shift in range(0, 8, bits)], 2).flatten(1)


def _symmetric(codes: Tensor, scales: Tensor, zero_point: int) -> Unpacked:
    return codes, scales, scales * -zero_point


def _five_bit_codes(blocks: Tensor) -> Tensor:
    low_bits = _bit_fields(blocks[:, -16:], 4, 16)
    high_bits = _bit_fields(blocks[:, -20:-16], 1, 1)
    return low_bits | (high_bits << 4)


def _q4_0(blocks: Tensor) -> Unpacked:
    return _symmetric(_bit_fields(blocks[:, 2:], 4, 16), _float16_at(blocks, 0), 8)


def _q4_1(blocks: Tensor) -> Unpacked:
    return _bit_fields(blocks[:, 4:], 4, 16), _float16_at(blocks, 0), _float16_at(blocks, 2)


def _q5_0(blocks: Tensor) -> Unpacked:
    return _symmetric(_five_bit_codes(blocks), _float16_at(blocks, 0), 16)


def _q5_1(blocks: Tensor) -> Unpacked:
    return _five_bit_codes(blocks), _float16_at(blocks, 0), _float16_at(blocks, 2)


def _q8_0(blocks: Tensor) -> Unpacked:
    unsigned_codes = blocks[:, 2:] ^ 128
    return _symmetric(unsigned_codes, _float16_at(blocks, 0), 128)


def _q2_k(blocks: Tensor) -> Unpacked:
    scales = _float16_at(blocks, 80) * (blocks[:, :16] & 15)
    offsets = -_float16_at(blocks, 82) * (blocks[:, :16] >> 4)
    return _bit_fields(blocks[:, 16:80], 2, 32), scales, offsets


def _q3_k(blocks: Tensor) -> Unpacked:
    codes = _bit_fields(blocks[:, 32:96], 2, 32) | (_bit_fields(blocks[:, :32], 1, 32) << 2)
    scale_codes = _bit_fields(blocks[:, 96:104], 4, 8) | (_bit_fields(blocks[:, 104:108], 2, 4) << 4)
    return _symmetric(codes, _float16_at(blocks, 108) * (scale_codes.float() - 32), 4)


def _q4_k(blocks: Tensor) -> Unpacked:
    """Twelve bytes hold eight scales and eight minimums, of 6 bits each."""
    scale_bytes, min_bytes, nibbles = blocks[:, 4:16].split(4, 1)
    scale_codes = torch.cat([scale_bytes & 63, (nibbles & 15) | (scale_bytes >> 6 << 4)], 1)
    min_codes = torch.cat([min_bytes & 63, (nibbles >> 4) | (min_bytes >> 6 << 4)], 1)
    codes = _bit_fields(blocks[:, -128:], 4, 32)
    return codes, _float16_at(blocks, 0) * scale_codes, -_float16_at(blocks, 2) * min_codes


def _q5_k(blocks: Tensor) -> Unpacked:
    low_bits, scales, offsets = _q4_k(blocks)
    high_bits = _bit_fields(blocks[:, 16:48], 1, 32)
    return low_bits | (high_bits << 4), scales, offsets


def _q6_k(blocks: Tensor) -> Unpacked:
    codes = _bit_fields(blocks[:, :128], 4, 64) | (_bit_fields(blocks[:, 128:192], 2, 32) << 4)
    return _symmetric(codes, _float16_at(blocks, 208) * blocks[:, 192:208].view(torch.int8), 32)


def _iq4_codes(data: Tensor) -> Tensor:
    return _IQ4_CODES[_bit_fields(data, 4, 16).int()]


def _iq4_nl(blocks: Tensor) -> Unpacked:
    return _symmetric(_iq4_codes(blocks[:, 2:]), _float16_at(blocks, 0), 128)


def _iq4_xs(blocks: Tensor) -> Unpacked:
    scale_codes = _bit_fields(blocks[:, 4:8], 4, 1) | (_bit_fields(blocks[:, 2:4], 2, 1) << 4)
    return _symmetric(_iq4_codes(blocks[:, 8:]), _float16_at(blocks, 0) * (scale_codes.float() - 32), 128)


class BlockFormat(NamedTuple):
    block_bytes: int
    bits: int  # of a code
    unpack: Callable[[Tensor], Unpacked]


TYPES = {
    GGMLQuantizationType.Q4_0: BlockFormat(18, 4, _q4_0),
    GGMLQuantizationType.Q4_1: BlockFormat(20, 4, _q4_1),
    GGMLQuantizationType.Q5_0: BlockFormat(22, 5, _q5_0),
    GGMLQuantizationType.Q5_1: BlockFormat(24, 5, _q5_1),
    GGMLQuantizationType.Q8_0: BlockFormat(34, 8, _q8_0),
    GGMLQuantizationType.Q2_K: BlockFormat(84, 2, _q2_k),
    GGMLQuantizationType.Q3_K: BlockFormat(110, 3, _q3_k),
    GGMLQuantizationType.Q4_K: BlockFormat(144, 4, _q4_k),
    GGMLQuantizationType.Q5_K: BlockFormat(176, 5, _q5_k),
    GGMLQuantizationType.Q6_K: BlockFormat(210, 6, _q6_k),
    GGMLQuantizationType.IQ4_NL: BlockFormat(18, 8, _iq4_nl),
    GGMLQuantizationType.IQ4_XS: BlockFormat(136, 8, _iq4_xs),
}


# The bits of a code, for each type that stays packed.
BITS = {ggml_type: each.bits for ggml_type, each in TYPES.items()} | {GGMLQuantizationType.MXFP4: 4}


def _mxfp4(rows: Tensor) -> Minifloats:
    """A block is its exponent's byte, and then 32 codes in 16 bytes."""
    blocks = rows.reshape(-1, 17)
    codes = _bit_fields(blocks[:, 1:], 4, 16)
    return Minifloats.mxfp4(codes.view(len(rows), -1), blocks[:, 0].reshape(len(rows), -1))


def unpack(rows: Tensor, ggml_type: GGMLQuantizationType) -> Grouped | Minifloats:
    """`rows` is uint8 [outputs, bytes of a row's blocks]."""
    if ggml_type == GGMLQuantizationType.MXFP4:
        return _mxfp4(rows)
    block_format = TYPES[ggml_type]
    unpacked = block_format.unpack(rows.reshape(-1, block_format.block_bytes))
    codes, scales, offsets = (tensor.reshape(len(rows), -1) for tensor in unpacked)
    return Grouped.in_order(codes, scales, offsets, block_format.bits)
