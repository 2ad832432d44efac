"""Decoders that embed or rerank, such as Qwen3-Embedding and Qwen3-Reranker."""

from typing import Any

import torch
from gguf import PoolingType

from heddle.core.weights.files import Tensors
from heddle.core.weights.formats.gguf.model import GGUFModel
from heddle.core.weights.grouped import Weight, dequantized

_MODES = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}
_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
_HEAD = "cls.output.weight"


def json_files(model: GGUFModel, config: dict[str, Any]) -> dict[str, Any]:
    """The files that say the same as `pooling_type`. As by llama.cpp's server, an embedding is normalized."""
    pooling = model.get("pooling_type")
    if not pooling:
        return {}
    if pooling == PoolingType.RANK and model.architecture == "qwen3":
        has_labels = model.shape(_HEAD)[:-1] not in ((), (1,))
        if has_labels and model.get("classifier.output_labels") != ["yes", "no"]:
            raise model.refusal("classifier.output_labels")
        classifier = dict(architectures=["Qwen3ForSequenceClassification"], num_labels=1)
        return {"config.json": config | classifier | dict(is_original_qwen3_reranker=has_labels)}
    if pooling not in _MODES:
        raise model.refusal("pooling_type")
    modules = [dict(path=path, type=f"sentence_transformers.models.{kind}") for kind, path in _MODULES.items()]
    return {"modules.json": modules, "1_Pooling/config.json": dict(pooling_mode=_MODES[pooling])}


def restore_head(model: GGUFModel, tensors: Tensors) -> None:
    if not model.get("pooling_type"):
        return
    tensors.pop("lm_head.weight", None)
    if _HEAD in tensors:
        tensors["score.weight"] = tensors.pop(_HEAD).then(_score_row)


def _score_row(head: Weight) -> torch.Tensor:
    """The softmax of "yes" against "no" is the sigmoid of their difference."""
    rows = torch.atleast_2d(dequantized(head).float())
    return rows[:1] - rows[1:] if len(rows) == 2 else rows
