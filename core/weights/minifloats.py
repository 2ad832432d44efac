"""Weights in floats of 8 or 4 bits, with a scale for each block of inputs: FP8 (E4M3) and MXFP4 (E2M1)."""

import torch
from msgspec import Struct
from msgspec.structs import replace

MX_BLOCK = 32  # the inputs that share one of MXFP4's exponents

_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
# For each number of bits, the value of each code.
_VALUES = {
    4: torch.tensor(_E2M1 + [-value for value in _E2M1]),
    8: torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float(),
}


class Minifloats(Struct, frozen=True):
    """A matrix whose weights are a scale times a code's value. It can be sliced like a tensor.

    The codes lie as they do in a safetensors file, so they can be a view of it, and no slice unpacks them.
    """

    data: torch.Tensor  # uint8 [outputs, bytes]. Of two codes in a byte, the first is the low one.
    scales: torch.Tensor  # float32 [outputs, blocks]
    block: int  # the codes of a row that share a scale. The last block may be short.
    columns: torch.Tensor  # [inputs]: each input's place among a row's codes
    bits: int

    @classmethod
    def fp8(cls, codes: torch.Tensor, scales: torch.Tensor, block: tuple[int, int]) -> "Minifloats":
        """From float8_e4m3fn [outputs, inputs], and a scale for each `block` of outputs and inputs."""
        outputs, inputs = codes.shape
        row_scales = scales.float()[torch.arange(outputs) // block[0]]
        return cls(codes.view(torch.uint8), row_scales, block[1], torch.arange(inputs), 8)

    @classmethod
    def mxfp4(cls, codes: torch.Tensor, exponents: torch.Tensor) -> "Minifloats":
        """From uint8 [outputs, inputs] with a code in each byte, and E8M0 exponents as uint8 [outputs, inputs / 32]."""
        return cls.packed_mxfp4(_paired(codes), exponents)

    @classmethod
    def packed_mxfp4(cls, data: torch.Tensor, exponents: torch.Tensor) -> "Minifloats":
        """From uint8 [outputs, inputs / 2] with two codes in each byte."""
        scales = exponents.view(torch.float8_e8m0fnu).float()
        return cls(data, scales, MX_BLOCK, torch.arange(2 * data.shape[1]), 4)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.data), len(self.columns)])

    def __getitem__(self, index: tuple[slice | torch.Tensor, ...]) -> "Minifloats":
        rows, columns = index
        return replace(self, data=self.data[rows], scales=self.scales[rows], columns=self.columns[columns])

    @property
    def groups(self) -> torch.Tensor:
        """Each input's block."""
        return self.columns // self.block

    @property
    def codes(self) -> torch.Tensor:
        """uint8 [outputs, inputs]"""
        return _selected(self.data if self.bits == 8 else unpaired(self.data), self.columns)

    def dequantized(self) -> torch.Tensor:
        codes = self.codes
        values = _VALUES[self.bits].index_select(0, codes.flatten().int()).view(codes.shape)
        return values.mul_(self.scales.index_select(1, self.groups))

    def regrouped(self, order: torch.Tensor | None, block: int) -> "Minifloats":
        """With its inputs in `order`, if any, and no other codes. Each run of `block` inputs has to share a scale."""
        ordered = self if order is None else self[:, order]
        even, odd = ordered.columns[0::2], ordered.columns[1::2]
        if self.bits == 8:
            data = ordered.codes
        elif torch.equal(even // 2 * 2, even) and torch.equal(even + 1, odd):
            data = _selected(self.data, even // 2)
        else:
            data = _paired(ordered.codes)
        scales = _selected(self.scales, ordered.groups[::block])
        return Minifloats(data, scales, block, torch.arange(len(ordered.columns)), self.bits)


def unpaired(data: torch.Tensor) -> torch.Tensor:
    """A byte for each 4-bit code."""
    return torch.stack([data & 15, data >> 4], 2).flatten(1)


def _paired(codes: torch.Tensor) -> torch.Tensor:
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _selected(tensor: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """`tensor[:, columns]`, which is a view if they are a run."""
    if len(columns) and (columns.diff() == 1).all():
        return tensor.narrow(1, int(columns[0]), len(columns))
    return tensor[:, columns]
