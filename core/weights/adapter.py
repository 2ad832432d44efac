"""Reads a LoRA adapter, as PEFT writes it."""

import re
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct

from heddle.core.errors import StartError
from heddle.core.models.config import ModelConfig
from heddle.core.weights import names
from heddle.core.weights.checkpoint import Checkpoint
from heddle.core.weights.files import LazyTensor, Tensors, read_json
from heddle.core.weights.formats.containers import open_tensors
from heddle.core.weights.grouped import dequantized
from heddle.core.weights.source import Axis, shard_size
from heddle.core.weights.transforms import renamed

CONFIG = "adapter_config.json"

# These only steer training, or say which tensors there are. Any other option that is set changes the arithmetic.
_IGNORED_OPTIONS = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout", "megatron_core"),
    *("qalora_group_size", "runtime_config", "eva_config", "merge_weights", "ensure_weight_tying"),
}
_ALLOWED_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_ON_EXPERTS = "LoRA on routed experts is not served: merge the adapter with PEFT"


class LoraConfig(Struct, frozen=True):
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None

    def rank_of(self, module: str) -> float:
        return _first_match(self.rank_pattern, module, self.r)

    def alpha_of(self, module: str) -> float:
        return _first_match(self.alpha_pattern, module, self.lora_alpha)


def read_config(folder: Path) -> LoraConfig:
    file = folder / CONFIG
    for option, value in read_json(file, dict[str, Any]).items():
        if not value or option in _IGNORED_OPTIONS or option in LoraConfig.__struct_fields__:
            continue
        if option == "target_parameters" and re.search("experts|gate_up_proj|down_proj", str(value)):
            raise StartError(f"{file} sets target_parameters to {value!r:.120}, and {_ON_EXPERTS}.")
        if value not in _ALLOWED_VALUES.get(option, ()):
            raise StartError(
                f"{file} sets {option} to {value!r:.80}, which is not served: merge the adapter with PEFT."
            )
    lora_config = read_json(file, LoraConfig)
    try:  # matching any name compiles the patterns
        lora_config.rank_of("")
        lora_config.alpha_of("")
    except re.error as error:
        raise StartError(f"{file} has a bad pattern: {error}.") from None
    return lora_config


class LoraAdapter:
    def __init__(self, folder: Path, config: ModelConfig, strict: bool = True) -> None:
        lora_config = read_config(folder)
        tensors = _open_adapter(folder)
        for name, tensor in tensors.items():
            if name.endswith(".lora_A.weight"):
                tensors[name] = _scaled_lora_a(name, tensor, lora_config)
        self._checkpoint = Checkpoint(names.standardized(tensors, config), f"The adapter in {folder}", strict=strict)

    def take(self, module: str, outputs: Axis, inputs: Axis) -> tuple[torch.Tensor, torch.Tensor]:
        a_name = f"{module}.lora_A.weight"
        if a_name not in self._checkpoint:
            return torch.zeros(0, shard_size(inputs)), torch.zeros(shard_size(outputs), 0)
        lora_rank = self._checkpoint.peek(a_name).shape[0]
        lora_a = self._checkpoint.take(a_name, lora_rank, inputs)
        lora_b = self._checkpoint.take(f"{module}.lora_B.weight", outputs, lora_rank)
        return dequantized(lora_a), dequantized(lora_b).float()

    def finish(self) -> None:
        self._checkpoint.finish()


def changes_tower(folder: Path) -> bool:
    """PEFT starts each B at zero, where training on text alone leaves those of a vision tower and its projector."""
    tensors = _open_adapter(folder).items()
    return any(names.TOWER_TENSOR.search(name) and "lora_A" not in name and each.read().any() for name, each in tensors)


def _open_adapter(folder: Path) -> Tensors:
    file = folder / "adapter_model.safetensors"
    if not file.exists() and file.with_suffix(".bin").exists():
        file = file.with_suffix(".bin")
    tensors = renamed(open_tensors(file), {r"^base_model\.model\.": ""})
    if not tensors:
        raise StartError(f"The adapter in {folder} has no tensors.")
    for name in tensors:
        if ".experts." in name:
            raise StartError(f"{file} has {name}, and {_ON_EXPERTS}.")
    return tensors


def _scaled_lora_a(name: str, tensor: LazyTensor, lora_config: LoraConfig) -> LazyTensor:
    """Folds LoRA's scale into A, so that the kernels need none."""
    module = name.removesuffix(".lora_A.weight")
    lora_rank = lora_config.rank_of(module)
    lora_a = tensor.read()
    if len(lora_a) != lora_rank:
        raise StartError(f"{name} in {tensor.file} has the rank {len(lora_a)}, but {CONFIG} says {lora_rank}.")
    divisor = lora_rank**0.5 if lora_config.use_rslora else lora_rank
    scaled = lora_a.float() * lora_config.alpha_of(module) / divisor
    return tensor._replace(read=scaled.detach, read_rows=None)


def _first_match(patterns: dict[str, Any] | None, module: str, default: float) -> float:
    """As in PEFT, a pattern matches the end of a module's name."""
    for pattern, value in (patterns or {}).items():
        if re.match(rf"(.*\.)?({pattern})$", module):
            return value
    return default
