"""Reads sentence-transformers' files, which say how an embedding model or a reranker is pooled."""

from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from heddle.core.errors import StartError
from heddle.core.models.config import PoolerConfig
from heddle.core.models.families import qwen3
from heddle.core.models.families.base import HFConfig
from heddle.core.weights.files import read_json, read_optional_json

_LEGACY_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}

# The other settings that change the result, each with the values at which it changes nothing.
_UNSERVED_SETTINGS: dict[str, tuple[object, ...]] = {
    "model_type": ("SentenceTransformer", "CrossEncoder"),
    "transformer_task": ("feature-extraction", "sequence-classification", "text-generation"),
    **dict.fromkeys(("truncate_dim", "use_residual", "processing_kwargs", "tokenizer_name_or_path"), ()),
    **dict.fromkeys(("config_args", "config_kwargs", "tokenizer_args", "processor_kwargs"), ()),
}


class _Module(Struct):
    """An entry of `modules.json`."""

    path: str
    type: str


class _LogitScore(Struct):
    """The config of the module that scores by a language model's logits."""

    true_token_id: int
    false_token_id: int | None = None


class Dense(Struct):
    """The config of a dense layer that follows the pooling."""

    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "Tanh"


def has_pooler(folder: Path, hf_config: HFConfig) -> bool:
    return (folder / "modules.json").exists() or _is_classifier(hf_config) or qwen3.is_reranker(folder, hf_config)


def read_max_tokens(folder: Path) -> int:
    """The longest text that the model's authors allow."""
    limit = read_optional_json(folder / "sentence_bert_config.json").get("max_seq_length")
    return int(limit or read_optional_json(folder / "tokenizer_config.json").get("model_max_length") or 2**31)


def read_pooler(folder: Path, hf_config: HFConfig) -> PoolerConfig:
    text_settings = _read_settings(folder / "sentence_bert_config.json")
    settings = _read_settings(folder / "config_sentence_transformers.json")
    modules = _read_modules(folder / "modules.json")
    prefix = (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""
    pooler = _score_pooler(folder, hf_config, modules)
    if pooler:
        pooler = replace(pooler, sigmoid=_score_activation(folder, hf_config, settings) == "Sigmoid")
    else:
        pooler = _embedding_pooler(folder, modules, hf_config.hidden_size, prefix)
    templated = pooler.templated or "message" in (text_settings.get("modality_config") or ())
    return replace(pooler, lower_case=bool(text_settings.get("do_lower_case")), prefix=prefix, templated=templated)


def _score_pooler(folder: Path, hf_config: HFConfig, modules: list[_Module]) -> PoolerConfig | None:
    """A reranker has a head of its own, or scores by the logits of tokens such as "yes" and "no"."""
    if module := next((module for module in modules if module.type.endswith(".LogitScore")), None):
        file = folder / module.path / "config.json"
        logits = read_json(file, _LogitScore)
        tokens = tuple(token for token in (logits.true_token_id, logits.false_token_id) if token is not None)
        if len(modules) > 2 or not all(0 <= token < hf_config.vocab_size for token in tokens):
            raise StartError(f"{file} names a token that the model lacks, or is not the only module after the model.")
        return PoolerConfig(pooling="score", score_tokens=tokens, templated=True)
    if not modules and qwen3.is_reranker(folder, hf_config):
        tokens = () if _is_classifier(hf_config) else qwen3.score_tokens(folder)
        return PoolerConfig(pooling="score", score_tokens=tokens, templated=True, template=qwen3.RERANKER_TEMPLATE)
    if not _is_classifier(hf_config):
        return None
    if hf_config.num_labels != 1:
        raise StartError(
            f"The model in {folder} sorts texts into {hf_config.num_labels} classes, and a reranker has one score."
        )
    return PoolerConfig(pooling="score")


def _read_settings(file: Path) -> dict[str, Any]:
    """Refuses those that are not served."""
    settings = read_optional_json(file)
    for key, neutral_values in _UNSERVED_SETTINGS.items():
        value = settings.get(key)
        if isinstance(value, dict):  # sentence-transformers does not take this from a file either
            value = {name: each for name, each in value.items() if name != "trust_remote_code"}
        if value and value not in neutral_values:
            raise StartError(f"{file} sets {key} to {value!r:.80}, which is not served.")
    return settings


def _read_modules(file: Path) -> list[_Module]:
    modules = read_json(file, list[_Module]) if file.exists() else []
    for module in modules:
        if not module.type.startswith("sentence_transformers."):
            raise StartError(f"{file} has the module {module.type}, and no code from a model is run.")
    return modules


def _is_classifier(hf_config: HFConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in hf_config.architectures or ())


def _score_activation(folder: Path, hf_config: HFConfig, settings: dict[str, Any]) -> str:
    """Releases of sentence-transformers have stored it in three places."""
    name = (
        settings.get("activation_fn")
        or (getattr(hf_config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(hf_config, "sbert_ce_default_activation_function", None)
        or "Sigmoid"
    )
    activation = name.rpartition(".")[2]
    if activation not in ("Sigmoid", "Identity"):
        raise StartError(f"The model in {folder} ends in {name}, and only Sigmoid and Identity are served.")
    return activation


def _embedding_pooler(folder: Path, modules: list[_Module], width: int, prefix: str) -> PoolerConfig:
    file = folder / "modules.json"
    pooling: Any = "mean"
    steps = []
    for module in modules:
        kind = module.type.rpartition(".")[2]
        config_file = folder / module.path / "config.json"
        dense = read_json(config_file, Dense) if kind == "Dense" else None
        if kind == "Pooling":
            pooling = _pooling_mode(config_file, prefix)
        elif kind == "Normalize":
            steps.append("")
        elif dense and dense.activation_function.endswith(("Tanh", "Identity")):
            _read_settings(config_file)
            steps.append(module.path)
            width = dense.out_features
        elif kind != "Transformer" or module.path:
            raise StartError(f"{file} has the module {module.type} in {module.path!r}, which is not served.")
    return PoolerConfig(pooling=pooling, steps=steps, width=width)


def _pooling_mode(file: Path, prefix: str) -> str:
    """Older files have a flag for each mode, and newer ones name the mode."""
    fields = read_json(file, dict[str, Any])
    flags = [key.removeprefix("pooling_mode_") for key, on in fields.items() if key.startswith("pooling_mode_") and on]
    mode = fields.get("pooling_mode") or "+".join(_LEGACY_MODES.get(flag, flag) for flag in flags)
    skips_prefix = prefix and not fields.get("include_prompt", True)
    if mode not in ("mean", "cls", "max", "lasttoken") or skips_prefix:
        raise StartError(f"{file} pools by {mode!r}, and only mean, cls, max or lasttoken over all tokens is served.")
    return mode
