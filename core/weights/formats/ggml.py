"""Unpacks those of GGUF's quantized types that the kernels take. The layouts are ggml's.

Each function takes uint8 [blocks, bytes of a block].
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from torch import Tensor

from heddle.core.weights.blocks import BlockFormat, Scaling, Unpacked
from heddle.core.weights.minifloats import FP8, IQ2, IQ3, IQ4, MXFP4, NVFP4, Codebook, looked_up, paired

_CHUNK_BLOCKS = 2**12  # dequantized at a time
# NVFP4's scales. ggml ignores the sign, and has numbers for the two NaNs.
_UNSIGNED_E4M3 = torch.tensor([*FP8.values[:127], 0, *FP8.values[:127], 480])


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


def _mxfp4(blocks: Tensor) -> Unpacked:
    return _bit_fields(blocks[:, 1:], 4, 16), blocks[:, :1].view(torch.float8_e8m0fnu).float()


def _nvfp4(blocks: Tensor) -> Unpacked:
    """The scale of the whole matrix is a tensor of its own."""
    return _bit_fields(blocks[:, 4:], 4, 8), looked_up(_UNSIGNED_E4M3, blocks[:, :4])


def _iq4_nl(blocks: Tensor) -> Unpacked:
    return _bit_fields(blocks[:, 2:], 4, 16), _float16_at(blocks, 0)


def _iq4_xs(blocks: Tensor) -> Unpacked:
    scale_codes = _bit_fields(blocks[:, 4:8], 4, 1) | (_bit_fields(blocks[:, 2:4], 2, 1) << 4)
    return _bit_fields(blocks[:, 8:], 4, 16), _float16_at(blocks, 0) * (scale_codes.float() - 32)


def _codes_of(blocks: Tensor, ggml_type: GGMLQuantizationType, scales: Tensor, values: Sequence[float]) -> Tensor:
    """For the types that store several weights as one number, most often a point of a grid.

    The gguf package has the grids. Each weight that it gives is its scale times one of the `values`, which are int8.
    """
    codes = torch.zeros(256, dtype=torch.uint8)
    for code, value in enumerate(values):
        codes[int(value) + 128] = code
    chunks = []
    for data, factors in zip(blocks.split(_CHUNK_BLOCKS), scales.split(_CHUNK_BLOCKS), strict=True):
        with np.errstate(invalid="ignore"):  # a scale that is not finite stays so in `scales`
            weights = torch.from_numpy(dequantize(data.contiguous().numpy(), ggml_type))
        levels = weights.view(*factors.shape, -1).div_(factors[..., None]).nan_to_num_(0)
        chunks.append(looked_up(codes, levels.round_().add_(128)).flatten(1))
    return torch.cat(chunks)


def _odd_multiples(unit: Tensor, scale_codes: Tensor) -> Tensor:
    return unit * (2 * scale_codes + 1)


def _odd_levels(blocks: Tensor, ggml_type: GGMLQuantizationType, scales: Tensor) -> Unpacked:
    """The odd numbers from -15 to 15 are evenly spaced, and so need no codebook."""
    return _codes_of(blocks, ggml_type, scales, range(-15, 16, 2)), 2 * scales, -15 * scales


def _iq3_s(blocks: Tensor) -> Unpacked:
    scales = _odd_multiples(_float16_at(blocks, 0), _bit_fields(blocks[:, -4:], 4, 1))
    return _odd_levels(blocks, GGMLQuantizationType.IQ3_S, scales)


def _iq3_xxs(blocks: Tensor) -> Unpacked:
    scales = _odd_multiples(_float16_at(blocks, 0) / 4, blocks[:, 69::4] >> 4)
    return _codes_of(blocks, GGMLQuantizationType.IQ3_XXS, scales, IQ3.values), scales


def _iq2_xxs(blocks: Tensor) -> Unpacked:
    scales = _odd_multiples(_float16_at(blocks, 0) / 8, blocks[:, 9::8] >> 4)
    return _codes_of(blocks, GGMLQuantizationType.IQ2_XXS, scales, IQ2.values), scales


def _iq2_by_sixteen(ggml_type: GGMLQuantizationType, blocks: Tensor) -> Unpacked:
    scales = _odd_multiples(_float16_at(blocks, 0) / 8, _bit_fields(blocks[:, -8:], 4, 1))
    return _codes_of(blocks, ggml_type, scales, IQ2.values), scales


def _iq1_s(blocks: Tensor) -> Unpacked:
    """Its weights are -1, 0 or 1, and an eighth more or less."""
    scales = _odd_multiples(_float16_at(blocks, 0) / 8, blocks[:, 35::2] >> 4 & 7)
    return _odd_levels(blocks, GGMLQuantizationType.IQ1_S, scales)


def _iq1_m(blocks: Tensor) -> Unpacked:
    """Each of the last four int16 has four scales of 3 bits, and then a quarter of the block's float16."""
    nibbles = blocks[:, -7::2] >> 4
    words = blocks[:, -8:].contiguous().view(torch.int16)
    scale_codes = torch.stack([words >> shift & 7 for shift in range(0, 12, 3)], 2).flatten(1)
    scales = _odd_multiples(_float16_at(paired(nibbles), 0) / 8, scale_codes)
    return _odd_levels(blocks, GGMLQuantizationType.IQ1_M, scales)


def _ternary(ggml_type: GGMLQuantizationType, blocks: Tensor) -> Unpacked:
    scales = _float16_at(blocks, blocks.shape[1] - 2)
    return _symmetric(_codes_of(blocks, ggml_type, scales, range(-1, 3)), scales, 1)


def _format(
    ggml_type: GGMLQuantizationType,
    bits: int,
    unpack: Callable[[Tensor], Unpacked],
    codebook: Codebook | None = None,
    scaling: Scaling | None = None,
) -> tuple[GGMLQuantizationType, BlockFormat]:
    return ggml_type, BlockFormat(*GGML_QUANT_SIZES[ggml_type], bits, unpack, codebook, scaling)


_Type = GGMLQuantizationType
TYPES = dict(
    [
        _format(_Type.Q4_0, 4, _q4_0, scaling=Scaling(0, zero_point=8)),
        _format(_Type.Q4_1, 4, _q4_1, scaling=Scaling(0, has_minimums=True)),
        _format(_Type.Q5_0, 5, _q5_0, scaling=Scaling(0, zero_point=16)),
        _format(_Type.Q5_1, 5, _q5_1, scaling=Scaling(0, has_minimums=True)),
        _format(_Type.Q8_0, 8, _q8_0, scaling=Scaling(0, zero_point=128)),
        _format(_Type.Q2_K, 2, _q2_k),
        _format(_Type.Q3_K, 3, _q3_k, scaling=Scaling(108, zero_point=4, multiple_bits=6, group_size=16)),
        _format(_Type.Q4_K, 4, _q4_k, scaling=Scaling(0, has_minimums=True, multiple_bits=6)),
        _format(_Type.Q5_K, 5, _q5_k, scaling=Scaling(0, has_minimums=True, multiple_bits=6)),
        _format(_Type.Q6_K, 6, _q6_k, scaling=Scaling(208, zero_point=32, multiple_bits=8, group_size=16)),
        _format(_Type.MXFP4, 4, _mxfp4, MXFP4, Scaling(0, unit_bits=8)),
        _format(_Type.NVFP4, 4, _nvfp4, NVFP4),
        _format(_Type.IQ4_NL, 4, _iq4_nl, IQ4, Scaling(0)),
        _format(_Type.IQ4_XS, 4, _iq4_xs, IQ4, Scaling(0, multiple_bits=6)),
        _format(_Type.IQ3_S, 4, _iq3_s),
        _format(_Type.IQ3_XXS, 4, _iq3_xxs, IQ3),
        _format(_Type.IQ2_S, 4, partial(_iq2_by_sixteen, _Type.IQ2_S), IQ2),
        _format(_Type.IQ2_XS, 4, partial(_iq2_by_sixteen, _Type.IQ2_XS), IQ2),
        _format(_Type.IQ2_XXS, 4, _iq2_xxs, IQ2),
        _format(_Type.IQ1_M, 4, _iq1_m),
        _format(_Type.IQ1_S, 4, _iq1_s),
        _format(_Type.TQ2_0, 2, partial(_ternary, _Type.TQ2_0)),
        _format(_Type.TQ1_0, 2, partial(_ternary, _Type.TQ1_0)),
    ]
)
