"""GPTQ, AWQ and compressed-tensors, which each spread a matrix over several tensors."""

import functools
from pathlib import Path
from typing import Any

import torch

from heddle.core.errors import StartError
from heddle.core.weights.files import Stored, Tensors
from heddle.core.weights.grouped import Grouped

AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its columns lies

# By the tensor that has the codes, the others of its module. Activations are never quantized, so theirs go unused.
_COMPRESSED = "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape", "input_scale", "input_zero_point"
_PARTS = {"qweight": ("qzeros", "scales", "g_idx"), "weight_packed": _COMPRESSED, "weight": _COMPRESSED}


def check_method(config: Any, file: Path) -> None:
    """`config` is a quantization_config."""
    if not isinstance(config, dict):
        raise StartError(f"In {file}, quantization_config is not an object.")
    method = str(config.get("quant_method", "gptq")).lower()
    known: dict[str, dict[str, tuple[object, ...]]] = {
        "gptq": {"bits": (2, 4, 8), "checkpoint_format": ("gptq", "gptq_v2"), "is_marlin_format": (False,)},
        "awq": {"bits": (4,), "version": ("gemm",)},
        "auto-round": {"bits": (2, 4, 8), "packing_format": ("auto_round:auto_gptq", "auto_round:auto_awq")},
        "compressed-tensors": {"format": ("pack-quantized", "int-quantized"), "transform_config": ({},)},
    }
    if method not in known:
        raise StartError(f"{file} describes weights quantized by {method!r}, and only {', '.join(known)} are served.")
    for field, allowed in known[method].items():
        value = config.get(field)
        if value is not None and (value.lower() if isinstance(value, str) else value) not in allowed:
            choices = " or ".join(map(repr, allowed))
            raise StartError(f"In {file}, {method} has the {field} {value!r:.80}, and only {choices} is served.")


def gather(tensors: Tensors, config: dict[str, Any]) -> None:
    """Puts one weight in the place of each quantized module's tensors. Their names and shapes tell the format."""
    for name in list(tensors):
        module, _, main = name.rpartition(".")
        if main in _PARTS and (main != "weight" or f"{module}.weight_scale" in tensors):
            parts = {
                part: tensors.pop(f"{module}.{part}") for part in (main, *_PARTS[main]) if f"{module}.{part}" in tensors
            }
            tensors[f"{module}.weight"] = Stored(parts[main].file, functools.partial(_read, parts, config))


def _read(stored: Tensors, config: dict[str, Any]) -> Grouped:
    parts = {name: each.read() for name, each in stored.items()}
    if "qweight" not in parts:
        return _compressed(parts)
    words, scales, zeros = parts["qweight"], parts["scales"], parts["qzeros"]
    bits = 32 * zeros.shape[1] // scales.shape[1]
    if words.shape[1] != scales.shape[1]:
        codes, zeros = (
            _unpacked(each, 4).unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1).T for each in (words, zeros)
        )
    else:  # the first version stores each zero less one
        newer = "gptq_v2" in (config.get("checkpoint_format"), config.get("format"))
        codes, zeros = _unpacked(words.T, bits), (_unpacked(zeros, bits).T + (not newer)) & 2**bits - 1
    return _grouped(codes, scales.T, zeros, parts.get("g_idx"), bits, config.get("group_size"))


def _compressed(parts: dict[str, torch.Tensor]) -> Grouped:
    scales, zeros = parts["weight_scale"], parts.get("weight_zero_point")
    if "weight" in parts:
        if parts["weight"].dtype != torch.int8:
            raise ValueError(f"its codes are {parts['weight'].dtype}")
        bits, codes = 8, parts["weight"].view(torch.uint8) ^ 128
        zeros = None if zeros is None else zeros.reshape(scales.shape).int() + 128
    else:
        outputs, inputs = parts["weight_shape"].tolist()
        bits = 32 * parts["weight_packed"].shape[1] // inputs
        codes = _unpacked(parts["weight_packed"], bits)[:, :inputs]
        zeros = None if zeros is None else _unpacked(zeros.T, bits).T[:outputs]
    scales, groups = torch.atleast_2d(scales).expand(len(codes), -1), parts.get("weight_g_idx")
    groups = None if groups is None or (groups < 0).any() else groups
    return _grouped(codes, scales, torch.tensor(2 ** (bits - 1)) if zeros is None else zeros, groups, bits, None)


def _grouped(
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    groups: torch.Tensor | None,
    bits: int,
    size: int | None,
) -> Grouped:
    inputs, count = codes.shape[1], scales.shape[1]
    if groups is None:
        if inputs % count and not (size and -(-inputs // size) == count):
            raise ValueError(f"its {inputs} inputs do not make {count} even groups")
        groups = torch.arange(inputs) // (size if size and -(-inputs // size) == count else inputs // count)
    if groups.shape != (inputs,) or groups.min() < 0 or groups.max() >= count or len(scales) != len(codes):
        raise ValueError("its scales or groups do not fit its codes")
    return Grouped(codes, scales.float(), scales.float() * -zeros.float(), groups.long(), bits)


def _unpacked(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Along the last axis, from the lowest bits up."""
    if bits not in (2, 4, 8) or words.dtype != torch.int32:
        raise ValueError(f"it has {bits} bits in {words.dtype}, and only 2, 4 or 8 in int32 are served")
    octets = words.flatten().view(torch.uint8).view(len(words), -1)
    return torch.stack([octets >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 2).flatten(1)
