"""Quantized weights. Every format becomes 4- or 8-bit codes, with a scale and an offset for each group of inputs."""

import math
from collections import Counter

import torch
from msgspec import Struct

SMALLEST, LARGEST = 16, 128  # inputs in a group, as kernels take them
MOST_PADDING = 1.5


class Grouped(Struct, frozen=True):
    """A weight is `scale * code + offset`. It can be cut like a tensor."""

    codes: torch.Tensor  # uint8 [outputs, inputs]
    scales: torch.Tensor  # float32 [outputs, groups]
    offsets: torch.Tensor
    groups: torch.Tensor  # each input's, in any order
    bits: int

    @classmethod
    def in_order(cls, codes: torch.Tensor, scales: torch.Tensor, offsets: torch.Tensor, bits: int) -> "Grouped":
        inputs = codes.shape[1]
        return cls(codes, scales, offsets, torch.arange(inputs) // (inputs // scales.shape[1]), bits)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __getitem__(self, part: tuple[slice | torch.Tensor, ...]) -> "Grouped":
        rows, columns = part
        return Grouped(
            self.codes[rows, columns], self.scales[rows], self.offsets[rows], self.groups[columns], self.bits
        )


Weight = torch.Tensor | Grouped


class Layout(Struct, frozen=True):
    """Parts of one matrix, all in one format. Each `size` neighbouring columns of a grouped part are a group."""

    parts: list[Weight]
    bits: int = 16
    size: int = 0
    order: torch.Tensor | None = None  # the input that each column takes, or -1 for a zero


def widened(weight: Weight) -> torch.Tensor:
    if isinstance(weight, torch.Tensor):
        return weight
    return torch.addcmul(weight.offsets[:, weight.groups], weight.scales[:, weight.groups], weight.codes)


def equal(one: Weight, other: Weight) -> bool:
    parts = ((slice(first, first + 1024), slice(None)) for first in range(0, one.shape[0], 1024))
    return all(torch.equal(widened(one[part]), widened(other[part])) for part in parts)


def laid_out(parts: list[Weight]) -> Layout:
    """Sorts the inputs by group, and pads the groups that a rank holds only some of. Parts that differ in their bits or
    groups get the finer of them. Those with too little in common are widened."""
    grouped = [part for part in parts if isinstance(part, Grouped)]
    if len(grouped) < len(parts):
        return Layout([widened(part) for part in parts])
    joint = grouped[0].groups.unique(return_inverse=True)[1]
    for part in grouped[1:]:
        if not torch.equal(part.groups, grouped[0].groups):
            joint = (joint * part.scales.shape[1] + part.groups).unique(return_inverse=True)[1]
    counts, inputs = joint.bincount(), joint.argsort(stable=True)
    size = max(SMALLEST, math.gcd(LARGEST, *counts.tolist()))
    padding = -counts % size
    if len(joint) + padding.sum() > MOST_PADDING * len(joint):
        return Layout([widened(part) for part in parts])
    order = torch.full((len(joint) + int(padding.sum()),), -1)
    order[torch.arange(len(joint)) + (padding.cumsum(0) - padding)[joint[inputs]]] = inputs
    plain, bits = torch.equal(order, torch.arange(len(joint))), 4 if max(part.bits for part in grouped) <= 4 else 8

    def in_order(part: Grouped) -> Grouped:
        groups = part.groups[order[::size]]
        codes = part.codes if plain else part.codes[:, order]
        spare = bits - part.bits  # kernels keep a group's range in 16 bits, so the codes should span it
        return Grouped.in_order(
            codes << spare if spare else codes, part.scales[:, groups] / 2**spare, part.offsets[:, groups], bits
        )

    return Layout([*map(in_order, grouped)], bits, size, None if plain else order)


def quantized(weight: Weight, bits: int) -> Weight:
    """Rounds to the nearest of evenly spaced values. One that is coarse enough already, or oddly wide, stays."""
    inputs = weight.shape[1]
    if (isinstance(weight, Grouped) and weight.bits <= bits) or inputs % SMALLEST:
        return weight
    size, top = math.gcd(inputs, 32 if bits == 4 else LARGEST), 2**bits - 1
    wide, pieces = widened(weight), []
    for rows in wide.split(max(1, (2**26 if wide.is_cuda else 2**18) // inputs)):  # that stay in a processor's cache
        groups = rows.float().unflatten(1, (-1, size))
        low = groups.amin(2, keepdim=True)
        groups, scale = groups - low, (groups.amax(2, keepdim=True) - low).div_(top).clamp_(min=1e-30)
        pieces.append((groups.div_(scale).round_().to(torch.uint8).flatten(1), scale[..., 0], low[..., 0]))
    codes, scales, offsets = (torch.cat(each) for each in zip(*pieces, strict=True))
    return Grouped.in_order(codes, scales, offsets, bits)


def formats_text(stored: Counter[int]) -> str:
    """For the log, from the number of weights that have each number of bits."""
    if not stored.keys() - {16}:
        return ""
    shares = ", ".join(f"{stored[bits] / stored.total():.0%} in {bits} bits" for bits in sorted(stored))
    return f"; weights {shares}"
