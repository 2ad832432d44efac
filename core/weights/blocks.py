"""Weights that are still in a GGUF file's blocks. `formats/ggml.py` has the formats."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from msgspec import Struct
from msgspec.structs import replace

from heddle.core.weights.minifloats import Codebook

# For each block: its codes, its groups' scales and, unless the codes have a codebook, the groups' offsets.
Unpacked = tuple[torch.Tensor, ...]


class Scaling(NamedTuple):
    """How a block stores its scales, for kernels that keep them as narrow as that.

    A weight is `scale * (code - zero_point) - minimum`. The block has a unit for its scales, and maybe another for its
    minimums. Each group's scale and minimum are whole multiples of those.
    """

    units_at: int  # the byte at which the units begin
    zero_point: int = 0
    has_minimums: bool = False  # then the multiples are unsigned
    multiple_bits: int = 0  # 0 if the block is a single group, whose multiples are 1
    group_size: int = 32
    unit_bits: int = 16  # a float16, or 8 for a power of two in E8M0


class BlockFormat(NamedTuple):
    block_values: int
    block_bytes: int
    bits: int  # of a code, once unpacked
    unpack: Callable[[torch.Tensor], Unpacked]  # takes uint8 [blocks, bytes of a block]
    codebook: Codebook | None = None
    scaling: Scaling | None = None


class Blocks(Struct, frozen=True):
    """A matrix that can be sliced like a tensor, with nothing unpacked."""

    data: torch.Tensor  # uint8 [outputs, bytes of a row's blocks]
    columns: torch.Tensor  # [inputs]: each input's place among a row's values
    format: BlockFormat

    @classmethod
    def of(cls, data: torch.Tensor, block_format: BlockFormat) -> "Blocks":
        values = data.shape[1] // block_format.block_bytes * block_format.block_values
        return cls(data, torch.arange(values), block_format)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.data), len(self.columns)])

    @property
    def stored_width(self) -> int:
        return self.data.shape[1] // self.format.block_bytes * self.format.block_values

    def __getitem__(self, index: tuple[slice | torch.Tensor, ...]) -> "Blocks":
        """Keeps the blocks from the first that has one of the columns to the last."""
        rows, chosen = index
        columns = self.columns[chosen]
        values, size = self.format.block_values, self.format.block_bytes
        first, last = (int(place) // values for place in columns.aminmax()) if len(columns) else (0, -1)
        return replace(self, data=self.data[rows, first * size : (last + 1) * size], columns=columns - first * values)

    def unpacked_fields(self) -> Unpacked:
        """What the format's `unpack` gives, with a row for each output. It includes the columns that are not used."""
        fields = self.format.unpack(self.data.reshape(-1, self.format.block_bytes))
        return tuple(field.reshape(len(self.data), -1) for field in fields)
