"""Reads how sentence-transformers would pool a model."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from heddle.core.errors import StartError
from heddle.core.models.config import PoolerConfig
from heddle.core.weights.files import read_json

_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}


class _Module(Struct):
    path: str
    type: str


class Dense(Struct):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "Tanh"


def is_encoder(folder: Path, config: Any, masked_only: bool) -> bool:
    return (folder / "modules.json").exists() or _scores(config) or masked_only


def read_encoding(folder: Path, config: Any) -> tuple[PoolerConfig, int]:
    """Also returns the most tokens that the authors allow."""
    settings, suite = (
        _optional(folder / name) for name in ("sentence_bert_config.json", "config_sentence_transformers.json")
    )
    limit = int(
        settings.get("max_seq_length") or _optional(folder / "tokenizer_config.json").get("model_max_length") or 2**31
    )
    prefix = (suite.get("prompts") or {}).get(suite.get("default_prompt_name")) or ""
    common: dict[str, Any] = dict(lower_case=bool(settings.get("do_lower_case")), prefix=prefix)
    if _scores(config):
        if config.num_labels != 1:
            raise StartError(
                f"The model in {folder} sorts texts into {config.num_labels} classes, and a reranker has one score."
            )
        older = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        name = suite.get("activation_fn") or older or getattr(config, "sbert_ce_default_activation_function", None)
        if (activation := (name or "Sigmoid").rpartition(".")[2]) not in ("Sigmoid", "Identity"):
            raise StartError(f"The model in {folder} ends in {name}, and only Sigmoid and Identity are served.")
        return PoolerConfig(pooling="score", sigmoid=activation == "Sigmoid", **common), limit
    file, pooling, width, steps = folder / "modules.json", "mean", config.hidden_size, []
    for module in read_json(file, list[_Module]) if file.exists() else ():
        kind, own = module.type.rpartition(".")[2], folder / module.path / "config.json"
        if kind == "Pooling":
            pooling = _mode(own, prefix)
        elif kind == "Normalize":
            steps.append("")
        elif kind == "Dense" and (dense := read_json(own, Dense)).activation_function.endswith(("Tanh", "Identity")):
            steps, width = [*steps, module.path], dense.out_features
        elif kind != "Transformer" or module.path:
            raise StartError(f"{file} has the module {module.type} in {module.path!r}, which is not served.")
    return PoolerConfig(pooling=pooling, steps=steps, width=width, **common), limit  # type: ignore[arg-type]


def _scores(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def _mode(file: Path, prefix: str) -> str:
    fields = read_json(file, dict[str, Any])
    modes = [key.removeprefix("pooling_mode_") for key, on in fields.items() if key.startswith("pooling_mode_") and on]
    mode = fields.get("pooling_mode") or "+".join(_MODES.get(mode, mode) for mode in modes)
    if mode not in ("mean", "cls", "max", "lasttoken") or (prefix and not fields.get("include_prompt", True)):
        raise StartError(f"{file} pools by {mode!r}, and only mean, cls, max or lasttoken over all tokens is served.")
    return mode


def _optional(file: Path) -> dict[str, Any]:
    return read_json(file, dict[str, Any]) if file.exists() else {}
