"""A LoRA adapter, as PEFT writes it."""

import re
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct

from heddle.core.errors import StartError
from heddle.core.models.config import ModelConfig
from heddle.core.weights import names
from heddle.core.weights.checkpoint import Checkpoint
from heddle.core.weights.files import read_json
from heddle.core.weights.formats.containers import open_tensors
from heddle.core.weights.grouped import widened
from heddle.core.weights.source import Axis, extent_of

CONFIG = "adapter_config.json"

# These only steer training, or say which tensors there are. Any other option that is set changes the arithmetic.
_IDLE = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout", "megatron_core"),
    *("qalora_group_size", "runtime_config", "eva_config", "merge_weights", "ensure_weight_tying"),
}
_ALLOWED = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


class Config(Struct, frozen=True):
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None


def read_config(folder: Path) -> Config:
    for option, value in read_json(folder / CONFIG, dict[str, Any]).items():
        if value and option not in (*_IDLE, *Config.__struct_fields__) and value not in _ALLOWED.get(option, ()):
            raise StartError(
                f"{folder / CONFIG} sets {option} to {value!r:.80}, which is not served: merge the adapter with PEFT."
            )
    config = read_json(folder / CONFIG, Config)
    try:
        for patterns in config.rank_pattern, config.alpha_pattern:
            _own(patterns, "", 0)
    except re.error as error:
        raise StartError(f"{folder / CONFIG} has a bad pattern: {error}.") from None
    return config


class Adapter:
    def __init__(self, folder: Path, shape: ModelConfig, whole: bool = True) -> None:
        config, file = read_config(folder), folder / "adapter_model.safetensors"
        older = file.with_suffix(".bin")
        tensors = open_tensors(older if older.exists() and not file.exists() else file)
        if not (tensors := names.renamed(tensors, {r"^base_model\.model\.": ""})):
            raise StartError(f"The adapter in {folder} has no tensors.")
        for name, stored in tensors.items():
            if name.endswith(".lora_A.weight"):
                module = name.removesuffix(".lora_A.weight")
                rank, alpha = (
                    _own(config.rank_pattern, module, config.r),
                    _own(config.alpha_pattern, module, config.lora_alpha),
                )
                if len(first := stored.read()) != rank:
                    raise StartError(f"{name} in {stored.file} has the rank {len(first)}, but {CONFIG} says {rank}.")
                tensors[name] = stored._replace(
                    read=(first.float() * alpha / (rank**0.5 if config.use_rslora else rank)).detach
                )
        self._tensors = Checkpoint(names.standardized(tensors, shape), f"The adapter in {folder}", whole=whole)

    def take(self, module: str, outputs: Axis, inputs: Axis) -> tuple[torch.Tensor, torch.Tensor]:
        first, second = f"{module}.lora_A.weight", f"{module}.lora_B.weight"
        if first not in self._tensors:
            rows, columns = (part.stop - part.start for part in extent_of((outputs, inputs))[1])
            return torch.zeros(0, columns), torch.zeros(rows, 0)
        rank = self._tensors.peek(first).shape[0]
        return widened(self._tensors.take(first, rank, inputs)), widened(
            self._tensors.take(second, outputs, rank)
        ).float()

    def finish(self) -> None:
        self._tensors.finish()


def _own(patterns: dict[str, Any] | None, module: str, usual: float) -> float:
    return next((value for key, value in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", module)), usual)
