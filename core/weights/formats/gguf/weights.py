"""Gives a GGUF file's tensors the names, orders and values of the published checkpoint."""

import re
from pathlib import Path

from heddle.core.weights.files import Tensors
from heddle.core.weights.formats.gguf import pooling
from heddle.core.weights.formats.gguf.architectures import architecture_of
from heddle.core.weights.formats.gguf.architectures.base import Architecture
from heddle.core.weights.formats.gguf.model import GGUFModel
from heddle.core.weights.formats.gguf.tensors import lazy, unstacked, with_rows

_NAME = re.compile(r"(blk\.(?P<layer>\d+)\.)?(?P<stem>.*?)(\.(?P<expert>\d+))?(?P<suffix>\.weight|\.bias|)", re.DOTALL)
_STACK = re.compile(r"(.*_exps)(\.weight|\.bias)")


def open_tensors(files: list[Path], config: object = None) -> Tensors:
    model = GGUFModel(files)
    architecture = architecture_of(model)
    with model.as_written():
        tensors = _stored_tensors(model)
        _split_qkv(model, tensors)
        architecture.restore(model, tensors)
        _split_gate_up(model, tensors)
    published = {_published_name(name, architecture): tensor for name, tensor in tensors.items()}
    pooling.restore_head(model, published)
    return published


def _stored_tensors(model: GGUFModel) -> Tensors:
    """Under GGUF's names. A stack of experts gives a tensor for each, such as `blk.0.ffn_up_exps.7.weight`."""
    dropped = ("rope_", *(f"blk.{block}." for block in range(model.layers, model["block_count"])))
    tensors: Tensors = {}
    for name, info in model.tensors.items():
        if name.startswith(dropped):  # RoPE's factors go into the config
            continue
        if stack := _STACK.fullmatch(name):
            tensors |= {f"{stack[1]}.{expert}{stack[2]}": lazy(part) for expert, part in enumerate(unstacked(info))}
        else:
            tensors[name] = lazy(info)
    return tensors


def _split_qkv(model: GGUFModel, tensors: Tensors) -> None:
    """An attention layer may have one matrix for its queries, keys and values. A recurrent layer's stays whole."""
    for layer in set(model.layers_with("attn_qkv.weight")) & set(model.layers_with("attn_output.weight")):
        heads = model.per_layer("attention.head_count")[layer]
        kv_heads = model.per_layer("attention.head_count_kv")[layer] if model.get("attention.head_count_kv") else heads
        kv_rows = model.shape(f"blk.{layer}.attn_output.weight")[1] // heads * kv_heads
        parts = dict(q=slice(0, -2 * kv_rows), k=slice(-2 * kv_rows, -kv_rows), v=slice(-kv_rows, None))
        for suffix in "weight", "bias":
            if fused := tensors.pop(f"blk.{layer}.attn_qkv.{suffix}", None):
                tensors |= {f"blk.{layer}.attn_{part}.{suffix}": with_rows(fused, rows) for part, rows in parts.items()}


def _split_gate_up(model: GGUFModel, tensors: Tensors) -> None:
    for name in [name for name in tensors if "ffn_gate_up_exps" in name]:
        fused = tensors.pop(name)
        width = model.shape(f"{name.partition('_exps')[0]}_exps.weight")[1] // 2
        tensors[name.replace("gate_up", "gate")] = with_rows(fused, slice(0, width))
        tensors[name.replace("gate_up", "up")] = with_rows(fused, slice(width, None))


def _published_name(name: str, architecture: Architecture) -> str:
    """An unknown name stays as it is, so that it is refused as the file spells it."""
    parts = _NAME.fullmatch(name)
    assert parts
    names = architecture.model_names if parts["layer"] is None else architecture.layer_names
    prefix = "" if parts["layer"] is None else f"{architecture.layer_prefix}.{parts['layer']}."
    if whole := names.get(parts["stem"] + parts["suffix"]):
        return prefix + whole
    if module := names.get(parts["stem"]):
        return prefix + module.format(parts["expert"]) + parts["suffix"]
    return name
